/* A process's mappings of segments. Each mapping is reference-counted.
 *
 * A mapping is never unmapped under a running call. It is invalidated instead, which replaces it in place by
 * private pages of zeros. Pointers into it stay valid, the segment is released, and every shared structure in
 * it reads as "not live", which makes its user open the resource again. A forked child invalidates all its
 * mappings except views and shared trees. */
#pragma once

#include "base/base.h"

typedef enum {
    MAPPING_SHARED,
    MAPPING_READ_ONLY,
    MAPPING_VIEW,               /* copy-on-write, and kept by a forked child */
    MAPPING_SHARED_ACROSS_FORK, /* like MAPPING_SHARED, but kept by a forked child */
} mapping_mode;

typedef struct mapping {
    char *base;
    size_t bytes;
    mapping_mode mode;
    const void *key; /* only a key for mapping_invalidate_all() */
    _Atomic bool is_invalidated;
    _Atomic unsigned references;
    /* What GPUs hold of the segment, or NULL. If there is any, the last reference calls end_gpu_import(),
     * which calls mapping_free() then or later. */
    struct gpu_import *gpu_import;
    void (*end_gpu_import)(struct mapping *mapping);
    struct mapping *next, **link;
} mapping;

/* Like mmap(), but a large mapping is aligned for huge pages and left out of core dumps. On failure, returns
 * NULL and sets errno. */
void *map_aligned(size_t bytes, int protection, int flags, int fd);

/* The fork guard blocks fork(), so that a child inherits no descriptor or mapping that it does not know
 * of. */
void fork_guard_enter(void);
void fork_guard_leave(void);

/* Maps the whole segment. Call this inside the fork guard. The caller still closes `fd`. */
rlshm_result mapping_new(int fd, mapping_mode mode, const void *key, mapping **out);
mapping *mapping_ref(mapping *mapping);
/* Accepts NULL. Call this outside the fork guard, which it enters to drop the last reference. */
void mapping_unref(mapping *mapping);
void mapping_unref_at(mapping **mapping);
/* Unmaps a mapping that has no references left. */
void mapping_free(mapping *mapping);

/* Fills the page tables now, so that the hot path takes no faults. */
void mapping_prefault(mapping *mapping);
/* Makes the mapping read-only from `offset`, rounded up to a page boundary, to its end. */
void mapping_protect(mapping *mapping, size_t offset);

void mapping_invalidate(mapping *mapping);
/* Invalidates every mapping that was made for `key`. Call this inside the fork guard. */
void mapping_invalidate_all(const void *key);
