/* The parts of requests that the keyed store and queues share: keys, and objects going in and out. */
#include <fcntl.h>

#include "store/heap/server/heap.h"

rlshm_result request_key(const server_call *call, const char **key) {
    size_t size = call->payload_bytes;
    *key = call->payload;
    if (!memchr(*key, '\0', MIN(size, MAX_KEY + 1)) || key_field(*key) > size)
        return fail(RLSHM_E_SCHEMA, "the request has no key");
    return RLSHM_OK;
}

/* Gives the key, and the part of the payload after it. */
static rlshm_result split_payload(const server_call *call, const char **key, const char **rest,
                                  size_t *rest_bytes) {
    TRY(request_key(call, key));
    *rest = *key + key_field(*key);
    *rest_bytes = call->payload_bytes - key_field(*key);
    return RLSHM_OK;
}

/* The slab's id is written again, in case a stray write has changed it. */
static location locate(const heap *heap, const slab *slab, slab_ref object, const server_call *call) {
    if (slab->segment)
        slab_publish_id(slab);
    call->reply->subject = heap->resource_id;
    return location_of(object, slab->segment ? slab->segment->record->id : 0);
}

rlshm_result serve_reserve(server_resource *resource, const server_call *call) {
    heap *heap = resource->running;
    const heap_reserve_request *asked = call->fields;
    uint64_t bytes = asked->bytes, unit = asked->first_bytes, most = slab_largest_shared() - 2 * SLAB_START;
    slab *slab;
    slab_ref object;
    if (bytes == 0 || bytes >> SLAB_REF_SIZE_BITS)
        return fail(RLSHM_E_NO_SPACE, "an object has less than 4 TiB");
    if (unit && bytes > most && !spill_is_possible()) /* heap_kept_free() would be as large as the batch */
        bytes = MIN(bytes, MAX(most / unit, 1) * unit);
    TRY(slab_reserve(heap, call->client, bytes, &slab, &object));
    slab->writers++;
    *(location *)call->reply->fields = locate(heap, slab, object, call);
    return RLSHM_OK;
}

static rlshm_result read_location(const server_call *call, location *out, const char **object) {
    const char *key;
    size_t size;
    TRY(split_payload(call, &key, object, &size));
    *out = ((const heap_put_request *)call->fields)->object;
    if (out->bytes == 0 || (!out->slab_id && out->bytes != size))
        return fail(RLSHM_E_SCHEMA, "the request has no object");
    return RLSHM_OK;
}

rlshm_result object_size(const server_call *call, uint64_t *bytes) {
    location given;
    const char *object;
    TRY(read_location(call, &given, &object));
    *bytes = MIN(given.bytes, (uint64_t)1 << SLAB_REF_SIZE_BITS);
    return RLSHM_OK;
}

static slab *end_writing(heap *heap, uint64_t slab_id) {
    slab *slab = slab_find(heap, slab_id);
    if (slab) {
        slab->writers -= slab->writers > 0;
        slab->promised_ns = 0;
    }
    return slab;
}

void heap_end_request(server_resource *resource, const server_call *call) {
    heap *heap = resource->running;
    const heap_put_request *put = call->fields;
    slab *slab;
    slab_ref next;
    slabs_reclaim(heap);
    if (call->op != OP_PUT || !put->wants_promise || put->object.bytes >> SLAB_REF_SIZE_BITS ||
        slab_reserve(heap, NULL, put->object.bytes, &slab, &next) != RLSHM_OK)
        return;
    slab->promised_ns = clock_ns();
    heap->reclaim_after_ns = MIN(heap->reclaim_after_ns, slab->promised_ns + SECOND_NS);
    *(location *)call->reply->payload = locate(heap, slab, next, call);
    call->reply->payload_bytes = sizeof(location);
}

void decline_object(heap *heap, const server_call *call) {
    location given;
    const char *object;
    if (read_location(call, &given, &object) == RLSHM_OK && end_writing(heap, given.slab_id))
        heap->reclaim_after_ns = 0;
}

static rlshm_result check_reserved(const slab *slab, location given) {
    if (!slab || !slab->segment || slab->segment->record->attributes[ATTRIBUTE_FROZEN])
        return fail(RESULT_STALE, "its reserved space was given up");
    if (given.offset < SLAB_START || given.offset >= MIN(slab->used, MAX_SLAB_BYTES) ||
        given.offset % SLAB_REF_UNIT || given.bytes == 0 || given.bytes > slab->used - given.offset)
        return fail(RLSHM_E_SCHEMA, "the request names space that was not reserved");
    return RLSHM_OK;
}

rlshm_result receive_object(heap *heap, const server_call *call, slab_ref *out) {
    location given;
    const char *object;
    slab *slab;
    TRY(read_location(call, &given, &object));
    if (!given.slab_id) {
        TRY(slab_reserve(heap, call->client, given.bytes, &slab, out));
        memcpy(slab->segment->segment.base + slab_ref_offset(*out), object, given.bytes);
        return RLSHM_OK;
    }
    TRY(check_reserved(end_writing(heap, given.slab_id), given));
    *out = slab_ref_of(given.slab_id, given.offset, given.bytes);
    return RLSHM_OK;
}

static batch_item *shared_list(const received_batch *batch) {
    return (batch_item *)(slab_find(batch->heap, batch->list.slab_id)->segment->segment.base +
                          batch->list.offset);
}

