/* Reclaiming a heap's memory: freeing empty slabs, and choosing those to evacuate. */
#include "store/heap/server/heap.h"

#define DELAYED_SLABS 2
/* So many empty slabs are kept for so long, for the space that they have promised. */
#define PROMISED_SLABS 16
#define PROMISE_NS SECOND_NS
/* When memory is short, a slab is evacuated even if only 1/DEAD_SHARE of it is dead. */
#define DEAD_SHARE 16

/* Once a sparse slab has had to give up its memory, none is read back for this long. Otherwise a client that
 * needs that memory might never get it, or its refusal. */
#define READ_BACK_PAUSE_NS (2 * SECOND_NS)

static int64_t read_back_after_ns;

void slabs_pause_reading_back(void) {
    read_back_after_ns = clock_ns() + READ_BACK_PAUSE_NS;
}

static double dead_share(const slab *slab) {
    uint64_t dead = slab->used - MIN(slab->used, slab->live_bytes + SLAB_START);
    return (double)dead / (double)slab->segment->segment.bytes;
}

static bool is_worth_compacting(const slab *slab) {
    return slab->segment && dead_share(slab) > 1.0 / DEAD_SHARE;
}

uint64_t slabs_compaction_gain(const heap *heap) {
    uint64_t bytes = evacuation_gain(heap);
    for (const slab *each = heap->slabs; each; each = each->next)
        if (is_worth_compacting(each) && !each->is_leaving)
            bytes += each->segment->segment.bytes - each->live_bytes;
    return bytes;
}

static slab *find_deadest(const heap *heap) {
    slab *best = NULL;
    for (slab *each = heap->slabs; each; each = each->next)
        if (is_worth_compacting(each) && (!best || dead_share(each) > dead_share(best)) &&
            !slab_is_pinned(heap, each))
            best = each;
    return best;
}

uint64_t heap_kept_free(const server_resource *resource) {
    const heap *heap = resource->running;
    uint64_t most = 0;
    for (const slab *each = heap ? heap->slabs : NULL; each && !spill_is_possible(); each = each->next)
        if (each->segment && each->objects > 1)
            most = MAX(most, each->segment->segment.bytes);
    return most;
}

rlshm_result slabs_compact(heap *heap, uint64_t bytes) {
    if (spill_is_possible())
        return RLSHM_OK;
    for (slab *deadest;
         supervisor_free_memory() < bytes && evacuation_may_start(heap) && (deadest = find_deadest(heap));) {
        slab_freeze(heap, deadest);
        deadest->is_leaving = true;
        deadest->promised_ns = 0;
        evacuation_start(heap, true);
    }
    return evacuation_runs(heap) && supervisor_free_memory() < bytes
               ? fail(RESULT_AGAIN, "objects to be compacted")
               : RLSHM_OK;
}

rlshm_result heap_compact(server_resource *resource, uint64_t bytes) {
    return resource->running ? slabs_compact(resource->running, bytes) : RLSHM_OK;
}

/* Only the newest few slabs get the delay, or a fast writer would pile up sparse ones. */
static bool is_given_time(const heap *heap, const slab *slab, int64_t now_ns) {
    return now_ns < slab->evacuate_after_ns && heap->slabs_closed - slab->closed_as < DELAYED_SLABS;
}

bool slabs_free_empty(heap *heap) {
    int64_t now_ns = clock_ns();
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
    spares_trim(heap);
    return is_done;
}

/* What one look at all slabs has found to do. */
typedef struct {
    bool has_leaving; /* it has marked slabs as leaving */
    bool has_sparse;  /* there are some that can be evacuated, now or later */
    slab *sparse_on_disk, *wanted;
} slab_survey;

static slab_survey survey_slabs(heap *heap, int64_t now_ns) {
    slab_survey found = {0};
    for (slab *each = heap->slabs; each; each = each->next) {
        if (each == heap->open_slab || !each->objects || each->is_busy)
            continue;
        if (slab_is_sparse(each)) {
            bool is_due = evacuation_may_start(heap) && !is_given_time(heap, each, now_ns);
            if (is_due && each->segment && !slab_may_be_written(heap, each))
                found.has_leaving = each->is_leaving = true;
            else if (is_due && !each->segment && !each->is_damaged)
                found.sparse_on_disk = each;
            found.has_sparse |= each->segment || !each->is_damaged;
        } else if (each->is_wanted && !each->segment && (!found.wanted || each->used < found.wanted->used)) {
            found.wanted = each;
        }
    }
    return found;
}

void slabs_reclaim(heap *heap) {
    if (heap->evacuation.is_behind) /* so that a fast writer cannot outrun it */
        evacuation_step(heap);
    if (LIKELY(heap->reclaim_after_ns == INT64_MAX) || clock_ns() < heap->reclaim_after_ns)
        return;
    int64_t began_ns = clock_ns();
    if (heap->open_slab && slab_is_sparse(heap->open_slab) &&
        heap->open_slab->segment->segment.bytes > 4 * slab_usual_size(heap))
        heap->open_slab = NULL;
    slab_survey found = survey_slabs(heap, began_ns);
    bool is_done = !found.has_sparse;
    /* Reading a slab back may push out one that came back for the same reason, so that one goes first. */
    if (found.has_leaving)
        evacuation_start(heap, false);
    if (found.sparse_on_disk && evacuation_may_start(heap) && began_ns >= read_back_after_ns)
        spill_read_back(heap, found.sparse_on_disk);
    if (found.wanted && supervisor_free_memory() > 2 * found.wanted->used + supervisor_memory_budget() / 16)
        is_done &= spill_read_back(heap, found.wanted) == RLSHM_OK;
    is_done &= slabs_free_empty(heap);
    spill_delete_unused(heap);
    int64_t now_ns = clock_ns();
    heap->reclaim_after_ns =
        is_done && !heap->unused_file_count ? INT64_MAX : now_ns + MAX(RECLAIM_AGAIN_NS, now_ns - began_ns);
}
