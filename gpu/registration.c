#include "gpu/registration.h"

#include "base/lock.h"

struct registration {
    char *base;
    uint64_t bytes;
    int device;
    bool is_pinned, is_addressable;
    unsigned references;
    struct registration *next;
};

static lock pinning_lock; /* held to pin or unpin, which may take seconds */
static lock list_lock;    /* held as well to change the list */
static registration *registrations;

static void pin(registration *made, bool writable) {
    const gpu_plugin *gpu = gpu_in_use();
    /* Not every GPU can pin memory read-only. */
    for (int as_writable = writable; gpu && !made->is_pinned && as_writable <= 1; as_writable++)
        made->is_pinned = gpu->register_host(made->device, made->base, made->bytes, as_writable,
                                             &made->is_addressable) == RLSHM_OK;
}

static rlshm_result find_or_add(int device, const mapping *mapping, bool writable, registration **out) {
    registration *found = registrations;
    while (found && found->base != mapping->base)
        found = found->next;
    if (!found) {
        found = malloc(sizeof *found);
        if (!found)
            return fail_memory();
        *found = (registration){
            .base = mapping->base, .bytes = mapping->bytes, .device = device, .next = registrations};
        pin(found, writable);
        lock_acquire(&list_lock);
        registrations = found;
        lock_release(&list_lock);
    }
    found->references++;
    *out = found;
    return RLSHM_OK;
}

rlshm_result registration_acquire(int device, const mapping *mapping, bool writable, registration **out) {
    ASSERT(mapping->mode != MAPPING_VIEW);
    TRY(gpu_require(&(const gpu_plugin *){NULL}));
    lock_acquire(&pinning_lock);
    rlshm_result result = find_or_add(device, mapping, writable, out);
    lock_release(&pinning_lock);
    return result;
}

void registration_release(registration *registration) {
    if (!registration)
        return;
    lock_acquire(&pinning_lock);
    if (--registration->references == 0) {
        lock_acquire(&list_lock);
        struct registration **link = &registrations;
        while (*link != registration)
            link = &(*link)->next;
        *link = registration->next;
        lock_release(&list_lock);
        if (registration->is_pinned)
            GPU_CLEAN_UP(unregister_host, registration->device, registration->base);
        free(registration);
    }
    lock_release(&pinning_lock);
}

bool registration_find(const void *address, const char **start, uint64_t *bytes) {
    lock_acquire(&list_lock);
    const registration *each = registrations;
    while (each && !(each->is_addressable && (uintptr_t)address - (uintptr_t)each->base < each->bytes))
        each = each->next;
    if (each) {
        *start = each->base;
        *bytes = each->bytes;
    }
    lock_release(&list_lock);
    return each != NULL;
}
