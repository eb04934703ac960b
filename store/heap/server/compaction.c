/* Reclaiming a heap's memory: freeing empty slabs, and moving objects out of those with much dead space. */
#include "store/heap/server/heap.h"

#define DELAYED_SLABS 2
/* So many empty slabs are kept for so long, for the space that they have promised. */
#define PROMISED_SLABS 16
#define PROMISE_NS SECOND_NS
/* When memory is short, a slab is evacuated even if only 1/DEAD_SHARE of it is dead. */
#define DEAD_SHARE 16

typedef struct {
    heap *heap;
    slab *from;
    rlshm_result result;
} evacuation;

static void move_out(void *context, entry *entry) {
    evacuation *move = context;
    slab_ref old = entry->object, fresh;
    slab *to;
    if (old.slab_id != move->from->id || move->result != RLSHM_OK)
        return;
    if (slab_ref_offset(old) + slab_ref_bytes(old) > move->from->segment->segment.bytes)
        move->result = RLSHM_E_CORRUPT;
    else
        move->result = slab_reserve(move->heap, &(client_info){0}, slab_ref_bytes(old), &to, &fresh);
    if (move->result != RLSHM_OK)
        return;
    memcpy(to->segment->segment.base + slab_ref_offset(fresh),
           move->from->segment->segment.base + slab_ref_offset(old), slab_ref_bytes(old));
    index_set_object(move->heap, entry, fresh);
}

static rlshm_result move_objects(heap *heap, slab *slab) {
    evacuation move = {.heap = heap, .from = slab};
    slab->is_busy = true;
    if (slab->objects)
        index_each(heap, move_out, &move);
    slab->is_busy = false;
    return move.result;
}

/* Moves a sparse slab's objects to other slabs, or starts reading it back if it is only on disk. Returns
 * false if that must be tried again later. */
static bool evacuate(heap *heap, slab *slab) {
    if (!slab->segment)
        return slab->is_damaged || (spill_read_back(heap, slab) == RLSHM_OK);
    return !slab_may_be_written(heap, slab) && move_objects(heap, slab) == RLSHM_OK;
}

static double dead_share(const slab *slab) {
    uint64_t dead = slab->used - MIN(slab->used, slab->live_bytes + slab->padding + SLAB_START);
    return (double)dead / (double)slab->segment->segment.bytes;
}

static slab *find_deadest(const heap *heap) {
    slab *best = NULL;
    for (slab *each = heap->slabs; each; each = each->next)
        if (each->segment && dead_share(each) > (best ? dead_share(best) : 1.0 / DEAD_SHARE) &&
            !slab_is_pinned(heap, each))
            best = each;
    return best;
}

uint64_t compaction_needs(const heap *heap) {
    uint64_t most = 0;
    for (const slab *each = heap->slabs; each && !spill_is_possible(); each = each->next)
        if (each->segment && each->objects > 1)
            most = MAX(most, each->segment->segment.bytes);
    return most;
}

rlshm_result slabs_compact(heap *heap, uint64_t bytes) {
    if (spill_is_possible())
        return RLSHM_OK;
    for (slab *deadest; supervisor_free_memory() < bytes && (deadest = find_deadest(heap));) {
        slab_freeze(heap, deadest);
        rlshm_result result = move_objects(heap, deadest);
        if (result != RLSHM_OK || !slab_vacate(heap, deadest))
            return result == RESULT_AGAIN ? result : RLSHM_OK;
        heap->reclaim_after_ns = 0;
        spares_free(heap, 0);
    }
    return RLSHM_OK;
}

/* Only the newest few slabs get the delay, or a fast writer would pile up sparse ones. */
static bool is_given_time(const heap *heap, const slab *slab, int64_t now_ns) {
    return now_ns < slab->evacuate_after_ns && heap->slabs_closed - slab->closed_as < DELAYED_SLABS;
}

/* Returns false if some empty slab has to stay for now. */
static bool free_empty_slabs(heap *heap, int64_t now_ns) {
    bool is_done = true;
    size_t promised = 0;
    for (slab **link = &heap->slabs, *each; (each = *link);) {
        bool is_unused = !each->objects && each != heap->open_slab;
        bool is_promised = is_unused && each->segment && now_ns - each->promised_ns < PROMISE_NS &&
                           promised++ < PROMISED_SLABS;
        if (!is_unused || is_promised || each->is_busy || (each->segment && !slab_vacate(heap, each))) {
            is_done &= !is_unused;
            link = &each->next;
            continue;
        }
        if (each->on_disk)
            spill_delete_later(heap, each->id);
        slab_forget(heap, link);
    }
    return is_done;
}

void slabs_reclaim(heap *heap) {
    if (LIKELY(heap->reclaim_after_ns == INT64_MAX) || clock_ns() < heap->reclaim_after_ns)
        return;
    int64_t began_ns = clock_ns();
    bool is_done = true, has_moved = false;
    if (heap->open_slab && slab_is_sparse(heap->open_slab) &&
        heap->open_slab->segment->segment.bytes > 4 * slab_usual_size(heap))
        heap->open_slab = NULL;
    for (slab *each = heap->slabs; each; each = each->next) {
        if (each == heap->open_slab || !each->objects || each->is_busy)
            continue;
        /* Only one slab is evacuated in a call, since requests are waiting. */
        if (slab_is_sparse(each) && !has_moved && !is_given_time(heap, each, began_ns)) {
            has_moved = evacuate(heap, each);
            is_done &= has_moved;
        } else if (slab_is_sparse(each)) {
            is_done = false;
        } else if (each->is_wanted && !each->segment &&
                   supervisor_free_memory() > 2 * each->used + supervisor_memory_budget() / 16) {
            is_done &= spill_read_back(heap, each) == RLSHM_OK;
        }
    }
    is_done &= free_empty_slabs(heap, began_ns);
    spares_trim(heap);
    spill_delete_unused(heap);
    int64_t now_ns = clock_ns();
    heap->reclaim_after_ns =
        is_done && !heap->unused_file_count ? INT64_MAX : now_ns + MAX(RECLAIM_AGAIN_NS, now_ns - began_ns);
}
