/* Delivering results to a GPU through two pinned buffers, so that one is filled while the other is copied.
 * A buffer is used again only after the stream has passed its copy. */
#pragma once

#include "base/lock.h"
#include "gpu/transfer.h"

typedef struct {
    lock lock;
    int device; /* of the memory's context, and of the event */
    void *memory, *event;
    uint64_t bytes;
} pinned_buffer;

/* It starts zeroed. */
typedef struct {
    pinned_buffer buffers[2];
    _Atomic unsigned next;
} staging_pool;

void staging_pool_deinit(staging_pool *staging);

/* One result on its way. It starts zeroed. */
typedef struct {
    const rlshm_array *on_host; /* the arrays to fill */
    const rlshm_array *outputs;
    size_t count;
    int device;
    pinned_buffer *buffer; /* NULL if the outputs are on the host themselves */
    pinned_buffer spare;   /* for a third thread at once */
} upload;

rlshm_result upload_prepare(staging_pool *staging, upload *upload);
rlshm_result upload_queue(upload *upload);
void upload_release(upload *upload);

/* The outputs are dense, and on the host or on one GPU. */
static inline rlshm_result upload_open(staging_pool *staging, const rlshm_array *outputs, size_t count,
                                       upload *upload) {
    upload->on_host = upload->outputs = outputs;
    upload->count = count;
    return UNLIKELY(any_on_gpu(outputs, count)) ? upload_prepare(staging, upload) : RLSHM_OK;
}

/* Queues the copies on the caller's stream, and does not wait for them. */
static inline rlshm_result upload_send(upload *upload) {
    return UNLIKELY(upload->buffer) ? upload_queue(upload) : RLSHM_OK;
}

static inline void upload_deinit(upload *upload) {
    if (UNLIKELY(upload->buffer))
        upload_release(upload);
}
