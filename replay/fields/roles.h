/* What each field means to n-step returns, taken from the table's options or else from the fields' names.
 *
 * If neither is conclusive, field_roles records the doubt, and a sample that depends on it is refused. Roles
 * do not affect how rows are stored, so they can be named for a table that already has rows.
 */
#pragma once

#include "replay/fields/ends.h"

#define NO_FIELD (-1)

typedef struct {
    uint8_t of[RLSHM_MAX_FIELDS]; /* the role bits of each field */
    termination termination;
    rlshm_end_rule end_rule;
    bool has_stops;
    bool has_cuts;
    /* Each int below is the index of a field, or NO_FIELD. */
    int reward;
    int possibly_next;      /* its name or shape suggests a next value */
    int possibly_ends;      /* its name suggests an end that no known field shows */
    bool lacks_time_limits; /* the table has a flag such as `terminals`, but none for time limits */
    int needs_rule;         /* has several elements, and `episode_end` says neither any nor all */
} field_roles;

/* The spec must have passed ends_mark(). */
void roles_find(const table_spec *spec, const table_layout *layout, field_roles *out);

/* These two fail with RLSHM_E_SCHEMA, naming the option to pass, if a role that they need is in doubt. */
rlshm_result roles_require_end_rule(const field_roles *roles, const table_layout *layout);
rlshm_result roles_require_returns(const field_roles *roles, const table_layout *layout);

/* The roles of the fields that is_terminated() reads. */
static inline unsigned roles_of_termination(termination how) {
    if (how == TERMINATION_BY_FLAG)
        return ROLE_TERMINATED;
    if (how == TERMINATION_BY_MASK)
        return ROLE_CONTINUES;
    return how == TERMINATION_UNLESS_TRUNCATED ? ROLE_STOPS : 0;
}
