/* The server side of a job's keyed store: a heap with an entry for each key. */
#include "store/heap/server/heap.h"
#include "store/keyed/protocol.h"

/* The intent of a put is the slab_ref of its object. */
enum { INTENT_SLAB_ID, INTENT_EXTENT };

static rlshm_result serve_put(server_resource *resource, const server_call *call) {
    const store_put_request *request = call->fields;
    store_put_reply *outcome = call->reply->fields;
    heap *heap = resource->running;
    const char *key;
    slab_ref object;
    TRY(request_key(call, &key));
    entry *old = index_find(heap, key);
    /* The intent words have the object's location if the previous supervisor got as far as storing it. */
    if (old && call->intent[INTENT_SLAB_ID] && old->object.slab_id == call->intent[INTENT_SLAB_ID] &&
        old->object.extent == call->intent[INTENT_EXTENT]) {
        outcome->was_stored = true;
        return RLSHM_OK;
    }
    if (old && request->keeps_older) {
        decline_object(heap, call);
        return RLSHM_OK;
    }
    if (!old)
        TRY(index_prepare(heap, call->client));
    TRY(receive_object(heap, call, &object));
    atomic_store_explicit(&call->intent[INTENT_EXTENT], object.extent, memory_order_release);
    atomic_store_explicit(&call->intent[INTENT_SLAB_ID], object.slab_id, memory_order_release);
    outcome->was_stored = true;
    if (old) {
        index_set_object(heap, old, object);
        return RLSHM_OK;
    }
    TRY(index_add(heap, key, NULL, 0, object, &old));
    heap_wake(heap);
    return RLSHM_OK;
}

/* A second run puts the same objects again. */
static rlshm_result serve_put_many(server_resource *resource, const server_call *call) {
    heap *heap = resource->running;
    AUTO(received_batch_deinit) received_batch batch = {0};
    uint64_t entry_bytes = 0;
    TRY(receive_batch(heap, call, &batch));
    for (size_t i = 0; i < batch.count; i++)
        entry_bytes += index_find(heap, batch_key(&batch, i)) ? 0 : entry_size(batch_key(&batch, i), 0);
    TRY(index_prepare_bytes(heap, call->client, entry_bytes));
    for (size_t i = 0; i < batch.count; i++) /* so that no reader sees only a part of the batch */
        lookup_unsettle(heap, batch_key(&batch, i));
    for (size_t i = 0; i < batch.count; i++) {
        entry *old = index_find(heap, batch_key(&batch, i));
        if (old)
            index_set_object(heap, old, batch_object(&batch, i));
        else
            TRY(index_add(heap, batch_key(&batch, i), NULL, 0, batch_object(&batch, i), &old));
    }
    batch_end(&batch);
    heap_wake(heap);
    return RLSHM_OK;
}

static const entry *find_key(heap *heap, const server_call *call, const char *key, uint64_t number) {
    (void)call, (void)number;
    return index_find(heap, key);
}

static rlshm_result serve_get_many(server_resource *resource, const server_call *call) {
    return send_objects(resource->running, call, find_key);
}

static rlshm_result serve_get(server_resource *resource, const server_call *call) {
    const store_get_request *request = call->fields;
    heap *heap = resource->running;
    const char *key;
    TRY(request_key(call, &key));
    const entry *found = index_find(heap, key);
    if (found) {
        lookup_set(heap, found); /* its slab may have spilled, or come back */
        return send_object(heap, found, call);
    }
    if (!request->waits)
        return fail_absent();
    heap->has_waiters = true;
    return fail(RESULT_AGAIN, "key \"%s\" to be put", key);
}

static rlshm_result serve_has(server_resource *resource, const server_call *call) {
    store_has_reply *answer = call->reply->fields;
    const char *key;
    TRY(request_key(call, &key));
    answer->has_key = index_find(resource->running, key) != NULL;
    return RLSHM_OK;
}

/* The asker does not wait for the table, since its own request can be answered without. */
static rlshm_result serve_lookup(server_resource *resource, const server_call *call) {
    store_lookup_reply *answer = call->reply->fields;
    answer->is_coming = lookup_offer(resource->running, &answer->segment_id) == RESULT_AGAIN;
    call->reply->subject = resource->record->id;
    return RLSHM_OK;
}

static rlshm_result serve_delete(server_resource *resource, const server_call *call) {
    const char *key;
    TRY(request_key(call, &key));
    entry *found = index_find(resource->running, key);
    if (!found && !call->intent[INTENT_BEGUN])
        return fail_absent();
    call->intent[INTENT_BEGUN] = true;
    if (found)
        index_remove(resource->running, found);
    return RLSHM_OK;
}

static rlshm_result serve_all_keys(server_resource *resource, const server_call *call) {
    return serve_keys(resource->running, call, "", NULL);
}

/* Builds the heap on first use, so that the handlers find it in `running`. */
static rlshm_result begin_request(server_resource *resource, const server_call *call) {
    (void)call;
    return heap_of(resource, &(heap *){NULL});
}

/* The heap is not tidied here, since no object may move before an interrupted put is served again. */
static void store_recover(server_resource *resource) {
    lookup_drop(resource); /* it may lack the last change */
    heap_of(resource, &(heap *){NULL});
}

static void store_describe(server_resource *resource, json_t *into) {
    heap_describe(resource, into);
    const heap *heap = resource->running;
    json_object_set_new(into, "keys", json_integer(heap ? (json_int_t)heap->entries : 0));
}

static uint64_t store_yieldable(server_resource *resource) {
    const server_segment *lookup = resource_segment_at(resource, SLOT_LOOKUP);
    return heap_yieldable(resource) + (lookup ? lookup->segment.bytes : 0);
}

/* The lookup table goes last, and only so that no data is refused for its sake. */
static yield_result store_yield(server_resource *resource) {
    yield_result how = heap_yield(resource);
    return how == YIELDED_NOTHING && lookup_drop(resource) ? YIELDED : how;
}

static const request_handler handlers[] = {
    {HEAP_RULE(OP_RESERVE, sizeof(heap_reserve_request), sizeof(location), .writes = true), serve_reserve},
    {HEAP_RULE(OP_PUT, sizeof(store_put_request), sizeof(store_put_reply), .writes = true), serve_put},
    {HEAP_RULE(OP_GET, sizeof(store_get_request), sizeof(location)), serve_get},
    {HEAP_RULE(OP_PUT_MANY, sizeof(heap_batch_request), .writes = true), serve_put_many},
    {HEAP_RULE(OP_GET_MANY), serve_get_many},
    {HEAP_RULE(OP_KEYS), serve_all_keys},
    {HEAP_RULE(OP_DELETE, .writes = true), serve_delete},
    {HEAP_RULE(OP_HAS, .reply_bytes = sizeof(store_has_reply)), serve_has},
    {HEAP_RULE(OP_LOOKUP, .reply_bytes = sizeof(store_lookup_reply)), serve_lookup},
    {{0}}};

const resource_kind store_kind = {.number = KIND_STORE,
                                  .name = "store",
                                  .fixed_name = "objects",
                                  .amount_key = "keys",
                                  .handlers = handlers,
                                  .begin_request = begin_request,
                                  .end_request = heap_end_request,
                                  .reap = heap_reap,
                                  .tidy = heap_tidy,
                                  .recover = store_recover,
                                  .close = heap_close,
                                  .snapshot = heap_snapshot,
                                  .load = heap_load,
                                  .describe = store_describe,
                                  .yieldable = store_yieldable,
                                  .compact = heap_compact,
                                  .kept_free = heap_kept_free,
                                  .yield = store_yield};
