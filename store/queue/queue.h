/* The client side of a queue, which carries samples from writers to takers in rollout groups.
 *
 * A rollout group becomes ready when all its samples have been put. A taker leases ready groups, and they are
 * handed out again unless it acknowledges them (lease.c). The supervisor has all the state, in a heap
 * (server/server.h). A handle has only the queue's name, which goes with each request.
 */
#pragma once

#include "store/heap/client.h"
#include "store/queue/protocol.h"

struct rlshm_queue {
    rlshm_job *job;
    char name[RLSHM_MAX_NAME + 1];
    char handle[HANDLE_BYTES];
    _Atomic bool told_of_restart; /* a PUT_AFTER_RESTART has been logged */
};

#define NO_FIELDS ((message_struct){0})

static inline heap_request queue_request(const rlshm_queue *queue, uint32_t op, const char *key,
                                         message_struct fields) {
    return (heap_request){.job = queue->job,
                          .kind = KIND_QUEUE,
                          .name = queue->name,
                          .op = op,
                          .key = key,
                          .fields = fields,
                          .is_query = queue_op_is_query(op)};
}

/* The object of an OP_PUT. */
typedef struct {
    const rlshm_tree *tree;
    bool needs_digest;
} queue_sample;

/* Makes a change and, if the queue is durable, waits for the disk. `sample` and `out` may be NULL. */
rlshm_result queue_change(const rlshm_queue *queue, heap_request ask, const queue_sample *sample,
                          queue_change_reply *out, waiter *wait);
