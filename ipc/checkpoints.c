/* The public calls on a job's checkpoints. */
#include "base/options.h"
#include "base/random.h"
#include "base/text.h"
#include "gpu/leftovers.h"
#include "ipc/resource.h"

static rlshm_result check_name(const char *name) {
    return name_check("checkpoint", name, "");
}

static rlshm_result request_checkpoint(rlshm_job *job, const rlshm_checkpoint_options *options,
                                       uint64_t token, checkpoint_phase phase, char *name, double timeout_s) {
    rlshm_checkpoint_options chosen;
    TRY(OPTIONS_READ(&chosen, options));
    TRY(job_require_writable(job));
    if (chosen.name)
        TRY(check_name(chosen.name));
    waiter wait = waiter_start(timeout_s);
    AUTO(reply_deinit) reply answer = {0};
    checkpoint_request wanted = {.phase = phase, .full = chosen.full};
    request ask = {.op = OP_CHECKPOINT,
                   .token = token,
                   .fields = STRUCT_AT(&wanted),
                   .name = chosen.name,
                   .is_query = phase == CHECKPOINT_RESULT};
    if (ask.is_query)
        TRY(job_call(job, &ask, &answer, &wait));
    else
        TRY(job_call_with_ticket(job, &ask, &answer, &wait));
    if (name)
        snprintf(name, RLSHM_MAX_NAME + 1, "%.*s", (int)answer.payload_bytes,
                 answer.payload ? answer.payload : "");
    return RLSHM_OK;
}

rlshm_result rlshm_job_checkpoint(rlshm_job *job, const rlshm_checkpoint_options *options,
                                  char name[RLSHM_MAX_NAME + 1], double timeout_s) {
    return request_checkpoint(job, options, random_entropy(), CHECKPOINT_WHOLE, name, timeout_s);
}

rlshm_result rlshm_job_checkpoint_begin(rlshm_job *job, const rlshm_checkpoint_options *options,
                                        uint64_t *ticket, double timeout_s) {
    *ticket = random_entropy();
    return request_checkpoint(job, options, *ticket, CHECKPOINT_BEGIN, NULL, timeout_s);
}

rlshm_result rlshm_job_checkpoint_result(rlshm_job *job, uint64_t ticket, char name[RLSHM_MAX_NAME + 1],
                                         double timeout_s) {
    return request_checkpoint(job, NULL, ticket, CHECKPOINT_RESULT, name, timeout_s);
}

rlshm_result rlshm_job_checkpoints(rlshm_job *job, char **json, double timeout_s) {
    waiter wait = waiter_start(timeout_s);
    return job_fetch_json(job, OP_CHECKPOINTS, json, &wait);
}

/* Deletes by number, so that a request that is served twice cannot delete a newer checkpoint of the same
 * name. */
rlshm_result rlshm_job_delete_checkpoint(rlshm_job *job, const char *name, double timeout_s) {
    TRY(job_require_writable(job));
    TRY(check_name(name));
    waiter wait = waiter_start(timeout_s);
    checkpoint_number found;
    request find = {
        .op = OP_FIND_CHECKPOINT, .name = name, .reply_fields = STRUCT_AT(&found), .is_query = true};
    TRY(job_call(job, &find, NULL, &wait));
    request delete = {
        .op = OP_DELETE_CHECKPOINT, .token = random_entropy(), .name = name, .fields = STRUCT_AT(&found)};
    return job_call_with_ticket(job, &delete, NULL, &wait);
}

static rlshm_result request_restore(rlshm_job *job, const char *name, bool salvages, reply *out,
                                    double timeout_s) {
    TRY(job_require_writable(job));
    if (name)
        TRY(check_name(name));
    waiter wait = waiter_start(timeout_s);
    restore_request wanted = {.salvages = salvages};
    request ask = {.op = OP_RESTORE, .token = random_entropy(), .name = name, .fields = STRUCT_AT(&wanted)};
    TRY(job_call_with_ticket(job, &ask, out, &wait));
    resources_unmap_retired(job);
    leftovers_release_quietly();
    return RLSHM_OK;
}

rlshm_result rlshm_job_restore(rlshm_job *job, const char *name, double timeout_s) {
    return request_restore(job, name, false, NULL, timeout_s);
}

rlshm_result rlshm_job_salvage(rlshm_job *job, const char *name, char **json, double timeout_s) {
    AUTO(reply_deinit) reply answer = {0};
    TRY(request_restore(job, name, true, &answer, timeout_s));
    *json = answer.payload ? strndup(answer.payload, answer.payload_bytes) : strdup("[]");
    return *json ? RLSHM_OK : fail_memory();
}
