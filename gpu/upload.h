/* Uploading a call's results to a GPU. The call writes them to a pinned buffer, from which they are copied
 * asynchronously. */
#pragma once

#include "gpu/pinned_pool.h"
#include "gpu/transfer.h"

/* The upload of one call's outputs. Start with a zeroed struct, call upload_open(), fill `on_host`, and call
 * upload_send(). Always end with upload_deinit(). */
typedef struct {
    const rlshm_array *on_host; /* the arrays to fill */
    const rlshm_array *outputs;
    size_t count;
    pinned_buffer *buffer; /* NULL if the outputs are on the host themselves */
} upload;

/* The slow paths of the two functions below. */
rlshm_result upload_open_slow(upload *upload, waiter *wait);
rlshm_result upload_send_slow(upload *upload);

/* Sets `upload->on_host`. The outputs must be dense, and each is on the host or on one and the same GPU. */
static inline rlshm_result upload_open(const rlshm_array *outputs, size_t count, waiter *wait,
                                       upload *upload) {
    upload->on_host = upload->outputs = outputs;
    upload->count = count;
    return UNLIKELY(any_on_gpu(outputs, count)) ? upload_open_slow(upload, wait) : RLSHM_OK;
}

/* Queues the copies on the caller's stream, and does not wait for them. */
static inline rlshm_result upload_send(upload *upload) {
    return UNLIKELY(upload->buffer) ? upload_send_slow(upload) : RLSHM_OK;
}

static inline void upload_deinit(upload *upload) {
    if (UNLIKELY(upload->buffer))
        pinned_give_back(upload->buffer);
}
