/* Reading the rows of a table that spills, from the ring or from disk, wherever each is. */
#pragma once

#include "replay/table.h"

typedef struct {
    uint64_t id;
    size_t place; /* in the outputs */
    /* What was found. */
    bool stored, ends;
    uint32_t step;
    uint64_t previous_id;
    uint64_t oldest_frame; /* the largest number there is if it needs none */
} wanted_row;

/* The stamp is read first, and is the caller's to read again. */
static inline void read_link(const table_layout *layout, const row_header *row, wanted_row *out) {
    out->stored = row_is_committed(row, out->id);
    out->ends = atomic_load_explicit(&row->end_mark, memory_order_relaxed) == end_mark_of(out->id);
    out->step = atomic_load_explicit(&row->step, memory_order_relaxed);
    out->previous_id = atomic_load_explicit(&row->previous_id, memory_order_relaxed);
    out->oldest_frame = UINT64_MAX;
    for (size_t f = 0; layout->frames.stacks && f < layout->field_count; f++)
        for (size_t i = 0; i < layout->fields[f].frames; i++) {
            uint64_t frame = ((const uint64_t *)((const char *)row + layout->fields[f].offset))[i];
            out->oldest_frame = MIN(out->oldest_frame, frame);
        }
}

bool spill_stores(const table_binding *binding, uint64_t id);

/* Finds each row that the window has, and copies it as gather() does unless `columns` is NULL. A damaged file
 * is an error. */
rlshm_result spill_fetch(rlshm_table *table, const window *window, wanted_row *rows, size_t count,
                         char *const *columns);
