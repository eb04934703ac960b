/* What a client sends cannot crash the supervisor or reach another job. */
#include "ipc/job.h"
#include "replay/spec.h"
#include "shm/codec.h"
#include "shm/random.h"
#include "store/versions.h"
#include "tests/c/support.h"

TestSuite(protocol, .init = supervisor_up, .fini = supervisor_down, .timeout = 100);

/* One exchange, with RESULT_AGAIN as an answer like any other. */
static rlshm_result ask(rlshm_job *asker, const request *request, message_head *answer) {
    AUTO(reply_deinit) reply got = {0};
    rlshm_result result;
    exchange own;
    exchange_init(&own, request, &got);
    while ((result = connection_step(&asker->line, &own)) == RESULT_PENDING)
        continue;
    *answer = got.head;
    return result;
}

static uint64_t publish_something(rlshm_job *into) {
    rlshm_weights *weights;
    message_head found;
    OK(rlshm_weights_open(into, "policy", NULL, &weights, 10));
    OK(rlshm_weights_publish(weights, &(rlshm_tree){&(rlshm_node){.kind = RLSHM_DICT}, 1}, 0, NULL, 10));
    rlshm_weights_close(weights);
    OK(ask(into, &(request){.head.op = OP_FIND, .name = "policy"}, &found));
    return found.subject;
}

Test(protocol, ids_of_another_job_lead_nowhere) {
    AUTO(job_close_at) rlshm_job *other = attach("other");
    uint64_t theirs = publish_something(other), ours = publish_something(job);
    message_head answer;
    /* Their segments have the next ids. */
    OK(ask(other, &(request){.head = {.op = OP_MAP, .subject = theirs, .values = {theirs + 2}}}, &answer));
    for (uint64_t subject = theirs; subject <= ours; subject += ours - theirs)
        cr_assert_eq(
            ask(job, &(request){.head = {.op = OP_MAP, .subject = subject, .values = {theirs + 2}}}, &answer),
            RESULT_STALE);
    cr_assert_eq(ask(job, &(request){.head = {.op = OP_GRANT, .subject = theirs}}, &answer), RESULT_STALE);
    OK(ask(job, &(request){.head = {.op = OP_REMOVE, .subject = theirs}}, &answer));
    OK(ask(other, &(request){.head.op = OP_FIND, .name = "policy"}, &answer));
}

Test(protocol, a_read_only_client_is_refused_by_the_supervisor_too) {
    uint64_t weights = publish_something(job);
    rlshm_opened reader;
    message_head answer;
    OK(rlshm_open(rlshm_job_handle(job), true, &reader, 10));
    const uint32_t writes[] = {OP_REMOVE, OP_DESTROY, OP_GRANT, OP_COMMIT};
    for (size_t i = 0; i < COUNT_OF(writes); i++)
        cr_assert_eq(ask(reader.job, &(request){.head = {.op = writes[i], .subject = weights}}, &answer),
                     RLSHM_E_DENIED);
    rlshm_job_close(reader.job);
}

static uint64_t awkward(generator *random, uint64_t plausible) {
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
    note *ticket;
    OK(ledger_take(&((client_area *)job->line.area->base)->ledger, subject, &ticket));
    generator random = {1};
    for (int round = 0; round < 20000; round++) {
        message_head answer;
        memcpy(damaged, spec, size);
        damaged[random_below(&random, size)] = (char)random_next(&random);
        ticket->value = awkward(&random, subject);
        request junk = {.head = {.op = (uint32_t)random_below(&random, OP_REPLICA + 2),
                                 .subject = awkward(&random, subject),
                                 .values = {awkward(&random, subject), awkward(&random, 4096)},
                                 .payload_bytes = (uint32_t)size},
                        .name = round % 5 ? "thing" : "\x1b\xff",
                        .payload = damaged};
        if (round % 2)
            junk.head = (message_head){
                .op = OP_OPEN, .values = {KIND_TABLE, OPEN_CREATE}, .payload_bytes = (uint32_t)size};
        if (junk.head.op == OP_DESTROY || junk.head.op == OP_REMOVE)
            rlshm_job_remove(job, "thing", 10);
        else
            accepted += ask(job, &junk, &answer) == RLSHM_OK;
    }
    cr_assert_gt(accepted, 1000);
    cr_assert_eq(status_number("restarts"), 0);
}
