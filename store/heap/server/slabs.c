/* A heap's slabs: allocating objects in them, their pins, and the spare segments. */
#include <search.h>

#include "base/random.h"
#include "shm/presence.h"
#include "store/heap/server/heap.h"

/* A slab is sparse if its live objects fill less than 1/SPARSE_SHARE of it. They are then moved to
 * another. */
#define SPARSE_SHARE 3
/* Making a segment costs many times as much as copying into one. So this many unused ones are kept, and more
 * while all of them have at most SPARE_BYTES. */
#define SPARES 2
#define SPARE_BYTES (256 * MIB)
/* A smaller slab is made when it is needed. */
#define LEAST_PREPARED_BYTES (8 * MIB)
/* A writer has this long to pin the space that it has reserved. After that it may have to ask again. */
#define PIN_WITHIN_NS SECOND_NS
/* An evacuation reads the index. The last objects in a slab that has just filled are often about to go,
 * as a queue's are, so while memory is plentiful such a slab is left alone for this long. */
#define EVACUATION_DELAY_NS (50 * MILLISECOND_NS)

slab *slab_find(const heap *heap, uint64_t id) {
    slab **found = tfind(&id, &heap->by_id, compare_leading_uint64);
    return found ? *found : NULL;
}

rlshm_result slab_find_or_add(heap *heap, uint64_t id, slab **out) {
    *out = slab_find(heap, id);
    if (*out)
        return RLSHM_OK;
    AUTO_FREE slab *made = malloc(sizeof *made);
    if (made)
        *made = (slab){.id = id, .on_disk = true, .next = heap->slabs};
    if (!made || !tsearch(made, &heap->by_id, compare_leading_uint64))
        return fail_memory();
    heap->slabs = TAKE(made);
    *out = heap->slabs;
    return RLSHM_OK;
}

void slab_publish_id(const slab *slab) {
    atomic_store(&((slab_shared *)slab->segment->segment.base)->slab_id, slab->id);
}

rlshm_result slabs_rebuild(heap *heap) {
    for (server_segment *each = heap->resource->segments; each; each = each->next) {
        slab *found;
        if (each->record->slot != SLOT_SLAB || !each->record->attributes[ATTRIBUTE_SLAB_ID])
            continue;
        TRY(slab_find_or_add(heap, each->record->attributes[ATTRIBUTE_SLAB_ID], &found));
        found->segment = each;
        found->on_disk = false;
        found->used = each->record->attributes[ATTRIBUTE_USED];
        slab_publish_id(found);
    }
    return RLSHM_OK;
}

/* The memory of a slab that is on disk can be had without moving anything. */
bool slab_is_sparse(const slab *slab) {
    return slab->live_bytes * SPARSE_SHARE <
           (slab->segment && !slab->on_disk ? slab->segment->segment.bytes : slab->used);
}

void slab_count(heap *heap, slab_ref object, bool is_added) {
    slab *slab = object.slab_id ? slab_find(heap, object.slab_id) : NULL;
    if (!slab)
        return;
    uint64_t bytes = round_up(slab_ref_bytes(object), SLAB_REF_UNIT);
    slab->objects += is_added ? 1 : UINT64_MAX;
    slab->live_bytes += is_added ? bytes : -bytes;
    heap->live_bytes += is_added ? bytes : -bytes;
    if (is_added)
        heap->evacuation.is_behind = true;
    else
        heap->evacuation.retry_after_ns = 0;
    if (!slab->segment)
        slab->used = MAX(slab->used, slab_ref_offset(object) + slab_ref_bytes(object));
    bool is_small_and_open =
        slab == heap->open_slab && slab->segment && slab->segment->segment.bytes <= 4 * MIN_SLAB_BYTES;
    if (!is_added && !is_small_and_open && slab_is_sparse(slab))
        heap->reclaim_after_ns = slab->objects || slab == heap->open_slab
                                     ? MIN(heap->reclaim_after_ns, clock_ns() + RECLAIM_AGAIN_NS)
                                     : 0;
}

static bool has_no_slab(const server_segment *each) {
    return each->record->slot == SLOT_SLAB && !each->record->attributes[ATTRIBUTE_SLAB_ID];
}

static bool is_spare(const server_segment *each) {
    return has_no_slab(each) && !presence_held(each->segment.fd, PRESENCE_VIEWED);
}

/* Keeps the first `count` spares, and further ones up to `bytes` in all. */
static bool trim_spares(heap *heap, int count, uint64_t bytes, int64_t idle_ns) {
    bool any = false;
    uint64_t seen = 0;
    for (server_segment *each = heap->resource->segments, *next; each; each = next) {
        next = each->next;
        _Atomic uint64_t *since_ns = &each->record->attributes[ATTRIBUTE_SPARE_SINCE];
        if (!has_no_slab(each))
            continue;
        *since_ns = *since_ns ? *since_ns : (uint64_t)clock_ns();
        seen += each->segment.bytes;
        if (count-- <= 0 && seen > bytes && clock_ns() - (int64_t)*since_ns >= idle_ns && is_spare(each)) {
            resource_discard_segment(heap->resource, each);
            any = true;
        }
    }
    return any;
}

