#include "gpu/import.h"

#include "base/lock.h"

static lock list_lock;
static gpu_import *read_only_imports;

rlshm_result gpu_import_new(const gpu_handle *handle, bool writable, gpu_import **out) {
    *out = calloc(1, sizeof **out);
    if (!*out)
        return fail_memory();
    (*out)->handle = *handle;
    (*out)->writable = writable;
    if (!writable) {
        lock_acquire(&list_lock);
        (*out)->next = read_only_imports;
        read_only_imports = *out;
        lock_release(&list_lock);
    }
    return RLSHM_OK;
}

rlshm_result gpu_import_map(gpu_import *import, int fd) {
    int device;
    void *address;
    TRY(GPU(find, &import->handle.uuid, &device));
    TRY(GPU(map, device, &import->handle, fd, import->writable, &address));
    import->device = device;
    if (!atomic_compare_exchange_strong(&import->address, &(char *){NULL}, address))
        return GPU(unmap, device, &import->handle, address);
    return RLSHM_OK;
}

/* This also runs in the cleanup of failed calls, so it preserves the thread's error message. */
void gpu_import_free(void *import) {
    gpu_import *gone = import;
    char error[ERROR_BYTES];
    if (!gone->writable) {
        lock_acquire(&list_lock);
        gpu_import **link = &read_only_imports;
        while (*link && *link != gone)
            link = &(*link)->next;
        ASSERT(*link);
        *link = gone->next;
        lock_release(&list_lock);
    }
    snprintf(error, sizeof error, "%s", rlshm_last_error());
    /* These calls fail only in a dead context or in a forked child, and neither can read the memory any
     * more. */
    if (gone->address && (GPU(await_device, gone->device) != RLSHM_OK ||
                          GPU(unmap, gone->device, &gone->handle, gone->address) != RLSHM_OK))
        error_set("%s", error);
    free(gone);
}

bool gpu_is_read_only(const void *address) {
    bool inside = false;
    lock_acquire(&list_lock);
    for (const gpu_import *each = read_only_imports; each && !inside; each = each->next)
        inside = each->address && (uintptr_t)address - (uintptr_t)each->address < each->handle.bytes;
    lock_release(&list_lock);
    return inside;
}
