/* Selections: which arrays a batch has, and the table's field that each one is copied from.
 *
 * A selection never changes once it is made. It outlasts bindings, since a table object keeps one order of
 * fields for good. */
#pragma once

#include "replay/table.h"

struct rlshm_selection {
    const rlshm_table *table; /* only compared, so the table may be closed first */
    rlshm_tree *schema;
    /* The batch's arrays, as fields of `schema`. Only `schema`, `field_count` and `fields` are set. */
    table_layout outputs;
    size_t own_count; /* the first outputs come from the row itself, and the rest from a later step */
    uint16_t sources[RLSHM_MAX_FIELDS]; /* for each output, the index of its field in the table's layout */
};

/* Makes a selection of the table with this layout. If `options` names no fields, the selection takes those of
 * `usual`, or all if that is NULL. */
rlshm_result selection_new(const rlshm_table *table, const table_layout *layout,
                           const rlshm_selection_options *options, const rlshm_selection *usual,
                           rlshm_selection **out);
/* As selection_new(), for a public call: reads the caller's options, and waits for the table's fields. */
rlshm_result selection_open(rlshm_table *table, const rlshm_selection_options *options,
                            const rlshm_selection *usual, double timeout_s, rlshm_selection **out);

/* The rest takes NULL for a batch that has the table's fields as they are. */

/* Fails if the selection was made for another table object. */
static inline rlshm_result selection_check(const rlshm_selection *selection, const rlshm_table *table) {
    if (LIKELY(!selection || selection->table == table))
        return RLSHM_OK;
    return fail(RLSHM_E_SCHEMA, "the selection was made for another table object");
}

static inline const table_layout *selection_outputs(const rlshm_selection *selection,
                                                    const table_layout *layout) {
    return selection ? &selection->outputs : layout;
}

static inline bool selection_has_future(const rlshm_selection *selection) {
    return selection && selection->own_count < selection->outputs.field_count;
}

/* Returns the row's own outputs in the order of the table's fields, with NULL data for a field that is left
 * out. `room` has an array for each of the table's fields. */
static inline const rlshm_array *selection_spread(const rlshm_selection *selection,
                                                  const table_layout *layout, const rlshm_array *outputs,
                                                  rlshm_array *room) {
    if (LIKELY(!selection || !outputs))
        return outputs;
    memset(room, 0, layout->field_count * sizeof *room);
    for (size_t i = 0; i < selection->own_count; i++)
        room[selection->sources[i]] = outputs[i];
    return room;
}

/* As table_fetch(), for columns that may leave fields out. A row whose shared frames are gone is missing even
 * if those frames are not copied, so a table has the same rows whichever fields are read. */
rlshm_result table_fetch_selected(rlshm_table *table, const window *window, int64_t *ids, size_t count,
                                  char *const *columns, bool *whole);
