/* The public calls that attach to a job, report its status, and remove a resource or the whole job. */
#include "base/options.h"
#include "base/random.h"
#include "config/config.h"
#include "gpu/leftovers.h"
#include "ipc/resource.h"

static rlshm_result destroy(rlshm_job *job, bool force, waiter *wait) {
    TRY(job_require_writable(job));
    remove_request removal = {.force = force};
    request ask = {.op = OP_DESTROY, .token = random_entropy(), .fields = STRUCT_AT(&removal)};
    TRY(job_call_with_ticket(job, &ask, NULL, wait));
    resources_unmap_retired(job);
    leftovers_release_quietly();
    return RLSHM_OK;
}

/* For RLSHM_REPLACE. The old job is not loaded, since it may be large or damaged. */
static rlshm_result destroy_by_name(const address *address, bool force, waiter *wait) {
    AUTO(job_close_at) rlshm_job *old = NULL;
    rlshm_result result =
        job_attach(address, &(rlshm_attach_options){.mode = RLSHM_OPEN, .defer_load = true}, wait, &old);
    if (result != RLSHM_OK)
        return result == RLSHM_E_NOT_FOUND ? RLSHM_OK : result;
    TRY(destroy(old, force, wait));
    *wait = waiter_committed(); /* the old job is gone, so the attachment must not time out half done */
    return RLSHM_OK;
}

static rlshm_result check_options(const rlshm_attach_options *options) {
    bool creates = options->mode == RLSHM_NEW || options->mode == RLSHM_REPLACE;
    if ((unsigned)options->mode > RLSHM_REPLACE || (options->read_only && creates))
        return fail(RLSHM_E_SCHEMA, "the mode is unknown, or asks a read-only attachment to create a job");
    if (options->force && options->mode != RLSHM_REPLACE)
        return fail(RLSHM_E_SCHEMA, "force= means nothing without mode=\"replace\"");
    return RLSHM_OK;
}

rlshm_result rlshm_attach(const char *name, const rlshm_attach_options *options, rlshm_job **job,
                          double timeout_s) {
    rlshm_attach_options chosen;
    TRY(OPTIONS_READ(&chosen, options));
    AUTO(config_deinit) encoded_config config = {0};
    address address = {0};
    TRY(job_name_check(name));
    TRY(check_options(&chosen));
    if (chosen.config)
        TRY(config_encode(chosen.config, &config));
    TRY(socket_locate(chosen.socket, address.socket, NULL));
    snprintf(address.job, sizeof address.job, "%s", name);
    waiter wait = waiter_start(timeout_s);
    if (chosen.mode == RLSHM_REPLACE) {
        TRY(destroy_by_name(&address, chosen.force, &wait));
        chosen.mode = RLSHM_OPEN_OR_CREATE;
    }
    AUTO(job_close_at) rlshm_job *made = NULL;
    TRY(job_attach(&address, &chosen, &wait, &made));
    if (chosen.config)
        TRY(config_agree(made, &config, &wait));
    *job = TAKE(made);
    return RLSHM_OK;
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

/* Removes by id, so that a request that is served twice cannot remove a newer resource of that name. */
static rlshm_result remove_resource(rlshm_job *job, const char *name, bool force, double timeout_s) {
    TRY(job_require_writable(job));
    TRY(resource_name_check("resource", name));
    waiter wait = waiter_start(timeout_s);
    found_resource found;
    TRY(job_find(job, name, &found, &wait));
    remove_request removal = {.force = force};
    request ask = {.op = OP_REMOVE, .subject = found.id, .fields = STRUCT_AT(&removal)};
    TRY(job_call(job, &ask, NULL, &wait));
    resources_unmap_retired(job);
    leftovers_release_quietly();
    return RLSHM_OK;
}

rlshm_result rlshm_job_remove(rlshm_job *job, const char *name, double timeout_s) {
    return remove_resource(job, name, false, timeout_s);
}

rlshm_result rlshm_job_force_remove(rlshm_job *job, const char *name, double timeout_s) {
    return remove_resource(job, name, true, timeout_s);
}

rlshm_result rlshm_job_destroy(rlshm_job *job, double timeout_s) {
    waiter wait = waiter_start(timeout_s);
    return destroy(job, false, &wait);
}

rlshm_result rlshm_job_force_destroy(rlshm_job *job, double timeout_s) {
    waiter wait = waiter_start(timeout_s);
    return destroy(job, true, &wait);
}
