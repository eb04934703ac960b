/* Opening a handle. This is the only client call that knows every kind. */
#include "base/error.h"
#include "collective/protocol.h"
#include "ipc/job.h"
#include "replay/spec.h"
#include "store/queue/protocol.h"
#include "weights/protocol.h"

static rlshm_result open_resource(rlshm_job *job, const char *name, rlshm_opened *opened, waiter *wait) {
    found_resource found;
    TRY(job_find(job, name, &found, wait));
    double left_s = waiter_left_s(wait);
    switch (found.kind) {
    case KIND_TABLE:
        return rlshm_table_open(job, name, NULL, &opened->table, left_s);
    case KIND_WEIGHTS:
        return rlshm_weights_open(job, name, NULL, &opened->weights, left_s);
    case KIND_SHARED:
        return rlshm_shared_open(job, name, NULL, &opened->shared, left_s);
    case KIND_QUEUE:
        return rlshm_queue_open(job, name, NULL, &opened->queue, left_s);
    case KIND_GROUP:
        return fail(RLSHM_E_SCHEMA, "\"%s\" is a group, which is joined with a rank", name);
    default:
        return fail(RLSHM_E_SCHEMA, "\"%s\" cannot be opened by a handle", name);
    }
}

rlshm_result rlshm_open(const char *handle, bool read_only, rlshm_opened *opened, double timeout_s) {
    address address;
    TRY(handle_parse(handle, &address));
    *opened = (rlshm_opened){0};
    waiter wait = waiter_start(timeout_s);
    AUTO(job_close_at) rlshm_job *job = job_share(&address, read_only);
    if (!job)
        TRY(job_attach(&address, &(rlshm_attach_options){.mode = RLSHM_OPEN, .read_only = read_only}, &wait,
                       &job));
    if (address.name[0])
        TRY(open_resource(job, address.name, opened, &wait));
    opened->job = TAKE(job);
    return RLSHM_OK;
}
