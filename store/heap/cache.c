#include "store/heap/cache.h"

/* A segment can be in any of this many places. */
#define WAYS 8
#define CHECKED_AT_EACH_ADDITION 64

static void heap_cache_free(heap_cache *cache) {
    for (size_t i = 0; i < CACHED_SLABS; i++)
        mapping_unref(cache->slabs[i].mapping);
    for (size_t i = 0; i < CACHED_PROMISES; i++)
        mapping_unref(cache->promises[i].origin.area);
    mapping_unref(cache->lookup);
    mapping_unref(cache->lookup_origin.area);
    free(cache);
}

rlshm_result heap_cache_of(rlshm_job *job, heap_cache **out) {
    *out = atomic_load(&job->heap_cache);
    if (LIKELY(*out))
        return RLSHM_OK;
    AUTO_FREE heap_cache *made = calloc(1, sizeof *made);
    if (!made)
        return fail_memory();
    job->free_heap_cache = heap_cache_free;
    if (atomic_compare_exchange_strong(&job->heap_cache, out, made))
        *out = TAKE(made);
    return RLSHM_OK;
}

static struct cached_slab *ways_of(heap_cache *cache, uint64_t segment_id) {
    return &cache->slabs[segment_id * WAYS % CACHED_SLABS];
}

mapping *cache_find_slab(heap_cache *cache, uint64_t segment_id) {
    const struct cached_slab *ways = ways_of(cache, segment_id);
    mapping *found = NULL;
    lock_acquire(&cache->lock);
    for (size_t i = 0; !found && i < WAYS; i++)
        if (ways[i].segment_id == segment_id && ways[i].mapping && !ways[i].mapping->is_invalidated)
            found = mapping_ref(ways[i].mapping);
    lock_release(&cache->lock);
    return found;
}

void cache_drop_retired(heap_cache *cache, size_t limit) {
    lock_acquire(&cache->lock);
    for (size_t i = 0; i < CACHED_SLABS && limit; i++) {
        struct cached_slab *each = &cache->slabs[cache->next_checked++ % CACHED_SLABS];
        limit -= each->mapping != NULL;
        if (each->mapping && !segment_is_live(each->mapping->base))
            mapping_unref(TAKE(each->mapping));
    }
    lock_release(&cache->lock);
}

void cache_add_slab(heap_cache *cache, uint64_t segment_id, mapping *added) {
    struct cached_slab *ways = ways_of(cache, segment_id);
    cache_drop_retired(cache, CHECKED_AT_EACH_ADDITION);
    lock_acquire(&cache->lock);
    size_t victim = cache->next_victim++ % WAYS;
    for (size_t i = 0; i < WAYS; i++)
        victim = ways[i].mapping ? victim : i;
    mapping_unref(TAKE(ways[victim].mapping));
    ways[victim].segment_id = segment_id;
    ways[victim].mapping = mapping_ref(added);
    lock_release(&cache->lock);
}

promise cache_swap_promise(heap_cache *cache, promise given) {
    lock_acquire(&cache->lock);
    promise *place = cache->promises;
    while (place < cache->promises + CACHED_PROMISES && place->heap_hash != given.heap_hash)
        place++;
    if (place == cache->promises + CACHED_PROMISES) {
        place = &cache->promises[cache->next_promise++ % CACHED_PROMISES];
        mapping_unref(TAKE(place->origin.area));
        *place = (promise){0};
    }
    promise old = *place;
    *place = given;
    lock_release(&cache->lock);
    return old;
}
