/* A large result from malloc() would be new pages each time, and faulting them in costs several times
 * the copy. Blocks that results have let go of are kept for the next result of that size. */
#include "python/binding/binding.h"

#include <sys/mman.h>

#define PAGE_BYTES ((size_t)4 << 10)
#define HUGE_PAGE_BYTES ((size_t)2 << 20)
#define SHELVES 32
#define MAX_KEPT_BYTES ((size_t)512 << 20)

typedef struct {
    block block;
    size_t bytes;
    void *data;
} recycled;

/* No lock: a block belongs to whoever took it off a shelf. */
static recycled *_Atomic shelves[SHELVES];
static _Atomic size_t kept_bytes, next_victim;

static recycled *unshelve(size_t shelf) {
    recycled *found = atomic_load(&shelves[shelf]) ? atomic_exchange(&shelves[shelf], NULL) : NULL;
    if (found)
        atomic_fetch_sub(&kept_bytes, found->bytes);
    return found;
}

static void discard(recycled *old) {
    if (old)
        munmap(old->data, old->bytes);
    free(old);
}

/* Makes room if it must, so that sizes which are no longer asked for do not stay for ever. */
static void shelve(block *block) {
    recycled *spare = (recycled *)block;
    size_t bytes = spare->bytes;
    for (int round = 0; round <= SHELVES && bytes <= MAX_KEPT_BYTES; round++) {
        bool fits = atomic_fetch_add(&kept_bytes, bytes) + bytes <= MAX_KEPT_BYTES;
        for (size_t shelf = 0; fits && shelf < SHELVES; shelf++) {
            recycled *none = NULL;
            if (!atomic_load(&shelves[shelf]) &&
                atomic_compare_exchange_strong(&shelves[shelf], &none, spare))
                return;
        }
        atomic_fetch_sub(&kept_bytes, bytes);
        discard(unshelve(atomic_fetch_add(&next_victim, 1) % SHELVES));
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
    *made = (recycled){{0, shelve}, bytes, data};
    return made;
}

block *recycler_take(size_t bytes, void **data) {
    size_t unit = bytes < HUGE_PAGE_BYTES ? PAGE_BYTES : HUGE_PAGE_BYTES;
    bytes = (bytes + unit - 1) / unit * unit;
    recycled *found = NULL;
    for (size_t shelf = 0; !found && shelf < SHELVES; shelf++) {
        found = unshelve(shelf);
        if (found && found->bytes != bytes) {
            shelve(&found->block);
            found = NULL;
        }
    }
    found = found ? found : allocate(bytes);
    if (!found)
        return NULL;
    found->block.references = 1;
    *data = found->data;
    return &found->block;
}
