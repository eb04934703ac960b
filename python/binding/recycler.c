/* A cache of memory for large results.
 *
 * A large result from malloc() would be new pages each time, and faulting them in costs several times as
 * much as the copy. So a block that a result has released is kept for the next result of that size. */
#include "python/binding/binding.h"

#include <sys/mman.h>

#define PAGE_BYTES ((size_t)4 << 10)
#define HUGE_PAGE_BYTES ((size_t)2 << 20)
#define CACHE_SLOTS 32
#define MAX_KEPT_BYTES ((size_t)512 << 20)

typedef struct {
    block block;
    size_t bytes;
    void *data;
} recycled;

/* The cache needs no lock: a block belongs to the thread that took it out of its slot. */
static recycled *_Atomic cache[CACHE_SLOTS];
static _Atomic size_t kept_bytes, next_victim;

static recycled *cache_take(size_t slot) {
    recycled *found = atomic_load(&cache[slot]) ? atomic_exchange(&cache[slot], NULL) : NULL;
    if (found)
        atomic_fetch_sub(&kept_bytes, found->bytes);
    return found;
}

static void discard(recycled *old) {
    if (old)
        munmap(old->data, old->bytes);
    free(old);
}

/* Puts a released block into the cache. If the cache is full, other blocks are evicted, so that sizes
 * which are no longer asked for do not stay for ever. */
static void cache_put(block *block) {
    recycled *spare = (recycled *)block;
    size_t bytes = spare->bytes;
    for (int round = 0; round <= CACHE_SLOTS && bytes <= MAX_KEPT_BYTES; round++) {
        bool fits = atomic_fetch_add(&kept_bytes, bytes) + bytes <= MAX_KEPT_BYTES;
        for (size_t slot = 0; fits && slot < CACHE_SLOTS; slot++) {
            recycled *none = NULL;
            if (!atomic_load(&cache[slot]) && atomic_compare_exchange_strong(&cache[slot], &none, spare))
                return;
        }
        atomic_fetch_sub(&kept_bytes, bytes);
        discard(cache_take(atomic_fetch_add(&next_victim, 1) % CACHE_SLOTS));
    }
    discard(spare);
}

static recycled *allocate(size_t bytes) {
    recycled *made = malloc(sizeof *made);
    void *data =
        made ? mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) : MAP_FAILED;
    if (data == MAP_FAILED) {
        free(made);
        return NULL;
    }
    madvise(data, bytes, MADV_HUGEPAGE);
    *made = (recycled){.block.release = cache_put, .bytes = bytes, .data = data};
    return made;
}

block *recycler_take(size_t bytes, void **data) {
    size_t unit = bytes < HUGE_PAGE_BYTES ? PAGE_BYTES : HUGE_PAGE_BYTES;
    bytes = (bytes + unit - 1) / unit * unit;
    recycled *found = NULL;
    for (size_t slot = 0; !found && slot < CACHE_SLOTS; slot++) {
        found = cache_take(slot);
        if (found && found->bytes != bytes) {
            cache_put(&found->block);
            found = NULL;
        }
    }
    if (!found)
        found = allocate(bytes);
    if (!found)
        return NULL;
    found->block.references = 1;
    *data = found->data;
    return &found->block;
}
