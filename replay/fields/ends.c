#include "replay/fields/ends.h"

#include "tensor/dtype.h"

/* In a table from format 1, only the first three names end episodes. */
#define FORMAT_1_NAMES 3

static const struct {
    const char *name;
    flag_kind kind;
} known[] = {
    {"done", FLAG_DONE},
    {"terminated", FLAG_TERMINATED}, /* Gymnasium and TorchRL */
    {"truncated", FLAG_TRUNCATED},
    {"dones", FLAG_DONE},
    {"terminals", FLAG_TERMINATED}, /* D4RL */
    {"timeouts", FLAG_TRUNCATED},
    {"terminations", FLAG_TERMINATED}, /* Minari */
    {"truncations", FLAG_TRUNCATED},
    {"is_last", FLAG_DONE}, /* Dreamer */
    {"is_terminal", FLAG_TERMINATED},
};

/* What the field at `path` is, if it is `prefix` and one of the first `names` known names. */
static flag_kind kind_by_name(const char *path, const char *prefix, size_t names) {
    for (size_t i = 0; i < names && strncmp(path, prefix, strlen(prefix)) == 0; i++)
        if (strcmp(path + strlen(prefix), known[i].name) == 0)
            return known[i].kind;
    return FLAG_NONE;
}

bool rlshm_row_has_end_field(const rlshm_tree *row) {
    for (size_t node = 0; node < row->count; node++) {
        const char *path = row->nodes[node].kind == RLSHM_ARRAY ? PATH_TEXT(row, node) : "";
        if (kind_by_name(path, "", COUNT_OF(known)) != FLAG_NONE ||
            kind_by_name(path, "next.", COUNT_OF(known)) != FLAG_NONE)
            return true;
    }
    return false;
}

static bool flags_under(const table_layout *layout, const char *prefix, size_t names, flag_kind *out) {
    bool any = false;
    for (size_t f = 0; f < layout->field_count; f++) {
        out[f] = kind_by_name(PATH_TEXT(layout->schema, layout->fields[f].node), prefix, names);
        any |= out[f] != FLAG_NONE;
    }
    return any;
}

void flags_by_name(const table_layout *layout, bool knows_all_names, flag_kind *out) {
    size_t names = knows_all_names ? COUNT_OF(known) : FORMAT_1_NAMES;
    if (!flags_under(layout, "next.", names, out))
        flags_under(layout, "", names, out);
}

bool path_is_within(const char *path, const char *named) {
    size_t length = strlen(named);
    return strncmp(path, named, length) == 0 && (!path[length] || path[length] == '.' || path[length] == '[');
}

/* Marks the field at `parent`.`name`. `parent` may be empty. */
static bool mark_end(table_layout *layout, const char *parent, const char *name) {
    char path[2 * MAX_ENDS_BYTES];
    snprintf(path, sizeof path, "%s%s%s", parent, *parent ? "." : "", name);
    field *found = layout_find(layout, path);
    if (found)
        found->ends_episode = true;
    return found != NULL;
}

static rlshm_result mark_given(const table_spec *spec, table_layout *layout) {
    for (const char *path = NULL; (path = spec_next_end(spec, path));) {
        if (mark_end(layout, "", path))
            continue;
        /* ("next", "done") is how TensorDict spells one nested key. */
        const char *child = spec_next_end(spec, path);
        if (!child || !mark_end(layout, path, child))
            return fail(RLSHM_E_SCHEMA, "episode_end= names %s, which is not a field", path);
        path = child;
    }
    return RLSHM_OK;
}

static void mark_usual(const table_spec *spec, table_layout *layout) {
    flag_kind kinds[RLSHM_MAX_FIELDS];
    flags_by_name(layout, spec->options.knows_all_names, kinds);
    for (size_t f = 0; f < layout->field_count; f++)
        layout->fields[f].ends_episode = kinds[f] != FLAG_NONE;
    if (spec->options.named_in_time & NAMED_TERMINATED && *spec->terminated)
        mark_end(layout, "", spec->terminated);
    if (spec->options.named_in_time & NAMED_TRUNCATED && *spec->truncated)
        mark_end(layout, "", spec->truncated);
}

static rlshm_result check_flag(const table_layout *layout, const char *option, const char *path) {
    const field *found = *path ? layout_find(layout, path) : NULL;
    if (*path && (!found || found->frames))
        return fail(RLSHM_E_SCHEMA, "%s names %s, which %s", option, path,
                    found ? "shares frames" : "is not a field");
    return RLSHM_OK;
}

static rlshm_result check_named(const table_spec *spec, const table_layout *layout) {
    TRY(check_flag(layout, "terminated=", spec->terminated));
    TRY(check_flag(layout, "truncated=", spec->truncated));
    for (const char *path = NULL; (path = texts_next(spec->next_fields, path));) {
        bool found = false;
        for (size_t f = 0; !found && f < layout->field_count; f++)
            found = path_is_within(PATH_TEXT(layout->schema, layout->fields[f].node), path);
        if (!found)
            return fail(RLSHM_E_SCHEMA, "next_fields= names %s, which is not a field", path);
    }
    return RLSHM_OK;
}

rlshm_result ends_mark(const table_spec *spec, table_layout *layout) {
    TRY(check_named(spec, layout));
    if (spec->options.ends_given)
        TRY(mark_given(spec, layout));
    else
        mark_usual(spec, layout);
    layout->has_episodes = spec->options.ends_given;
    layout->end_elements = 1;
    for (const field *each = layout->fields; each < layout->fields + layout->field_count; each++) {
        uint64_t elements = each->ends_episode ? array_elements(&each->like) : 1;
        if (each->ends_episode && each->frames)
            return fail(RLSHM_E_SCHEMA,
                        "field %s ends episodes, so it cannot share frames, be compressed or vary in length",
                        PATH_TEXT(layout->schema, each->node));
        if (spec->options.end_rule == RLSHM_END_ALL && elements > 1 && layout->end_elements > 1 &&
            elements != layout->end_elements)
            return fail(RLSHM_E_SCHEMA,
                        "episode_end= says \"all\", but field %s has %" PRIu64
                        " elements and another has %" PRIu64,
                        PATH_TEXT(layout->schema, each->node), elements, layout->end_elements);
        layout->has_episodes |= each->ends_episode;
        layout->end_elements = MAX(layout->end_elements, elements);
    }
    layout->ends_need_all = spec->options.end_rule == RLSHM_END_ALL && layout->end_elements > 1;
    return RLSHM_OK;
}
