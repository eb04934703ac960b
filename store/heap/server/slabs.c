/* A heap's slabs: allocating objects in them, and reclaiming their memory. */
#include <search.h>

#include "base/random.h"
#include "shm/presence.h"
#include "store/heap/server/heap.h"

#define MIN_SLAB_BYTES (256 * KIB)
/* A slab is sparse if its live objects fill less than 1/SPARSE_SHARE of it. They are then moved to
 * another. */
#define SPARSE_SHARE 3
/* How many unused segments are kept. Making a segment costs many times as much as copying into one. */
#define SPARES 2
/* A writer has this long to pin the space that it has reserved. After that it may have to ask again. */
#define PIN_WITHIN_NS SECOND_NS
#define RECLAIM_AGAIN_NS (2 * MILLISECOND_NS)
/* An evacuation reads the whole index. The last objects in a slab that has just filled are often about to go,
 * as a queue's are, so while memory is plentiful such a slab is left alone for this long. */
#define EVACUATION_DELAY_NS (50 * MILLISECOND_NS)
#define DELAYED_SLABS 2

static int compare_ids(const void *a, const void *b) {
    return COMPARE(*(const uint64_t *)a, *(const uint64_t *)b);
}

slab *slab_find(const heap *heap, uint64_t id) {
    slab **found = tfind(&id, &heap->by_id, compare_ids);
    return found ? *found : NULL;
}

rlshm_result slab_find_or_add(heap *heap, uint64_t id, slab **out) {
    *out = slab_find(heap, id);
    if (*out)
        return RLSHM_OK;
    AUTO_FREE slab *made = malloc(sizeof *made);
    if (made)
        *made = (slab){.id = id, .on_disk = true, .next = heap->slabs};
    if (!made || !tsearch(made, &heap->by_id, compare_ids))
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
    }
    return RLSHM_OK;
}

static bool is_sparse(const slab *slab) {
    return slab->live_bytes * SPARSE_SHARE < (slab->segment ? slab->segment->segment.bytes : slab->used);
}

void slab_count(heap *heap, slab_ref object, bool is_added) {
    slab *slab = object.slab_id ? slab_find(heap, object.slab_id) : NULL;
    if (!slab)
        return;
    uint64_t bytes = round_up(slab_ref_bytes(object), SLAB_REF_UNIT);
    slab->objects += is_added ? 1 : UINT64_MAX;
    slab->live_bytes += is_added ? bytes : -bytes;
    heap->live_bytes += is_added ? bytes : -bytes;
    if (!slab->segment)
        slab->used = MAX(slab->used, slab_ref_offset(object) + slab_ref_bytes(object));
    bool is_small_and_open =
        slab == heap->open_slab && slab->segment && slab->segment->segment.bytes <= 4 * MIN_SLAB_BYTES;
    if (!is_added && !is_small_and_open && is_sparse(slab))
        heap->reclaim_after_ns = slab->objects || slab == heap->open_slab
                                     ? MIN(heap->reclaim_after_ns, clock_ns() + RECLAIM_AGAIN_NS)
                                     : 0;
}

static bool is_spare(const server_segment *each) {
    return each->record->slot == SLOT_SLAB && !each->record->attributes[ATTRIBUTE_SLAB_ID] &&
           !presence_held(each->segment.fd, PRESENCE_VIEWED);
}

bool spares_trim(heap *heap, int keep, int64_t idle_ns) {
    bool any = false;
    for (server_segment *each = heap->resource->segments, *next; each; each = next) {
        next = each->next;
        _Atomic uint64_t *since_ns = &each->record->attributes[ATTRIBUTE_SPARE_SINCE];
        if (!is_spare(each))
            continue;
        *since_ns = *since_ns ? *since_ns : (uint64_t)clock_ns();
        if (keep-- <= 0 && clock_ns() - (int64_t)*since_ns >= idle_ns) {
            resource_discard_segment(heap->resource, each);
            any = true;
        }
    }
    return any;
}

static server_segment *find_spare(const heap *heap, uint64_t least, uint64_t wanted) {
    uint64_t most = segment_size(wanted) + segment_size(wanted) / 4;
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
    spares_trim(heap, SPARES - 1, 0);
    segment_spec spec = {.bytes = wanted, .backing = BACKING_MEMORY};
    const char *advice = spill_is_possible()
                             ? "release views, remove something, or start the supervisor with more --memory"
                             : "delete some objects, or start the supervisor with more --memory, or with a "
                               "--state-dir to spill to";
    TRY(supervisor_check_size(&spec, "start the supervisor with more --memory"));
    rlshm_result result = resource_grow(heap->resource, client, SLOT_SLAB, &spec, advice);
    /* If the budget has room, the machine itself is out of memory, and spilling may help. */
    if (result == RLSHM_E_NO_SPACE && segment_size(wanted) <= supervisor_free_memory() &&
        heap_yield(heap->resource) != YIELDED_NOTHING) {
        clients_wake_soon();
        return fail(RESULT_AGAIN, "objects to spill to disk");
    }
    if (result == RLSHM_E_NO_SPACE && heap->spill_error[0])
        return fail_within(result, "%s", heap->spill_error);
    *out = heap->resource->segments;
    return result;
}

/* The size of a new shared slab. It grows with the heap, so that there are few slabs and little unused
 * room. */
