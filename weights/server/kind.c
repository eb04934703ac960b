/* The resource kinds of weights and shared trees: granting buffers, and numbering the versions that are
 * committed in them. */
#include "base/error.h"
#include "weights/server/server.h"

/* How many unused buffers are kept. Making a buffer costs many times as much as copying into one. */
#define SPARE_BUFFERS 1

static weights_shared *shared_of(const server_resource *weights) {
    server_segment *control = resource_segment_at(weights, 0);
    return control ? (weights_shared *)control->segment.base : NULL;
}

uint64_t newest_recorded(const server_resource *weights) {
    uint64_t newest = 0;
    for (const server_segment *each = weights->segments; each; each = each->next)
        if (each->record->attributes[ATTRIBUTE_VERSION])
            newest = MAX(newest, newest_of(each->record->attributes[ATTRIBUTE_VERSION], each->record->slot));
    return newest;
}

/* Copies the catalogue's state to the control segment, where clients read it. */
static void update_control_segment(server_resource *weights) {
    weights_shared *shared = shared_of(weights);
    uint64_t ids[MAX_SLOTS] = {0};
    if (!shared)
        return;
    for (const server_segment *each = weights->segments; each; each = each->next)
        ids[each->record->slot] = each->record->id;
    shared->options = options_from_spec(weights->record->spec, weights->record->spec_bytes);
    bool changed = false;
    for (size_t slot = 1; slot < MAX_SLOTS; slot++)
        if (atomic_load(&shared->segment_ids[slot]) != ids[slot]) {
            atomic_store(&shared->segment_ids[slot], ids[slot]);
            atomic_fetch_add(&shared->slot_changes, 1);
            changed = true;
        }
    /* The exchange pairs with pin_newest() in reader.c. */
    uint64_t newest = newest_recorded(weights);
    if (atomic_exchange(&shared->newest, newest) != newest || changed)
        event_signal(&shared->published);
}

/* The memory that a publisher needs. `gpu.bytes` is 0 for weights on the host. */
typedef struct {
    uint64_t host_bytes;
    gpu_handle gpu;
} needed_memory;

static bool suits(const server_segment *buffer, const needed_memory *need) {
    return size_suits(buffer->segment.bytes, need->host_bytes,
                      need->host_bytes < HUGE_PAGE ? 4 * KIB : HUGE_PAGE) &&
           size_suits(buffer->record->gpu.bytes, need->gpu.bytes, HUGE_PAGE);
}

/* A tainted buffer is never reused: the GPU of a writer that died or gave up may still be writing it. */
static bool is_tainted(const server_resource *weights, const server_segment *buffer) {
    const segment_record *record = buffer->record;
    if (is_replica(weights, buffer))
        return record->attributes[ATTRIBUTE_TAINTED];
    uint64_t ticket = record->attributes[ATTRIBUTE_TICKET];
    return ticket && (record->gpu.bytes || ticket & TICKET_BY_GPU) && !record->attributes[ATTRIBUTE_VERSION];
}

/* Retires all but `keep` of the unused buffers. Those kept must suit `need`, unless `need` is NULL. Returns a
 * buffer that was kept, or NULL. Untainted replicas are left to replicas.c. */
static server_segment *retire_unused_buffers(server_resource *weights, buffer_usage *usage,
                                             const needed_memory *need, int keep) {
    server_segment *kept = NULL;
    for (size_t slot = 1; slot < MAX_SLOTS; slot++) {
        server_segment *buffer = usage->buffers[slot];
        if (!buffer || usage->busy[slot] || (is_replica(weights, buffer) && !is_tainted(weights, buffer)))
            continue;
        if (!is_tainted(weights, buffer) && (!need || suits(buffer, need)) && keep-- > 0)
            kept = kept ? kept : buffer;
        else
            resource_retire_segment(weights, TAKE(usage->buffers[slot]));
    }
    return kept;
}

/* Retires buffers whose legacy GPU memory is lost. If that loses the newest version, its number moves to the
 * control segment's record, so that the next version is still higher. */
