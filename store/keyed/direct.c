#include "store/keyed/direct.h"

#include "ipc/resource.h"
#include "store/heap/lookup.h"
#include "store/keyed/protocol.h"
#include "tensor/copy.h"

/* A table that changes under so many reads in a row has a supervisor that is awake. */
#define TRIES 32
/* The pauses after the supervisor had no table: because it is being made, or for lack of memory. */
#define COMING_NS MILLISECOND_NS
#define REFUSED_NS (100 * MILLISECOND_NS)

typedef struct {
    mapping *table;
    heap_origin origin;
} held_lookup;

static void held_lookup_release(held_lookup *held) {
    mapping_unref(TAKE(held->table));
    mapping_unref(TAKE(held->origin.area));
}

static void hold_cached(heap_cache *cache, held_lookup *out) {
    lock_acquire(&cache->lock);
    if (cache->lookup && cache->lookup_origin.area) {
        *out = (held_lookup){.table = mapping_ref(cache->lookup), .origin = cache->lookup_origin};
        mapping_ref(out->origin.area);
    }
    lock_release(&cache->lock);
}

/* Takes over `fresh`. */
static void replace_cached(heap_cache *cache, held_lookup fresh) {
    lock_acquire(&cache->lock);
    held_lookup old = {.table = TAKE(cache->lookup), .origin = cache->lookup_origin};
    cache->lookup_origin = fresh.origin;
    cache->lookup = fresh.table;
    lock_release(&cache->lock);
    held_lookup_release(&old);
}

static rlshm_result map_table(rlshm_job *job, heap_cache *cache, waiter *wait) {
    AUTO(reply_deinit) reply answer = {0};
    store_lookup_reply offered;
    mapping *table;
    heap_request ask = {.job = job,
                        .kind = KIND_STORE,
                        .op = OP_LOOKUP,
                        .reply_fields = STRUCT_AT(&offered),
                        .is_query = true};
    if (!wait || clock_ns() < cache->lookup_after_ns)
        return RESULT_STALE;
    TRY(heap_call(&ask, &answer, wait));
    if (!offered.segment_id) {
        cache->lookup_after_ns = clock_ns() + (offered.is_coming ? COMING_NS : REFUSED_NS);
        return RESULT_STALE;
    }
    TRY(heap_map(job, origin_of(&answer), offered.segment_id, MAPPING_READ_ONLY, wait, &table));
    mapping_prefault(table);
    mapping_ref(answer.area);
    replace_cached(cache, (held_lookup){.table = table, .origin = origin_of(&answer)});
    return RLSHM_OK;
}

static bool is_usable(rlshm_job *job, const held_lookup *held) {
    return held->table && segment_is_usable(job, held->origin.area, held->table) &&
           atomic_load(&((const lookup_shared *)held->table->base)->generation);
}

static rlshm_result hold_table(rlshm_job *job, waiter *wait, held_lookup *out) {
    heap_cache *cache;
    TRY(heap_cache_of(job, &cache));
    hold_cached(cache, out);
    if (LIKELY(is_usable(job, out)))
        return RLSHM_OK;
    if (out->table) {
        held_lookup_release(out);
        replace_cached(cache, (held_lookup){0});
        cache_drop_retired(cache, SIZE_MAX);
    }
    TRY(map_table(job, cache, wait));
    hold_cached(cache, out);
    return is_usable(job, out) ? RLSHM_OK : RESULT_STALE;
}

/* Reads each key's slot, as all of them were at one instant. */
static rlshm_result find_slots(const mapping *mapped, const char *const *keys, size_t count,
                               lookup_slot *found) {
    const lookup_shared *table = (const lookup_shared *)mapped->base;
    uint64_t capacity = lookup_capacity(mapped->bytes);
    for (int tries = 0; tries < TRIES; tries++) {
        uint64_t generation = atomic_load(&table->generation);
        uint64_t changing_at = generation & 1 ? atomic_load(&table->changing_at) : NO_SLOT;
        bool is_settled = generation != 0;
        fault_point("lookup.reading");
        for (size_t i = 0; i < count && is_settled; i++) {
            lookup_slot wanted = lookup_slot_of(keys[i], table->seed);
            is_settled = lookup_probe(table, capacity, changing_at, &wanted, &found[i]) != NO_SLOT &&
                         (!found[i].hash_low || found[i].slab_id);
        }
        if (atomic_load(&table->generation) == generation)
            return is_settled ? RLSHM_OK : RESULT_STALE;
    }
    return RESULT_STALE;
}

rlshm_result direct_contains(rlshm_job *job, const char *key, waiter *wait, bool *found) {
    AUTO(held_lookup_release) held_lookup held = {0};
    lookup_slot slot;
    TRY(hold_table(job, wait, &held));
    TRY(find_slots(held.table, &key, 1, &slot));
    *found = slot.hash_low != 0;
    return RLSHM_OK;
}

static rlshm_result read_slot(rlshm_job *job, heap_origin origin, const lookup_slot *slot, read_style style,
                              waiter *wait, rlshm_view **out) {
    if (!slot->segment_id)
        return slot->hash_low ? RESULT_STALE : RESULT_ABSENT;
    slab_ref object = {.slab_id = slot->slab_id, .extent = slot->extent};
    if (!wait && slab_ref_bytes(object) >= LONG_COPY_BYTES)
        return RESULT_STALE;
    atomic_store_explicit(&((client_area *)origin.area->base)->hazards.read_ns[slot->segment_id % READ_TIMES],
                          clock_ns(), memory_order_relaxed);
    return heap_read_at(job, origin, location_of(object, slot->segment_id), style, wait, out);
}

static rlshm_result try_get(rlshm_job *job, const char *const *keys, size_t count, read_style style,
                            waiter *wait, rlshm_view **values, size_t *failed, bool *has_moved) {
    AUTO(held_lookup_release) held_lookup held = {0};
    AUTO_FREE lookup_slot *many = count > 1 ? malloc(count * sizeof *many) : NULL;
    lookup_slot one, *slots = count > 1 ? many : &one;
    if (!slots)
        return fail_memory();
    TRY(hold_table(job, wait, &held));
    const lookup_shared *table = (const lookup_shared *)held.table->base;
    uint64_t generation = atomic_load(&table->generation);
    TRY(find_slots(held.table, keys, count, slots));
    for (size_t i = 0; i < count; i++) {
        rlshm_result result = read_slot(job, held.origin, &slots[i], style, wait, &values[i]);
        if (result == RLSHM_OK)
            continue;
        *failed = i;
        while (i-- > 0)
            rlshm_view_close(TAKE(values[i]));
        *has_moved = result == RESULT_STALE && atomic_load(&table->generation) != generation;
        return result;
    }
    return RLSHM_OK;
}

/* An object may have been replaced since its slot was read, so that a second look finds it. */
rlshm_result direct_get(rlshm_job *job, const char *const *keys, size_t count, read_style style, waiter *wait,
                        rlshm_view **values, size_t *failed) {
    bool has_moved = false;
    rlshm_result result = try_get(job, keys, count, style, wait, values, failed, &has_moved);
    return has_moved ? try_get(job, keys, count, style, wait, values, failed, &has_moved) : result;
}
