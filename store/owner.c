/* The supervisor's side of weights: granting buffers, and numbering the versions committed in them. */
#include "store/owner.h"

#include "shm/error.h"
#include "store/owned.h"

/* Unused buffers that are kept, since a new one costs many times a copy. */
#define SPARE_BUFFERS 1

static weights_shared *shared_of(const owned_thing *weights) {
    owned_segment *control = owned_segment_at(weights, 0);
    return control ? (weights_shared *)control->segment.base : NULL;
}

uint64_t newest_recorded(const owned_thing *weights) {
    uint64_t newest = 0;
    for (const owned_segment *each = weights->segments; each; each = each->next)
        if (each->record->notes[NOTE_VERSION])
            newest = MAX(newest, newest_of(each->record->notes[NOTE_VERSION], each->record->slot));
    return newest;
}

/* Copies the records to where clients read them. */
static void announce(owned_thing *weights) {
    weights_shared *shared = shared_of(weights);
    uint64_t ids[MAX_SLOTS] = {0};
    if (!shared)
        return;
    for (const owned_segment *each = weights->segments; each; each = each->next)
        ids[each->record->slot] = each->record->id;
    shared->options = spec_of(weights->record->spec, weights->record->spec_bytes);
    bool changed = false;
    for (size_t slot = 1; slot < MAX_SLOTS; slot++)
        if (atomic_load(&shared->segment_ids[slot]) != ids[slot]) {
            atomic_store(&shared->segment_ids[slot], ids[slot]);
            atomic_fetch_add(&shared->slot_changes, 1);
            changed = true;
        }
    /* Pairs with pin_newest(). */
    uint64_t newest = newest_recorded(weights);
    if (atomic_exchange(&shared->newest, newest) != newest || changed)
        event_signal(&shared->published);
}

/* What a publisher needs: host memory and, unless it has no bytes, GPU memory. */
typedef struct {
    uint64_t host_bytes;
    gpu_handle gpu;
} need;

static bool suits(const owned_segment *buffer, const need *need) {
    return size_suits(buffer->segment.bytes, need->host_bytes,
                      need->host_bytes < HUGE_PAGE ? 4 * KIB : HUGE_PAGE) &&
           size_suits(buffer->record->gpu.bytes, need->gpu.bytes, HUGE_PAGE);
}

/* Kernels of a writer that died, or gave up, may still be running. */
static bool is_tainted(const owned_thing *weights, const owned_segment *buffer) {
    const segment_record *record = buffer->record;
    if (is_replica(weights, buffer))
        return record->notes[NOTE_TAINTED];
    return record->gpu.bytes && record->notes[NOTE_TICKET] && !record->notes[NOTE_VERSION];
}

/* Retires the unused buffers but for `keep` of them, which must suit `need` unless that is NULL. Returns one
 * that it kept, or NULL. Replicas are owner_replicas.c's to choose among. */
static owned_segment *trim(owned_thing *weights, survey *slots, const need *need, int keep) {
    owned_segment *kept = NULL;
    for (size_t slot = 1; slot < MAX_SLOTS; slot++) {
        owned_segment *buffer = slots->buffers[slot];
        if (!buffer || slots->busy[slot] || (is_replica(weights, buffer) && !is_tainted(weights, buffer)))
            continue;
        if (!is_tainted(weights, buffer) && (!need || suits(buffer, need)) && keep-- > 0)
            kept = kept ? kept : buffer;
        else
            owned_retire(weights, TAKE(slots->buffers[slot]));
    }
    return kept;
}

/* The control segment's record keeps the number of a lost version, so that the next is higher. */
static void drop_lost(owned_thing *weights) {
    for (owned_segment *each = weights->segments, *next; each; each = next) {
        next = each->next;
        if (!owned_gpu_is_lost(&each->record->gpu))
            continue;
        if (newest_slot(newest_recorded(weights)) == each->record->slot)
            atomic_store(&owned_segment_at(weights, 0)->record->notes[NOTE_VERSION],
                         each->record->notes[NOTE_VERSION]);
        owned_retire(weights, each);
    }
}

static void refresh(owned_thing *weights) {
    drop_lost(weights);
    announce(weights);
}

static rlshm_result check_version(const owned_thing *weights, uint64_t wanted) {
    uint64_t newest = newest_version(newest_recorded(weights));
    if (wanted && (wanted <= newest || wanted >= TICKET_BIT / MAX_SLOTS / 2))
        return fail(RLSHM_E_SCHEMA,
                    "version=%" PRIu64 " must be above the newest, %" PRIu64 ", and below 2^54", wanted,
                    newest);
    return RLSHM_OK;
}

