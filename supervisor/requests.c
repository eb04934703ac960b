/* Checks each request, and hands it to its handler. request_serve() calls dispatch(), which sends OP_OPEN and
 * the operations from OP_KIND on to the resource's kind, and the others to `job_handlers`. A client reaches
 * only the resources of its own job. */
#include <fcntl.h>

#include "shm/presence.h"
#include "supervisor/disk_task.h"
#include "supervisor/state_dir.h"

/* A request from its arrival to its reply. */
typedef struct {
    const message *request;
    message *reply;
    server_call call;
    server_reply answer;
} serving;

static rlshm_result fail_unknown(void) {
    return fail(RLSHM_E_SCHEMA, "the request is unknown");
}

/* Checks the request's size and the client's rights, and points the call at the parts of both messages. */
static rlshm_result unpack(serving *self, const message_rule *rule) {
    const message_head *head = &self->request->head;
    ASSERT(rule->request_bytes % 8 == 0 && rule->reply_bytes % 8 == 0 &&
           rule->reply_bytes <= MAX_MESSAGE_STRUCT);
    if (rule->writes && self->call.client->read_only)
        return fail(RLSHM_E_DENIED, "a read-only attachment cannot change anything");
    if (head->data_bytes < rule->request_bytes ||
        head->data_bytes - rule->request_bytes > (rule->has_payload ? MAX_PAYLOAD : 0))
        return fail(RLSHM_E_SCHEMA, "the request has the wrong size");
    const char *data = self->request->body + head->name_bytes;
    self->call.fields = data;
    self->call.payload = data + rule->request_bytes;
    self->call.payload_bytes = head->data_bytes - rule->request_bytes;
    memset(self->reply->body, 0, rule->reply_bytes);
    self->answer.payload = self->reply->body + rule->reply_bytes;
    return RLSHM_OK;
}

/* ---- Requests that a kind answers ---- */

static rlshm_result serve_open(job_record *job, serving *self) {
    const resource_kind *kind = kind_numbered(self->request->head.kind);
    const request_handler *open = kind ? kind_find_handler(kind, OP_OPEN) : NULL;
    server_resource *resource;
    if (!open)
        return fail(RLSHM_E_SCHEMA, "the request names an unknown kind of resource");
    TRY(unpack(self, &open->rule));
    TRY(resource_open_for(job, kind, open, &self->call, &resource));
    self->answer.subject = resource->record->id;
    server_segment *first = resource_segment_at(resource, 0);
    if (!first)
        return RLSHM_OK;
    segment_mark(&first->segment, SEGMENT_LIVE);
    return presence_open(first->segment.fd, PRESENCE_MAPPED, false, self->call.fd);
}

static rlshm_result run_handler(server_resource *resource, const resource_kind *kind, serving *self) {
    const request_handler *handler = kind_find_handler(kind, self->call.op);
    if (!handler)
        return fail_unknown();
    TRY(unpack(self, &handler->rule));
    if (kind->begin_request)
        TRY(kind->begin_request(resource, &self->call));
    TRY(handler->serve(resource, &self->call));
    if (kind->end_request)
        kind->end_request(resource, &self->call);
    return RLSHM_OK;
}

static rlshm_result serve_for_kind(job_record *job, serving *self) {
    const message_head *head = &self->request->head;
    server_resource *resource = head->subject ? resource_by_id(job, head->subject) : NULL;
    if (!head->subject)
        TRY(resource_addressed(job, kind_numbered(head->kind), self->call.name, &resource));
    /* If the intent is set, the request is being served again, and its first run has replaced the
     * resource. */
    if (!resource)
        return self->call.intent[INTENT_BEGUN] ? RLSHM_OK : fail(RESULT_STALE, "the resource is gone");
    const resource_record *record = resource->record;
    const resource_kind *kind = kind_of(record);
    rlshm_result result = run_handler(resource, kind, self);
    if (result != RLSHM_OK && result != RESULT_AGAIN && !kind->fixed_name)
        error_prefix("%s \"%s\"", kind->name, record->name);
    return result;
}

/* ---- Requests that the supervisor answers by itself ---- */

static rlshm_result serve_status(job_record *job, const server_call *call) {
    return report_status(job, call->fd);
}

