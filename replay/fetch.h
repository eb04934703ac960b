/* Reading rows by id from any table: in memory or spilled, with shared frames or without. */
#pragma once

#include "replay/gather.h"
#include "replay/spill_reader.h"

/* The memory of each output from a row on. */
static inline void columns_at(const table_layout *layout, const rlshm_array *outputs, size_t row,
                              char **columns) {
    for (size_t f = 0; f < layout->field_count; f++)
        columns[f] = row && outputs[f].data ? (char *)outputs[f].data + row * layout->fields[f].bytes
                                            : outputs[f].data;
}

/* Copies each field, as the caller sees it, to its column unless that is NULL. Any id may be asked for. That
 * of a row which is not there whole becomes NO_ROW, and `*whole` false. The window is from window_open(). */
rlshm_result table_fetch(rlshm_table *table, const window *window, int64_t *ids, size_t count,
                         char *const *columns, bool *whole);

/* Fills in what is found of each row's header. */
rlshm_result table_survey(rlshm_table *table, const window *window, wanted_row *rows, size_t count);
