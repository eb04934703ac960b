/* Segments: the blocks of shared memory that hold all of rlshm's data.
 *
 * A segment is a memfd whose size is sealed, or an unnamed file. Its pages are all allocated before anyone
 * uses it, so a shortage is an error at creation and not a SIGBUS later. The supervisor creates a segment,
 * within the memory that is free (headroom.h) and on the chosen NUMA nodes (placement.h). Clients get a
 * descriptor and map it (mapping.h), and a lock on that descriptor tells the supervisor when the last mapping
 * is gone (presence.h).
 *
 * Only the supervisor links the functions of this file. */
#pragma once

#include "shm/placement.h"

typedef enum {
    BACKING_AUTO,    /* hugetlb where the pool has room, else memory */
    BACKING_HUGETLB, /* the kernel's reserved pool */
    BACKING_MEMORY,  /* ordinary pages, collapsed into huge ones where the kernel can */
    BACKING_FILE,
    BACKING_COUNT,
} backing;

static inline const char *backing_name(backing kind) {
    static const char *const names[] = {"auto", "hugetlb", "memory", "file"};
    return names[kind];
}

typedef struct {
    uint64_t bytes;
    backing backing;
    const char *directory; /* where to create a BACKING_FILE segment */
    char numa[PLACEMENT_TEXT];
    bool read_only;  /* clients may only read it */
    bool is_private; /* clients may not map it at all */
    bool is_exact;   /* its size is not rounded up to whole huge pages */
} segment_spec;

typedef struct {
    int fd;
    char *base;
    uint64_t bytes;
    backing backing;         /* the backing in use; never BACKING_AUTO */
    uint64_t huge_bytes;     /* how much of it is in huge pages */
    struct filling *filling; /* tracks which pages exist, until segment_finish() */
} segment;

#define SEGMENT_NONE ((segment){.fd = -1})

/* The size that a segment really has in ordinary memory, if `bytes` are asked for. */
static inline uint64_t segment_size(uint64_t bytes) {
    return round_up(bytes, bytes < HUGE_PAGE ? 4 * KIB : HUGE_PAGE);
}

static inline uint64_t segment_size_of(const segment_spec *spec) {
    return spec->is_exact ? round_up(spec->bytes, 4 * KIB) : segment_size(spec->bytes);
}

/* Creates a segment and all its pages, which takes time in proportion to the size. Fails rather than use the
 * last of the machine's memory. */
rlshm_result segment_create(const segment_spec *spec, segment *out);
/* segment_create() in steps, so that allocating pages can overlap with reading what goes into them. Between
 * segment_begin() and segment_finish(), any thread calls segment_fill() on a range before it writes there.
 * After a failure, close the segment. */
rlshm_result segment_begin(const segment_spec *spec, segment *out);
rlshm_result segment_fill(segment *segment, uint64_t offset, uint64_t bytes);
rlshm_result segment_finish(segment *segment);
/* Creates a sealed memfd whose pages are allocated only when they are touched. */
rlshm_result segment_create_sparse(const char *label, uint64_t bytes, segment *out);
/* Maps a segment that an earlier supervisor made, and takes over `fd`. */
rlshm_result segment_inherit(int fd, uint64_t bytes, segment *out);
/* Frees the segment's pages now, even if another process still has a descriptor of it. */
void segment_discard(segment *segment);
void segment_close(segment *segment);