/* Many may bring a shared tree's first values at once. One that is slow holds up the others only so long. */
static rlshm_result await_filler(const owned_thing *shared, const survey *slots) {
    const segment_record *control = owned_segment_at(shared, 0)->record;
    if (shared->record->kind != KIND_SHARED || !slots->has_publisher ||
        (uint64_t)clock_ns() > control->notes[NOTE_FILLED_BY_NS])
        return RLSHM_OK;
    clients_send_news_soon();
    return fail(RESULT_AGAIN, "the first values of \"%s\"", shared->record->name);
}

static rlshm_result grant(owned_thing *weights, const holder *client, const message_head *head,
                          owned_segment **out) {
    survey slots;
    uint64_t ticket = head->values[0], bytes = head->values[1], head_bytes = head->values[2];
    if (head_bytes <= OBJECT_OFFSET || head_bytes > bytes || bytes > (uint64_t)1 << 60)
        return fail(RLSHM_E_SCHEMA, "a version cannot have %" PRIu64 " bytes", bytes);
    TRY(check_version(weights, head->values[3]));
    survey_slots(weights, &slots);
    TRY(await_filler(weights, &slots));
    const weights_options *options = options_of(weights);
    need need = {.host_bytes = options ? head_bytes : bytes};
    if (options)
        need.gpu = (gpu_handle){.uuid = options->gpu, .bytes = bytes, .is_legacy = options->legacy_ipc};
    *out = trim(weights, &slots, &need, 1 + SPARE_BUFFERS);
    if (!*out)
        TRY(add_buffer(weights, client, &slots, need.host_bytes, &need.gpu, out));
    segment_record *record = (*out)->record;
    atomic_store(&record->notes[NOTE_TICKET], 0);
    atomic_store(&record->notes[NOTE_VERSION], 0);
    atomic_store(&record->notes[NOTE_BYTES], bytes);
    atomic_store(&record->notes[NOTE_CLIENT], client->id);
    atomic_store(&record->notes[NOTE_TICKET], ticket);
    owned_segment_at(weights, 0)->record->notes[NOTE_FILLED_BY_NS] =
        (uint64_t)clock_ns() + SECOND_NS + 4 * bytes;
    fault_point("supervisor.granted");
    return RLSHM_OK;
}

static rlshm_result serve_ticket(owned_thing *weights, const owner_call *call) {
    uint64_t ticket = call->head->values[0], *answer = call->reply->head.values;
    if (!(ticket & TICKET_BIT) || !ledger_has(call->client->ledger, weights->record->id, ticket))
        return fail(RESULT_STALE, "the publisher has given up");
    owned_segment *buffer = granted_to(weights, call->client, ticket);
    if (call->head->op == OP_GRANT) {
        if (!buffer)
            TRY(grant(weights, call->client, call->head, &buffer));
        answer[0] = buffer->record->slot;
        answer[1] = buffer->record->id;
        return RLSHM_OK;
    }
    if (call->head->op != OP_COMMIT || !buffer)
        return fail(RESULT_STALE, "the buffer is gone");
    if (buffer->record->notes[NOTE_VERSION] == 0) {
        uint64_t wanted = call->head->values[3];
        TRY(check_version(weights, wanted));
        buffer->record->notes[NOTE_DIGEST] = call->head->values[1];
        atomic_store(&buffer->record->notes[NOTE_VERSION],
                     wanted ? wanted : newest_version(newest_recorded(weights)) + 1);
    }
    fault_point("supervisor.committed");
    answer[0] = buffer->record->notes[NOTE_VERSION];
    return RLSHM_OK;
}

static rlshm_result serve_buffer(owned_thing *weights, const owner_call *call) {
    bool joins = call->head->op == OP_JOIN;
    const owned_segment *buffer = weights->segments;
    while (buffer && buffer->record->id != call->head->values[joins])
        buffer = buffer->next;
    if (!buffer || (joins && (buffer->record->notes[NOTE_TICKET] != call->head->values[0] ||
                              buffer->record->notes[NOTE_VERSION])))
        return fail(RESULT_STALE, "the buffer is gone");
    call->reply->head.values[0] = buffer->record->notes[NOTE_DIGEST];
    return RLSHM_OK;
}

static rlshm_result weights_request(owned_thing *weights, const owner_call *call) {
    if (call->head->op == OP_JOIN || call->head->op == OP_DIGEST)
        return serve_buffer(weights, call);
    bool publishes = call->head->op != OP_REPLICA;
    if ((publishes && call->client->read_only) || !shared_of(weights))
        return fail(RLSHM_E_DENIED, "this attachment cannot publish");
    drop_lost(weights);
    rlshm_result result = publishes ? serve_ticket(weights, call) : replica_serve(weights, call);
    announce(weights);
    return result;
}