static void drop_lost(server_resource *weights) {
    for (server_segment *each = weights->segments, *next; each; each = next) {
        next = each->next;
        if (!supervisor_gpu_is_lost(&each->record->gpu))
            continue;
        if (newest_slot(newest_recorded(weights)) == each->record->slot)
            atomic_store(&resource_segment_at(weights, 0)->record->attributes[ATTRIBUTE_VERSION],
                         each->record->attributes[ATTRIBUTE_VERSION]);
        resource_retire_segment(weights, each);
    }
}

static void refresh(server_resource *weights) {
    drop_lost(weights);
    update_control_segment(weights);
}

static rlshm_result check_version(const server_resource *weights, uint64_t wanted) {
    uint64_t newest = newest_version(newest_recorded(weights));
    if (wanted && (wanted <= newest || wanted >= TICKET_BIT / MAX_SLOTS / 2))
        return fail(RLSHM_E_SCHEMA,
                    "version=%" PRIu64 " must be above the newest, %" PRIu64 ", and below 2^54", wanted,
                    newest);
    return RLSHM_OK;
}

/* Many clients may offer a shared tree's first values at once. The others wait while one writes them, but
 * only until ATTRIBUTE_FILLED_BY_NS, in case that one is slow. */
static rlshm_result await_filler(const server_resource *shared, const buffer_usage *usage) {
    const segment_record *control = resource_segment_at(shared, 0)->record;
    if (shared->record->kind != KIND_SHARED || !usage->is_being_filled ||
        (uint64_t)clock_ns() > control->attributes[ATTRIBUTE_FILLED_BY_NS])
        return RLSHM_OK;
    clients_wake_soon();
    return fail(RESULT_AGAIN, "the first values of \"%s\"", shared->record->name);
}

static rlshm_result grant(server_resource *weights, const client_info *client,
                          const weights_grant_request *request, server_segment **out) {
    buffer_usage usage;
    uint64_t ticket = request->ticket, bytes = request->bytes, head_bytes = request->head_bytes;
    if (head_bytes <= OBJECT_OFFSET || head_bytes > bytes || bytes > (uint64_t)1 << 60 ||
        request->scratch_bytes > GIB)
        return fail(RLSHM_E_SCHEMA, "a version cannot have %" PRIu64 " bytes", bytes);
    TRY(check_version(weights, request->version));
    find_busy_buffers(weights, &usage);
    TRY(await_filler(weights, &usage));
    const weights_options *options = gpu_options_of(weights);
    needed_memory need = {.host_bytes = (options ? head_bytes : bytes) + request->scratch_bytes};
    if (options)
        need.gpu = (gpu_handle){.uuid = options->gpu, .bytes = bytes, .is_legacy = options->legacy_ipc};
    *out = retire_unused_buffers(weights, &usage, &need, 1 + SPARE_BUFFERS);
    if (!*out)
        TRY(add_buffer(weights, client, &usage, need.host_bytes, &need.gpu, out));
    segment_record *record = (*out)->record;
    /* The ticket is cleared first and stored last, so a grant that a crash cuts short matches no ticket. */
    atomic_store(&record->attributes[ATTRIBUTE_TICKET], 0);
    atomic_store(&record->attributes[ATTRIBUTE_VERSION], 0);
    atomic_store(&record->attributes[ATTRIBUTE_BYTES], bytes);
    atomic_store(&record->attributes[ATTRIBUTE_CLIENT], client->id);
    atomic_store(&record->attributes[ATTRIBUTE_TICKET], ticket);
    resource_segment_at(weights, 0)->record->attributes[ATTRIBUTE_FILLED_BY_NS] =
        (uint64_t)clock_ns() + SECOND_NS + 4 * bytes;
    fault_point("supervisor.granted");
    return RLSHM_OK;
}

static rlshm_result check_ticket(const server_resource *weights, const client_info *client, uint64_t ticket) {
    if (!(ticket & TICKET_BIT) || !hazard_table_has(client->hazards, weights->record->id, ticket))
        return fail(RESULT_STALE, "the publisher has given up");
    return RLSHM_OK;
}

