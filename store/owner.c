/* The supervisor's side of weights: granting buffers, and numbering the versions committed in them. */
#include "store/owner.h"

#include "shm/error.h"
#include "shm/presence.h"
#include "store/owned.h"

/* Unused buffers that are kept, since a new one costs many times a copy. */
#define SPARE_BUFFERS 1

typedef struct {
    owned_segment *buffers[MAX_SLOTS];
    bool busy[MAX_SLOTS];
    char holders[512];
} survey;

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

static owned_segment *granted_to(const owned_thing *weights, const holder *client, uint64_t ticket) {
    owned_segment *each = weights->segments;
    while (each &&
           !(each->record->notes[NOTE_CLIENT] == client->id && each->record->notes[NOTE_TICKET] == ticket))
        each = each->next;
    return each;
}

static void mark_held(survey *slots, const owned_segment *buffer, const char *who) {
    uint32_t slot = buffer->record->slot;
    uint64_t version = buffer->record->notes[NOTE_VERSION];
    size_t used = strlen(slots->holders);
    if (!slots->busy[slot] && version)
        snprintf(slots->holders + used, sizeof slots->holders - used, "%s holds version %" PRIu64 ", ", who,
                 version);
    else if (!slots->busy[slot])
        snprintf(slots->holders + used, sizeof slots->holders - used, "%s is publishing, ", who);
    slots->busy[slot] = true;
}

static void survey_slots(const owned_thing *weights, survey *slots) {
    *slots = (survey){.busy[0] = true};
    for (owned_segment *each = weights->segments; each; each = each->next)
        slots->buffers[each->record->slot] = each;
    const holder *client;
    for (size_t cursor = 0; (client = owned_next_holder(weights, &cursor));) {
        uint64_t value;
        for (size_t at = 0; (value = ledger_next(client->ledger, weights->record->id, &at));) {
            char who[24];
            snprintf(who, sizeof who, "pid %d", client->pid);
            owned_segment *held =
                value & TICKET_BIT ? granted_to(weights, client, value) : slots->buffers[newest_slot(value)];
            if (held)
                mark_held(slots, held, who);
        }
    }
    slots->busy[newest_slot(newest_recorded(weights))] = true;
    /* After the ledgers: a view is mapped while its pin is still there. */
    for (owned_segment *each = weights->segments; each; each = each->next)
        if (!slots->busy[each->record->slot] && presence_held(each->segment.fd, PRESENCE_VIEWED))
            mark_held(slots, each, "a forked child or a checkpoint");
}

/* Retires the unused buffers but for `keep` of them, which must suit an object of `bytes` unless that is
 * 0. Returns one that it kept, or NULL. */
static owned_segment *trim(owned_thing *weights, survey *slots, uint64_t bytes, int keep) {
    owned_segment *kept = NULL;
    for (size_t slot = 1; slot < MAX_SLOTS; slot++) {
        owned_segment *buffer = slots->buffers[slot];
        if (!buffer || slots->busy[slot])
            continue;
        uint64_t size = buffer->segment.bytes;
        if ((bytes == 0 || (size >= bytes && size <= 2 * segment_size(bytes))) && keep-- > 0)
            kept = kept ? kept : buffer;
        else
            owned_retire(weights, TAKE(slots->buffers[slot]));
    }
    return kept;
}

static rlshm_result add_buffer(owned_thing *weights, const holder *client, const survey *slots,
                               uint64_t bytes, owned_segment **out) {
    char advice[sizeof slots->holders + 128];
    snprintf(advice, sizeof advice, "%s%s", slots->holders,
             slots->holders[0] ? "so release old views or start the supervisor with more --memory"
                               : "remove something, or start the supervisor with more --memory");
    uint32_t slot = 1;
    while (slot < MAX_SLOTS && slots->buffers[slot])
        slot++;
    if (slot == MAX_SLOTS)
        return fail(RLSHM_E_NO_SPACE, "all %d buffers are in use: %s", MAX_SLOTS - 1, slots->holders);
    segment_spec wanted = weights_spec(bytes);
    TRY(owned_grow(weights, client, slot, &wanted, advice));
    *out = owned_segment_at(weights, slot);
    return RLSHM_OK;
}