static rlshm_result serve_checkpoints(job_record *job, const server_call *call) {
    return report_checkpoints(job, call->fd);
}

static rlshm_result serve_load(job_record *job, const server_call *call) {
    if (!call->client->read_only)
        call->reply->payload_bytes = report_resumption(job, call->client, call->reply->payload, ERROR_BYTES);
    return RLSHM_OK;
}

static rlshm_result serve_find(job_record *job, const server_call *call) {
    find_reply *found = call->reply->fields;
    server_resource *resource = resource_by_name(job, call->name);
    if (!resource)
        return fail(RLSHM_E_NOT_FOUND, "job \"%s\" has nothing named \"%s\"", job->name, call->name);
    call->reply->subject = resource->record->id;
    found->kind = resource->record->kind;
    return RLSHM_OK;
}

static rlshm_result serve_map(job_record *job, const server_call *call) {
    const map_request *request = call->fields;
    const server_resource *resource = resource_by_id(job, call->subject);
    const server_segment *found = resource ? resource->segments : NULL;
    while (found && found->record->id != request->segment_id)
        found = found->next;
    if (!found || found->record->is_private || supervisor_gpu_is_lost(&found->record->gpu))
        return fail(RESULT_STALE, "the segment is gone");
    const segment_record *record = found->record;
    if (call->op == OP_MAP_GPU) {
        *call->fd = found->gpu_fd < 0 ? -1 : fcntl(found->gpu_fd, F_DUPFD_CLOEXEC, 0);
        return found->gpu_fd >= 0 && *call->fd < 0 ? fail_errno("cannot share GPU memory") : RLSHM_OK;
    }
    call->reply->payload_bytes = record->gpu.bytes ? sizeof record->gpu : 0;
    memcpy(call->reply->payload, &record->gpu, sizeof record->gpu);
    return presence_open(found->segment.fd, request->as_view ? PRESENCE_VIEWED : PRESENCE_MAPPED,
                         record->read_only, call->fd);
}

/* The resource's journal is deleted first, in case this supervisor dies, and again afterwards, in case the
 * journal was being replaced just then. */
static rlshm_result serve_remove(job_record *job, const server_call *call) {
    const remove_request *request = call->fields;
    server_resource *resource = resource_by_id(job, call->subject);
    if (!resource) /* the request may be running for the second time */
        return RLSHM_OK;
    char name[sizeof resource->record->name];
    memcpy(name, resource->record->name, sizeof name);
    if (!request->force && !call->intent[INTENT_BEGUN])
        TRY(clients_require_no_other_writer(job, call->client, name, "close it there, or pass force=True"));
    call->intent[INTENT_BEGUN] = true;
    state_dir_drop_journals(job->name, name);
    resource_remove(resource);
    state_dir_drop_journals(job->name, name);
    return RLSHM_OK;
}

typedef struct {
    message_rule rule;
    rlshm_result (*serve)(job_record *job, const server_call *call);
    bool needs_contents; /* a job that is only on disk is loaded first */
} job_handler;

static const job_handler job_handlers[OP_KIND] = {
    [OP_STATUS] = {.rule = {OP_STATUS}, .serve = serve_status},
    [OP_FIND] = {.rule = {OP_FIND, .reply_bytes = sizeof(find_reply)},
                 .serve = serve_find,
                 .needs_contents = true},
    [OP_REMOVE] = {.rule = {OP_REMOVE, .request_bytes = sizeof(remove_request), .writes = true},
                   .serve = serve_remove,
                   .needs_contents = true},
    [OP_DESTROY] = {.rule = {OP_DESTROY, .request_bytes = sizeof(remove_request), .writes = true},
                    .serve = deletion_serve_job},
    [OP_MAP] = {.rule = {OP_MAP, .request_bytes = sizeof(map_request)},
                .serve = serve_map,
                .needs_contents = true},
    [OP_MAP_GPU] = {.rule = {OP_MAP_GPU, .request_bytes = sizeof(map_request)},
                    .serve = serve_map,
                    .needs_contents = true},
    [OP_LOAD] = {.rule = {OP_LOAD}, .serve = serve_load, .needs_contents = true},
    [OP_CHECKPOINT] = {.rule = {OP_CHECKPOINT, .request_bytes = sizeof(checkpoint_request), .writes = true},
                       .serve = checkpoint_serve,
                       .needs_contents = true},
    [OP_CHECKPOINTS] = {.rule = {OP_CHECKPOINTS}, .serve = serve_checkpoints},
    [OP_FIND_CHECKPOINT] = {.rule = {OP_FIND_CHECKPOINT, .reply_bytes = sizeof(checkpoint_number)},
                            .serve = deletion_find},
    [OP_DELETE_CHECKPOINT] = {.rule = {OP_DELETE_CHECKPOINT, .request_bytes = sizeof(checkpoint_number),
                                       .writes = true},
                              .serve = deletion_serve_checkpoint},
    [OP_RESTORE] = {.rule = {OP_RESTORE, .request_bytes = sizeof(restore_request), .writes = true},
                    .serve = restore_serve},
};

