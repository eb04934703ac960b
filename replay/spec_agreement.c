/* Compares the options with which a table is opened with those that it has. */
#include "base/error.h"
#include "base/text.h"
#include "replay/spec.h"

static texts ends_of(const table_spec *spec) {
    return (texts){spec->ends, spec->options.ends_bytes};
}

static bool texts_within(texts some, texts all) {
    for (const char *text = NULL; (text = texts_next(some, text));) {
        const char *other = texts_next(all, NULL);
        while (other && strcmp(other, text) != 0)
            other = texts_next(all, other);
        if (!other)
            return false;
    }
    return true;
}

static bool texts_alike(texts a, texts b) {
    return texts_within(a, b) && texts_within(b, a);
}

bool spec_add_names(table_spec *spec, const table_spec *given) {
    table_options *own = &spec->options;
    unsigned added = given->options.named & ~own->named;
    bool adds_rule = given->options.end_rule && !own->end_rule;
    if (added & NAMED_TERMINATED)
        spec->terminated = given->terminated;
    if (added & NAMED_TRUNCATED)
        spec->truncated = given->truncated;
    if (added & NAMED_NEXT_FIELDS)
        spec->next_fields = given->next_fields;
    own->named |= added;
    if (adds_rule)
        own->end_rule = given->options.end_rule;
    if (adds_rule && !own->ends_given) {
        spec->ends = given->ends;
        own->ends_bytes = given->options.ends_bytes;
        own->ends_given = given->options.ends_given;
    }
    return added || adds_rule;
}

/* Compares two `episode_end` lists, taking ("next", "done") and "next.done" to be the same. */
static bool ends_spell_alike(const table_spec *a, const table_spec *b) {
    size_t bytes = a->options.ends_bytes;
    for (size_t i = 0; bytes == b->options.ends_bytes && i < bytes; i++)
        if ((a->ends[i] ? a->ends[i] : '.') != (b->ends[i] ? b->ends[i] : '.'))
            return false;
    return bytes == b->options.ends_bytes;
}

static bool stacks_alike(const table_spec *a, const table_spec *b) {
    size_t matched = 0;
    for (const rlshm_frame_stack *x = a->stacks; x < a->stacks + a->stack_count; x++)
        for (const rlshm_frame_stack *y = b->stacks; y < b->stacks + b->stack_count; y++)
            matched +=
                x->frames == y->frames && strcmp(x->field, y->field) == 0 && strcmp(x->next, y->next) == 0;
    return matched == a->stack_count && matched == b->stack_count &&
           a->options.frame_axis == b->options.frame_axis;
}

static bool extras_within(const table_spec *some, const table_spec *all, const char *key) {
    for (const char *value = NULL; (value = spec_next_extra(some, key, value));)
        if (!texts_within((texts){value - strlen(key), strlen(key) + strlen(value) + 1}, all->extras))
            return false;
    return true;
}

/* The capacity may be the current one or the first, so that the program which created a table can still open
 * it after a resize. */
static bool capacity_agrees(uint64_t given, const table_spec *stored) {
    const char *first = spec_next_extra(stored, EXTRA_FIRST_CAPACITY, NULL);
    return given == stored->options.capacity || (first && given == strtoull(first, NULL, 10));
}

static bool limits_within(const rlshm_limits *some, const rlshm_limits *all) {
    return (!some->min_size || some->min_size == all->min_size) &&
           (some->samples_per_insert == 0 || some->samples_per_insert == all->samples_per_insert) &&
           (some->tolerance == 0 || some->tolerance == all->tolerance);
}

#define WAY_OUT ": open it with the same options or none, or remove it first"

static rlshm_result extras_agree(const table_spec *given, const table_spec *stored, const char *key) {
    if (!spec_next_extra(given, key, NULL) ||
        (extras_within(given, stored, key) && extras_within(stored, given, key)))
        return RLSHM_OK;
    return fail(RLSHM_E_SCHEMA, "it exists with another %s" WAY_OUT, key);
}

static rlshm_result flag_agrees(const char *option, const char *given, const char *stored) {
    if (strcmp(given, stored) == 0)
        return RLSHM_OK;
    return fail(RLSHM_E_SCHEMA, "it exists with %s%s, not %s" WAY_OUT, option, *stored ? stored : "None",
                *given ? given : "None");
}

