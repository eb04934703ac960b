/* Downloading a call's arguments from a GPU. One kernel packs the arrays, and one copy moves them to a pinned
 * buffer. Both are queued on the caller's stream, so the caller may change its arrays at once. */
#pragma once

#include "gpu/pinned_pool.h"

/* A zeroed download is empty. */
typedef struct {
    rlshm_array *arrays;   /* dense and on the host, with shapes of their own */
    pinned_buffer *buffer; /* NULL if the arrays had arrived when download_start() returned */
} download;

/* Starts to fetch the arrays, at least one of which is on a GPU. With `outlasts_call`, those on the host are
 * copied too. Arrays that are very large, or on several GPUs, are fetched before this function returns; the
 * download then has no buffer, and does not outlast the call. */
rlshm_result download_start(const rlshm_array *arrays, size_t count, bool outlasts_call, waiter *wait,
                            download *out);
/* Waits until the arrays have arrived. It may be called again after a timeout. */
rlshm_result download_await(const download *download, waiter *wait);

static inline void download_deinit(download *download) {
    if (UNLIKELY(download->arrays || download->buffer)) {
        free(TAKE(download->arrays));
        pinned_give_back(TAKE(download->buffer));
    }
}