static uint64_t spare_bytes(void) {
    return MIN(SPARE_BYTES, supervisor_memory_budget() / 16);
}

bool spares_free(heap *heap, int64_t idle_ns) {
    return trim_spares(heap, 0, 0, idle_ns);
}

void spares_trim(heap *heap) {
    trim_spares(heap, SPARES, spare_bytes(), 0);
}

/* A slab ends in small pages where whole huge ones would waste much. */
static segment_spec slab_spec(uint64_t bytes) {
    return (segment_spec){
        .bytes = bytes, .backing = BACKING_MEMORY, .is_exact = segment_size(bytes) - bytes > bytes / 16};
}

static server_segment *find_spare(const heap *heap, uint64_t least, uint64_t wanted) {
    uint64_t most = round_up(wanted + wanted / 4, 4 * KIB);
    server_segment *each = heap->resource->segments;
    while (each && !(each->segment.bytes >= least && each->segment.bytes <= most && is_spare(each)))
        each = each->next;
    return each;
}

/* Slabs never use hugetlb: a write through a view would need a page from the pool, or end in SIGBUS. */
rlshm_result slab_get_spare(heap *heap, const client_info *client, uint64_t least, uint64_t wanted,
                            server_segment **out) {
    *out = find_spare(heap, least, wanted);
    if (*out)
        return RLSHM_OK;
    if (!client)
        return RLSHM_E_NO_SPACE;
    trim_spares(heap, SPARES - 1, spare_bytes(), 0);
    segment_spec spec = slab_spec(wanted);
    const char *advice = spill_is_possible()
                             ? "release views, remove something, or start the supervisor with more --memory"
                             : "delete some objects, or start the supervisor with more --memory, or with a "
                               "--state-dir to spill to";
    TRY(supervisor_check_size(&spec, "start the supervisor with more --memory"));
    rlshm_result result = resource_grow(heap->resource, client, SLOT_SLAB, &spec, advice);
    /* If the budget has room, the machine itself is out of memory, and spilling may help. */
    if (result == RLSHM_E_NO_SPACE && segment_size_of(&spec) <= supervisor_free_memory() &&
        heap_yield(heap->resource) != YIELDED_NOTHING) {
        clients_wake_soon();
        return fail(RESULT_AGAIN, "objects to spill to disk");
    }
    if (result == RLSHM_E_NO_SPACE && heap->spill_error[0])
        return fail_within(result, "%s", heap->spill_error);
    *out = heap->resource->segments;
    return result;
}

uint64_t slab_largest_shared(void) {
    return CLAMP(supervisor_memory_budget() / 32, MIN_SLAB_BYTES, MAX_SLAB_BYTES);
}

uint64_t slab_usual_size(const heap *heap) {
    uint64_t size = MIN_SLAB_BYTES;
    while (2 * size <= MIN(heap->live_bytes / 8, slab_largest_shared()))
        size *= 2;
    return size;
}

static rlshm_result begin_slab(heap *heap, const client_info *client, uint64_t least, uint64_t wanted,
                               slab **out) {
    server_segment *spare;
    TRY(slab_get_spare(heap, client, least, wanted, &spare));
    TRY(slab_find_or_add(heap, random_entropy() | 1, out));
    (*out)->segment = spare;
    (*out)->on_disk = false;
    (*out)->used = SLAB_START;
    spare->record->attributes[ATTRIBUTE_USED] = SLAB_START;
    spare->record->attributes[ATTRIBUTE_FROZEN] = false;
    atomic_store(&spare->record->attributes[ATTRIBUTE_SLAB_ID], (*out)->id);
    fault_point("slab.begun");
    slab_publish_id(*out);
    return RLSHM_OK;
}

static void close_open_slab(heap *heap) {
    if (heap->open_slab && supervisor_free_memory() > supervisor_memory_budget() / 2) {
        heap->open_slab->evacuate_after_ns = clock_ns() + EVACUATION_DELAY_NS;
        heap->open_slab->closed_as = ++heap->slabs_closed;
    }
    heap->open_slab = NULL;
    heap->reclaim_after_ns = 0;
}

/* Begins to make the segment for the next shared slab, so that no put waits for its pages. */
static void prepare_next_slab(heap *heap, uint64_t usual) {
    segment_spec spec = slab_spec(usual);
    if (usual >= LEAST_PREPARED_BYTES && supervisor_free_memory() > supervisor_memory_budget() / 2 &&
        !find_spare(heap, usual / 2, usual))
        resource_grow(heap->resource, &(client_info){0}, SLOT_SLAB, &spec, "");
}

static bool has_room(const slab *open, uint64_t size) {
    return open && open->used + SLAB_START + size <= MIN(open->segment->segment.bytes, MAX_SLAB_BYTES);
}

static bool is_for_move(const client_info *client) {
    return client && !client->id;
}