static rlshm_result find_or_grant(server_resource *weights, const server_call *call) {
    const weights_grant_request *request = call->fields;
    weights_buffer_reply *granted = call->reply->fields;
    TRY(check_ticket(weights, call->client, request->ticket));
    server_segment *buffer = granted_to(weights, call->client, request->ticket);
    if (!buffer)
        TRY(grant(weights, call->client, request, &buffer));
    *granted = (weights_buffer_reply){.slot = buffer->record->slot, .segment_id = buffer->record->id};
    return RLSHM_OK;
}

static rlshm_result commit(server_resource *weights, const server_call *call) {
    const weights_commit_request *request = call->fields;
    weights_commit_reply *committed = call->reply->fields;
    TRY(check_ticket(weights, call->client, request->ticket));
    server_segment *buffer = granted_to(weights, call->client, request->ticket);
    if (!buffer)
        return fail(RESULT_STALE, "the buffer is gone");
    if (buffer->record->attributes[ATTRIBUTE_VERSION] == 0) {
        TRY(check_version(weights, request->version));
        buffer->record->attributes[ATTRIBUTE_DIGEST] = request->digest;
        atomic_store(&buffer->record->attributes[ATTRIBUTE_VERSION],
                     request->version ? request->version : newest_version(newest_recorded(weights)) + 1);
    }
    fault_point("supervisor.committed");
    committed->version = buffer->record->attributes[ATTRIBUTE_VERSION];
    return RLSHM_OK;
}

/* Serves a request that may add or retire buffers. Readers are shown the change even if the request fails. */
static rlshm_result serve_change(server_resource *weights, const server_call *call,
                                 rlshm_result (*change)(server_resource *weights, const server_call *call)) {
    if (!shared_of(weights))
        return fail(RLSHM_E_DENIED, "this attachment cannot publish");
    drop_lost(weights);
    rlshm_result result = change(weights, call);
    update_control_segment(weights);
    return result;
}

static rlshm_result serve_grant(server_resource *weights, const server_call *call) {
    return serve_change(weights, call, find_or_grant);
}

static rlshm_result serve_commit(server_resource *weights, const server_call *call) {
    TRY(serve_change(weights, call, commit));
    prepare_second_buffer(weights);
    return RLSHM_OK;
}

static rlshm_result serve_replica(server_resource *weights, const server_call *call) {
    return serve_change(weights, call, replica_serve);
}

static const segment_record *find_buffer(const server_resource *weights, uint64_t segment_id) {
    for (const server_segment *each = weights->segments; each; each = each->next)
        if (each->record->id == segment_id)
            return each->record;
    return NULL;
}

static rlshm_result serve_join(server_resource *weights, const server_call *call) {
    const weights_join_request *request = call->fields;
    const segment_record *buffer = find_buffer(weights, request->segment_id);
    if (!buffer || buffer->attributes[ATTRIBUTE_TICKET] != request->ticket ||
        buffer->attributes[ATTRIBUTE_VERSION])
        return fail(RESULT_STALE, "the buffer is gone");
    return RLSHM_OK;
}

static rlshm_result serve_digest(server_resource *weights, const server_call *call) {
    const weights_digest_request *request = call->fields;
    weights_digest_reply *answer = call->reply->fields;
    const segment_record *buffer = find_buffer(weights, request->segment_id);
    if (!buffer)
        return fail(RESULT_STALE, "the buffer is gone");
    answer->digest = buffer->attributes[ATTRIBUTE_DIGEST];
    return RLSHM_OK;
}

/* Sets or checks the GPU of the weights. Opening them without a GPU, as a reader may do first, does not fix
 * them on the host. */
