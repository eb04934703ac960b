/* The client side of weights. */
#pragma once

#include "ipc/resource.h"
#include "ipc/view.h"
#include "weights/protocol.h"

struct rlshm_weights {
    resource resource;
    _Atomic uint64_t adopted_from; /* the id of the resource that it last took a version of */
    /* Buffers stay mapped from one version to the next, which saves their page faults. */
    lock cache_lock;
    _Atomic uint64_t swept_at; /* a value of `slot_changes` */
    struct {
        uint64_t segment_id;
        mapping *mapping;
    } cache[MAX_SLOTS];
};

static inline weights_shared *weights_shared_of(const binding *binding) {
    return (weights_shared *)binding->segment->base;
}

static inline void version_raise(_Atomic uint64_t *latest, uint64_t version) {
    uint64_t had = atomic_load(latest);
    while (had < version && !atomic_compare_exchange_weak(latest, &had, version))
        continue;
}

/* The latest version that this attachment has published, alone or as one of several ranks. */
static inline _Atomic uint64_t *own_published(const binding *binding) {
    return &weights_shared_of(binding)->published_by[binding->client_slot];
}

/* Of weights or a shared tree, which starts zeroed. Close it also after a failure. */
rlshm_result weights_init(rlshm_weights *weights, rlshm_job *job, uint32_t kind, const char *name,
                          open_flags flags, shared_options options, waiter *wait);
/* `device` may be the host. */
rlshm_result weights_choose_device(int device, bool legacy_ipc, weights_options *out);

/* Also unmaps the buffers that have been retired since the last call. */
rlshm_result weights_acquire(rlshm_weights *weights, waiter *wait, binding **out);

/* Waits for `version` or a later one, and gives the value of `newest` that it saw. */
rlshm_result weights_await(rlshm_weights *weights, uint64_t version, waiter *wait, binding **binding,
                           uint64_t *newest);

/* Maps a buffer that the caller has pinned or been granted. Only with MAPPING_SHARED is it the cached
 * mapping. Release it with mapping_unref(). */
rlshm_result weights_map(rlshm_weights *weights, const binding *binding, uint32_t slot, uint64_t segment_id,
                         mapping_mode mode, waiter *wait, mapping **out);

/* NULL for a buffer with its arrays in host memory. */
const gpu_handle *buffer_gpu(const mapping *buffer);
/* Where a mapped buffer's arrays are. GPU memory is mapped on first use, and stays while the buffer does. */
rlshm_result buffer_data(rlshm_weights *weights, const binding *binding, uint64_t segment_id, mapping *buffer,
                         waiter *wait, object_data *out);
/* RESULT_STALE if its GPU memory is legacy, and was lost while it was used. */
rlshm_result buffer_confirm(rlshm_weights *weights, const binding *binding, uint64_t segment_id,
                            const mapping *buffer, waiter *wait);

/* After RESULT_STALE: opens the name again, so that the call can start over. */
rlshm_result weights_refresh(rlshm_weights *weights, waiter *wait);

/* ---- publisher.c ---- */

/* A buffer that is being filled. */
typedef struct {
    binding *binding;
    hazard_slot *hazard;
    uint64_t ticket, slot, segment_id;
    mapping *buffer;
    object_data data;
} draft;

void draft_deinit(draft *draft);
rlshm_result draft_begin(rlshm_weights *weights, const object_plan *plan, uint64_t version, waiter *wait,
                         draft *out);
/* For one that has its binding, slot and segment. */
rlshm_result draft_map(rlshm_weights *weights, draft *draft, uint64_t head_bytes, uint64_t bytes,
                       waiter *wait);
/* `*version` is the one that is wanted, or 0. */
rlshm_result draft_commit(rlshm_weights *weights, const draft *draft, const uint64_t *digest,
                          uint64_t *version, waiter *wait);

static inline bool wants_digest(rlshm_digest choice, const draft *draft) {
    return choice == RLSHM_DIGEST_ALWAYS ||
           (choice == RLSHM_DIGEST_ON_HOST && draft->data.device == RLSHM_HOST);
}

static inline object_style style_of(const rlshm_publish_options *options) {
    return (object_style){.floats = options->dtype, .shards = options->shards, .dtypes = options->dtypes};
}

rlshm_result weights_publish_plan(rlshm_weights *weights, const object_plan *plan,
                                  const rlshm_publish_options *options, uint64_t *version, waiter *wait);

/* Gives 0 for a version with no digest, and RESULT_STALE if the buffer is gone. */
rlshm_result weights_digest(rlshm_weights *weights, const binding *binding, uint64_t buffer_id, waiter *wait,
                            uint64_t *digest);

/* ---- shards.c ---- */

/* `planned` is how making the plan went. */
rlshm_result publish_shards(rlshm_weights *weights, const object_plan *plan, rlshm_result planned,
                            const rlshm_publish_options *options, uint64_t *version, waiter *wait);
