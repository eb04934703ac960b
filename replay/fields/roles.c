#include "replay/fields/roles.h"

#define FIELD_PATH(layout, index) PATH_TEXT((layout)->schema, (layout)->fields[index].node)

static int index_of(const table_layout *layout, const char *path) {
    const field *found = layout_find(layout, path);
    return found ? (int)(found - layout->fields) : NO_FIELD;
}

static int find_reward(const table_layout *layout) {
    static const char *const names[] = {"next.reward", "reward", "next.rewards", "rewards"};
    int found = NO_FIELD;
    for (size_t i = 0; found == NO_FIELD && i < COUNT_OF(names); i++)
        found = index_of(layout, names[i]);
    return found;
}

/* Applies terminated= or truncated=: only the field at `path` has this kind, whatever the names suggest. With
 * an empty path, no field has it. */
static void apply_option(const table_layout *layout, const char *path, flag_kind kind, flag_kind *kinds) {
    for (size_t f = 0; f < layout->field_count; f++)
        if (kinds[f] == kind)
            kinds[f] = FLAG_NONE;
    int named = *path ? index_of(layout, path) : NO_FIELD;
    if (named != NO_FIELD)
        kinds[named] = kind;
}

static void find_stops(const table_spec *spec, const table_layout *layout, field_roles *out) {
    flag_kind kinds[RLSHM_MAX_FIELDS];
    flags_by_name(layout, true, kinds);
    if (spec->options.named & NAMED_TRUNCATED)
        apply_option(layout, spec->truncated, FLAG_TRUNCATED, kinds);
    if (spec->options.named & NAMED_TERMINATED)
        apply_option(layout, spec->terminated, FLAG_TERMINATED, kinds);
    for (size_t f = 0; f < layout->field_count; f++) {
        const field *each = &layout->fields[f];
        if (!each->ends_episode && (kinds[f] == FLAG_NONE || each->frames))
            continue;
        out->of[f] = ROLE_STOPS | ROLE_NEXT;
        out->of[f] |= kinds[f] == FLAG_TERMINATED ? ROLE_TERMINATED : 0;
        out->of[f] |= kinds[f] == FLAG_TRUNCATED ? ROLE_TRUNCATED : 0;
        out->has_stops = true;
        out->has_cuts |= !each->ends_episode;
        if (out->end_rule == RLSHM_END_UNSPECIFIED && array_elements(&each->like) > 1)
            out->needs_rule = (int)f;
    }
    /* With "all", the flags count only together. */
    for (size_t f = 0; out->has_cuts && f < layout->field_count; f++)
        if (out->of[f] && (!layout->fields[f].ends_episode || out->end_rule == RLSHM_END_ALL))
            out->of[f] |= ROLE_CUTS;
}

/* RLPD has `dones` for any end, and beside it `masks`, which is zero after termination. */
static void find_mask(const table_layout *layout, field_roles *out) {
    int masks = index_of(layout, "masks");
    if (masks != NO_FIELD && index_of(layout, "dones") != NO_FIELD && !out->of[masks] &&
        array_elements(&layout->fields[masks].like) == 1)
        out->of[masks] = ROLE_CONTINUES | ROLE_NEXT;
}

static termination find_termination(const table_spec *spec, const table_layout *layout,
                                    const field_roles *roles) {
    unsigned present = 0, stops = 0;
    for (size_t f = 0; f < layout->field_count; f++) {
        present |= roles->of[f];
        stops += (roles->of[f] & ROLE_STOPS) != 0;
    }
    bool lacks_terminated = spec->options.named & NAMED_TERMINATED,
         lacks_truncated = spec->options.named & NAMED_TRUNCATED;
    if (present & ROLE_TERMINATED)
        return TERMINATION_BY_FLAG;
    if (present & ROLE_CONTINUES && !lacks_terminated)
        return TERMINATION_BY_MASK;
    if (present & ROLE_TRUNCATED || stops == 0)
        return TERMINATION_UNLESS_TRUNCATED;
    if (lacks_terminated)
        return lacks_truncated ? TERMINATION_UNKNOWN : TERMINATION_NEVER;
    /* TorchRL defines its `next.done`, where that stands alone, as termination. */
    int done = index_of(layout, "next.done");
    bool is_torchrl = stops == 1 && done != NO_FIELD && roles->of[done] & ROLE_STOPS;
    return lacks_truncated || is_torchrl ? TERMINATION_UNLESS_TRUNCATED : TERMINATION_UNKNOWN;
}

