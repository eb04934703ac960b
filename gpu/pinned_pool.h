/* The process's pool of pinned buffers, through which rows travel to and from GPUs.
 *
 * Pinning is slow, and unpinning waits for the whole GPU. So a buffer is kept for later calls of about its
 * size, until rlshm_gpu_release(). It is reused only after its last copy has finished. */
#pragma once

#include "gpu/leftovers.h"

typedef struct pinned_buffer {
    leftover leftover;
    int device; /* of the memory's context, and of the event */
    char *memory;
    uint64_t bytes;
    void *event; /* behind the last copy; NULL before the first */
    struct pinned_buffer *next;
} pinned_buffer;

/* Takes a buffer of at least `bytes`. Waits if the GPU is several buffers behind. */
rlshm_result pinned_take(int device, uint64_t bytes, waiter *wait, pinned_buffer **out);
/* Call this after queuing copies from or to the buffer on the caller's stream. */
rlshm_result pinned_mark_busy(pinned_buffer *buffer);
/* Accepts NULL. It calls no CUDA, and the buffer may still be busy. */
void pinned_give_back(pinned_buffer *buffer);
