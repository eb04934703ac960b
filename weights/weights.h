/* The client side of weights: numbered versions of a tree of arrays, which publishers write and readers take
 * whole. protocol.h says how the two keep out of each other's way.
 *
 *   weights.c      opening, mapping buffers, and waiting for a version
 *   buffers.c      reaching the arrays in a buffer, from the host or from a GPU
 *   publisher.c    publishing from one process
 *   casts.c        choosing the types that a version's arrays are stored as
 *   shards.c       publishing from the ranks of a rank group
 *   blocks.c       checking that the ranks' blocks tile each array
 *   stream.c       publishing entry by entry, with layout.c and claims.c (stream.h)
 *   kept.c         keeping earlier versions, and finding them
 *   reader.c       pulling, viewing and binding
 *   bind.c         binding at fixed addresses on a GPU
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

/* A mapped buffer, as a caller that has pinned it or been granted it knows it. */
typedef struct {
    rlshm_weights *weights;
    const binding *binding;
    uint64_t segment_id;
    mapping *mapping;
} held_buffer;

/* Asks for the descriptor of a buffer's GPU memory. Legacy memory has none. */
rlshm_result buffer_descriptor(const held_buffer *buffer, waiter *wait, reply *out);
/* Maps a buffer's GPU memory for `device`, which may be a peer of the GPU that has it. That needs no context
 * on the other GPU, nor even to see it. `out->base` is NULL if the device cannot reach the memory. */
rlshm_result buffer_reach(const held_buffer *buffer, int device, waiter *wait, object_data *out);
/* Locates a buffer's arrays for copies to or from `user`, which may be the host. GPU memory is mapped for
 * that GPU if possible, and else for its own. Host memory is registered for it. Both last as long as the
 * mapping. */
rlshm_result buffer_data(const held_buffer *buffer, int user, waiter *wait, object_data *out);
/* Call this after using a buffer. Returns RESULT_STALE if its arrays were in legacy GPU memory that has been
 * lost meanwhile. */
rlshm_result buffer_confirm(const held_buffer *buffer, waiter *wait);

/* The GPU that has the first of a tree's arrays that is on any, or RLSHM_HOST. */
int tree_first_gpu(const rlshm_tree *tree);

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
/* What a publisher asks for, beside room for its plan. */
typedef struct {
    uint64_t version; /* 0 for the next */
    uint64_t scratch_bytes;
    bool may_use_gpu; /* arrays that the plan does not show may be on a GPU */
} draft_needs;

/* Gets a buffer for `plan` and maps it. `*out` starts zeroed, and needs draft_deinit() even after a
 * failure. */
rlshm_result draft_begin(rlshm_weights *weights, const object_plan *plan, draft_needs needs, waiter *wait,
                         draft *out);
/* Maps the buffer of a draft whose binding, hazard, slot and segment id are set. */
rlshm_result draft_map(rlshm_weights *weights, draft *draft, waiter *wait);
/* Sets `draft->data` for copies from `user`, which may be the host. */
rlshm_result draft_reach(rlshm_weights *weights, draft *draft, int user, waiter *wait);
/* Decodes the tree in the draft's buffer. Release it with free(). */
static inline rlshm_result draft_read(const draft *draft, rlshm_tree **out) {
    return object_read(draft->buffer->base + OBJECT_OFFSET, draft->buffer->bytes - OBJECT_OFFSET, draft->data,
                       out);
}

/* Makes the draft the newest version. `*version` is the wanted number, or 0 for the next, and gets the number
 * that was given. `digest` may be NULL. */
rlshm_result draft_commit(rlshm_weights *weights, const draft *draft, const uint64_t *digest,
                          uint64_t *version, waiter *wait);

static inline bool wants_digest(rlshm_digest choice, const draft *draft) {
    return choice == RLSHM_DIGEST_ALWAYS ||
           (choice == RLSHM_DIGEST_ON_HOST && draft->data.device == RLSHM_HOST);
}

