/* The public calls on jobs and supervisors. */
#include "ipc/thing.h"
#include "shm/random.h"

rlshm_result rlshm_attach(const char *name, const rlshm_attach_options *options, rlshm_job **job,
                          double timeout_s) {
    rlshm_attach_options chosen = options ? *options : (rlshm_attach_options){0};
    address address = {0};
    TRY(job_name_check(name));
    if ((unsigned)chosen.mode > RLSHM_OPEN || (chosen.read_only && chosen.mode == RLSHM_NEW))
        return fail(RLSHM_E_SCHEMA, "the mode is unknown, or asks a read-only attachment to create a job");
    TRY(socket_locate(chosen.socket, address.socket, NULL));
    snprintf(address.job, sizeof address.job, "%s", name);
    waiter wait = waiter_start(timeout_s);
    return job_attach(&address, &chosen, &wait, job);
}

const char *rlshm_job_name(const rlshm_job *job) {
    return job->line.address.job;
}

const char *rlshm_job_handle(const rlshm_job *job) {
    return job->handle;
}

bool rlshm_job_resumed(const rlshm_job *job) {
    return job->line.job_existed;
}

rlshm_result rlshm_job_status(rlshm_job *job, char **json, double timeout_s) {
    waiter wait = waiter_start(timeout_s);
    return job_fetch_json(job, OP_STATUS, json, &wait);
}

rlshm_result rlshm_status(const char *socket, char **json, double timeout_s) {
    address address = {0};
    TRY(socket_locate(socket, address.socket, NULL));
    waiter wait = waiter_start(timeout_s);
    AUTO(job_close_at) rlshm_job *observer = NULL;
    TRY(job_attach(&address, &(rlshm_attach_options){.read_only = true}, &wait, &observer));
    return job_fetch_json(observer, OP_STATUS, json, &wait);
}

/* Removal goes by id, so that a repeated request cannot remove a newer thing of the same name. */
rlshm_result rlshm_job_remove(rlshm_job *job, const char *name, double timeout_s) {
    TRY(job_require_writable(job));
    TRY(thing_name_check(thing_kind_name(KIND_ANY), name));
    waiter wait = waiter_start(timeout_s);
    AUTO(reply_deinit) reply found = {0};
    TRY(job_call(job, &(request){.head.op = OP_FIND, .name = name}, &found, &wait));
    TRY(job_call(job, &(request){.head = {.op = OP_REMOVE, .subject = found.head.subject}}, NULL, &wait));
    things_shed(job);
    return RLSHM_OK;
}

rlshm_result rlshm_job_destroy(rlshm_job *job, double timeout_s) {
    TRY(job_require_writable(job));
    waiter wait = waiter_start(timeout_s);
    TRY(job_call(job, &(request){.head = {.op = OP_DESTROY, .values = {random_entropy()}}}, NULL, &wait));
    things_shed(job);
    return RLSHM_OK;
}
