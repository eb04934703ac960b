/* What a row's flags say: whether it ends an episode, and whether that end is a termination. The host and the
 * mirror's kernels both compile these rules. */
#pragma once

#include "tensor/portable.h"

/* end_episode() marks a row that is already committed, and whose slot may be reused at any moment. The mark
 * contains the id, so a mark that lands on a newer row is ignored. */
PORTABLE uint32_t end_mark_of(uint64_t id) {
    return (uint32_t)id | 1U << 31;
}

/* What a field means to n-step returns. roles.h finds that out. */
typedef enum {
    ROLE_NEXT = 1,       /* the value comes from the last step of the return */
    ROLE_STOPS = 2,      /* no return goes past a row where it is set */
    ROLE_TERMINATED = 4, /* these two come with ROLE_STOPS */
    ROLE_TRUNCATED = 8,
    ROLE_CONTINUES = 16, /* a mask that is zero after termination */
    ROLE_CUTS = 32,      /* read in every step of a return, since the links may not show its stops */
} role;

typedef enum {
    TERMINATION_UNKNOWN,
    TERMINATION_NEVER,
    TERMINATION_BY_FLAG,          /* ROLE_TERMINATED */
    TERMINATION_BY_MASK,          /* ROLE_CONTINUES */
    TERMINATION_UNLESS_TRUNCATED, /* any stop that is not ROLE_TRUNCATED */
} termination;

/* A field that is taken as true or false, in rows that are `stride` bytes apart. */
typedef struct {
    const char *first;
    uint64_t stride, elements;
    uint8_t element_bytes;
    bool is_float;
    uint8_t roles;
} flag_column;

typedef struct {
    const flag_column *columns;
    uint32_t count;
    rlshm_end_rule rule;
} flag_set;

/* Any number but zero is true. The sign of a float, in its last byte, does not count. */
PORTABLE bool flag_is_set(const flag_column *flag, uint64_t row, uint64_t element) {
    const uint8_t *bytes = (const uint8_t *)flag->first + row * flag->stride + element * flag->element_bytes;
    unsigned bits = bytes[flag->element_bytes - 1] & (flag->is_float ? 0x7f : 0xff);
    for (int i = 0; i < flag->element_bytes - 1; i++)
        bits |= bytes[i];
    return bits != 0;
}

PORTABLE bool any_flag_is_set(flag_set flags, role role, uint64_t row) {
    bool any = false;
    for (const flag_column *flag = flags.columns; flag < flags.columns + flags.count; flag++)
        for (uint64_t i = 0; flag->roles & role && i < flag->elements; i++)
            any |= flag_is_set(flag, row, i);
    return any;
}

/* True if the flags with a role are set in a row. With RLSHM_END_ALL, each element must be set in at least
 * one flag, and a flag of one element stands for all elements. Otherwise any element of any flag will do. */
PORTABLE bool flags_are_set(flag_set flags, role role, uint64_t row) {
    if (flags.rule != RLSHM_END_ALL)
        return any_flag_is_set(flags, role, row);
    for (uint64_t i = 0, elements = 1; i < elements; i++) {
        bool is_set = false;
        for (const flag_column *flag = flags.columns; flag < flags.columns + flags.count; flag++) {
            if (!(flag->roles & role))
                continue;
            uint64_t at = flag->elements == 1 ? 0 : i;
            elements = flag->elements > elements ? flag->elements : elements;
            is_set |= at < flag->elements && flag_is_set(flag, row, at);
        }
        if (!is_set)
            return false;
    }
    return true;
}

/* True if a return that ends in this row must not be bootstrapped. An agent that met a time limit is not
 * terminated, whatever the rule. */
PORTABLE bool is_terminated(flag_set flags, termination how, uint64_t row) {
    if (how == TERMINATION_BY_FLAG)
        return flags_are_set(flags, ROLE_TERMINATED, row);
    if (how == TERMINATION_BY_MASK)
        return !flags_are_set(flags, ROLE_CONTINUES, row);
    return how == TERMINATION_UNLESS_TRUNCATED && flags_are_set(flags, ROLE_STOPS, row) &&
           !any_flag_is_set(flags, ROLE_TRUNCATED, row);
}

/* An n-step return so far, and the factor for what follows it. */
typedef struct {
    double sum, discount;
} discounted;

PORTABLE discounted discounted_start(double reward, double gamma) {
    discounted first = {reward, gamma};
    return first;
}

PORTABLE discounted discounted_add(discounted so_far, double reward, double gamma) {
    discounted next = {so_far.sum + so_far.discount * reward, so_far.discount * gamma};
    return next;
}
