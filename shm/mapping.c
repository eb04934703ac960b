#include "shm/mapping.h"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "base/error.h"
#include "base/text.h"

#define ANONYMOUS_FLAGS (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE)

static pthread_mutex_t guard = PTHREAD_MUTEX_INITIALIZER;
static mapping *mappings; /* all of this process's, protected by `guard` */

void fork_guard_enter(void) {
    pthread_mutex_lock(&guard);
}

void fork_guard_leave(void) {
    pthread_mutex_unlock(&guard);
}

/* Moves a mapping to a multiple of HUGE_PAGE, and returns where it is then. */
static char *align_mapping(char *mapped, size_t length) {
    char *area = mmap(NULL, length + HUGE_PAGE, PROT_NONE, ANONYMOUS_FLAGS, -1, 0);
    if (area == MAP_FAILED)
        return mapped;
    size_t lead = round_up((uintptr_t)area, HUGE_PAGE) - (uintptr_t)area;
    char *moved = mremap(mapped, length, length, MREMAP_MAYMOVE | MREMAP_FIXED, area + lead);
    if (lead)
        munmap(area, lead);
    munmap(area + lead + length, HUGE_PAGE - lead);
    return moved == MAP_FAILED ? mapped : moved;
}

/* The kernel chooses the first address. A call with a fixed address that fails, as with an empty hugetlb
 * pool, may leave a hole there. Another thread can map into that hole at once, so it must never be unmapped.
 */
void *map_aligned(size_t bytes, int protection, int flags, int fd) {
    char *mapped = mmap(NULL, bytes, protection, flags, fd, 0);
    if (mapped == MAP_FAILED)
        return NULL;
    if (bytes < HUGE_PAGE)
        return mapped;
    size_t length = round_up(bytes, (size_t)getpagesize());
    if ((uintptr_t)mapped % HUGE_PAGE)
        mapped = align_mapping(mapped, length);
    madvise(mapped, length, MADV_DONTDUMP);
    return mapped;
}

rlshm_result mapping_new(int fd, mapping_mode mode, const void *key, mapping **out) {
    struct stat status;
    if (fstat(fd, &status) < 0)
        return fail_errno("cannot measure a segment");
    AUTO_FREE mapping *made = malloc(sizeof *made);
    if (!made)
        return fail_memory();
    size_t bytes = (size_t)status.st_size;
    char *base = map_aligned(bytes, mode == MAPPING_READ_ONLY ? PROT_READ : PROT_READ | PROT_WRITE,
                             mode == MAPPING_VIEW ? MAP_PRIVATE | MAP_NORESERVE : MAP_SHARED, fd);
    if (!base)
        return fail_errno("cannot map a segment of %s", SIZE_TEXT(bytes));
    *made = (mapping){.base = base, .bytes = bytes, .mode = mode, .key = key, .references = 1};
    made->next = mappings;
    made->link = &mappings;
    if (mappings)
        mappings->link = &made->next;
    mappings = TAKE(made);
    *out = mappings;
    return RLSHM_OK;
}

mapping *mapping_ref(mapping *mapping) {
    unsigned references = atomic_fetch_add(&mapping->references, 1);
    ASSERT(references > 0);
    return mapping;
}

void mapping_unref(mapping *mapping) {
    if (!mapping)
        return;
    unsigned references = atomic_fetch_sub(&mapping->references, 1);
    ASSERT(references > 0);
    if (references > 1)
        return;
    if (mapping->gpu_import)
        mapping->end_gpu_import(mapping);
    else
        mapping_free(mapping);
}

void mapping_free(mapping *mapping) {
    fork_guard_enter();
    ASSERT(*mapping->link == mapping);
    *mapping->link = mapping->next;
    if (mapping->next)
        mapping->next->link = mapping->link;
    munmap(mapping->base, mapping->bytes);
    fork_guard_leave();
    free(mapping);
}

void mapping_unref_at(mapping **mapping) {
    mapping_unref(*mapping);
}

void mapping_prefault(mapping *mapping) {
    madvise(mapping->base, mapping->bytes, MADV_POPULATE_READ);
}

void mapping_protect(mapping *mapping, size_t offset) {
    size_t from = round_up(offset, (size_t)getpagesize());
    if (from < mapping->bytes)
        mprotect(mapping->base + from, mapping->bytes - from, PROT_READ);
}

void mapping_invalidate(mapping *mapping) {
    if (!atomic_exchange(&mapping->is_invalidated, true))
        (void)mmap(mapping->base, mapping->bytes, PROT_READ | PROT_WRITE, ANONYMOUS_FLAGS | MAP_FIXED, -1, 0);
}

void mapping_invalidate_all(const void *key) {
    for (mapping *each = mappings; each; each = each->next)
        if (each->key == key)
            mapping_invalidate(each);
}

static void invalidate_in_child(void) {
    for (mapping *each = mappings; each; each = each->next)
        if (each->mode != MAPPING_VIEW && each->mode != MAPPING_SHARED_ACROSS_FORK)
            mapping_invalidate(each);
    fork_guard_leave();
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(fork_guard_enter, fork_guard_leave, invalidate_in_child);
}