/* Commits a draft that this process has filled alone, as `options` say. `digest` may be NULL. */
rlshm_result draft_commit_alone(rlshm_weights *weights, const draft *draft, const uint64_t *digest,
                                const rlshm_publish_options *options, uint64_t *version, waiter *wait);

/* Publishes from this process alone. `*version` is as for draft_commit(). */
rlshm_result weights_publish_plan(rlshm_weights *weights, const object_plan *plan,
                                  const rlshm_publish_options *options, uint64_t *version, waiter *wait);

/* Asks for the digest of a buffer's version, which is 0 if it has none. RESULT_STALE if the buffer is
 * gone. */
rlshm_result weights_digest(rlshm_weights *weights, const binding *binding, uint64_t buffer_id, waiter *wait,
                            uint64_t *digest);

/* ---- casts.c ---- */

static inline bool dtype_is_wide_float(rlshm_dtype dtype) {
    return dtype_is_float(dtype) && rlshm_dtype_size(dtype) > 1;
}

/* Gives, for each node of a checked tree, the type that `options` cast it to, or 0. `*out` is NULL if they
 * ask for no cast. Release it with free(). */
rlshm_result casts_choose(const rlshm_tree *tree, const rlshm_publish_options *options, rlshm_dtype **out);
/* Fails if a pattern of the options matches no array of the whole version's tree. */
rlshm_result casts_check_patterns(const rlshm_tree *tree, const rlshm_publish_options *options);
/* Plans a version of `tree`, with the casts and shards of `options`, as object_plan_init() does. */
rlshm_result version_plan_init(object_plan *plan, const rlshm_tree *tree,
                               const rlshm_publish_options *options, bool lacks_data);

/* ---- kept.c ---- */

/* Pins the version that `options` name by number or by name. */
rlshm_result pin_chosen_version(rlshm_weights *weights, const binding *binding,
                                const rlshm_pull_options *options, hazard_slot *pin, waiter *wait);

/* ---- reader.c ---- */

/* Gives a view of a version where it is, for a copy within the library. It counts as no adoption. */
rlshm_result weights_borrow(rlshm_weights *weights, rlshm_pull_options options, waiter *wait,
                            rlshm_view **out);

/* ---- bind.c ---- */

/* A version that a model is about to be bound to. */
typedef struct {
    held_buffer buffer; /* has the arrays */
    object_data data;
    bool can_map; /* the arrays are on the model's GPU, and shared by descriptor */
} bind_source;

/* Binds a model on a GPU to a view that has been read. The view's pin passes to the model's range, if that
 * needs it. */
rlshm_result bind_on_gpu(rlshm_view *view, const bind_source *source, const rlshm_tree *model,
                         load_choice choice, int device, waiter *wait);

/* ---- shards.c ---- */

/* Gives every rank the same draft, and has rank 0 write the tree of `plan` into it. Only rank 0 needs `plan`
 * and `needs`, and `planned` is its result so far. The call ends with no meeting: `*joined` is this rank's
 * result, which the caller brings to the next. */
rlshm_result shared_draft_begin(rlshm_weights *weights, rlshm_group *group, const object_plan *plan,
                                rlshm_result planned, draft_needs needs, waiter *wait, draft *out,
                                rlshm_result *joined);
/* Has the ranks, which have met since their last writes, compute the digest and commit. `stored` is from
 * draft_read(). */
rlshm_result shared_draft_commit(rlshm_weights *weights, draft *draft, const rlshm_tree *stored,
                                 const rlshm_publish_options *options, uint64_t *version, waiter *wait);

/* Publishes together with the other ranks of `options->group`. `planned` is the result of making `plan`. A
 * failure there is reported on every rank. */
rlshm_result publish_shards(rlshm_weights *weights, const object_plan *plan, rlshm_result planned,
                            const rlshm_publish_options *options, uint64_t *version, waiter *wait);