static bool is_among(const char *word, const char *const *words) {
    while (*words && strcasecmp(word, *words) != 0)
        words++;
    return *words != NULL;
}

/* Whether `path` is `base` with a mark such as those of obs2, new_obs and obs_prime. */
static bool is_marked_copy(const char *path, const char *base) {
    static const char *const before[] = {"new_", "new", "n_", "post_", "after_", "successor_", NULL};
    static const char *const after[] = {"2",     "_2",   "_",  "'",    "p",      "_p", "_prime",
                                        "prime", "_tp1", "p1", "_new", "_after", NULL};
    size_t length = strlen(path), base_length = strlen(base);
    char mark[16];
    if (length <= base_length || length - base_length >= sizeof mark)
        return false;
    snprintf(mark, length - base_length + 1, "%s", path);
    return (strncmp(path, base, base_length) == 0 && is_among(path + base_length, after)) ||
           (strcmp(path + length - base_length, base) == 0 && is_among(mark, before));
}

static bool contains_any(const char *text, const char *const *parts) {
    while (*parts && !strcasestr(text, *parts))
        parts++;
    return *parts != NULL;
}

/* Looks for end flags under unknown names, and sets `possibly_ends` and `lacks_time_limits`. Such a field
 * matters only if no known field or option serves its purpose. */
static void find_unknown_ends(const table_spec *spec, const table_layout *layout, field_roles *out) {
    static const char *const terminations[] = {"terminal", "terminat", NULL};
    static const char *const time_limits[] = {"trunc",     "timeout",    "time_out", "timed_out",
                                              "timelimit", "time_limit", NULL};
    static const char *const boundaries[] = {"done", "is_first", "episode_start", "episode_end", NULL};
    unsigned present = 0, other_stops = 0;
    for (size_t f = 0; f < layout->field_count; f++) {
        present |= out->of[f];
        other_stops += (out->of[f] & (ROLE_STOPS | ROLE_TERMINATED | ROLE_TRUNCATED)) == ROLE_STOPS;
    }
    bool knows_terminations = present & (ROLE_TERMINATED | ROLE_CONTINUES) ||
                              spec->options.named & NAMED_TERMINATED ||
                              (other_stops && present & ROLE_TRUNCATED);
    bool knows_time_limits = present & ROLE_TRUNCATED || spec->options.named & NAMED_TRUNCATED ||
                             (other_stops && present & (ROLE_TERMINATED | ROLE_CONTINUES));
    for (size_t f = 0; f < layout->field_count; f++) {
        const char *path = FIELD_PATH(layout, f);
        if (out->of[f] || array_elements(&layout->fields[f].like) != 1)
            continue;
        if ((!knows_terminations && contains_any(path, terminations)) ||
            (!knows_time_limits && contains_any(path, time_limits)) ||
            (!other_stops && present && !(knows_terminations && knows_time_limits) &&
             contains_any(path, boundaries)))
            out->possibly_ends = (int)f;
    }
    out->lacks_time_limits = present & ROLE_TERMINATED && !knows_time_limits && !spec->options.ends_given &&
                             !(spec->options.named & NAMED_TERMINATED) &&
                             index_of(layout, "terminated") == NO_FIELD &&
                             index_of(layout, "next.terminated") == NO_FIELD;
}

/* In a row with no known next value, any two fields that are alike may be a value and its next one. */
static bool is_possibly_next(const table_layout *layout, const field_roles *roles, size_t index,
                             bool has_next_value) {
    static const char *const outcomes[] = {"mask",     "masks",     "discount",    "discounts",    "cont",
                                           "not_done", "not_dones", "nonterminal", "nonterminals", NULL};
    const field *own = &layout->fields[index];
    const char *path = FIELD_PATH(layout, index);
    uint64_t elements = array_elements(&own->like);
    if (strcasestr(path, "next") || (elements == 1 && is_among(path, outcomes)))
        return true;
    for (size_t f = 0; f < layout->field_count; f++) {
        const field *other = &layout->fields[f];
        if (f == index || roles->of[f] || (int)f == roles->reward ||
            !array_has_shape(&other->like, 0, &own->like))
            continue;
        if (is_marked_copy(path, FIELD_PATH(layout, f)) ||
            (!has_next_value && elements > 1 && f < index && other->like.dtype == own->like.dtype))
            return true;
    }
    return false;
}

