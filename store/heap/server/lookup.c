/* Building a heap's lookup table (store/heap/lookup.h), and keeping it equal to the index. */
#include "store/heap/lookup.h"

#include "base/random.h"
#include "store/heap/server/heap.h"

#define LEAST_BYTES (16 * KIB)
/* The request for a table adds this many entries to it. The rest follow in steps, between other requests. */
#define FIRST_STEP 4096
#define LATER_STEP 128

/* A new table has room for twice the entries. */
static uint64_t bytes_for(uint64_t entries) {
    return MAX(sizeof(lookup_shared) + entries * 8 / 3 * sizeof(shared_slot), LEAST_BYTES);
}

static bool is_too_full(uint64_t filled, uint64_t capacity) {
    return 4 * filled > 3 * capacity;
}

static lookup_shared *table_of(const server_segment *segment) {
    return (lookup_shared *)segment->segment.base;
}

bool lookup_drop(server_resource *resource) {
    server_segment *segment = resource_segment_at(resource, SLOT_LOOKUP);
    heap *heap = resource->running;
    if (heap) {
        chore_stop(&heap->lookup.building);
        heap->lookup = (lookup_state){0};
    }
    if (!segment)
        return false;
    atomic_store(&table_of(segment)->generation, 0); /* before the slots turn into zeros */
    resource_discard_segment(resource, segment);
    return true;
}

void lookup_tidy(heap *heap) {
    const server_segment *segment = resource_segment_at(heap->resource, SLOT_LOOKUP);
    if (segment && (!heap->entries || segment->segment.bytes > 8 * bytes_for(heap->entries)))
        lookup_drop(heap->resource);
}

static void change_slot(lookup_state *lookup, uint64_t at, lookup_slot slot) {
    lookup_shared *table = table_of(lookup->segment);
    if (lookup->generation) {
        atomic_store_explicit(&table->changing_at, at, memory_order_release);
        shared_slot_write(&table->changing, slot);
        atomic_store_explicit(&table->generation, ++lookup->generation, memory_order_release);
        fault_point("lookup.changing");
    }
    shared_slot_write(&table->slots[at], slot);
    if (lookup->generation)
        atomic_store_explicit(&table->generation, ++lookup->generation, memory_order_release);
}

static void put_slot(heap *heap, lookup_slot slot) {
    lookup_state *lookup = &heap->lookup;
    lookup_slot old;
    uint64_t at = lookup_probe(table_of(lookup->segment), lookup->capacity, NO_SLOT, &slot, &old);
    lookup->filled += !old.hash_low;
    if (at == NO_SLOT || is_too_full(lookup->filled, lookup->capacity))
        lookup_drop(heap->resource);
    else if (memcmp(old.words, slot.words, sizeof slot.words) != 0)
        change_slot(lookup, at, slot);
}

static lookup_slot slot_for(const heap *heap, const entry *live) {
    const slab *slab = slab_find(heap, live->object.slab_id);
    lookup_slot slot = lookup_slot_of(live->key, heap->lookup.seed);
    slot.slab_id = live->object.slab_id;
    slot.extent = live->object.extent;
    slot.segment_id = slab && slab->segment ? slab->segment->record->id : 0;
    return slot;
}

void lookup_set(heap *heap, const entry *live) {
    if (heap->lookup.segment)
        put_slot(heap, slot_for(heap, live));
}

void lookup_unsettle(heap *heap, const char *key) {
    if (heap->lookup.segment)
        put_slot(heap, lookup_slot_of(key, heap->lookup.seed));
}

/* Later slots of the run move up into the hole. Each is copied before it is overwritten, so none is ever
 * missing. */
void lookup_remove(heap *heap, const char *key) {
    lookup_state *lookup = &heap->lookup;
    if (!lookup->segment)
        return;
    const lookup_shared *table = table_of(lookup->segment);
    uint64_t capacity = lookup->capacity;
    lookup_slot gone = lookup_slot_of(key, lookup->seed), slot;
    uint64_t hole = lookup_probe(table, capacity, NO_SLOT, &gone, &slot), at = hole;
    if (hole == NO_SLOT || !slot.hash_low)
        return;
    for (uint64_t left = capacity; --left;) {
        at = lookup_next(at, capacity);
        slot = shared_slot_read(&table->slots[at]);
        if (!slot.hash_low)
            break;
        if ((at + capacity - lookup_home(&slot, capacity)) % capacity >= (at + capacity - hole) % capacity) {
            change_slot(lookup, hole, slot);
            hole = at;
        }
    }
    change_slot(lookup, hole, (lookup_slot){0});
    lookup->filled--;
}

/* May return RESULT_AGAIN. The table never takes more than a quarter of the budget. */
static rlshm_result begin_table(heap *heap) {
    segment_spec spec = {.bytes = bytes_for(heap->entries), .backing = BACKING_MEMORY, .read_only = true};
    if (spec.bytes > supervisor_memory_budget() / 4)
        return RLSHM_E_NO_SPACE;
    if (!resource_segment_at(heap->resource, SLOT_LOOKUP))
        TRY(resource_grow(heap->resource, &(client_info){0}, SLOT_LOOKUP, &spec, ""));
    server_segment *segment = resource_segment_at(heap->resource, SLOT_LOOKUP);
    heap->lookup = (lookup_state){.segment = segment,
                                  .capacity = lookup_capacity(segment->segment.bytes),
                                  .seed = random_entropy(),
                                  .built = {.page = heap->resource->segments}};
    table_of(segment)->seed = heap->lookup.seed;
    return RLSHM_OK;
}

typedef struct {
    heap *heap;
    size_t count;
    lookup_slot slots[LATER_STEP];
} new_slots;

/* The slots are fetched first and written afterwards, so that their cache misses overlap. */
static void prepare_slot(void *context, entry *live) {
    new_slots *step = context;
    const lookup_state *lookup = &step->heap->lookup;
    lookup_slot *slot = &step->slots[step->count++];
    *slot = slot_for(step->heap, live);
    prefetch_for_write(&table_of(lookup->segment)->slots[lookup_home(slot, lookup->capacity)]);
}

static void build_step(chore *building) {
    new_slots step;
    step.heap = (heap *)((char *)building - offsetof(heap, lookup.building));
    step.count = 0;
    lookup_state *lookup = &step.heap->lookup;
    lookup->built = index_each_from(lookup->built, LATER_STEP, prepare_slot, &step);
    for (size_t i = 0; i < step.count && lookup->segment; i++)
        put_slot(step.heap, step.slots[i]);
    if (!lookup->segment || lookup->built.page)
        return;
    chore_stop(building);
    lookup->generation = 2;
    atomic_store(&table_of(lookup->segment)->generation, lookup->generation);
}

rlshm_result lookup_offer(heap *heap, uint64_t *segment_id) {
    lookup_state *lookup = &heap->lookup;
    if (!lookup->segment) {
        TRY(begin_table(heap));
        lookup->building.step = build_step;
        chore_start(&lookup->building);
        for (int added = 0; added < FIRST_STEP && lookup->built.page; added += LATER_STEP)
            build_step(&lookup->building);
    }
    if (!lookup->generation)
        return RESULT_AGAIN;
    *segment_id = lookup->segment->record->id;
    return RLSHM_OK;
}
