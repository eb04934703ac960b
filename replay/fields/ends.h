/* The fields that end episodes: which they are, and what their values say. */
#pragma once

#include "replay/layout.h"

typedef enum { FLAG_NONE, FLAG_DONE, FLAG_TERMINATED, FLAG_TRUNCATED } flag_kind;

/* Gives each field the kind that its name has in well-known RL libraries. If any field with such a name is
 * under "next", only the fields under "next" count. */
void flags_by_name(const table_layout *layout, bool knows_all_names, flag_kind *out);

/* Sets each field's `ends_episode` and the layout's members about episodes. Fails if the spec names a field
 * that does not exist or cannot end episodes. */
rlshm_result ends_mark(const table_spec *spec, table_layout *layout);

/* Whether `path` is the field or branch `named`, or lies below that. */
bool path_is_within(const char *path, const char *named);

/* A field as flags, whose first row's value is at `first`. */
static inline flag_column flag_column_of(const field *field, const char *first, uint64_t stride,
                                         unsigned roles) {
    return (flag_column){.first = first,
                         .stride = stride,
                         .elements = array_elements(&field->like),
                         .element_bytes = (uint8_t)rlshm_dtype_size(field->like.dtype),
                         .is_float = dtype_is_float(field->like.dtype),
                         .roles = (uint8_t)roles};
}
