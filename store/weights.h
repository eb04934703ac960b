/* The client side of weights. */
#pragma once

#include "ipc/thing.h"
#include "store/object.h"
#include "store/versions.h"

struct rlshm_weights {
    thing thing;
    _Atomic uint64_t adopted_from; /* the id of the thing that it last took a version of */
    /* Buffers stay mapped from one version to the next, which saves their page faults. */
    turn cache_turn;
    _Atomic uint64_t swept_at; /* a value of `slot_changes` */
    struct {
        uint64_t segment_id;
        mapping *mapping;
    } cache[MAX_SLOTS];
};

static inline weights_shared *weights_shared_of(const grip *grip) {
    return (weights_shared *)grip->segment->base;
}

/* Also unmaps the buffers that have been retired since the last call. */
rlshm_result weights_acquire(rlshm_weights *weights, waiter *wait, grip **out);

/* Waits for `version` or a later one, and gives the value of `newest` that it saw. */
rlshm_result weights_await(rlshm_weights *weights, uint64_t version, waiter *wait, grip **grip,
                           uint64_t *newest);

/* Maps a buffer that the caller has pinned or been granted. Release it with mapping_unref(). */
rlshm_result weights_map(rlshm_weights *weights, const grip *grip, uint32_t slot, uint64_t segment_id,
                         bool as_view, waiter *wait, mapping **out);

/* NULL for a buffer with its arrays in host memory. */
const gpu_handle *buffer_gpu(const mapping *buffer);
/* Where a mapped buffer's arrays are. GPU memory is mapped on first use, and stays while the buffer does. */
rlshm_result buffer_data(rlshm_weights *weights, const grip *grip, uint64_t segment_id, mapping *buffer,
                         waiter *wait, object_data *out);
/* RESULT_STALE if its GPU memory is legacy, and was lost while it was used. */
rlshm_result buffer_confirm(rlshm_weights *weights, const grip *grip, uint64_t segment_id,
                            const mapping *buffer, waiter *wait);

/* After RESULT_STALE: opens the name again, so that the call can start over. */
rlshm_result weights_refresh(rlshm_weights *weights, waiter *wait);
