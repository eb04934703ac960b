/* The client side of a heap: putting, getting and listing objects, by the protocol in protocol.h. The keyed
 * store and queues make their requests through these functions. */
#pragma once

#include "ipc/view.h"
#include "store/heap/cache.h"

/* A request to a heap. Clients keep no binding to a heap, so each request names it. */
typedef struct {
    rlshm_job *job;
    uint32_t kind;
    const char *name;
    uint32_t op;
    const char *key; /* may be NULL */
    message_struct fields, reply_fields;
    bool is_query;
    bool is_read_late; /* the object that is put need not stay in the cache */
} heap_request;

/* Checks the length of a key from the user. `what` names the key in the error. */
rlshm_result key_check(const char *what, const char *key);

/* Sends a request that carries no object, as job_call() does. */
rlshm_result heap_call(const heap_request *ask, reply *out, waiter *wait);

/* The same, with a payload in place of the request's key. */
rlshm_result heap_call_with(const heap_request *ask, const void *bytes, size_t size, reply *out,
                            waiter *wait);

/* Sends an OP_PUT with `value`. Fills in the heap_put_request at the start of the request's struct. */
rlshm_result heap_send(const heap_request *ask, const rlshm_tree *value, bool sends_digest, reply *out,
                       waiter *wait);

/* How to give an object to the caller. The default is a copy. */
typedef struct {
    bool as_view;
    const rlshm_tree *into; /* a checked tree to copy its arrays to, or NULL */
} read_style;

/* Sends an OP_GET. */
rlshm_result heap_fetch(const heap_request *ask, read_style style, waiter *wait, rlshm_view **out);
/* Sends OP_KEYS until it has all the keys. */
rlshm_result heap_list(const heap_request *ask, waiter *wait, rlshm_names *out);

/* Reserves space in a slab, and pins that slab in a zeroed view. Call heap_unpin() whatever the result. */
rlshm_result heap_reserve(const heap_request *put, heap_reserve_request size, location *where,
                          rlshm_view *pinned, waiter *wait);

/* ---- pins.c. These give RESULT_STALE if a slab is not where it was. ---- */

rlshm_result heap_map(rlshm_job *job, heap_origin origin, uint64_t segment_id, mapping_mode mode,
                      waiter *wait, mapping **out);
/* Pins a slab in a zeroed view. Call heap_unpin() whatever the result. */
rlshm_result pin_slab(rlshm_job *job, heap_origin origin, location where, bool as_view, waiter *wait,
                      rlshm_view *view);
/* True if the pinned segment still holds the object's slab. False too if the mapping has been invalidated. */
bool holds_slab(const rlshm_view *view, const location *where);
void heap_unpin(rlshm_job *job, rlshm_view *view);
/* Decodes an object into the view, and copies its arrays to `into` unless that is NULL. */
rlshm_result object_load(rlshm_view *view, char *extent, uint64_t bytes, const rlshm_tree *into);
/* Reads an object from a slab in memory. With no `wait`, a slab that is not mapped yet counts as stale. */
rlshm_result heap_read_at(rlshm_job *job, heap_origin origin, location where, read_style style, waiter *wait,
                          rlshm_view **out);

/* ---- batches.c ---- */

/* One object of a batch that is put. */
typedef struct {
    const char *key;
    const rlshm_tree *value;
    bool sends_digest;
    uint64_t words[ITEM_WORDS];
    uint64_t outcome; /* set by the call, unless it is set already; starts as NO_OUTCOME */
} heap_item;

rlshm_result batch_check_count(size_t count);
/* Sends an OP_PUT_MANY, or another request whose struct starts with a heap_batch_request, which it fills in.
 */
rlshm_result heap_send_many(const heap_request *ask, heap_item *items, size_t count, reply *out,
                            waiter *wait);

/* The objects that a client wants. */
typedef struct wanted_objects {
    size_t count;
    const char *const *keys;
    const int64_t *numbers; /* for each key; may be NULL */
    bool as_views;
    /* Fetches one object by itself. It is for an object that has moved, is on disk or is missing. */
    rlshm_result (*fetch_one)(const struct wanted_objects *wanted, size_t which, waiter *wait,
                              rlshm_view **out);
    const void *context;
} wanted_objects;

/* Gives a view of each object, through OP_GET_MANY where that can. After a failure, no view is left. */
rlshm_result heap_fetch_many(const heap_request *ask, const wanted_objects *wanted, waiter *wait,
                             rlshm_view **views);