/* A reader that opens the name first does not thereby choose the host. */
static rlshm_result choose_gpu(owned_thing *weights, const owner_call *call) {
    weights_options wanted;
    memcpy(&wanted, call->payload, sizeof wanted);
    const weights_options *chosen = options_of(weights);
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

static rlshm_result choose_layout(owned_thing *shared, const owner_call *call) {
    shared_options wanted = spec_of(call->payload, call->head->payload_bytes),
                   own = spec_of(shared->record->spec, shared->record->spec_bytes);
    bool creates = call->head->values[1] & OPEN_CREATE && !call->client->read_only;
    if (creates && !shared->growing && !(shared->segments && shared->segments->next)) {
        memcpy(shared->record->spec, &wanted, sizeof wanted);
        atomic_store(&shared->record->spec_bytes, sizeof wanted);
        return RLSHM_OK;
    }
    const char *option = (creates || wanted.count) && wanted.count != own.count ? "count"
                         : wanted.backing && (wanted.backing == BACKING_FILE) != (own.backing == BACKING_FILE)
                             ? "backing"
                         : !gpu_uuid_equal(&wanted.place.gpu, &(gpu_uuid){0}) &&
                                 !gpu_uuid_equal(&wanted.place.gpu, &own.place.gpu)
                             ? "device"
                             : NULL;
    return option ? fail(RLSHM_E_SCHEMA,
                         "it exists with another %s=: open it without options, or remove it first", option)
                  : RLSHM_OK;
}

static rlshm_result weights_create(owned_thing *weights, const owner_call *call) {
    if (weights->record->kind == KIND_SHARED)
        TRY(choose_layout(weights, call));
    else if (call->head->payload_bytes == sizeof(weights_options))
        TRY(choose_gpu(weights, call));
    segment_spec control = weights_spec(sizeof(weights_shared));
    if (!weights->segments)
        TRY(owned_grow(weights, call->client, 0, &control,
                       "remove something, or start the supervisor with more --memory"));
    refresh(weights);
    return RLSHM_OK;
}

static void weights_tidy(owned_thing *weights) {
    survey slots;
    drop_lost(weights);
    survey_slots(weights, &slots);
    trim(weights, &slots, NULL,
         weights->record->kind == KIND_SHARED && newest_recorded(weights) ? 0 : SPARE_BUFFERS);
    announce(weights);
}

/* Its pins and grants ended with its ledger, which owned_next_holder() no longer gives. */
static uint64_t weights_reap(owned_thing *weights, const holder *client) {
    uint64_t released = 0;
    if (!shared_of(weights))
        return 0;
    atomic_store(&shared_of(weights)->adopted_by[client->slot], 0);
    atomic_store(&shared_of(weights)->loaded_by[client->slot], 0);
    atomic_store(&shared_of(weights)->published_by[client->slot], 0);
    for (size_t at = 0; ledger_next(client->ledger, weights->record->id, &at);)
        released++;
    weights_tidy(weights);
    return released;
}

static void shared_describe(const owned_thing *shared, json_t *into) {
    shared_options options = spec_of(shared->record->spec, shared->record->spec_bytes);
    json_object_update_new(into, json_pack("{sI ss ss?}", "count", (json_int_t)(options.count & INT64_MAX),
                                           "backing", backing_name(buffer_spec(&options, 0).backing), "gpu",
                                           options_of(shared) ? GPU_UUID_TEXT(&options.place.gpu) : NULL));
}

static void weights_describe(owned_thing *weights, json_t *into) {
    if (weights->record->kind == KIND_SHARED) {
        shared_describe(weights, into);
        return;
    }
    json_t *readers = json_array();
    const weights_shared *shared = shared_of(weights);
    const holder *client;
    uint64_t newest = newest_version(newest_recorded(weights)), oldest = newest;
    for (size_t cursor = 0; shared && (client = owned_next_holder(weights, &cursor));) {
        uint64_t version = atomic_load(&shared->adopted_by[client->slot]) & INT64_MAX;
        oldest = version ? MIN(oldest, version) : oldest;
        if (version)
            json_array_append_new(readers,
                                  json_pack("{si sI}", "pid", client->pid, "version", (json_int_t)version));
    }
    int buffers = 0, replicas = 0;
    for (const owned_segment *each = weights->segments; each; each = each->next)
        *(is_replica(weights, each) ? &replicas : &buffers) += each->record->slot != 0;
    json_object_update_new(into,
                           json_pack("{si ss? sI sI si so}", "replicas", replicas, "gpu",
                                     options_of(weights) ? GPU_UUID_TEXT(&options_of(weights)->gpu) : NULL,
                                     "version", (json_int_t)newest, "largest_lag",
                                     (json_int_t)(newest - oldest), "buffers", buffers, "readers", readers));
}

const owner weights_owner = {.create = weights_create,
                             .request = weights_request,
                             .reap = weights_reap,
                             .tidy = weights_tidy,
                             .recover = refresh,
                             .close = replicas_close,
                             .snapshot = weights_snapshot,
                             .load = weights_load,
                             .describe = weights_describe};
