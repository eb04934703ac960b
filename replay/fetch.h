/* Reads rows by id from any table. This layer chooses between the ring (gather.h) and spilled rows
 * (spill_reader.h), and puts shared frames back together. */
#pragma once

#include "replay/gather.h"
#include "replay/spill_reader.h"

/* How many rows' headers a caller reads in one call, on its stack. */
#define HEADERS_AT_ONCE 256

static inline bool binding_stores(const table_binding *binding, uint64_t id) {
    const table_layout *layout = &binding->layout;
    return binding->index ? spill_stores(binding, id)
                          : row_is_committed(layout_row(layout, binding->shared, id % layout->slots), id);
}

/* False if an id that had no row a moment ago will never have one. A row may be spilled between the two. */
static inline bool binding_may_yet_store(const table_binding *binding, uint64_t id) {
    const table_layout *layout = &binding->layout;
    return row_may_yet_commit(layout_row(layout, binding->shared, id % layout->slots), id) ||
           binding_stores(binding, id);
}

/* True if a row whose header was read is stored, and still has its frames. */
static inline bool row_is_readable(const window *window, const wanted_row *row) {
    return row->stored && row->oldest_frame >= window->first_frame;
}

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

typedef bool row_filter(const void *context, const wanted_row *row);

/* As table_fetch(), but copies nothing. A row that `keeps` turns down is missing too. `keeps` may be NULL. */
rlshm_result table_drop_missing(rlshm_table *table, const window *window, int64_t *ids, size_t count,
                                row_filter *keeps, const void *context, bool *whole);
