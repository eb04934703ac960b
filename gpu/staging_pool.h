/* Uploading a call's results to a GPU. The call writes them to a pinned buffer, from which they are copied
 * asynchronously. A staging pool has two buffers, so that one is filled while the other is copied. A buffer
 * is reused only after its copy has finished. */
#pragma once

#include "base/lock.h"
#include "gpu/transfer.h"

typedef struct {
    lock lock;
    int device; /* of the memory's context, and of the event */
    void *memory, *event;
    uint64_t bytes;
} pinned_buffer;

/* A zeroed staging_pool is ready for use. */
typedef struct {
    pinned_buffer buffers[2];
    _Atomic unsigned next;
} staging_pool;

void staging_pool_deinit(staging_pool *staging);

/* The upload of one call's outputs. Start with a zeroed struct, call upload_open(), fill `on_host`, and call
 * upload_send(). Always end with upload_deinit(). */
typedef struct {
    const rlshm_array *on_host; /* the arrays to fill */
    const rlshm_array *outputs;
    size_t count;
    int device;
    pinned_buffer *buffer; /* NULL if the outputs are on the host themselves */
    pinned_buffer spare;   /* used when another thread holds the pool's buffer */
} upload;

/* The slow paths of the three functions below. */
rlshm_result upload_open_slow(staging_pool *staging, upload *upload);
rlshm_result upload_send_slow(upload *upload);
void upload_deinit_slow(upload *upload);

/* Sets `upload->on_host`. The outputs must be dense, and each is on the host or on one and the same GPU. */
static inline rlshm_result upload_open(staging_pool *staging, const rlshm_array *outputs, size_t count,
                                       upload *upload) {
    upload->on_host = upload->outputs = outputs;
    upload->count = count;
    return UNLIKELY(any_on_gpu(outputs, count)) ? upload_open_slow(staging, upload) : RLSHM_OK;
}

/* Queues the copies on the caller's stream, and does not wait for them. */
static inline rlshm_result upload_send(upload *upload) {
    return UNLIKELY(upload->buffer) ? upload_send_slow(upload) : RLSHM_OK;
}

static inline void upload_deinit(upload *upload) {
    if (UNLIKELY(upload->buffer))
        upload_deinit_slow(upload);
}
