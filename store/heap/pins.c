/* Mapping and pinning slabs, to write objects into them or to read objects from them. */
#include <sys/mman.h>

#include "store/heap/client.h"

static rlshm_result map_slab(rlshm_job *job, heap_origin origin, location where, bool as_view, waiter *wait,
                             mapping **out) {
    heap_cache *cache;
    TRY(heap_cache_of(job, &cache));
    if (!as_view && (*out = cache_find_slab(cache, where.segment_id)))
        return RLSHM_OK;
    if (!wait)
        return RESULT_STALE;
    mapping_mode mode = MAPPING_VIEW;
    if (!as_view)
        mode = job->connection.read_only ? MAPPING_READ_ONLY : MAPPING_SHARED;
    TRY(heap_map(job, origin, where.segment_id, mode, wait, out));
    if (as_view)
        return RLSHM_OK;
    cache_add_slab(cache, where.segment_id, *out);
    size_t lead = where.offset % (size_t)getpagesize();
    if (where.offset + where.bytes <= (*out)->bytes)
        madvise((*out)->base + where.offset - lead, lead + where.bytes, MADV_POPULATE_READ);
    return RLSHM_OK;
}

rlshm_result heap_map(rlshm_job *job, heap_origin origin, uint64_t segment_id, mapping_mode mode,
                      waiter *wait, mapping **out) {
    map_request wanted = {.segment_id = segment_id, .as_view = mode == MAPPING_VIEW};
    request map = {.op = OP_MAP,
                   .subject = origin.resource_id,
                   .fields = STRUCT_AT(&wanted),
                   .map_as = mode,
                   .is_invalidated_if_lost = mode != MAPPING_VIEW,
                   .is_query = true};
    AUTO(reply_deinit) reply mapped = {0};
    TRY(job_call(job, &map, &mapped, wait));
    /* A pin in the hazard table of an attachment that was lost protects nothing. */
    if (!mapped.segment || mapped.area != origin.area)
        return RESULT_STALE;
    *out = TAKE(mapped.segment);
    return RLSHM_OK;
}

bool holds_slab(const rlshm_view *view, const location *where) {
    return atomic_load(&((slab_shared *)view->buffer->base)->slab_id) == where->slab_id;
}

/* The store of the pin and the load in holds_slab() are sequentially consistent, and pair with
 * slab_vacate(). */
rlshm_result pin_slab(rlshm_job *job, heap_origin origin, location where, bool as_view, waiter *wait,
                      rlshm_view *view) {
    fault_point("slab.chosen");
    if (!as_view) {
        view->area = mapping_ref(origin.area);
        TRY(hazard_slot_take(&((client_area *)view->area->base)->hazards, PIN_HAZARD, &view->pin));
        atomic_store(&view->pin->value, where.segment_id);
    }
    TRY(map_slab(job, origin, where, as_view, wait, &view->buffer));
    if (!holds_slab(view, &where) || origin.area->is_invalidated)
        return RESULT_STALE;
    fault_point("slab.pinned");
    return where.offset + where.bytes <= view->buffer->bytes
               ? RLSHM_OK
               : fail(RLSHM_E_CORRUPT, "it does not lie within its slab");
}

void heap_unpin(rlshm_job *job, rlshm_view *view) {
    if (view->pin && view->buffer && !segment_is_live(view->buffer->base))
        cache_drop_retired(job->heap_cache, SIZE_MAX);
    view_unpin(view);
}

rlshm_result object_load(rlshm_view *view, char *extent, uint64_t bytes, const rlshm_tree *into) {
    TRY(view_read_whole(view, extent, bytes));
    return into ? view_load(view, into, (load_choice){0}) : RLSHM_OK;
}

static rlshm_result read_pinned(location where, const rlshm_tree *into, rlshm_view *view) {
    char *extent = view->buffer->base + where.offset;
    if (view->pin && !into) {
        TRY(result_memory_new(where.bytes, &view->own));
        if (where.bytes <= INLINE_BYTES)
            memcpy(view->own.data, extent, where.bytes);
        else
            TRY(bytes_copy(view->own.data, extent, where.bytes));
        extent = view->own.data;
    }
    rlshm_result result = object_load(view, extent, where.bytes, into);
    return view->pin && !holds_slab(view, &where) ? RESULT_STALE : result;
}

rlshm_result heap_read_at(rlshm_job *job, heap_origin origin, location where, read_style style, waiter *wait,
                          rlshm_view **out) {
    AUTO_VIEW *view = NULL;
    TRY(view_new(&view));
    rlshm_result result = pin_slab(job, origin, where, style.as_view, wait, view);
    if (result == RLSHM_OK)
        result = read_pinned(where, style.into, view);
    if (view->pin)
        heap_unpin(job, view);
    if (result == RLSHM_OK)
        *out = TAKE(view);
    return result;
}
