/* The client side of a resource, which is anything with a name in a job, such as a table or weights.
 *
 * A `resource` is a name and, once it has been opened, a binding to its first segment. Each call checks that
 * this segment is live. If it is not (after a fork, a removal or the loss of the supervisor), the call opens
 * the name again and gets a new binding. Other threads may still be using an old binding, so it is
 * invalidated but stays allocated until the resource is closed or its kind calls
 * resource_free_old_bindings().
 */
#pragma once

#include "base/error.h"
#include "ipc/job.h"

/* The mappings that one OP_OPEN gave. A kind extends this by making it the first member of a larger block. */
typedef struct binding {
    uint64_t resource_id;
    mapping *segment;
    mapping *area; /* of the attachment under which the resource was opened */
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
    /* Unmaps whatever else the kind has mapped, when the resource is retired or closed. May be NULL. */
    void (*unmap_extras)(struct resource *resource);
    struct resource *next;
    char name[RLSHM_MAX_NAME + 1];
    char handle[HANDLE_BYTES];
} resource;

/* The resource starts zeroed. resource_deinit() is safe after a failure. */
rlshm_result resource_init(resource *resource, rlshm_job *job, uint32_t kind, const char *kind_name,
                           const char *name);
void resource_deinit(resource *resource);

/* True if a segment that was mapped under `area` can be used. The supervisor may be down, provided that its
 * memory is kept for a successor. The segment's state is read last, because job_memory_is_kept() invalidates
 * the mappings of an attachment that turns out to be lost. */
static inline bool segment_is_usable(rlshm_job *job, const mapping *area, const mapping *segment) {
    return (LIKELY(area_has_supervisor((client_area *)area->base)) ||
            (segment_is_live(segment->base) && job_memory_is_kept(job))) &&
           segment_is_live(segment->base);
}

static inline bool binding_is_live(const binding *binding) {
    return segment_is_usable(binding->job, binding->area, binding->segment);
}

/* NULL if the resource has to be opened, or opened again. */
static inline binding *resource_live_binding(resource *resource) {
    binding *current = atomic_load_explicit(&resource->binding, memory_order_acquire);
    return LIKELY(current && binding_is_live(current)) ? current : NULL;
}

/* Unmaps and frees every binding but the current one. No thread may be using the old bindings. */
void resource_free_old_bindings(resource *resource);

/* Sends OP_OPEN for the resource's name. `open` has the flags, and the kind's structs and payload. */
rlshm_result resource_open(resource *resource, request open, reply *out, waiter *wait);

/* Makes `block` the current binding, with the segment in `opened`, unless the current binding has that
 * segment already. Takes over `block`, which is from calloc() and starts with a binding. Fails if the segment
 * is smaller than `bytes`. */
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

/* These unmap resources that were removed, so that their memory can be freed. */
void resource_unmap_if_retired(resource *resource);
void resources_unmap_retired(rlshm_job *job);
