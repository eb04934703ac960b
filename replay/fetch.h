/* Reads rows by id from any table. This layer chooses between the ring (gather.h) and spilled rows
 * (spill_reader.h), and puts shared frames back together. */
#pragma once

#include "replay/gather.h"
#include "replay/spill_reader.h"

/* Points each of `columns` at row number `row` of its output. */
static inline void columns_at(const table_layout *layout, const rlshm_array *outputs, size_t row,
                              char **columns) {
    for (size_t f = 0; f < layout->field_count; f++)
        columns[f] = row && outputs[f].data ? (char *)outputs[f].data + row * layout->fields[f].bytes
                                            : outputs[f].data;
}

/* Copies each field, as the caller sees it, to its column unless that is NULL. Any id may be asked for. If a
 * row is missing or was overwritten meanwhile, its id becomes NO_ROW and `*whole` becomes false. The window
 * must come from window_open(). */
rlshm_result table_fetch(rlshm_table *table, const window *window, int64_t *ids, size_t count,
                         char *const *columns, bool *whole);

/* Reads the header of each row, by its `id`, and copies no data. */
rlshm_result table_read_headers(rlshm_table *table, const window *window, wanted_row *rows, size_t count);