static rlshm_result choose_gpu(server_resource *weights, const server_call *call) {
    weights_options wanted = ((const shared_options *)call->fields)->placement;
    if (gpu_uuid_equal(&wanted.gpu, &(gpu_uuid){0}))
        return RLSHM_OK;
    const weights_options *chosen = gpu_options_of(weights);
    bool has_buffers = weights->growing || (weights->segments && weights->segments->next);
    if (!chosen && !has_buffers && !call->client->read_only) {
        memcpy(weights->record->spec, &wanted, sizeof wanted);
        atomic_store(&weights->record->spec_bytes, sizeof wanted);
    } else if (!chosen || !gpu_uuid_equal(&chosen->gpu, &wanted.gpu) ||
               (wanted.legacy_ipc && !chosen->legacy_ipc)) {
        return fail(
            RLSHM_E_SCHEMA,
            "they are kept %s: open them without options, which works from any device, or remove them first",
            chosen ? "on another GPU, or with another kind of IPC" : "in host memory");
    }
    return RLSHM_OK;
}

/* The name of an option that the client gave and that the shared tree does not have, or NULL. */
static const char *first_difference(const shared_options *wanted, const shared_options *own, bool creates) {
    if ((creates || wanted->count) && wanted->count != own->count)
        return "count";
    if (wanted->backing && (wanted->backing == BACKING_FILE) != (own->backing == BACKING_FILE))
        return "backing";
    if (!gpu_uuid_equal(&wanted->placement.gpu, &(gpu_uuid){0}) &&
        !gpu_uuid_equal(&wanted->placement.gpu, &own->placement.gpu))
        return "device";
    return NULL;
}

/* Sets a shared tree's options while it has no buffer, and afterwards checks them. */
static rlshm_result choose_layout(server_resource *shared, const server_call *call) {
    shared_options wanted = *(const shared_options *)call->fields,
                   own = options_from_spec(shared->record->spec, shared->record->spec_bytes);
    bool creates = call->open_flags & OPEN_CREATE && !call->client->read_only;
    if (creates && !shared->growing && !(shared->segments && shared->segments->next)) {
        memcpy(shared->record->spec, &wanted, sizeof wanted);
        atomic_store(&shared->record->spec_bytes, sizeof wanted);
        return RLSHM_OK;
    }
    const char *option = first_difference(&wanted, &own, creates);
    return option ? fail(RLSHM_E_SCHEMA,
                         "it exists with another %s=: open it without options, or remove it first", option)
                  : RLSHM_OK;
}

static rlshm_result serve_open(server_resource *weights, const server_call *call) {
    if (weights->record->kind == KIND_SHARED)
        TRY(choose_layout(weights, call));
    else
        TRY(choose_gpu(weights, call));
    segment_spec control = control_segment_spec(sizeof(weights_shared));
    if (!weights->segments)
        TRY(resource_grow(weights, call->client, 0, &control,
                          "remove something, or start the supervisor with more --memory"));
    refresh(weights);
    return RLSHM_OK;
}

static bool has_publisher(const server_resource *weights) {
    const client_info *client;
    for (size_t cursor = 0; shared_of(weights) && (client = resource_next_client(weights, &cursor));)
        if (atomic_load(&shared_of(weights)->published_by[client->slot]))
            return true;
    return false;
}

static void weights_tidy(server_resource *weights) {
    buffer_usage usage;
    drop_lost(weights);
    if (!has_publisher(weights))
        drop_prepared_buffer(weights);
    find_busy_buffers(weights, &usage);
    retire_unused_buffers(weights, &usage, NULL,
                          weights->record->kind == KIND_SHARED && newest_recorded(weights) ? 0
                                                                                           : SPARE_BUFFERS);
    update_control_segment(weights);
}

static rlshm_result serve_release(server_resource *weights, const server_call *call) {
    TRY(kept_serve_release(weights, call));
    weights_tidy(weights);
    return RLSHM_OK;
}

static yield_result weights_yield(server_resource *weights) {
    if (!drop_prepared_buffer(weights))
        return prepared_bytes(weights) ? YIELDS_SOON : YIELDED_NOTHING;
    update_control_segment(weights);
    return YIELDED;
}

/* The dead client's pins and grants have ended already, since resource_next_client() now skips it. */
static uint64_t weights_reap(server_resource *weights, const client_info *client) {
    uint64_t released = 0;
    if (!shared_of(weights))
        return 0;
    atomic_store(&shared_of(weights)->adopted_by[client->slot], 0);
    atomic_store(&shared_of(weights)->loaded_by[client->slot], 0);
    atomic_store(&shared_of(weights)->published_by[client->slot], 0);
    for (size_t at = 0; hazard_table_next(client->hazards, weights->record->id, &at);)
        released++;
    weights_tidy(weights);
    return released;
}

