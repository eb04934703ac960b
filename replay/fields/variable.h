/* Fields of variable length: text, bytes and ragged arrays. They are stored as packed values (packed.h).
 *
 * To the rest of this folder, such a field is an rlshm_value of fixed size, which points to the caller's
 * memory in a write, and in a read to memory that this thread keeps until rlshm_values_release(). */
#pragma once

#include "replay/columns.h"

/* Returns a copy of a row's tree in which each variable field is an empty array of its form: text, bytes, and
 * the arrays that the spec names as ragged. Release `*out` with free(). */
rlshm_result schema_of_row(const table_spec *spec, const rlshm_tree *row, rlshm_tree **out);

/* The type and shape in which callers pass the field of this node. */
rlshm_array field_like(const rlshm_node *node);

static inline bool fields_vary_alike(const rlshm_node *a, const rlshm_node *b) {
    return a->form == b->form || !(RLSHM_IS_VARIABLE(a) || RLSHM_IS_VARIABLE(b));
}

/* Fails if any value of a write's unmasked rows is not valid, or is too long. */
rlshm_result values_check(const table_layout *layout, const column *columns, size_t rows,
                          const uint8_t *mask);

/* Returns memory that lasts until this thread calls rlshm_values_release(), or NULL. */
void *value_allocate(size_t bytes);
