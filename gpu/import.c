#include "gpu/import.h"

#include "base/lock.h"
#include "gpu/range.h"

static lock list_lock;
static gpu_import *read_only_imports;

static bool is_writable(const gpu_import *import) {
    return import->segment->mode == MAPPING_SHARED || import->segment->mode == MAPPING_SHARED_ACROSS_FORK;
}

static bool is_listed(const gpu_import *import) {
    return import->handle.bytes && !is_writable(import);
}

/* The next GPU that holds something of the import, or RLSHM_HOST. */
static int next_holder(const gpu_import *import) {
    for (int device = RLSHM_CUDA(0); import->handle.bytes && device <= RLSHM_MAX_GPUS; device++)
        if (import->addresses[device])
            return device;
    return import->registered_on;
}

static void release_next(leftover *leftover);

/* Each GPU is waited for in turn. */
static void import_end(mapping *segment) {
    gpu_import *import = segment->gpu_import;
    int device = next_holder(import);
    if (device) {
        leftover_add(&import->leftover, device, release_next);
        return;
    }
    if (is_listed(import)) {
        lock_acquire(&list_lock);
        gpu_import **link = &read_only_imports;
        while (*link != import)
            link = &(*link)->next;
        *link = import->next;
        lock_release(&list_lock);
    }
    free(import);
    mapping_free(segment);
}

static void release_next(leftover *leftover) {
    gpu_import *import = (gpu_import *)leftover;
    int device = next_holder(import);
    char *address = atomic_exchange(&import->addresses[device], NULL);
    if (address) {
        GPU_CLEAN_UP(unmap, device, &import->handle, address);
    } else {
        registration_release(import->registration);
        import->registered_on = RLSHM_HOST;
    }
    import_end(import->segment);
}

rlshm_result gpu_import_add(mapping *segment, const gpu_handle *handle) {
    gpu_import *import = calloc(1, sizeof *import);
    if (!import)
        return fail_memory();
    import->segment = segment;
    if (handle)
        import->handle = *handle;
    segment->gpu_import = import;
    segment->end_gpu_import = import_end;
    if (is_listed(import)) {
        lock_acquire(&list_lock);
        import->next = read_only_imports;
        read_only_imports = import;
        lock_release(&list_lock);
    }
    return RLSHM_OK;
}

rlshm_result gpu_import_map(gpu_import *import, int device, int fd) {
    void *address;
    TRY(GPU(map, device, &import->handle, fd, is_writable(import), &address));
    if (!atomic_compare_exchange_strong(&import->addresses[device], &(char *){NULL}, address))
        return GPU(unmap, device, &import->handle, address);
    return RLSHM_OK;
}

rlshm_result gpu_import_register(gpu_import *import, int device) {
    registration *made;
    if (import->registration)
        return RLSHM_OK;
    TRY(registration_acquire(device, import->segment, is_writable(import), &made));
    if (atomic_compare_exchange_strong(&import->registration, &(registration *){NULL}, made))
        import->registered_on = device;
    else
        registration_release(made);
    return RLSHM_OK;
}

bool gpu_is_read_only(const rlshm_array *array) {
    bool inside = false;
    if (!array->device)
        return false;
    lock_acquire(&list_lock);
    for (const gpu_import *each = read_only_imports; each && !inside; each = each->next) {
        const char *start = each->addresses[array->device];
        inside = start && (uintptr_t)array->data - (uintptr_t)start < each->handle.bytes;
    }
    lock_release(&list_lock);
    return inside || gpu_range_is_read_only(array->data);
}
