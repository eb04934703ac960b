/* Fuzzes requests to a supervisor. An input is a list of steps. A step is a message's head, some hazard slots
 * for the client's hazard table, and the message's body. The seeds are recorded from the library.
 *
 * Ids are never reused, so an input stores them relative to the last id that was issued before it began. */
#include "ipc/job.h"
#include "supervisor/state.h"
#include "tests/fuzz/harness.h"

#define HAZARDS 3
#define MOST_STEPS 80
#define RELATIVE ((uint64_t)0x1d1d << 32)
#define ID_RANGE 1000

typedef struct {
    message_head head;
    uint64_t slots[2 * HAZARDS];
} step;

static FILE *_Atomic recording;
static uint64_t base_id;

static void shift_ids(void *words, size_t bytes, uint64_t from, uint64_t to) {
    for (uint64_t *word = words; word < (uint64_t *)words + bytes / sizeof *word; word++)
        *word = *word - from < ID_RANGE ? *word - from + to : *word;
}

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
rlshm_result __real_request_serve(client *client, const message *request, message *reply, int *fd);

rlshm_result __wrap_request_serve(client *client, const message *request, message *reply, int *fd) {
    static message copy;
    step taken = {request->head};
    memcpy(taken.slots, (const void *)client->area->hazards.slots, sizeof taken.slots);
    rlshm_result result = __real_request_serve(client, request, reply, fd);
    if (recording && result != RESULT_AGAIN) {
        size_t body_bytes = message_size(request) - sizeof request->head;
        shift_ids(&taken, sizeof taken, base_id, RELATIVE);
        memcpy(copy.body, request->body, body_bytes);
        shift_ids(copy.body, body_bytes, base_id, RELATIVE);
        fwrite(&taken, sizeof taken, 1, recording);
        fwrite(copy.body, 1, body_bytes, recording);
    }
    return result;
}
/* NOLINTEND(bugprone-reserved-identifier) */

static rlshm_job *begin(void) {
    rlshm_job *job = job_attach_now(false);
    REQUIRE(job);
    base_id = catalogue->last_id;
    return job;
}

int LLVMFuzzerInitialize(int *argc, char ***argv) {
    supervisor_start();
    catalogue->last_id = 1234567; /* unlike any other number in a request */
    for (const scenario *each = scenarios; each < scenarios + SCENARIOS; each++) {
        rlshm_job *job = begin();
        recording = seed_open(*argc, *argv, each->name);
        each->run(job);
        OK(rlshm_job_checkpoint(job, &(rlshm_checkpoint_options){"saved"}, NULL, PATIENCE_S));
        OK(rlshm_job_restore(job, "saved", PATIENCE_S));
        fclose(atomic_exchange(&recording, NULL));
        job_wipe(job);
    }
    return 0;
}

static rlshm_result ask(rlshm_job *job, const request *request) {
    AUTO(reply_deinit) reply got = {0};
    rlshm_result result;
    exchange own;
    exchange_init(&own, request, &got);
    while ((result = connection_step(&job->connection, &own)) == RESULT_PENDING)
        continue;
    return result;
}

static bool take_step(rlshm_job *job, FILE *input) {
    static message sent;
    step next;
    if (!fread(&next, sizeof next, 1, input))
        return false;
    shift_ids(&next, sizeof next, RELATIVE, base_id);
    sent.head = next.head;
    size_t wanted = MIN(message_size(&sent) - sizeof sent.head, sizeof sent.body);
    size_t body_bytes = fread(sent.body, 1, wanted, input);
    if (!message_well_formed(&sent, (ssize_t)(sizeof sent.head + body_bytes)))
        return false;
    shift_ids(sent.body, body_bytes, RELATIVE, base_id);
    hazard_table *hazards = &((client_area *)job->connection.area->base)->hazards;
    memcpy((void *)hazards->slots, next.slots, sizeof next.slots);
    hazards->used = HAZARDS;
    size_t fields_bytes = MIN(sent.head.data_bytes, MAX_MESSAGE_STRUCT); /* the parts are sent as one */
    char *data = sent.body + sent.head.name_bytes;
    request asking = {.op = sent.head.op,
                      .kind = sent.head.kind,
                      .open_flags = (open_flags)sent.head.open_flags,
                      .subject = sent.head.subject,
                      .token = sent.head.token,
                      .name = sent.head.name_bytes ? sent.body : NULL,
                      .fields = {data, fields_bytes},
                      .payload = data + fields_bytes,
                      .payload_bytes = sent.head.data_bytes - fields_bytes,
                      .keeps_fd = true};
    for (int tries = 0; tries < 8 && ask(job, &asking) == RESULT_AGAIN; tries++)
        usleep(200);
    return true;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    rlshm_job *job = begin();
    AUTO_FREE char *text = NULL;
    FILE *input = fmemopen((void *)data, size, "r");
    for (int steps = 0; steps < MOST_STEPS && take_step(job, input); steps++)
        continue;
    fclose(input);
    rlshm_job_close(job); /* so that the supervisor reaps its hazard table */
    job = job_attach_now(true);
    REQUIRE(job);
    rlshm_result result = rlshm_job_status(job, &text, PATIENCE_S);
    REQUIRE(result == RLSHM_OK || result == RLSHM_E_NOT_FOUND); /* the input may have begun to destroy it */
    job_wipe(job);
    return 0;
}
