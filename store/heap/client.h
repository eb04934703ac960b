/* The client side of a heap: putting, getting and listing objects, by the protocol in protocol.h. The keyed
 * store and queues make their requests through these functions. */
#pragma once

#include "ipc/view.h"
#include "store/heap/protocol.h"

/* A request to a heap. Clients keep no binding to a heap, so each request names it. */
typedef struct {
    rlshm_job *job;
    uint32_t kind;
    const char *name;
    uint32_t op;
    const char *key; /* may be NULL */
    message_struct fields, reply_fields;
    bool is_query;
} heap_request;

/* Checks the length of a key from the user. `what` names the key in the error. */
rlshm_result key_check(const char *what, const char *key);

/* Sends a request that carries no object, as job_call() does. */
rlshm_result heap_call(const heap_request *ask, reply *out, waiter *wait);

/* Sends an OP_PUT with `value`. Fills in the heap_put_request at the start of the request's struct. */
rlshm_result heap_send(const heap_request *ask, const rlshm_tree *value, bool sends_digest, reply *out,
                       waiter *wait);
/* Sends an OP_GET. Gives a view of the object, or a copy, or copies its arrays to `into` if that is not
 * NULL. */
rlshm_result heap_fetch(const heap_request *ask, bool as_view, const rlshm_tree *into, waiter *wait,
                        rlshm_view **out);
/* Sends OP_KEYS until it has all the keys. */
rlshm_result heap_list(const heap_request *ask, waiter *wait, rlshm_names *out);
