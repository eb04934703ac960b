/* The client side of weights: numbered versions of a tree of arrays, which publishers write and readers take
 * whole. protocol.h says how the two keep out of each other's way.
 *
 *   weights.c      opening, mapping buffers, and waiting for a version
 *   publisher.c    publishing from one process
 *   shards.c       publishing from the ranks of a rank group
 *   reader.c       pulling, viewing and binding
 *   shared_tree.c  weights whose one version is written in place
 *
 * RESULT_STALE from a function here means that the binding or a buffer has gone, as after a restore. The
 * caller then calls weights_refresh() and starts over.
 */
#pragma once

#include "ipc/resource.h"
#include "ipc/view.h"
#include "weights/protocol.h"

struct rlshm_weights {
    resource resource;
    _Atomic uint64_t adopted_from; /* the id of the resource that this handle last took a version of */
    /* Buffers stay mapped from one version to the next, which saves their page faults. */
    lock cache_lock;
    _Atomic uint64_t swept_at; /* the value of `slot_changes` when the cache was last swept */
    struct {
        uint64_t segment_id;
        mapping *mapping;
    } cache[MAX_SLOTS];
};

static inline weights_shared *weights_shared_of(const binding *binding) {
    return (weights_shared *)binding->segment->base;
}

/* Raises `*latest` to `version`, and never lowers it. */
static inline void version_raise(_Atomic uint64_t *latest, uint64_t version) {
    uint64_t had = atomic_load(latest);
    while (had < version && !atomic_compare_exchange_weak(latest, &had, version))
        continue;
}

/* The latest version that this attachment has published, alone or as one of several ranks. */
static inline _Atomic uint64_t *own_published(const binding *binding) {
    return &weights_shared_of(binding)->published_by[binding->client_slot];
}

/* Opens weights or a shared tree. `*weights` starts zeroed, and must be closed even after a failure. */
rlshm_result weights_init(rlshm_weights *weights, rlshm_job *job, uint32_t kind, const char *name,
                          open_flags flags, shared_options options, waiter *wait);
/* Turns a device, which may be the host, into the spec of weights that are kept there. */
rlshm_result weights_choose_device(int device, bool legacy_ipc, weights_options *out);

/* Gives the live binding, and reopens the name if there is none. Also unmaps the buffers that have been
 * retired since the last call. */
rlshm_result weights_acquire(rlshm_weights *weights, waiter *wait, binding **out);

/* Waits for `version` or a later one. `*newest` gets the value of weights_shared.newest that was seen. */
rlshm_result weights_await(rlshm_weights *weights, uint64_t version, waiter *wait, binding **binding,
                           uint64_t *newest);

/* Maps a buffer that the caller has pinned or been granted. Only MAPPING_SHARED uses the cache. Release the
 * mapping with mapping_unref(). */
rlshm_result weights_map(rlshm_weights *weights, const binding *binding, uint32_t slot, uint64_t segment_id,
                         mapping_mode mode, waiter *wait, mapping **out);

/* The GPU memory that has the buffer's arrays, or NULL if they are in host memory. */
const gpu_handle *buffer_gpu(const mapping *buffer);
/* Locates a mapped buffer's arrays. GPU memory is mapped on first use, and stays mapped with the buffer. */
rlshm_result buffer_data(rlshm_weights *weights, const binding *binding, uint64_t segment_id, mapping *buffer,
                         waiter *wait, object_data *out);
/* Call this after using a buffer. Returns RESULT_STALE if its arrays were in legacy GPU memory that has been
 * lost meanwhile. */
rlshm_result buffer_confirm(rlshm_weights *weights, const binding *binding, uint64_t segment_id,
                            const mapping *buffer, waiter *wait);

/* After RESULT_STALE: opens the name again, so that the call can start over. */
rlshm_result weights_refresh(rlshm_weights *weights, waiter *wait);

/* ---- publisher.c ---- */

/* A version that is being written and has not been committed. */
typedef struct {
    binding *binding;
    hazard_slot *hazard; /* has the ticket or, on ranks other than 0, a pin on the buffer */
    uint64_t ticket, slot, segment_id;
    mapping *buffer;
    object_data data;
} draft;

/* Unmaps the buffer and ends the grant. It may be called twice. */
void draft_deinit(draft *draft);
/* Gets a buffer for `plan` and maps it. `*out` starts zeroed, and needs draft_deinit() even after a
 * failure. */
rlshm_result draft_begin(rlshm_weights *weights, const object_plan *plan, uint64_t version, waiter *wait,
                         draft *out);
/* Maps the buffer of a draft whose binding, hazard, slot and segment id are set, and checks its size. */
rlshm_result draft_map(rlshm_weights *weights, draft *draft, uint64_t head_bytes, uint64_t bytes,
                       waiter *wait);
/* Makes the draft the newest version. `*version` is the wanted number, or 0 for the next, and gets the number
 * that was given. `digest` may be NULL. */
rlshm_result draft_commit(rlshm_weights *weights, const draft *draft, const uint64_t *digest,
                          uint64_t *version, waiter *wait);

static inline bool wants_digest(rlshm_digest choice, const draft *draft) {
    return choice == RLSHM_DIGEST_ALWAYS ||
           (choice == RLSHM_DIGEST_ON_HOST && draft->data.device == RLSHM_HOST);
}

static inline object_style style_of(const rlshm_publish_options *options) {
    return (object_style){.floats = options->dtype, .shards = options->shards, .dtypes = options->dtypes};
}

/* Publishes from this process alone. `*version` is as for draft_commit(). */
rlshm_result weights_publish_plan(rlshm_weights *weights, const object_plan *plan,
                                  const rlshm_publish_options *options, uint64_t *version, waiter *wait);

/* Asks for the digest of a buffer's version, which is 0 if it has none. RESULT_STALE if the buffer is
 * gone. */
rlshm_result weights_digest(rlshm_weights *weights, const binding *binding, uint64_t buffer_id, waiter *wait,
                            uint64_t *digest);

/* ---- shards.c ---- */

/* Publishes together with the other ranks of `options->group`. `planned` is the result of making `plan`. A
 * failure there is reported on every rank. */
rlshm_result publish_shards(rlshm_weights *weights, const object_plan *plan, rlshm_result planned,
                            const rlshm_publish_options *options, uint64_t *version, waiter *wait);
