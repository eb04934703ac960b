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

/* One row's value of a field that is taken as true or false. */
typedef struct {
    const field *field;
    const char *value;
} flag;

/* True if the flags end an episode. With RLSHM_END_ALL, each element must be set in at least one flag, and a
 * flag of one element stands for all elements. Otherwise any element of any flag will do. */
bool flags_are_set(const flag *flags, size_t count, rlshm_end_rule rule);
