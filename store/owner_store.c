/* The supervisor's side of a job's keyed store: a heap with an entry for each key. */
#include "store/heap.h"
#include "store/owner.h"

static rlshm_result put(heap *heap, const char *key, entry *old, const owner_call *call) {
    place object;
    if (old && call->intent[0] && old->place.slab_id == call->intent[0] &&
        old->place.extent == call->intent[1]) { /* the supervisor before this one has stored it */
        call->reply->head.values[0] = true;
        return RLSHM_OK;
    }
    if (old && call->head->values[0]) {
        decline_object(heap, call);
        return RLSHM_OK;
    }
    if (!old)
        TRY(index_prepare(heap, call->client));
    TRY(receive_object(heap, call, &object));
    atomic_store_explicit(&call->intent[1], object.extent, memory_order_release);
    atomic_store_explicit(&call->intent[0], object.slab_id, memory_order_release);
    call->reply->head.values[0] = true;
    if (old) {
        index_point(heap, old, object);
        return RLSHM_OK;
    }
    TRY(index_add(heap, key, NULL, 0, object, &old));
    heap_wake(heap);
    return RLSHM_OK;
}

static rlshm_result serve_key(heap *heap, const owner_call *call) {
    const char *key, *rest;
    TRY(request_key(call, &key, &rest, &(size_t){0}));
    entry *found = index_find(heap, key);
    switch (call->head->op) {
    case OP_PUT:
        return put(heap, key, found, call);
    case OP_GET:
        if (found)
            return send_object(heap, found, call);
        if (!call->head->values[0])
            return fail(RLSHM_E_NOT_FOUND, "nothing is stored under it");
        heap->has_waiters = true;
        return fail(RESULT_AGAIN, "key \"%s\" to be put", key);
    case OP_HAS:
        call->reply->head.values[0] = found != NULL;
        return RLSHM_OK;
    case OP_DELETE:
        if (!found && !call->intent[0])
            return fail(RLSHM_E_NOT_FOUND, "nothing is stored under it");
        call->intent[0] = true;
        if (found)
            index_remove(heap, found);
        return RLSHM_OK;
    default:
        return fail(RLSHM_E_SCHEMA, "the request is unknown");
    }
}

static rlshm_result store_request(owned_thing *thing, const owner_call *call) {
    heap *heap;
    uint32_t op = call->head->op;
    if (call->client->read_only && op != OP_GET && op != OP_HAS && op != OP_KEYS)
        return fail(RLSHM_E_DENIED, "a read-only attachment cannot change anything");
    TRY(heap_of(thing, &heap));
    rlshm_result result = op == OP_RESERVE ? serve_reserve(heap, call)
                          : op == OP_KEYS  ? serve_keys(heap, call, "", NULL)
                                           : serve_key(heap, call);
    if (result == RLSHM_OK)
        slabs_tend(heap);
    return result;
}

/* It is not tidied here, since no object may move before an interrupted put is served again. */
static void store_recover(owned_thing *thing) {
    heap_of(thing, &(heap *){NULL});
}

static void store_describe(owned_thing *thing, json_t *into) {
    heap_describe(thing, into);
    const heap *heap = thing->running;
    json_object_set_new(into, "keys", json_integer(heap ? (json_int_t)heap->entries : 0));
}

const owner store_owner = {.request = store_request,
                           .reap = heap_reap,
                           .tidy = heap_tidy,
                           .recover = store_recover,
                           .close = heap_close,
                           .snapshot = heap_snapshot,
                           .load = heap_load,
                           .describe = store_describe,
                           .yieldable = heap_yieldable,
                           .yield = heap_yield};
