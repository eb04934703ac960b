/* Reclaiming a heap's memory: freeing empty slabs, and moving objects out of those with much dead space. */
#include "store/heap/server/heap.h"

#define DELAYED_SLABS 2
/* So many empty slabs are kept for so long, for the space that they have promised. */
#define PROMISED_SLABS 16
#define PROMISE_NS SECOND_NS
/* When memory is short, a slab is evacuated even if only 1/DEAD_SHARE of it is dead. */
#define DEAD_SHARE 16

/* One step of an evacuation reads this many entries of the index, in runs. */
#define STEP_ENTRIES 8192
#define RUN_ENTRIES 16

typedef struct {
    heap *heap;
    slab *from; /* the slab of the last entry */
    uint64_t bytes;
    rlshm_result result;
} moves;

static void move_object(moves *move, entry *entry) {
    slab_ref old = entry->object, fresh;
    slab *to, *from = move->from;
    from->is_busy = true;
    if (slab_ref_offset(old) + slab_ref_bytes(old) > from->segment->segment.bytes)
        move->result = RLSHM_E_CORRUPT;
    else
        move->result = slab_reserve(move->heap, &(client_info){0}, slab_ref_bytes(old), &to, &fresh);
    from->is_busy = false;
    if (move->result != RLSHM_OK)
        return;
    memcpy(to->segment->segment.base + slab_ref_offset(fresh),
           from->segment->segment.base + slab_ref_offset(old), slab_ref_bytes(old));
    index_set_object(move->heap, entry, fresh);
    move->bytes += slab_ref_bytes(old);
}

/* ---- Evacuating sparse slabs, between requests ---- */

static bool can_be_left(const slab *slab) {
    return slab && slab->is_leaving && slab->objects && slab->segment && !slab->is_busy;
}

static void move_if_leaving(void *context, entry *entry) {
    moves *move = context;
    if (!move->from || move->from->id != entry->object.slab_id)
        move->from = entry->object.slab_id ? slab_find(move->heap, entry->object.slab_id) : NULL;
    if (move->result == RLSHM_OK && can_be_left(move->from))
        move_object(move, entry);
}

void evacuation_stop(heap *heap) {
    chore_stop(&heap->evacuating);
    heap->evacuated = (index_position){0};
    for (slab *each = heap->slabs; each; each = each->next)
        each->is_leaving = false;
}

/* Objects that a failure leaves behind wait for the next evacuation. */
static void evacuate_some(heap *heap) {
    moves move = {.heap = heap};
    for (size_t read = 0; heap->evacuated.page && move.result == RLSHM_OK && read < STEP_ENTRIES &&
                          move.bytes < slab_usual_size(heap) / 2;
         read += RUN_ENTRIES)
        heap->evacuated = index_each_from(heap->evacuated, RUN_ENTRIES, move_if_leaving, &move);
    const slab *left = heap->slabs;
    while (left && !can_be_left(left))
        left = left->next;
    if (!left || !heap->evacuated.page || move.result != RLSHM_OK)
        evacuation_stop(heap);
}

static bool free_empty_slabs(heap *heap, int64_t now_ns);

static void evacuation_step(chore *evacuating) {
    heap *heap = (struct heap *)((char *)evacuating - offsetof(struct heap, evacuating));
    evacuate_some(heap);
    if (heap->evacuated.page)
        return;
    free_empty_slabs(heap, clock_ns());
    spares_trim(heap);
    heap->reclaim_after_ns = MIN(heap->reclaim_after_ns, clock_ns() + RECLAIM_AGAIN_NS);
    clients_wake();
}

/* One walk over the index serves all the slabs that are leaving. That of a small heap ends in this call. */
static void evacuation_start(heap *heap) {
    heap->evacuated = (index_position){.page = heap->resource->segments};
    heap->evacuating.step = evacuation_step;
    chore_start(&heap->evacuating);
    evacuate_some(heap);
}

/* ---- Evacuating at once, when memory is short ---- */

static void move_if_from(void *context, entry *entry) {
    moves *move = context;
    if (entry->object.slab_id == move->from->id && move->result == RLSHM_OK)
        move_object(move, entry);
}

static rlshm_result move_objects(heap *heap, slab *slab) {
    moves move = {.heap = heap, .from = slab};
    for (index_position at = {.page = heap->resource->segments};
         at.page && slab->objects && move.result == RLSHM_OK;)
        at = index_each_from(at, STEP_ENTRIES, move_if_from, &move);
    return move.result;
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

/* ---- Reclaiming ---- */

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
    if (heap->evacuated.page) /* so that a fast writer cannot outrun it */
        evacuation_step(&heap->evacuating);
    if (LIKELY(heap->reclaim_after_ns == INT64_MAX) || clock_ns() < heap->reclaim_after_ns)
        return;
    int64_t began_ns = clock_ns();
    bool is_done = true, starts = false;
    slab *sparse_on_disk = NULL;
    if (heap->open_slab && slab_is_sparse(heap->open_slab) &&
        heap->open_slab->segment->segment.bytes > 4 * slab_usual_size(heap))
        heap->open_slab = NULL;
    for (slab *each = heap->slabs; each; each = each->next) {
        if (each == heap->open_slab || !each->objects || each->is_busy)
            continue;
        if (slab_is_sparse(each)) {
            bool is_due = !heap->evacuated.page && !is_given_time(heap, each, began_ns);
            if (is_due && each->segment && !slab_may_be_written(heap, each))
                starts = each->is_leaving = true;
            else if (is_due && !each->segment && !each->is_damaged)
                sparse_on_disk = each;
            is_done &= !each->segment && each->is_damaged;
        } else if (each->is_wanted && !each->segment &&
                   supervisor_free_memory() > 2 * each->used + supervisor_memory_budget() / 16) {
            is_done &= spill_read_back(heap, each) == RLSHM_OK;
        }
    }
    /* Reading a slab back may push out one that came back for the same reason, so that one goes first. */
    if (starts)
        evacuation_start(heap);
    else if (sparse_on_disk)
        spill_read_back(heap, sparse_on_disk);
    is_done &= free_empty_slabs(heap, began_ns);
    spares_trim(heap);
    spill_delete_unused(heap);
    int64_t now_ns = clock_ns();
    heap->reclaim_after_ns =
        is_done && !heap->unused_file_count ? INT64_MAX : now_ns + MAX(RECLAIM_AGAIN_NS, now_ns - began_ns);
}