static rlshm_result dispatch(const client *client, serving *self) {
    job_record *job = catalogue_job(client->record->job_id);
    uint32_t op = self->call.op;
    bool is_for_kind = op == OP_OPEN || op >= OP_KIND;
    const job_handler *handler = is_for_kind ? NULL : &job_handlers[op];
    if (handler && !handler->serve)
        return fail_unknown();
    if (handler)
        TRY(unpack(self, &handler->rule));
    if (op == OP_STATUS && (job || !client->record->job_id))
        return serve_status(job, &self->call);
    if (jobs_are_stopping())
        return fail(RESULT_AGAIN, "the supervisor to stop and start again");
    if (!job && (op == OP_REMOVE || op == OP_DESTROY)) /* a repeat, or the job is gone anyway */
        return RLSHM_OK;
    if (!job)
        return fail(RLSHM_E_NOT_FOUND, "the job was destroyed: attach again to start an empty one");
    if (!handler || handler->needs_contents)
        TRY(job_require_loaded(job, self->call.client));
    if (handler)
        return handler->serve(job, &self->call);
    return op == OP_OPEN ? serve_open(job, self) : serve_for_kind(job, self);
}

static void serving_begin(serving *self, const client_info *client, const message *request, message *reply,
                          int *fd) {
    const message_head *head = &request->head;
    self->request = request;
    self->reply = reply;
    self->answer = (server_reply){.fields = reply->body, .payload = reply->body};
    self->call = (server_call){.client = client,
                               .op = head->op,
                               .open_flags = (open_flags)(head->open_flags & (OPEN_CREATE | OPEN_AWAIT)),
                               .subject = head->subject,
                               .token = head->token,
                               .name = head->name_bytes ? request->body : "",
                               .reply = &self->answer,
                               .fd = fd,
                               .intent = catalogue->serving.intent};
}

static void serving_end(const serving *self) {
    ASSERT(self->answer.payload_bytes <= MAX_PAYLOAD);
    self->reply->head.subject = self->answer.subject;
    self->reply->head.data_bytes =
        (uint32_t)(self->answer.payload + self->answer.payload_bytes - self->reply->body);
}

rlshm_result request_serve(client *client, const message *request, message *reply, int *fd) {
    serving self;
    serving_begin(&self, &client->info, request, reply, fd);
    rlshm_result result = dispatch(client, &self);
    serving_end(&self);
    if (result == RESULT_AGAIN) {
        client->wants_wakeup = true;
        reply->head.wakeup_count = atomic_load(&client->area->wakeup_count);
    }
    return result;
}

rlshm_result request_serve_hello(pid_t pid, const message *request, message *reply, int *fd, client **out) {
    static const message_rule rule = {
        .op = OP_HELLO, .request_bytes = sizeof(hello_request), .reply_bytes = sizeof(hello_reply)};
    if (request->head.op != OP_HELLO || request->head.layout_version != LAYOUT_VERSION)
        return fail(RLSHM_E_SCHEMA,
                    "the supervisor is rlshm " RLSHM_VERSION " and this client is of a version that "
                    "cannot share memory with it: install the same for both");
    serving self;
    serving_begin(&self, NULL, request, reply, fd);
    TRY(unpack(&self, &rule));
    TRY(client_admit(pid, &self.call, out));
    serving_end(&self);
    return RLSHM_OK;
}
