/* Building and closing a heap, and giving up its memory when the budget runs short. */
#include "store/heap/server/heap.h"

/* A spare that has been idle this long is freed when the supervisor reports or refuses memory. */
#define IDLE_SPARE_NS (200 * MILLISECOND_NS)
/* A slab that was touched this recently is probably pinned only for a copy, which is worth waiting for. */
#define BRIEF_PIN_NS SECOND_NS
/* A slab's memory is given up only if its file was written or checked this recently. */
#define TRUSTED_NS SECOND_NS

static void *remove_files(void *argument) {
    AUTO_FREE heap *gone = argument;
    const directory *root;
    directory_close(&gone->directory);
    if (supervisor_spill_root(&root) == RLSHM_OK)
        directory_remove(root, SPILL_NAME(gone->resource_id));
    return NULL;
}

void heap_unref(heap *heap) {
    unsigned before = atomic_fetch_sub(&heap->references, 1);
    ASSERT(before > 0);
    if (before > 1)
        return;
    free(heap->unused_files);
    if (heap->directory.fd < 0)
        free(heap);
    else if (thread_start(remove_files, heap) != RLSHM_OK)
        remove_files(heap);
}

static rlshm_result rebuild(heap *heap) {
    TRY(slabs_rebuild(heap));
    TRY(index_rebuild(heap));
    return spill_rebuild(heap);
}

rlshm_result heap_of(server_resource *resource, heap **out) {
    *out = resource->running;
    if (LIKELY(*out))
        return RLSHM_OK;
    AUTO_FREE heap *made = calloc(1, sizeof *made);
    if (!made)
        return fail_memory();
    made->references = 1;
    made->resource = resource;
    made->resource_id = resource->record->id;
    made->directory.fd = -1;
    rlshm_result result = rebuild(made);
    if (result != RLSHM_OK) {
        index_close(made);
        slabs_free(made);
        directory_close(&made->directory);
        return result;
    }
    resource->running = TAKE(made);
    *out = resource->running;
    return RLSHM_OK;
}

void heap_close(server_resource *resource) {
    lookup_drop(resource);
    heap *heap = TAKE(resource->running);
    if (!heap)
        return;
    journal_stop(heap);
    evacuation_stop(heap);
    index_close(heap);
    for (slab *each = heap->slabs; each; each = each->next)
        if (each->segment) /* a pinned segment stays until it is unmapped */
            slab_vacate(heap, each);
    spares_free(heap, 0);
    slabs_free(heap);
    heap->resource = NULL;
    heap_unref(heap);
}

void heap_tidy(server_resource *resource) {
    heap *heap;
    if (heap_of(resource, &heap) != RLSHM_OK)
        return;
    if (heap->open_slab && !heap->open_slab->objects)
        heap->open_slab = NULL;
    for (slab *each = heap->slabs; each; each = each->next)
        each->evacuate_after_ns = each->promised_ns = 0;
    heap->reclaim_after_ns = 0;
    slabs_reclaim(heap);
    spares_free(heap, IDLE_SPARE_NS);
    index_tidy(heap);
}

uint64_t heap_reap(server_resource *resource, const client_info *client) {
    uint64_t pins = 0;
    for (const server_segment *each = resource->segments; each; each = each->next)
        pins += hazard_table_has(client->hazards, PIN_HAZARD, each->record->id);
    if (resource->running)
        slabs_note_reads(resource->running, client);
    heap_tidy(resource);
    return pins;
}

uint64_t heap_yieldable(server_resource *resource) {
    uint64_t bytes = resource->growing && resource->running ? slab_usual_size(resource->running) : 0;
    bool spills = spill_is_possible();
    bytes += resource->running && !spills ? slabs_compaction_gain(resource->running) : 0;
    for (const server_segment *each = resource->segments; each; each = each->next)
        if (each->record->slot == SLOT_SLAB && (spills || !each->record->attributes[ATTRIBUTE_SLAB_ID]))
            bytes += each->record->bytes;
    return bytes;
}

/* Chooses an unpinned slab to give up its memory: one that is on disk already if there is any, and of those
 * the least recently used. Sets `*is_worth_waiting` if a slab was passed over for a pin that should end
 * soon. */
static slab *choose_victim(const heap *heap, bool *is_worth_waiting) {
    slab *best = NULL;
    for (slab *each = heap->slabs; each; each = each->next) {
        if (!each->segment ||
            (best && (each->on_disk != best->on_disk ? best->on_disk : each->touched_ns >= best->touched_ns)))
            continue;
        if (slab_is_pinned(heap, each))
            *is_worth_waiting |= heap->holds || clock_ns() - each->touched_ns < BRIEF_PIN_NS;
        else
            best = each;
    }
    return best;
}

yield_result heap_yield(server_resource *resource) {
    heap *heap;
    bool is_worth_waiting = false;
    if (heap_of(resource, &heap) != RLSHM_OK)
        return YIELDED_NOTHING;
    if (evacuation_is_active(heap)) /* which may be about to use a spare */
        return YIELDS_SOON;
    if (spares_free(heap, 0))
        return YIELDED;
    if (resource->growing) /* what is being made may be only a spare */
        return YIELDS_SOON;
    if (heap->has_spill_task || !spill_is_possible())
        return heap->has_spill_task ? YIELDS_SOON : YIELDED_NOTHING;
    const client_info *client;
    for (size_t cursor = 0; (client = resource_next_client(resource, &cursor));)
        slabs_note_reads(heap, client);
    slab *victim = choose_victim(heap, &is_worth_waiting);
    if (victim && victim->objects && (!victim->on_disk || clock_ns() - victim->checked_ns > TRUSTED_NS))
        return clock_ns() >= heap->retry_after_ns && spill_write(heap, victim) == RLSHM_OK ? YIELDS_SOON
                                                                                           : YIELDED_NOTHING;
    if (victim && slab_vacate(heap, victim)) {
        victim->is_wanted = false;
        if (victim->objects && slab_is_sparse(victim))
            slabs_pause_reading_back();
        heap->reclaim_after_ns = 0;
        spares_free(heap, 0);
        return YIELDED;
    }
    if (!victim && !is_worth_waiting)
        return YIELDED_NOTHING;
    clients_wake_soon();
    return YIELDS_SOON;
}

void heap_describe(server_resource *resource, json_t *into) {
    heap *heap;
    uint64_t spilled = 0;
    if (heap_of(resource, &heap) != RLSHM_OK)
        return;
    for (const slab *each = heap->slabs; each; each = each->next)
        spilled += each->on_disk ? slab_chunk(0, each->used).count * SLAB_RECORD_BYTES : 0;
    json_object_update_new(into, json_pack("{ss sI sI ss?}", "backing", "memory", "object_bytes",
                                           (json_int_t)heap->live_bytes, "spilled_bytes", (json_int_t)spilled,
                                           "spill_error", heap->spill_error[0] ? heap->spill_error : NULL));
}
