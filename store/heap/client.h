/* The client's half of the protocol in protocol.h. */
#pragma once

#include "ipc/view.h"
#include "store/heap/protocol.h"

/* A request to a heap, which is found by its name each time. */
typedef struct {
    rlshm_job *job;
    uint32_t kind;
    const char *name;
    uint32_t op;
    const char *key; /* may be NULL */
    message_struct fields, reply_fields;
    bool is_query;
} heap_request;

rlshm_result key_check(const char *what, const char *key);

/* As job_call(). */
rlshm_result heap_call(const heap_request *ask, reply *out, waiter *wait);

/* For OP_PUT. Fills in the heap_put_request at the start of the request's struct. */
rlshm_result heap_send(const heap_request *ask, const rlshm_tree *value, bool sends_digest, reply *out,
                       waiter *wait);
/* For OP_GET: a view, or a copy, or a copy into `into`. */
rlshm_result heap_fetch(const heap_request *ask, bool as_view, const rlshm_tree *into, waiter *wait,
                        rlshm_view **out);
/* For OP_KEYS. */
rlshm_result heap_list(const heap_request *ask, waiter *wait, rlshm_names *out);
