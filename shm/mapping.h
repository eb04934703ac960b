/* A process's mappings of segments.
 *
 * A mapping is never unmapped under a running call. It is invalidated instead: replaced in place by private
 * zeros. Pointers into it stay valid, the segment is let go, and every shared structure reads as "not
 * live", which sends its user to open it again. A forked child invalidates all but views and shared trees.
 */
#pragma once

#include "base/base.h"

typedef enum {
    MAPPING_SHARED,
    MAPPING_READ_ONLY,
    MAPPING_VIEW, /* copy-on-write, and kept by a forked child */
    MAPPING_KEPT, /* shared, also with a forked child */
} mapping_mode;

typedef struct mapping {
    char *base;
    size_t bytes;
    mapping_mode mode;
    const void *owner;
    _Atomic bool is_invalidated;
    _Atomic unsigned references;
    /* What else of the segment is mapped. It goes first, since this mapping stands for both. */
    void *annex;
    void (*release_annex)(void *annex);
    struct mapping *next, **link;
} mapping;

/* mmap() at an address where huge pages can be used. NULL and errno on failure. */
void *map_aligned(size_t bytes, int protection, int flags, int fd);

/* Holds off fork(), so that a child inherits no descriptor or mapping that it does not know of. */
void fork_guard_enter(void);
void fork_guard_leave(void);

/* Inside the fork guard. The caller still closes `fd`. */
rlshm_result mapping_new(int fd, mapping_mode mode, const void *owner, mapping **out);
mapping *mapping_ref(mapping *mapping);
void mapping_unref(mapping *mapping);
void mapping_unref_at(mapping **mapping);

/* Fills the page tables now, so that the hot path takes no faults. */
void mapping_prefault(mapping *mapping);
/* Makes all from the first page boundary after `offset` read-only, where the page size allows. */
void mapping_protect(mapping *mapping, size_t offset);

void mapping_invalidate(mapping *mapping);
/* Inside the fork guard: invalidates every mapping made for `owner`. */
void mapping_invalidate_all(const void *owner);