static rlshm_result episodes_agree(const table_spec *given, const table_spec *stored) {
    table_spec named = *stored;
    spec_add_names(&named, given);
    const table_options *a = &given->options, *b = &named.options;
    bool same_ends = ends_spell_alike(given, &named) || texts_alike(ends_of(given), ends_of(&named));
    if ((a->ends_given && !(b->ends_given && same_ends)) || (a->end_rule && a->end_rule != b->end_rule))
        return fail(RLSHM_E_SCHEMA, "it exists with another episode_end=" WAY_OUT);
    if (a->named & NAMED_TERMINATED)
        TRY(flag_agrees("terminated=", given->terminated, named.terminated));
    if (a->named & NAMED_TRUNCATED)
        TRY(flag_agrees("truncated=", given->truncated, named.truncated));
    if (a->named & NAMED_NEXT_FIELDS && !texts_alike(given->next_fields, named.next_fields))
        return fail(RLSHM_E_SCHEMA, "it exists with another next_fields=" WAY_OUT);
    return RLSHM_OK;
}

/* The given limits may match the current ones or the first ones, so that the program which created a table
 * can still open it after set_limits(). */
static bool limits_agree(const table_options *given, const table_options *stored) {
    unsigned absent = given->absent & ~RLSHM_ALPHA;
    return (limits_within(&given->limits, &stored->limits) &&
            !(absent & spec_options_present(&stored->limits, false))) ||
           (limits_within(&given->limits, &stored->first_limits) && !(absent & ~stored->absent));
}

rlshm_result spec_agrees(const table_spec *given, const table_spec *stored) {
    const table_options *a = &given->options, *b = &stored->options;
    if (a->capacity && !capacity_agrees(a->capacity, stored))
        return fail(RLSHM_E_SCHEMA, "it exists with capacity=%" PRIu64 ", not %" PRIu64 WAY_OUT, b->capacity,
                    a->capacity);
    if (a->memory_bytes && a->memory_bytes != b->memory_bytes)
        return fail(RLSHM_E_SCHEMA, "it exists with memory=%s, not %s" WAY_OUT,
                    b->memory_bytes ? SIZE_TEXT(b->memory_bytes) : "None", SIZE_TEXT(a->memory_bytes));
    if (a->backing_given && a->backing != b->backing)
        return fail(RLSHM_E_SCHEMA, "it exists with backing=\"%s\", not \"%s\"" WAY_OUT,
                    backing_name(b->backing), backing_name(a->backing));
    if (a->numa[0] && strcmp(a->numa, b->numa) != 0)
        return fail(RLSHM_E_SCHEMA, "it exists with numa=\"%s\", not \"%s\"" WAY_OUT, b->numa, a->numa);
    TRY(episodes_agree(given, stored));
    if (a->absent & RLSHM_ALPHA && b->prioritized)
        return fail(RLSHM_E_SCHEMA, "it exists with alpha=%g, not None" WAY_OUT, b->alpha);
    if (a->prioritized && !b->prioritized)
        return fail(RLSHM_E_SCHEMA, "it exists with no alpha=" WAY_OUT);
    if (a->prioritized && a->alpha != b->alpha)
        return fail(RLSHM_E_SCHEMA, "it exists with alpha=%g, not %g" WAY_OUT, b->alpha, a->alpha);
    if (given->stack_count && !stacks_alike(given, stored))
        return fail(RLSHM_E_SCHEMA, "it exists with another frame_stack=, next_of= or frame_axis=" WAY_OUT);
    TRY(extras_agree(given, stored, EXTRA_MUTABLE));
    TRY(extras_agree(given, stored, EXTRA_COMPRESS));
    TRY(extras_agree(given, stored, EXTRA_RAGGED));
    if (!limits_agree(a, b))
        return fail(
            RLSHM_E_SCHEMA,
            "it exists with min_size=%" PRIu64
            ", samples_per_insert=%g and tolerance=%g: open it with those or none, and call set_limits()",
            b->limits.min_size, b->limits.samples_per_insert, b->limits.tolerance);
    return RLSHM_OK;
}
