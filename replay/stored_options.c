/* Gives a table's stored spec back as the options that would make such a table. */
#include "replay/table.h"

/* One allocation with all that the options point to. A path takes at least two bytes of the spec. */
typedef struct {
    rlshm_table_options options;
    char spec[MAX_OPTIONS_BYTES];
    char numa[PLACEMENT_TEXT];
    const char *episode_end[MAX_ENDS_BYTES / 2 + 1], *next_fields[MAX_NAMES_BYTES / 2 + 1];
    const char *extras[3][MAX_EXTRAS_BYTES / 8 + 1];
    rlshm_frame_stack frame_stacks[MAX_STACKS + 1];
} described_options;

static const char *const *list_extras(const table_spec *spec, const char *key, const char **room) {
    for (const char *path = NULL, **next = room; (path = spec_next_extra(spec, key, path));)
        *next++ = path;
    return *room ? room : NULL;
}

static void describe(const table_spec *spec, described_options *out) {
    const table_options *head = &spec->options;
    for (const char *path = NULL, **next = out->episode_end; (path = spec_next_end(spec, path));)
        *next++ = path;
    for (const char *path = NULL, **next = out->next_fields; (path = texts_next(spec->next_fields, path));)
        *next++ = path;
    for (size_t i = 0; i < spec->stack_count; i++) {
        out->frame_stacks[i] = spec->stacks[i];
        if (!*spec->stacks[i].next)
            out->frame_stacks[i].next = NULL;
    }
    memcpy(out->numa, head->numa, sizeof out->numa);
    out->options = RLSHM_OPTIONS(
        rlshm_table_options, .capacity = head->capacity,
        .backing = head->backing_given ? backing_name(head->backing) : NULL,
        .numa = *out->numa ? out->numa : NULL, .episode_end = head->ends_given ? out->episode_end : NULL,
        .memory_bytes = head->memory_bytes, .prioritized = head->prioritized, .alpha = head->alpha,
        .frame_stacks = spec->stack_count ? out->frame_stacks : NULL, .frame_axis = head->frame_axis,
        .limits = head->limits, .terminated = head->named & NAMED_TERMINATED ? spec->terminated : NULL,
        .truncated = head->named & NAMED_TRUNCATED ? spec->truncated : NULL,
        .next_fields = head->named & NAMED_NEXT_FIELDS ? out->next_fields : NULL,
        .end_rule = (rlshm_end_rule)head->end_rule,
        .mutable_fields = list_extras(spec, EXTRA_MUTABLE, out->extras[0]),
        .compressed_fields = list_extras(spec, EXTRA_COMPRESS, out->extras[1]),
        .ragged_fields = list_extras(spec, EXTRA_RAGGED, out->extras[2]));
}

rlshm_result rlshm_table_stored_options(rlshm_table *table, rlshm_table_options **options, double timeout_s) {
    AUTO(reply_deinit) reply opened = {0};
    AUTO_FREE described_options *made = calloc(1, sizeof *made);
    waiter wait = waiter_start(timeout_s);
    table_open_reply found;
    table_spec spec;
    if (!made)
        return fail_memory();
    request open = {
        .payload = table->options, .payload_bytes = table->options_bytes, .reply_fields = STRUCT_AT(&found)};
    TRY(resource_open(&table->resource, open, &opened, &wait));
    size_t bytes = MIN(opened.payload_bytes, sizeof made->spec);
    if (bytes > 0)
        memcpy(made->spec, opened.payload, bytes);
    TRY(resource_add_context(&table->resource, spec_parse(made->spec, bytes, &spec)));
    describe(&spec, made);
    *options = &TAKE(made)->options;
    return RLSHM_OK;
}
