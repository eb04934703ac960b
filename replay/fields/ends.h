/* The fields that end episodes: which they are, and what their values say. */
#pragma once

#include "replay/layout.h"

typedef enum { FLAG_NONE, FLAG_DONE, FLAG_TERMINATED, FLAG_TRUNCATED } flag_kind;

/* Fills in what each field's name says in the libraries that rlshm knows. If any such field is under "next",
 * only those count. */
void flags_by_name(const table_layout *layout, bool knows_all_names, flag_kind *out);

/* Sets `ends_episode` of each field and what the layout says of episodes. Checks the fields that the spec
 * names. */
rlshm_result ends_mark(const table_spec *spec, table_layout *layout);

/* Whether `path` is the field or branch `named`, or lies below that. */
bool path_is_within(const char *path, const char *named);

/* One row's value of a field that is taken as true or false. */
typedef struct {
    const field *field;
    const char *value;
} flag;

/* With RLSHM_END_ALL, each element must be set in one flag or another, and a flag of one element stands for
 * all. Otherwise any element of any flag will do. */
bool flags_are_set(const flag *flags, size_t count, rlshm_end_rule rule);