static void shared_describe(server_resource *shared, json_t *into) {
    shared_options options = options_from_spec(shared->record->spec, shared->record->spec_bytes);
    json_object_update_new(into,
                           json_pack("{sI ss ss?}", "count", (json_int_t)(options.count & INT64_MAX),
                                     "backing", backing_name(buffer_spec(&options, 0).backing), "gpu",
                                     gpu_options_of(shared) ? GPU_UUID_TEXT(&options.placement.gpu) : NULL));
}

static void weights_describe(server_resource *weights, json_t *into) {
    json_t *readers = json_array();
    const weights_shared *shared = shared_of(weights);
    const client_info *client;
    uint64_t newest = newest_version(newest_recorded(weights)), oldest = newest;
    for (size_t cursor = 0; shared && (client = resource_next_client(weights, &cursor));) {
        uint64_t version = atomic_load(&shared->adopted_by[client->slot]) & INT64_MAX;
        oldest = version ? MIN(oldest, version) : oldest;
        if (version)
            json_array_append_new(readers,
                                  json_pack("{si sI}", "pid", client->pid, "version", (json_int_t)version));
    }
    int buffers = 0, replicas = 0;
    for (const server_segment *each = weights->segments; each; each = each->next) {
        if (each->record->slot == 0)
            continue;
        if (is_replica(weights, each))
            replicas++;
        else
            buffers++;
    }
    json_object_update_new(
        into, json_pack("{si ss? sI sI si so so}", "replicas", replicas, "gpu",
                        gpu_options_of(weights) ? GPU_UUID_TEXT(&gpu_options_of(weights)->gpu) : NULL,
                        "version", (json_int_t)newest, "largest_lag", (json_int_t)(newest - oldest),
                        "buffers", buffers, "readers", readers, "kept", kept_describe(weights)));
}

static const request_handler handlers[] = {
    {{OP_OPEN, sizeof(shared_options)}, serve_open},
    {{OP_GRANT, sizeof(weights_grant_request), sizeof(weights_buffer_reply), .writes = true}, serve_grant},
    {{OP_COMMIT, sizeof(weights_commit_request), sizeof(weights_commit_reply), .writes = true}, serve_commit},
    {{OP_JOIN, sizeof(weights_join_request)}, serve_join},
    {{OP_DIGEST, sizeof(weights_digest_request), sizeof(weights_digest_reply)}, serve_digest},
    {{OP_REPLICA, sizeof(weights_replica_request), sizeof(weights_buffer_reply)}, serve_replica},
    {{OP_FIND_VERSION, sizeof(weights_name_request), sizeof(weights_find_reply)}, kept_serve_find},
    {{OP_KEEP, sizeof(weights_name_request), sizeof(weights_commit_reply), .writes = true}, kept_serve_keep},
    {{OP_STOP_KEEPING, sizeof(weights_name_request), .writes = true}, serve_release},
    {{OP_LIST_KEPT}, kept_serve_list},
    {{0}}};

#define OPERATIONS_OF_BOTH_KINDS                                                                             \
    .handlers = handlers, .reap = weights_reap, .tidy = weights_tidy, .recover = refresh,                    \
    .close = replicas_close, .snapshot = weights_snapshot, .load = weights_load

const resource_kind weights_kind = {.number = KIND_WEIGHTS,
                                    .name = WEIGHTS_KIND_NAME,
                                    .amount_key = "version",
                                    .describe = weights_describe,
                                    .yieldable = prepared_bytes,
                                    .yield = weights_yield,
                                    OPERATIONS_OF_BOTH_KINDS};

const resource_kind shared_tree_kind = {
    .number = KIND_SHARED, .name = SHARED_KIND_NAME, .describe = shared_describe, OPERATIONS_OF_BOTH_KINDS};
