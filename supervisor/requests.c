/* What each request means. A client reaches only the things of the job that it is attached to. */
#include <fcntl.h>

#include "shm/presence.h"
#include "supervisor/errand.h"
#include "supervisor/state_dir.h"

static rlshm_result open_thing(job_record *job, const char *name, const owner_call *call) {
    owned_thing *thing;
    TRY(thing_open_for(job, name, call, &thing));
    call->reply->head.subject = thing->record->id;
    owned_segment *first = owned_segment_at(thing, 0);
    if (!first)
        return RLSHM_OK;
    segment_mark(&first->segment, SEGMENT_LIVE);
    return presence_lend(first->segment.fd, PRESENCE_MAPPED, false, call->fd);
}

static rlshm_result find_thing(const job_record *job, const char *name, message *reply) {
    owned_thing *thing = thing_by_name(job, name);
    if (!thing)
        return fail(RLSHM_E_NOT_FOUND, "job \"%s\" has nothing named \"%s\"", job->name, name);
    reply->head.subject = thing->record->id;
    reply->head.values[0] = thing->record->kind;
    return RLSHM_OK;
}

static rlshm_result map_segment(const owned_thing *thing, const owner_call *call) {
    const owned_segment *found = thing->segments;
    while (found && found->record->id != call->head->values[0])
        found = found->next;
    if (!found || found->record->is_private || owned_gpu_is_lost(&found->record->gpu))
        return fail(RESULT_STALE, "the segment is gone");
    const segment_record *record = found->record;
    if (call->head->op == OP_MAP_GPU) {
        *call->fd = found->gpu_fd < 0 ? -1 : fcntl(found->gpu_fd, F_DUPFD_CLOEXEC, 0);
        return found->gpu_fd >= 0 && *call->fd < 0 ? fail_errno("cannot share GPU memory") : RLSHM_OK;
    }
    call->reply->head.payload_bytes = record->gpu.bytes ? sizeof record->gpu : 0;
    memcpy(call->reply->body, &record->gpu, sizeof record->gpu);
    return presence_lend(found->segment.fd, call->head->values[1] ? PRESENCE_VIEWED : PRESENCE_MAPPED,
                         record->read_only, call->fd);
}

static rlshm_result serve_subject(owned_thing *thing, const owner_call *call) {
    if (!thing)
        return fail(RESULT_STALE, "the thing is gone");
    if (call->head->op == OP_MAP || call->head->op == OP_MAP_GPU)
        return map_segment(thing, call);
    const thing_record *record = thing->record;
    if (call->head->op < OP_KIND || !owners[record->kind]->request)
        return fail(RLSHM_E_SCHEMA, "the request is unknown");
    rlshm_result result = owners[record->kind]->request(thing, call);
    if (result != RLSHM_OK && result != RESULT_AGAIN && record->kind != KIND_STORE)
        error_prefix("%s \"%s\"", thing_kind_name(record->kind), record->name);
    return result;
}

/* Its journal goes first, in case of a death, and again in case it was being replaced just then. */
static rlshm_result remove_for_good(const job_record *job, owned_thing *thing, const owner_call *call) {
    char name[sizeof thing->record->name];
    memcpy(name, thing->record->name, sizeof name);
    if (!call->head->values[0] && !call->intent[0])
        TRY(clients_require_no_other_writer(job, call->client, name, "close it there, or pass force=True"));
    call->intent[0] = true;
    state_dir_drop_journals(job->name, name);
    thing_remove(thing);
    state_dir_drop_journals(job->name, name);
    return RLSHM_OK;
}

static rlshm_result renew(const job_record *job, owned_thing *thing, const owner_call *call) {
    if (!thing)
        return call->intent[0] ? RLSHM_OK : fail(RESULT_STALE, "the thing is gone");
    call->intent[0] = true;
    return thing_renew(job, thing);
}

static rlshm_result serve_contents(job_record *job, const char *name, const owner_call *call) {
    TRY(job_require_loaded(job, call->client));
    owned_thing *subject = call->head->subject ? thing_by_id(job, call->head->subject) : NULL;
    switch (call->head->op) {
    case OP_LOAD:
        if (call->head->values[0])
            call->reply->head.payload_bytes =
                (uint32_t)report_resumption(job, call->client, call->reply->body, ERROR_BYTES);
        return RLSHM_OK;
    case OP_CONFIG:
        return config_serve(job, call);
    case OP_OPEN:
        return open_thing(job, name, call);
    case OP_FIND:
        return find_thing(job, name, call->reply);
    case OP_CHECKPOINT:
        return checkpoint_serve(job, name, call);
    case OP_REMOVE:
        return subject ? remove_for_good(job, subject, call) : RLSHM_OK; /* it may be served twice */
    case OP_RENEW:
        return renew(job, subject, call);
    default:
        if (!call->head->subject && call->head->op >= OP_KIND)
            TRY(thing_addressed(job, call->head->values[3], name, &subject));
        return serve_subject(subject, call);
    }
}

static rlshm_result dispatch(const client *client, const char *name, const owner_call *call) {
    job_record *job = catalogue_job(client->record->job_id);
    uint32_t op = call->head->op;
    bool writes = op == OP_REMOVE || op == OP_RENEW || op == OP_DESTROY || op == OP_CHECKPOINT ||
                  op == OP_DELETE_CHECKPOINT || op == OP_RESTORE;
    if (writes && call->client->read_only)
        return fail(RLSHM_E_DENIED, "a read-only attachment cannot change anything");
    if (op == OP_STATUS && (job || !client->record->job_id))
        return report_status(job, call->fd);
    if (jobs_are_stopping())
        return fail(RESULT_AGAIN, "the supervisor to stop and start again");
    if (!job) /* a removal may be a repeat */
        return op == OP_REMOVE || op == OP_DESTROY
                   ? RLSHM_OK
                   : fail(RLSHM_E_NOT_FOUND, "the job was destroyed: attach again to start an empty one");
    switch (op) {
    case OP_CHECKPOINTS:
        return report_checkpoints(job, call->fd);
    case OP_FIND_CHECKPOINT:
        return deletion_find(job, name, call);
    case OP_DELETE_CHECKPOINT:
    case OP_DESTROY:
        return deletion_serve(job, name, call);
    case OP_RESTORE:
        return restore_serve(job, name, call);
    default:
        return serve_contents(job, name, call);
    }
}

rlshm_result request_serve(client *client, const message *request, message *reply, int *fd) {
    owner_call call = {
        &client->holder,     &request->head, request->body + request->head.name_bytes, reply, fd,
        book->serving.intent};
    rlshm_result result = dispatch(client, request->head.name_bytes ? request->body : "", &call);
    if (result == RESULT_AGAIN) {
        client->wants_news = true;
        reply->head.values[0] = atomic_load(&client->area->news_count);
    }
    return result;
}