static rlshm_result grant(owned_thing *weights, const holder *client, uint64_t ticket, uint64_t bytes,
                          owned_segment **out) {
    survey slots;
    if (bytes <= OBJECT_OFFSET || bytes > (uint64_t)1 << 60)
        return fail(RLSHM_E_SCHEMA, "a version cannot have %" PRIu64 " bytes", bytes);
    survey_slots(weights, &slots);
    *out = trim(weights, &slots, bytes, 1 + SPARE_BUFFERS);
    if (!*out)
        TRY(add_buffer(weights, client, &slots, bytes, out));
    segment_record *record = (*out)->record;
    atomic_store(&record->notes[NOTE_TICKET], 0);
    atomic_store(&record->notes[NOTE_VERSION], 0);
    atomic_store(&record->notes[NOTE_BYTES], bytes);
    atomic_store(&record->notes[NOTE_CLIENT], client->id);
    atomic_store(&record->notes[NOTE_TICKET], ticket);
    fault_point("supervisor.granted");
    return RLSHM_OK;
}

static bool holds_ticket(const owned_thing *weights, const holder *client, uint64_t ticket) {
    uint64_t value;
    for (size_t at = 0; (value = ledger_next(client->ledger, weights->record->id, &at));)
        if (value == ticket)
            return (ticket & TICKET_BIT) != 0;
    return false;
}

static rlshm_result serve_ticket(owned_thing *weights, const owner_call *call) {
    uint64_t ticket = call->head->values[0], *answer = call->reply->head.values;
    if (!holds_ticket(weights, call->client, ticket))
        return fail(RESULT_STALE, "the publisher has given up");
    owned_segment *buffer = granted_to(weights, call->client, ticket);
    if (call->head->op == OP_GRANT) {
        if (!buffer)
            TRY(grant(weights, call->client, ticket, call->head->values[1], &buffer));
        answer[0] = buffer->record->slot;
        answer[1] = buffer->record->id;
        return RLSHM_OK;
    }
    if (call->head->op != OP_COMMIT || !buffer)
        return fail(RLSHM_E_SCHEMA, "the request is unknown, or commits a buffer that was not granted");
    if (buffer->record->notes[NOTE_VERSION] == 0)
        atomic_store(&buffer->record->notes[NOTE_VERSION], newest_version(newest_recorded(weights)) + 1);
    fault_point("supervisor.committed");
    answer[0] = buffer->record->notes[NOTE_VERSION];
    return RLSHM_OK;
}

static rlshm_result weights_request(owned_thing *weights, const owner_call *call) {
    if (call->client->read_only || !shared_of(weights))
        return fail(RLSHM_E_DENIED, "this attachment cannot publish");
    rlshm_result result = serve_ticket(weights, call);
    announce(weights);
    return result;
}

static rlshm_result weights_create(owned_thing *weights, const owner_call *call) {
    segment_spec control = weights_spec(sizeof(weights_shared));
    if (!weights->segments)
        TRY(owned_grow(weights, call->client, 0, &control,
                       "remove something, or start the supervisor with more --memory"));
    announce(weights);
    return RLSHM_OK;
}

static void weights_tidy(owned_thing *weights) {
    survey slots;
    survey_slots(weights, &slots);
    trim(weights, &slots, 0, SPARE_BUFFERS);
    announce(weights);
}

/* Its pins and grants ended with its ledger, which owned_next_holder() no longer gives. */
static uint64_t weights_reap(owned_thing *weights, const holder *client) {
    uint64_t released = 0;
    if (!shared_of(weights))
        return 0;
    atomic_store(&shared_of(weights)->adopted_by[client->slot], 0);
    for (size_t at = 0; ledger_next(client->ledger, weights->record->id, &at);)
        released++;
    weights_tidy(weights);
    return released;
}

static void weights_describe(owned_thing *weights, json_t *into) {
    json_t *readers = json_array();
    const weights_shared *shared = shared_of(weights);
    const holder *client;
    for (size_t cursor = 0; shared && (client = owned_next_holder(weights, &cursor));) {
        uint64_t version = atomic_load(&shared->adopted_by[client->slot]) & INT64_MAX;
        if (version)
            json_array_append_new(readers,
                                  json_pack("{si sI}", "pid", client->pid, "version", (json_int_t)version));
    }
    int buffers = 0;
    for (const owned_segment *each = weights->segments; each; each = each->next)
        buffers += each->record->slot != 0;
    json_object_update_new(into, json_pack("{sI si so}", "version",
                                           (json_int_t)newest_version(newest_recorded(weights)), "buffers",
                                           buffers, "readers", readers));
}

const owner weights_owner = {.create = weights_create,
                             .request = weights_request,
                             .reap = weights_reap,
                             .tidy = weights_tidy,
                             .recover = announce,
                             .snapshot = weights_snapshot,
                             .load = weights_load,
                             .describe = weights_describe};
