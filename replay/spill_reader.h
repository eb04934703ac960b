/* Reading the rows of a table that spills, from the ring or from disk, wherever each is. */
#pragma once

#include "replay/table.h"

typedef struct {
    uint64_t id;
    size_t place; /* in the outputs */
    /* What was found. */
    bool stored;
    uint32_t step;
    uint64_t previous_id;
} wanted_row;

static inline void read_link(const row_header *row, wanted_row *out) {
    out->stored = row_is_committed(row, out->id);
    out->step = atomic_load_explicit(&row->step, memory_order_relaxed);
    out->previous_id = atomic_load_explicit(&row->previous_id, memory_order_relaxed);
}

bool spill_stores(const table_grip *grip, uint64_t id);

/* Finds each row that the window has, and copies it unless `outputs` is NULL. A damaged file is an error. */
rlshm_result spill_fetch(rlshm_table *table, const window *window, wanted_row *rows, size_t count,
                         const rlshm_array *outputs);
