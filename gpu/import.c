#include "gpu/import.h"

#include "base/lock.h"

static lock list_lock;
static gpu_import *read_only;

rlshm_result gpu_import_new(const gpu_handle *handle, bool writable, gpu_import **out) {
    *out = calloc(1, sizeof **out);
    if (!*out)
        return fail_memory();
    (*out)->handle = *handle;
    (*out)->writable = writable;
    if (!writable) {
        lock_acquire(&list_lock);
        (*out)->next = read_only;
        read_only = *out;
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

/* It runs on the way out of failed calls, so it leaves their error alone. */
void gpu_import_free(void *import) {
    gpu_import *gone = import;
    char error[ERROR_BYTES];
    if (!gone->writable) {
        lock_acquire(&list_lock);
        gpu_import **link = &read_only;
        while (*link != gone)
            link = &(*link)->next;
        *link = gone->next;
        lock_release(&list_lock);
    }
    snprintf(error, sizeof error, "%s", rlshm_last_error());
    /* These fail only in a context that is dead, or a forked child's, and neither reads any more. */
    if (gone->address && (GPU(await_device, gone->device) != RLSHM_OK ||
                          GPU(unmap, gone->device, &gone->handle, gone->address) != RLSHM_OK))
        error_set("%s", error);
    free(gone);
}

bool gpu_is_read_only(const void *address) {
    bool inside = false;
    lock_acquire(&list_lock);
    for (const gpu_import *each = read_only; each && !inside; each = each->next)
        inside = each->address && (uintptr_t)address - (uintptr_t)each->address < each->handle.bytes;
    lock_release(&list_lock);
    return inside;
}
