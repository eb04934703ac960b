/* The client side of a queue. It keeps no state: each request names the queue. */
#pragma once

#include "store/objects.h"

struct rlshm_queue {
    rlshm_job *job;
    char name[RLSHM_MAX_NAME + 1];
    char handle[HANDLE_BYTES];
    _Atomic bool told_of_restart;
};

static inline heap_request queue_request(const rlshm_queue *queue, uint32_t op, const char *key,
                                         uint64_t first, uint64_t second) {
    return (heap_request){queue->job, KIND_QUEUE, queue->name, op, key, {first, second}};
}

/* Makes a change and, if the queue is durable, waits for the disk. `sample` and `value` may be NULL. */
rlshm_result queue_change(heap_request ask, const rlshm_tree *sample, uint64_t *value, waiter *wait);
