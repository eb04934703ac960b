#include "gpu/range.h"

static lock list_lock;
static gpu_range *ranges;

rlshm_result range_memory_open(int device, int fd, uint64_t bytes, range_memory *out) {
    uint64_t handle;
    TRY(GPU(open, device, fd, &handle));
    *out = (range_memory){.device = device, .handle = handle, .bytes = bytes};
    return RLSHM_OK;
}

rlshm_result range_memory_create(int device, uint64_t bytes, range_memory *out) {
    uint64_t handle;
    TRY(GPU(create, device, &bytes, &handle));
    *out = (range_memory){.device = device, .handle = handle, .bytes = bytes, .is_own = true};
    return RLSHM_OK;
}

void range_memory_deinit(range_memory *memory) {
    if (memory->device)
        GPU_CLEAN_UP(close, memory->device, memory->handle);
    *memory = (range_memory){0};
}

rlshm_result gpu_range_new(int device, uint64_t bytes, gpu_range **out) {
    AUTO_FREE gpu_range *made = malloc(sizeof *made);
    if (!made)
        return fail_memory();
    *made = (gpu_range){.device = device, .bytes = bytes, .references = 1};
    TRY(GPU(reserve, device, &made->bytes, (void **)&made->base));
    lock_acquire(&list_lock);
    made->next = ranges;
    *out = ranges = TAKE(made);
    lock_release(&list_lock);
    return RLSHM_OK;
}

static gpu_range *find_range(const void *address) {
    gpu_range *each = ranges;
    while (each && !gpu_range_has(each, address))
        each = each->next;
    return each;
}

gpu_range *gpu_range_at(const void *address) {
    lock_acquire(&list_lock);
    gpu_range *found = find_range(address);
    if (found)
        found->references++;
    lock_release(&list_lock);
    return found;
}

bool gpu_range_is_read_only(const void *address) {
    lock_acquire(&list_lock);
    const gpu_range *found = find_range(address);
    bool is_read_only = found && found->is_read_only;
    lock_release(&list_lock);
    return is_read_only;
}

static void range_free(leftover *leftover) {
    gpu_range *range = (gpu_range *)leftover;
    if (range->memory.device)
        GPU_CLEAN_UP(unmap_at, range->device, range->base, range->memory.bytes);
    range_memory_deinit(&range->memory);
    GPU_CLEAN_UP(unreserve, range->device, range->base, range->bytes);
    if (range->pin)
        range->release_pin(range->pin);
    free(range);
}

void gpu_range_unref(gpu_range *range) {
    if (!range)
        return;
    lock_acquire(&list_lock);
    bool is_last = --range->references == 0;
    if (is_last) {
        gpu_range **link = &ranges;
        while (*link != range)
            link = &(*link)->next;
        *link = range->next;
    }
    lock_release(&list_lock);
    if (is_last)
        leftover_add(&range->leftover, range->device, range_free);
}

rlshm_result gpu_range_exchange(gpu_range *range, range_memory *memory) {
    range_memory old = range->memory;
    ASSERT(memory->bytes <= range->bytes);
    if (old.device)
        TRY(GPU(unmap_at, range->device, range->base, old.bytes));
    rlshm_result result =
        GPU(map_at, range->device, range->base, memory->bytes, memory->handle, memory->is_own);
    if (result != RLSHM_OK) {
        if (old.device)
            GPU_CLEAN_UP(map_at, range->device, range->base, old.bytes, old.handle, old.is_own);
        return result;
    }
    range->memory = *memory;
    range->is_read_only = !memory->is_own;
    *memory = old;
    return RLSHM_OK;
}
