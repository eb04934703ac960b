/* What an attachment keeps between its calls on heaps: mapped slabs, promised space and the lookup table. */
#pragma once

#include "ipc/job.h"
#include "store/heap/protocol.h"

/* Where locations come from: a heap's resource, and the attachment under which it has given them. */
typedef struct {
    uint64_t resource_id;
    mapping *area;
} heap_origin;

static inline heap_origin origin_of(const reply *answer) {
    return (heap_origin){.resource_id = answer->subject, .area = answer->area};
}

/* Space for the next put to one heap. */
typedef struct {
    uint64_t heap_hash;
    location space;     /* with no slab, only the size of the last put */
    heap_origin origin; /* owns a reference to its area, if there is a slab */
} promise;

#define CACHED_SLABS 2048
#define CACHED_PROMISES 8

typedef struct heap_cache {
    lock lock;
    mapping *lookup; /* the keyed store's lookup table, or NULL */
    heap_origin lookup_origin;
    _Atomic int64_t lookup_after_ns; /* the supervisor is not asked for a table before this time */
    promise promises[CACHED_PROMISES];
    size_t next_promise, next_victim, next_checked;
    struct cached_slab {
        uint64_t segment_id;
        mapping *mapping;
    } slabs[CACHED_SLABS];
} heap_cache;

/* The job's cache, which is made on first use. */
rlshm_result heap_cache_of(rlshm_job *job, heap_cache **out);

/* A new reference to the segment's mapping, or NULL. */
mapping *cache_find_slab(heap_cache *cache, uint64_t segment_id);
void cache_add_slab(heap_cache *cache, uint64_t segment_id, mapping *added);
/* Unmaps the segments that are gone, among the next `limit` that are cached. */
void cache_drop_retired(heap_cache *cache, size_t limit);

/* Puts `given` in place of what the cache has for the same heap, and returns that, or zeros. */
promise cache_swap_promise(heap_cache *cache, promise given);