static void find_next_values(const table_spec *spec, const table_layout *layout, field_roles *out) {
    bool has_next_value = false, is_settled = spec->options.named & NAMED_NEXT_FIELDS;
    for (size_t f = 0; f < layout->field_count; f++) {
        const char *path = FIELD_PATH(layout, f);
        bool is_under_next = path_is_within(path, "next");
        bool is_next = is_under_next || layout->fields[f].is_successor || strncmp(path, "next_", 5) == 0;
        for (const char *named = NULL; (named = texts_next(spec->next_fields, named));)
            is_next |= path_is_within(path, named);
        /* If the row keeps next values under "next", no other field is suspected of being one. */
        bool is_value = is_next && !out->of[f] && (int)f != out->reward;
        is_settled |= is_value && is_under_next;
        has_next_value |= is_value;
        out->of[f] |= is_next ? ROLE_NEXT : 0;
    }
    for (size_t f = 0; !is_settled && out->possibly_next == NO_FIELD && f < layout->field_count; f++)
        if (!out->of[f] && (int)f != out->reward && is_possibly_next(layout, out, f, has_next_value))
            out->possibly_next = (int)f;
}

void roles_find(const table_spec *spec, const table_layout *layout, field_roles *out) {
    *out = (field_roles){.end_rule = spec->options.end_rule,
                         .reward = find_reward(layout),
                         .possibly_next = NO_FIELD,
                         .possibly_ends = NO_FIELD,
                         .needs_rule = NO_FIELD};
    find_stops(spec, layout, out);
    find_mask(layout, out);
    out->termination = find_termination(spec, layout, out);
    find_unknown_ends(spec, layout, out);
    find_next_values(spec, layout, out);
}

rlshm_result roles_require_end_rule(const field_roles *roles, const table_layout *layout) {
    if (roles->needs_rule == NO_FIELD)
        return RLSHM_OK;
    const char *path = FIELD_PATH(layout, roles->needs_rule);
    return fail(RLSHM_E_SCHEMA,
                "field %s is %s, so an episode could end when any of its elements is set or when all are: "
                "open the table with episode_end={\"%s\": \"any\"}, or \"all\"",
                path, ARRAY_TEXT(&layout->fields[roles->needs_rule].like), path);
}

rlshm_result roles_require_returns(const field_roles *roles, const table_layout *layout) {
    TRY(roles_require_end_rule(roles, layout));
    if (roles->termination == TERMINATION_UNKNOWN)
        return fail(RLSHM_E_SCHEMA,
                    "its fields do not tell termination from a time limit, and n_step= bootstraps only after "
                    "the second: open the table with terminated= or truncated= naming such a field, with "
                    "truncated=None if every end is a termination, or with terminated=None if none is");
    if (roles->possibly_ends != NO_FIELD)
        return fail(
            RLSHM_E_SCHEMA,
            "field %s may mark where episodes end, and n_step= must not sum past that: open the table "
            "with terminated= and truncated=, each naming the field that is set in an episode's last row, or "
            "None",
            FIELD_PATH(layout, roles->possibly_ends));
    if (roles->lacks_time_limits)
        return fail(
            RLSHM_E_SCHEMA,
            "no field shows where an episode met a time limit, so n_step= could sum past one: add one "
            "such as timeouts, or open the table with truncated=None if there are none");
    if (roles->possibly_next == NO_FIELD)
        return RLSHM_OK;
    return fail(RLSHM_E_SCHEMA,
                "field %s may hold a next value, which n_step= must take from the last step: open the table "
                "with next_fields= listing such fields, or with next_fields=[] if there are no more",
                FIELD_PATH(layout, roles->possibly_next));
}
