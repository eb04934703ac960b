/* A cache of memory for large results.
 *
 * A large result from malloc() would be new pages each time, and faulting them in costs several times as
 * much as the copy. So a block that a result has released is kept for the next result of about that size. */
#include "python/binding/binding.h"

#include <sys/mman.h>

#define PAGE_BYTES ((size_t)4 << 10)
#define HUGE_PAGE_BYTES ((size_t)2 << 20)
/* Smaller blocks come from the C heap, since a process may have only about 65,000 mappings. */
#define LEAST_MAPPED_BYTES ((size_t)1 << 20)
#define MAX_KEPT_BYTES ((size_t)512 << 20)
/* Each doubling of the size has 2 ** STEP_BITS classes, so that results whose sizes vary share blocks. */
#define STEP_BITS 3
#define SIZE_CLASSES ((size_t)64 << STEP_BITS)

typedef struct recycled {
    block block;
    size_t bytes;
    void *data;
    struct recycled *next;
} recycled;

/* A stack for each size class. There is no lock, which a fork could leave held: a thread takes a whole stack,
 * and puts back what it does not need. */
static recycled *_Atomic stacks[SIZE_CLASSES];
static _Atomic size_t kept_bytes, next_victim;

static int step_shift(size_t bytes) {
    return 63 - __builtin_clzl(bytes | PAGE_BYTES) - STEP_BITS;
}

/* The size of the smallest class that holds `bytes`. */
static size_t class_bytes(size_t bytes) {
    size_t step = (size_t)1 << step_shift(bytes);
    size_t unit = Py_MAX(step, bytes < HUGE_PAGE_BYTES ? PAGE_BYTES : HUGE_PAGE_BYTES);
    return (bytes + unit - 1) / unit * unit;
}

static recycled *_Atomic *stack_of(size_t rounded_bytes) {
    int shift = step_shift(rounded_bytes);
    return &stacks[((size_t)shift << STEP_BITS) + (rounded_bytes >> shift)];
}

static void push(recycled *_Atomic *stack, recycled *first, recycled *last) {
    recycled *top = atomic_load(stack);
    do
        last->next = top;
    while (!atomic_compare_exchange_weak(stack, &top, first));
}

static recycled *pop(recycled *_Atomic *stack) {
    recycled *found = atomic_load(stack) ? atomic_exchange(stack, NULL) : NULL, *none = NULL;
    if (!found)
        return NULL;
    atomic_fetch_sub(&kept_bytes, found->bytes);
    if (found->next && !atomic_compare_exchange_strong(stack, &none, found->next)) {
        recycled *last = found->next;
        while (last->next)
            last = last->next;
        push(stack, found->next, last);
    }
    return found;
}

static void discard(recycled *old) {
    if (old->bytes < LEAST_MAPPED_BYTES)
        free(old->data);
    else
        munmap(old->data, old->bytes);
    free(old);
}

/* Takes a block from each class in turn, so that sizes which are no longer asked for do not stay for ever. */
static bool evict_one(void) {
    for (size_t tried = 0; tried < SIZE_CLASSES; tried++) {
        recycled *victim = pop(&stacks[atomic_fetch_add(&next_victim, 1) % SIZE_CLASSES]);
        if (victim) {
            discard(victim);
            return true;
        }
    }
    return false;
}

static void keep(block *block) {
    recycled *spare = (recycled *)block;
    size_t bytes = spare->bytes;
    while (atomic_fetch_add(&kept_bytes, bytes) + bytes > MAX_KEPT_BYTES) {
        atomic_fetch_sub(&kept_bytes, bytes);
        if (bytes > MAX_KEPT_BYTES || !evict_one()) {
            discard(spare);
            return;
        }
    }
    push(stack_of(bytes), spare, spare);
}

static void *new_pages(size_t bytes) {
    if (bytes < LEAST_MAPPED_BYTES)
        return aligned_alloc(PAGE_BYTES, bytes);
    void *data = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED)
        return NULL;
    madvise(data, bytes, MADV_HUGEPAGE);
    return data;
}

static recycled *allocate(size_t bytes) {
    recycled *made = malloc(sizeof *made);
    void *data = made ? new_pages(bytes) : NULL;
    if (!data) {
        free(made);
        return NULL;
    }
    *made = (recycled){.block.release = keep, .bytes = bytes, .data = data};
    return made;
}

block *recycler_take(size_t bytes, void **data) {
    if (bytes > PY_SSIZE_T_MAX)
        return NULL;
    bytes = class_bytes(bytes);
    recycled *found = pop(stack_of(bytes));
    if (!found)
        found = allocate(bytes);
    if (!found)
        return NULL;
    found->block.references = 1;
    *data = found->data;
    return &found->block;
}