static rlshm_result begin_shared_slab(heap *heap, const client_info *client, uint64_t size, slab **out) {
    uint64_t usual = slab_usual_size(heap);
    /* Clients would fill the rest of a slab that was made from the memory that is kept free. */
    if (is_for_move(client) && !spill_is_possible() && supervisor_free_memory() < 3 * slab_largest_shared())
        usual = MIN(usual, round_up(MAX(evacuation_needs(heap), size) + 2 * SLAB_START, 4 * KIB));
    /* With nowhere to spill to, settle for a smaller slab that the free memory allows. */
    while (!spill_is_possible() && usual / 2 >= 2 * (SLAB_START + size) && usual > supervisor_free_memory() &&
           !heap->resource->growing && !find_spare(heap, usual, usual))
        usual /= 2;
    close_open_slab(heap);
    TRY(begin_slab(heap, client, MAX(usual / 2, 2 * SLAB_START + size), usual, out));
    heap->open_slab = *out;
    return RLSHM_OK;
}

rlshm_result slab_reserve(heap *heap, const client_info *client, uint64_t bytes, slab **in, slab_ref *out) {
    /* Objects that are moved lie as close as a batch's do, or a move could take more room than it frees. */
    uint64_t alignment = bytes < KIB || is_for_move(client) ? SLAB_REF_UNIT : SLAB_START;
    uint64_t size = round_up(bytes, alignment), usual = slab_usual_size(heap);
    bool is_large = size > usual / 4; /* it gets a slab to itself */
    /* Compaction needs free memory itself, so it starts early. */
    if (client && client->id && (is_large || !has_room(heap->open_slab, size)))
        TRY(slabs_compact(heap, (is_large ? size : usual) + usual));
    *in = heap->open_slab;
    if (is_large)
        TRY(begin_slab(heap, client, SLAB_START + size, SLAB_START + size, in));
    else if (!has_room(*in, size))
        TRY(begin_shared_slab(heap, client, size, in));
    uint64_t offset = round_up((*in)->used, alignment);
    (*in)->used = offset + size;
    atomic_store(&(*in)->segment->record->attributes[ATTRIBUTE_USED], offset + size);
    (*in)->touched_ns = (*in)->reserved_ns = clock_ns();
    uint64_t quarter = (*in)->segment->segment.bytes / 4;
    if (*in == heap->open_slab && offset < quarter && offset + size >= quarter)
        prepare_next_slab(heap, usual);
    *out = slab_ref_of((*in)->id, offset, bytes);
    return RLSHM_OK;
}

void slab_freeze(heap *heap, slab *slab) {
    atomic_store(&slab->segment->record->attributes[ATTRIBUTE_FROZEN], true);
    if (heap->open_slab == slab)
        close_open_slab(heap);
}

static bool is_in_hazard_table(const heap *heap, const server_segment *segment) {
    const client_info *client;
    for (size_t cursor = 0; (client = resource_next_client(heap->resource, &cursor));)
        if (hazard_table_has(client->hazards, PIN_HAZARD, segment->record->id))
            return true;
    return false;
}

static bool awaits_writer(const slab *slab) {
    return slab->writers && clock_ns() - slab->reserved_ns < PIN_WITHIN_NS;
}

bool slab_may_be_written(const heap *heap, const slab *slab) {
    return awaits_writer(slab) || is_in_hazard_table(heap, slab->segment);
}

void slabs_note_reads(heap *heap, const client_info *client) {
    int64_t now_ns = clock_ns();
    for (slab *each = heap->slabs; each; each = each->next) {
        int64_t read_ns =
            each->segment ? client->hazards->read_ns[each->segment->record->id % READ_TIMES] : 0;
        if (read_ns <= now_ns)
            each->touched_ns = MAX(each->touched_ns, read_ns);
    }
}

bool slab_is_pinned(const heap *heap, const slab *slab) {
    return slab->is_busy || slab_may_be_written(heap, slab) ||
           presence_held(slab->segment->segment.fd, PRESENCE_VIEWED);
}

bool slab_vacate(heap *heap, slab *slab) {
    /* This store and the loads of the hazard tables pair with pin_slab() in store/heap/pins.c. */
    atomic_store(&((slab_shared *)slab->segment->segment.base)->slab_id, 0);
    if (slab_is_pinned(heap, slab)) {
        slab_publish_id(slab);
        return false;
    }
    if (heap->open_slab == slab)
        close_open_slab(heap);
    slab->segment->record->attributes[ATTRIBUTE_SPARE_SINCE] = 0;
    atomic_store(&TAKE(slab->segment)->record->attributes[ATTRIBUTE_SLAB_ID], 0);
    fault_point("slab.vacated");
    return true;
}

void slab_forget(heap *heap, slab **link) {
    slab *gone = *link;
    *link = gone->next;
    tdelete(gone, &heap->by_id, compare_leading_uint64);
    free(gone);
}

void slabs_free(heap *heap) {
    tdestroy(TAKE(heap->by_id), free);
    heap->slabs = heap->open_slab = NULL;
}
