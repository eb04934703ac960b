/* The client side of anything with a name in a job: what tables, weights and shared trees have in common.
 *
 * A resource is a name and, once it has been opened, a binding on its first segment. Each call asks whether
 * that segment is live. If it is not (after a fork, a removal or the loss of the supervisor), the call
 * opens the name again and gets a new binding. Old bindings are invalidated but stay allocated while other
 * threads may be using them: until the resource is closed, unless its kind knows better.
 */
#pragma once

#include "base/error.h"
#include "ipc/job.h"

/* A kind extends this by making it the first member of a larger block. */
typedef struct binding {
    uint64_t resource_id;
    mapping *segment;
    mapping *area; /* of the attachment that it was opened under */
    rlshm_job *job;
    uint32_t client_slot;
    struct binding *older;
    mapping *second_segment; /* the kind may set it before resource_install(), which takes it over */
} binding;

typedef struct resource {
    binding *_Atomic binding;
    rlshm_job *job;
    uint32_t kind;
    const char *kind_name;
    lock lock;
    /* Lets go of whatever else of a retired resource is mapped. May be NULL. */
    void (*unmap_extras)(struct resource *resource);
    struct resource *next;
    char name[RLSHM_MAX_NAME + 1];
    char handle[HANDLE_BYTES];
} resource;

/* The resource starts zeroed. resource_deinit() is safe after a failure. */
rlshm_result resource_init(resource *resource, rlshm_job *job, uint32_t kind, const char *kind_name,
                           const char *name);
void resource_deinit(resource *resource);

/* The supervisor may be down, if its memory is kept for the next. The state is read last, since the look at
 * the supervisor invalidates the mappings of an attachment that turns out to be lost. */
static inline bool binding_is_live(const binding *binding) {
    return (LIKELY(area_has_supervisor((client_area *)binding->area->base)) ||
            (segment_is_live(binding->segment->base) && job_memory_is_kept(binding->job))) &&
           segment_is_live(binding->segment->base);
}

static inline binding *resource_live_binding(resource *resource) {
    binding *current = atomic_load_explicit(&resource->binding, memory_order_acquire);
    return LIKELY(current && binding_is_live(current)) ? current : NULL;
}

/* Unmaps and frees every binding but the current one. No thread may be using those. */
void resource_free_old_bindings(resource *resource);

/* Sends OP_OPEN for the resource's name. `open` has the flags, and the kind's structs and payload. */
rlshm_result resource_open(resource *resource, request open, reply *out, waiter *wait);

/* Makes the segment in `opened` current, unless it already is. Takes over `block`, which is from calloc()
 * and starts with a binding. The segment must have `bytes`. */
rlshm_result resource_install(resource *resource, reply *opened, binding *block, uint64_t bytes);

static inline rlshm_result binding_take_hazard(const binding *binding, hazard_slot **out) {
    return hazard_slot_take(&((client_area *)binding->area->base)->hazards, binding->resource_id, out);
}

/* Puts the resource's kind and name in front of the current error. Returns `result`. */
static inline rlshm_result resource_add_context(const resource *resource, rlshm_result result) {
    if (UNLIKELY(result != RLSHM_OK))
        error_prefix("%s \"%s\"", resource->kind_name, resource->name);
    return result;
}

/* These unmap what was removed, so that its memory comes back. */
void resource_unmap_if_retired(resource *resource);
void resources_unmap_retired(rlshm_job *job);