static uint64_t usual_size(const heap *heap) {
    uint64_t size = MIN_SLAB_BYTES;
    while (2 * size <= MIN(MIN(heap->live_bytes / 8, supervisor_memory_budget() / 16), MAX_SLAB_BYTES))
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

rlshm_result slab_reserve(heap *heap, const client_info *client, uint64_t bytes, slab **in, slab_ref *out) {
    uint64_t size = round_up(bytes, bytes < KIB ? SLAB_REF_UNIT : SLAB_START), usual = usual_size(heap);
    *in = heap->open_slab;
    if (size > usual / 4) { /* a large object gets a slab to itself */
        TRY(begin_slab(heap, client, SLAB_START + size, SLAB_START + size, in));
    } else if (!*in || (*in)->used + SLAB_START + size > MIN((*in)->segment->segment.bytes, MAX_SLAB_BYTES)) {
        /* With nowhere to spill to, settle for a smaller slab that the free memory allows. */
        while (!spill_is_possible() && usual / 2 >= 2 * (SLAB_START + size) &&
               usual > supervisor_free_memory() && !heap->resource->growing &&
               !find_spare(heap, usual, usual))
            usual /= 2;
        close_open_slab(heap);
        TRY(begin_slab(heap, client, MAX(usual / 2, 2 * SLAB_START + size), usual, in));
        heap->open_slab = *in;
    }
    uint64_t offset = round_up((*in)->used, bytes < KIB ? SLAB_REF_UNIT : SLAB_START);
    (*in)->used = offset + size;
    atomic_store(&(*in)->segment->record->attributes[ATTRIBUTE_USED], offset + size);
    (*in)->touched_ns = clock_ns();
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
    return slab->writers && clock_ns() - slab->touched_ns < PIN_WITHIN_NS;
}

bool slab_is_pinned(const heap *heap, const slab *slab) {
    return slab->is_busy || awaits_writer(slab) || is_in_hazard_table(heap, slab->segment) ||
           presence_held(slab->segment->segment.fd, PRESENCE_VIEWED);
}

bool slab_vacate(heap *heap, slab *slab) {
    /* This store and the loads of the hazard tables pair with pin_slab() in store/heap/client.c. */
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

void slabs_free(heap *heap) {
    tdestroy(TAKE(heap->by_id), free);
    heap->slabs = heap->open_slab = NULL;
}

typedef struct {
    heap *heap;
    slab *from;
    bool is_stuck;
} evacuation;

static void move_out(void *context, entry *entry) {
    evacuation *move = context;
    slab_ref old = entry->object, fresh;
    slab *to;
    if (old.slab_id != move->from->id || move->is_stuck)
        return;
    move->is_stuck =
        slab_ref_offset(old) + slab_ref_bytes(old) > move->from->segment->segment.bytes ||
        slab_reserve(move->heap, &(client_info){0}, slab_ref_bytes(old), &to, &fresh) != RLSHM_OK;
    if (move->is_stuck)
        return;
    memcpy(to->segment->segment.base + slab_ref_offset(fresh),
           move->from->segment->segment.base + slab_ref_offset(old), slab_ref_bytes(old));
    index_set_object(move->heap, entry, fresh);
}

/* Moves a sparse slab's objects to other slabs, or starts reading it back if it is only on disk. Returns
 * false if that must be tried again later. */
static bool evacuate(heap *heap, slab *slab) {
    if (!slab->segment)
        return slab->is_damaged || (spill_read_back(heap, slab) == RLSHM_OK);
    if (awaits_writer(slab) || is_in_hazard_table(heap, slab->segment))
        return false;
    slab->is_busy = true;
    index_each(heap, move_out, &(evacuation){.heap = heap, .from = slab});
    slab->is_busy = false;
    return slab->objects == 0;
}

/* Only the newest few slabs get the delay, or a fast writer would pile up sparse ones. */
static bool is_given_time(const heap *heap, const slab *slab, int64_t now_ns) {
    return now_ns < slab->evacuate_after_ns && heap->slabs_closed - slab->closed_as < DELAYED_SLABS;
}

void slabs_reclaim(heap *heap) {
    if (LIKELY(heap->reclaim_after_ns == INT64_MAX) || clock_ns() < heap->reclaim_after_ns)
        return;
    int64_t began_ns = clock_ns();
    bool is_done = true, has_moved = false;
    if (heap->open_slab && is_sparse(heap->open_slab) &&
        heap->open_slab->segment->segment.bytes > 4 * usual_size(heap))
        heap->open_slab = NULL;
    for (slab *each = heap->slabs; each; each = each->next) {
        if (each == heap->open_slab || !each->objects || each->is_busy)
            continue;
        /* Only one slab is evacuated in a call, since requests are waiting. */
        if (is_sparse(each) && !has_moved && !is_given_time(heap, each, began_ns)) {
            has_moved = evacuate(heap, each);
            is_done &= has_moved;
        } else if (is_sparse(each)) {
            is_done = false;
        } else if (each->is_wanted && !each->segment &&
                   supervisor_free_memory() > 2 * each->used + supervisor_memory_budget() / 16) {
            is_done &= spill_read_back(heap, each) == RLSHM_OK;
        }
    }
    for (slab **link = &heap->slabs, *each; (each = *link);) {
        bool is_unused = !each->objects && each != heap->open_slab;
        if (!is_unused || each->is_busy || (each->segment && !slab_vacate(heap, each))) {
            is_done &= !is_unused;
            link = &each->next;
            continue;
        }
        if (each->on_disk)
            spill_delete_later(heap, each->id);
        *link = each->next;
        tdelete(each, &heap->by_id, compare_ids);
        free(each);
    }
    spares_trim(heap, SPARES, 0);
    spill_delete_unused(heap);
    int64_t now_ns = clock_ns();
    heap->reclaim_after_ns =
        is_done && !heap->unused_file_count ? INT64_MAX : now_ns + MAX(RECLAIM_AGAIN_NS, now_ns - began_ns);
}
