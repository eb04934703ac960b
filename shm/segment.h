/* Making segments: size-sealed memfds, or unnamed files, whose every page exists before anyone uses it.
 * Only the supervisor links the functions. */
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
    const char *directory; /* for a file */
    char numa[PLACEMENT_TEXT];
    bool read_only, is_private; /* to clients, and from them */
} segment_spec;

typedef struct {
    int fd;
    char *base;
    uint64_t bytes;
    backing backing;         /* what it got; never auto */
    uint64_t huge_bytes;     /* how much of it is in huge pages */
    struct filling *filling; /* until all its pages exist */
} segment;

#define SEGMENT_NONE ((segment){.fd = -1})

/* What a segment of at least `bytes` occupies in ordinary memory. */
static inline uint64_t segment_size(uint64_t bytes) {
    return round_up(bytes, bytes < HUGE_PAGE ? 4 * KIB : HUGE_PAGE);
}

/* Takes time in proportion to the size. Fails, rather than use the last of the machine's memory. */
rlshm_result segment_create(const segment_spec *spec, segment *out);
/* The same in steps, so that making pages overlaps with reading what goes into them. Any thread calls
 * segment_fill() on a range before it writes there. After a failure, close the segment. */
rlshm_result segment_begin(const segment_spec *spec, segment *out);
rlshm_result segment_fill(segment *segment, uint64_t offset, uint64_t bytes);
rlshm_result segment_finish(segment *segment);
/* A sealed memfd with no pages yet. */
rlshm_result segment_create_sparse(const char *label, uint64_t bytes, segment *out);
/* Maps a segment that an earlier supervisor made, and takes over `fd`. */
rlshm_result segment_inherit(int fd, uint64_t bytes, segment *out);
/* Gives the pages back now, whoever still has a descriptor. */
void segment_discard(segment *segment);
void segment_close(segment *segment);