rlshm_result receive_batch(heap *heap, const server_call *call, received_batch *out) {
    const heap_batch_request *request = call->fields;
    uint64_t bytes = request->list.bytes, count = request->count;
    *out = (received_batch){.heap = heap, .list = request->list, .count = count};
    TRY(check_reserved(slab_find(heap, out->list.slab_id), out->list));
    if (count > RLSHM_MAX_BATCH || bytes < count * sizeof(batch_item) ||
        bytes > count * (sizeof(batch_item) + MAX_KEY + 8))
        return fail(RLSHM_E_SCHEMA, "the request has no list of objects");
    out->items = malloc(bytes + 1);
    if (!out->items)
        return fail_memory();
    memcpy(out->items, shared_list(out), bytes);
    ((char *)out->items)[bytes] = '\0';
    for (size_t i = 0; i < count; i++) {
        location object = out->items[i].put.object;
        TRY(check_reserved(slab_find(heap, object.slab_id), object));
        if (out->items[i].key_at >= bytes || strnlen(batch_key(out, i), MAX_KEY + 1) > MAX_KEY)
            return fail(RLSHM_E_SCHEMA, "the request has no key");
    }
    return RLSHM_OK;
}

void batch_set_outcome(const received_batch *batch, size_t item, uint64_t outcome) {
    atomic_store((_Atomic uint64_t *)&shared_list(batch)[item].outcome, outcome);
}

void batch_end(const received_batch *batch) {
    for (size_t i = 0; i < batch->count; i++)
        if (batch->items[i].ends_reservation)
            end_writing(batch->heap, batch->items[i].put.object.slab_id);
    end_writing(batch->heap, batch->list.slab_id);
    batch->heap->reclaim_after_ns = MIN(batch->heap->reclaim_after_ns, clock_ns() + MILLISECOND_NS);
}

rlshm_result send_objects(heap *heap, const server_call *call,
                          const entry *(*find)(struct heap *heap, const server_call *call, const char *key,
                                               uint64_t number)) {
    const char *key, *rest;
    size_t left, *used = &call->reply->payload_bytes;
    int64_t now_ns = clock_ns();
    TRY(split_payload(call, &key, &rest, &left));
    while (left > sizeof(uint64_t)) {
        key = rest + sizeof(uint64_t);
        left -= sizeof(uint64_t);
        if (!memchr(key, '\0', MIN(left, MAX_KEY + 1)) || key_field(key) > left)
            return fail(RLSHM_E_SCHEMA, "the request has no key");
        const entry *found = find(heap, call, key, *(const uint64_t *)rest);
        slab *slab = found ? slab_find(heap, found->object.slab_id) : NULL;
        if (!slab || !slab->segment)
            break;
        uint64_t offset = slab_ref_offset(found->object), bytes = slab_ref_bytes(found->object);
        if (offset + bytes > slab->used || *used + sizeof bytes + listed_bytes(bytes) > MAX_PAYLOAD)
            break;
        slab->touched_ns = now_ns;
        char *to = mempcpy(call->reply->payload + *used, &bytes, sizeof bytes);
        if (bytes > INLINE_BYTES)
            *(location *)to = locate(heap, slab, found->object, call);
        else
            memcpy(to, slab->segment->segment.base + offset, bytes);
        *used += sizeof bytes + listed_bytes(bytes);
        rest = key + key_field(key);
        left -= key_field(key);
    }
    return RLSHM_OK;
}

rlshm_result send_object(heap *heap, const entry *entry, const server_call *call) {
    slab *slab = slab_find(heap, entry->object.slab_id);
    uint64_t offset = slab_ref_offset(entry->object), bytes = slab_ref_bytes(entry->object);
    if (!slab || offset + bytes > slab->used)
        return fail(RLSHM_E_CORRUPT, "its entry in the index is damaged");
    slab->touched_ns = clock_ns();
    if (slab->segment && bytes <= INLINE_BYTES) {
        memcpy(call->reply->payload, slab->segment->segment.base + offset, bytes);
        call->reply->payload_bytes = bytes;
        return RLSHM_OK;
    }
    *(location *)call->reply->fields = locate(heap, slab, entry->object, call);
    if (slab->segment)
        return RLSHM_OK;
    if (!slab->is_wanted)
        heap->reclaim_after_ns = 0;
    slab->is_wanted = true;
    call->reply->payload_bytes = (size_t)sprintf(call->reply->payload, "%s", heap->directory.path);
    *call->fd = fcntl(heap->directory.fd, F_DUPFD_CLOEXEC, 0);
    return *call->fd < 0 ? fail_errno("cannot share %s", heap->directory.path) : RLSHM_OK;
}

rlshm_result serve_keys(heap *heap, const server_call *call, const char *tag,
                        bool (*filter)(const entry *entry)) {
    const char *prefix, *last;
    size_t last_bytes;
    char start[MAX_ENTRY_KEY + 1], from[MAX_ENTRY_KEY + 1];
    TRY(split_payload(call, &prefix, &last, &last_bytes));
    size_t length = (size_t)snprintf(start, sizeof start, "%s%s", tag, prefix);
    snprintf(from, sizeof from, "%s%.*s", tag, (int)last_bytes, last);
    size_t *used = &call->reply->payload_bytes;
    for (const entry *each = index_after(heap, last_bytes ? from : start, !last_bytes);
         each && strncmp(each->key, start, length) == 0 && *used + MAX_ENTRY_KEY < MAX_PAYLOAD;
         each = index_after(heap, each->key, false))
        if (!filter || filter(each))
            *used = (size_t)(stpcpy(call->reply->payload + *used, each->key + strlen(tag)) + 1 -
                             call->reply->payload);
    return RLSHM_OK;
}
