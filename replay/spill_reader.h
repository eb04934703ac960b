/* Reads the rows of a table that spills. Each row comes from the ring if it is still there, and otherwise
 * from the chunk file that the spill index (spill_index.h) names. The client reads the files itself. */
#pragma once

#include "replay/table.h"

/* A request for one row, and what its header said. */
typedef struct {
    uint64_t id;
    size_t output_index; /* the row of the outputs that gets it */
    /* What was found. */
    bool stored, ends;
    uint32_t step;
    uint64_t previous_id;
    uint64_t oldest_frame; /* UINT64_MAX if the row needs no frame */
} wanted_row;

/* Fills in `out` from a row's header. The stamp is read first. For a row in the ring, the caller must check
 * the stamp again afterwards. */
static inline void read_link(const table_layout *layout, const row_header *row, wanted_row *out) {
    out->stored = row_is_committed(row, out->id);
    out->ends = atomic_load_explicit(&row->end_mark, memory_order_relaxed) == end_mark_of(out->id);
    out->step = atomic_load_explicit(&row->step, memory_order_relaxed);
    out->previous_id = atomic_load_explicit(&row->previous_id, memory_order_relaxed);
    out->oldest_frame = UINT64_MAX;
    for (size_t f = 0; layout->frames.stacks && f < layout->field_count; f++)
        for (size_t i = 0; i < layout->fields[f].frames; i++) {
            uint64_t frame = ((const uint64_t *)((const char *)row + layout->fields[f].offset))[i];
            out->oldest_frame = MIN(out->oldest_frame, reference_oldest(frame));
        }
}

/* True if the id has a row, in the ring or on disk. */
bool spill_stores(const table_binding *binding, uint64_t id);

/* Finds each row that is in the window, and copies it as gather() does unless `columns` is NULL. A damaged
 * file gives an error, and is reported to the spiller for repair. */
rlshm_result spill_fetch(rlshm_table *table, const window *window, wanted_row *rows, size_t count,
                         char *const *columns);
