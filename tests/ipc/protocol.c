/* What a client sends cannot crash the supervisor or reach another job. */
#include "store/queue/protocol.h"
#include "base/random.h"
#include "ipc/job.h"
#include "replay/spec.h"
#include "tensor/codec.h"
#include "tests/support/support.h"
#include "weights/protocol.h"

TestSuite(protocol, .init = supervisor_up, .fini = supervisor_down, .timeout = 100);

/* One exchange, with RESULT_AGAIN as an answer like any other. */
static rlshm_result ask(rlshm_job *asker, const request *request, uint64_t *subject) {
    AUTO(reply_deinit) reply got = {0};
    rlshm_result result;
    exchange own;
    exchange_init(&own, request, &got);
    while ((result = connection_step(&asker->connection, &own)) == RESULT_PENDING)
        continue;
    if (subject)
        *subject = got.subject;
    return result;
}

static uint64_t publish_something(rlshm_job *into) {
    rlshm_weights *weights;
    uint64_t id;
    OK(rlshm_weights_open(into, "policy", NULL, &weights, 10));
    OK(rlshm_weights_publish(weights, &(rlshm_tree){&(rlshm_node){.kind = RLSHM_DICT}, 1}, 0, NULL, 10));
    rlshm_weights_close(weights);
    OK(ask(into, &(request){.op = OP_FIND, .name = "policy"}, &id));
    return id;
}

Test(protocol, ids_of_another_job_lead_nowhere) {
    AUTO(job_close_at) rlshm_job *other = attach("other");
    uint64_t theirs = publish_something(other), ours = publish_something(job);
    /* Their segments have the next ids. */
    map_request segment = {.segment_id = theirs + 2};
    OK(ask(other, &(request){.op = OP_MAP, .subject = theirs, .fields = STRUCT_AT(&segment)}, NULL));
    for (uint64_t subject = theirs; subject <= ours; subject += ours - theirs)
        cr_assert_eq(
            ask(job, &(request){.op = OP_MAP, .subject = subject, .fields = STRUCT_AT(&segment)}, NULL),
            RESULT_STALE);
    cr_assert_eq(ask(job, &(request){.op = OP_GRANT, .subject = theirs}, NULL), RESULT_STALE);
    OK(ask(job, &(request){.op = OP_REMOVE, .subject = theirs, .fields = STRUCT_AT(&(remove_request){0})},
           NULL));
    OK(ask(other, &(request){.op = OP_FIND, .name = "policy"}, NULL));
}

Test(protocol, a_read_only_client_is_refused_by_the_supervisor_too) {
    uint64_t weights = publish_something(job);
    rlshm_opened reader;
    OK(rlshm_open(rlshm_job_handle(job), true, &reader, 10));
    const uint32_t writes[] = {OP_REMOVE, OP_DESTROY, OP_GRANT, OP_COMMIT};
    for (size_t i = 0; i < COUNT_OF(writes); i++)
        cr_assert_eq(ask(reader.job, &(request){.op = writes[i], .subject = weights}, NULL), RLSHM_E_DENIED);
    rlshm_job_close(reader.job);
}

Test(protocol, a_request_or_a_reply_of_the_wrong_size_is_refused) {
    uint64_t weights = publish_something(job), fields[8] = {0};
    const request requests[] = {
        {.op = OP_REMOVE, .subject = weights},
        {.op = OP_REMOVE, .subject = weights, .fields = STRUCT_AT(&fields)},
        {.op = OP_GRANT, .subject = weights, .fields = {fields, sizeof(weights_grant_request) - 1}},
        {.op = OP_OPEN, .kind = KIND_QUEUE, .name = "queue", .fields = STRUCT_AT(&fields)}};
    for (size_t i = 0; i < COUNT_OF(requests); i++)
        FAILS(ask(job, &requests[i], NULL), RLSHM_E_SCHEMA, "the wrong size");
    FAILS(ask(job, &(request){.op = OP_FIND, .name = "policy", .reply_fields = STRUCT_AT(&fields)}, NULL),
          RLSHM_E_CORRUPT, "too short");
}

static uint64_t awkward(rng *random, uint64_t plausible) {
    const uint64_t values[] = {
        0, 1, 2, 3, plausible, plausible + 1, TICKET_BIT, UINT64_MAX, random_next(random)};
    return values[random_below(random, COUNT_OF(values))];
}

Test(protocol, random_requests_leave_the_supervisor_running) {
    rlshm_node row[] = {{.kind = RLSHM_DICT, .children = 1},
                        {.key = "done", .array = {NULL, RLSHM_BOOL, 1, SHAPE(3)}}};
    _Alignas(8) char spec[MAX_OPTIONS_BYTES], damaged[256];
    size_t size;
    OK(spec_encode_options(
        &(rlshm_table_options){.capacity = 9, .episode_end = (const char *[]){"done", NULL}}, spec, &size));
    tree_encode(TREE(row), NULL, spec + size);
    size += tree_encoded_size(TREE(row));

    uint64_t subject = publish_something(job), accepted = 0;
    hazard_slot *ticket;
    OK(hazard_slot_take(&((client_area *)job->connection.area->base)->hazards, subject, &ticket));
    rng random = {1};
    for (int round = 0; round < 20000; round++) {
        memcpy(damaged, spec, size);
        damaged[random_below(&random, size)] = (char)random_next(&random);
        ticket->value = awkward(&random, subject);
        uint64_t fields[] = {awkward(&random, subject), awkward(&random, 4096), awkward(&random, 128),
                             awkward(&random, 0)};
        request junk = {.op = (uint32_t)random_below(&random, OP_REPLICA + 2),
                        .kind = (uint32_t)awkward(&random, KIND_QUEUE),
                        .subject = awkward(&random, subject),
                        .token = awkward(&random, subject),
                        .name = round % 5 ? "junk" : "\x1b\xff",
                        .fields = {fields, random_below(&random, COUNT_OF(fields) + 1) * sizeof *fields},
                        .payload = damaged,
                        .payload_bytes = round % 8 ? 0 : size};
        if (round % 2)
            junk = (request){.op = OP_OPEN,
                             .kind = KIND_TABLE,
                             .open_flags = OPEN_CREATE,
                             .name = junk.name,
                             .payload = damaged,
                             .payload_bytes = size};
        if (junk.op == OP_DESTROY || junk.op == OP_REMOVE)
            rlshm_job_remove(job, "junk", 10);
        else
            accepted += ask(job, &junk, NULL) == RLSHM_OK;
    }
    cr_assert_gt(accepted, 1000);
    cr_assert_eq(status_number("restarts"), 0);
}
