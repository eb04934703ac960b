/* Moving the objects out of the slabs that are marked as leaving. Only the index knows which objects a slab
 * has, so one walk over it serves them all, in short steps between requests. */
#include "store/heap/server/heap.h"

/* A step reads this many entries of the index, in runs, and ends early once it has moved this much. */
#define STEP_ENTRIES 8192
#define RUN_ENTRIES 16
#define STEP_BYTES MIB
/* After a failure, no evacuation starts for this long, unless an object goes. So a client that has waited for
 * the memory gets its refusal. */
#define RETRY_NS (100 * MILLISECOND_NS)

typedef struct {
    heap *heap;
    slab *from; /* the slab of the last entry */
    uint64_t bytes;
    bool has_skipped; /* an object had to stay for a later step */
    rlshm_result result;
} moves;

static rlshm_result move_object(heap *heap, slab *from, entry *entry) {
    slab_ref old = entry->object, fresh;
    slab *to;
    if (slab_ref_offset(old) + slab_ref_bytes(old) > from->segment->segment.bytes)
        return RLSHM_E_CORRUPT;
    bool could_take_kept = memory_may_take_kept; /* another heap's move may have led to this one */
    from->is_busy = memory_may_take_kept = true;
    rlshm_result result = slab_reserve(heap, &(client_info){0}, slab_ref_bytes(old), &to, &fresh);
    from->is_busy = false;
    memory_may_take_kept = could_take_kept;
    TRY(result);
    memcpy(to->segment->segment.base + slab_ref_offset(fresh),
           from->segment->segment.base + slab_ref_offset(old), slab_ref_bytes(old));
    index_set_object(heap, entry, fresh);
    return RLSHM_OK;
}

static bool can_be_left(const slab *slab) {
    return slab && slab->is_leaving && slab->objects && slab->segment && !slab->is_busy;
}

static void move_if_leaving(void *context, entry *entry) {
    moves *move = context;
    if (!move->from || move->from->id != entry->object.slab_id)
        move->from = entry->object.slab_id ? slab_find(move->heap, entry->object.slab_id) : NULL;
    if (move->has_skipped || !can_be_left(move->from))
        return;
    if (move->bytes < STEP_BYTES)
        move->result = move_object(move->heap, move->from, entry);
    move->has_skipped = move->bytes >= STEP_BYTES || move->result != RLSHM_OK;
    move->bytes += slab_ref_bytes(entry->object);
}

/* Takes an index page, so that the position outlasts the spares before it. */
static index_position index_start(const heap *heap) {
    return index_each_from((index_position){.page = heap->resource->segments}, 0, NULL, NULL);
}

static moves move_some(heap *heap) {
    evacuation_state *own = &heap->evacuation;
    moves move = {.heap = heap};
    for (size_t read = 0; own->next.page && !move.has_skipped && read < STEP_ENTRIES; read += RUN_ENTRIES) {
        index_position after = index_each_from(own->next, RUN_ENTRIES, move_if_leaving, &move);
        if (!move.has_skipped)
            own->next = after;
    }
    return move;
}

uint64_t evacuation_gain(const heap *heap) {
    uint64_t bytes = 0;
    for (const slab *each = heap->slabs; each && evacuation_runs(heap); each = each->next)
        if (can_be_left(each))
            bytes += each->segment->segment.bytes;
    return bytes;
}

uint64_t evacuation_needs(const heap *heap) {
    uint64_t bytes = 0;
    for (const slab *each = heap->slabs; each; each = each->next)
        if (each->is_leaving)
            bytes += each->live_bytes;
    return bytes;
}

void evacuation_stop(heap *heap) {
    chore_stop(&heap->evacuation.chore);
    if (heap->evacuation.has_taken_steps)
        clients_wake();
    heap->evacuation = (evacuation_state){0};
    for (slab *each = heap->slabs; each; each = each->next)
        each->is_leaving = false;
}

void evacuation_step(heap *heap) {
    evacuation_state *own = &heap->evacuation;
    if (!evacuation_is_active(heap))
        return;
    own->chore.is_paused = true; /* so that nothing waits for it, or steps it, while it asks for memory */
    moves move = move_some(heap);
    own->chore.is_paused = move.result == RESULT_AGAIN;
    own->is_behind = false;
    bool has_failed = move.result != RLSHM_OK && move.result != RESULT_AGAIN;
    bool ends = has_failed || !own->next.page || evacuation_gain(heap) == 0;
    if (ends || move.bytes)
        slabs_free_empty(heap);
    if (!ends) {
        own->has_taken_steps = true;
        return;
    }
    if (own->is_for_budget)
        spares_free(heap, 0);
    evacuation_stop(heap);
    own->retry_after_ns = has_failed ? clock_ns() + RETRY_NS : 0;
    heap->reclaim_after_ns = MIN(heap->reclaim_after_ns, clock_ns() + RECLAIM_AGAIN_NS);
}

static void run_chore(chore *chore) {
    heap *heap = (struct heap *)((char *)chore - offsetof(struct heap, evacuation.chore));
    evacuation_step(heap);
    if (evacuation_runs(heap))
        return;
    heap->reclaim_after_ns = 0; /* no request may come to start the next */
    slabs_reclaim(heap);
}

void evacuation_start(heap *heap, bool is_for_budget) {
    ASSERT(evacuation_may_start(heap));
    heap->evacuation = (evacuation_state){
        .chore.step = run_chore, .next = index_start(heap), .is_for_budget = is_for_budget};
    chore_start(&heap->evacuation.chore);
    evacuation_step(heap);
}
