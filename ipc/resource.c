#include "ipc/resource.h"

#include "base/error.h"

rlshm_result resource_init(resource *resource, rlshm_job *job, uint32_t kind, const char *kind_name,
                           const char *name) {
    TRY(resource_name_check(kind_name, name));
    TRY(job_add_name(job, name));
    resource->job = job_ref(job);
    resource->kind = kind;
    resource->kind_name = kind_name;
    snprintf(resource->name, sizeof resource->name, "%s", name);
    handle_format(job->connection.address.socket, job->connection.address.job, name, resource->handle);
    lock_acquire(&job->resources_lock);
    resource->next = job->resources;
    job->resources = resource;
    lock_release(&job->resources_lock);
    return RLSHM_OK;
}

static void binding_invalidate(binding *binding) {
    mapping_invalidate(binding->segment);
    if (binding->second_segment)
        mapping_invalidate(binding->second_segment);
}

static void binding_free(binding *binding) {
    mapping_unref(binding->second_segment);
    mapping_unref(binding->segment);
    mapping_unref(binding->area);
    free(binding);
}

static void free_bindings_from(binding *newest) {
    for (binding *each = newest, *older; each; each = older) {
        older = each->older;
        binding_free(each);
    }
}

void resource_free_old_bindings(resource *resource) {
    lock_acquire(&resource->lock);
    binding *current = atomic_load(&resource->binding);
    binding *old = current ? TAKE(current->older) : NULL;
    lock_release(&resource->lock);
    free_bindings_from(old);
}

void resource_deinit(resource *resource) {
    if (!resource->job)
        return;
    lock_acquire(&resource->job->resources_lock);
    struct resource **link = &resource->job->resources;
    while (*link != resource)
        link = &(*link)->next;
    *link = resource->next;
    lock_release(&resource->job->resources_lock);
    if (resource->unmap_extras)
        resource->unmap_extras(resource);
    free_bindings_from(resource->binding);
    job_drop_name(resource->job, resource->name);
    rlshm_job_close(TAKE(resource->job));
}

void resource_unmap_if_retired(resource *resource) {
    binding *current = atomic_load(&resource->binding);
    if (!current || atomic_load(&((segment_header *)current->segment->base)->state) != SEGMENT_RETIRED)
        return;
    binding_invalidate(current);
    if (resource->unmap_extras)
        resource->unmap_extras(resource);
}

void resources_unmap_retired(rlshm_job *job) {
    lock_acquire(&job->resources_lock);
    for (resource *each = job->resources; each; each = each->next)
        resource_unmap_if_retired(each);
    lock_release(&job->resources_lock);
}

rlshm_result resource_open(resource *resource, request open, reply *out, waiter *wait) {
    open.op = OP_OPEN;
    open.kind = resource->kind;
    open.name = resource->name;
    open.open_flags = job_open_flags(resource->job, open.open_flags, wait);
    open.is_invalidated_if_lost = true;
    rlshm_result result = job_call(resource->job, &open, out, wait);
    /* The supervisor has just rewritten the segment's state, so a stray write is not mistaken for a removal
     * here. */
    resource_unmap_if_retired(resource);
    return result;
}

rlshm_result resource_install(resource *resource, reply *opened, binding *block, uint64_t bytes) {
    block->resource_id = opened->subject;
    block->segment = TAKE(opened->segment);
    block->area = TAKE(opened->area);
    block->job = resource->job;
    block->client_slot = opened->client_slot;
    if (!block->segment || block->segment->bytes < bytes) {
        binding_free(block);
        return resource_add_context(resource,
                                    fail(RLSHM_E_CORRUPT, "its segment is smaller than its layout"));
    }
    lock_acquire(&resource->lock);
    binding *current = atomic_load(&resource->binding);
    bool same = current && current->resource_id == block->resource_id && current->area == block->area &&
                !atomic_load(&current->segment->is_invalidated);
    if (!same) {
        if (current)
            binding_invalidate(current);
        block->older = current;
        atomic_store_explicit(&resource->binding, block, memory_order_release);
    }
    lock_release(&resource->lock);
    if (same)
        binding_free(block);
    return RLSHM_OK;
}
