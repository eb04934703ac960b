#include "replay/layout.h"

#include "base/error.h"
#include "base/text.h"
#include "replay/fields/cells.h"
#include "replay/fields/ends.h"
#include "replay/fields/variable.h"

#define MAX_ROW_BYTES (16 * GIB)
#define MAX_LEADING_AXES 2

/* A ring has more slots than this many stopped writers can hold, unless it has only a few large rows. */
#define STOPPED_WRITERS 256
#define MAX_SPARE_BYTES (4 * MIB)

#define CHUNKS_IN_RING 8
#define MAX_SPILL_CHUNK_BYTES (64 * MIB)
#define MAX_SPILL_CHUNKS (1 << 20)

rlshm_result schema_check(const rlshm_tree *schema) {
    TRY(tree_check(schema));
    if (!kind_is_container(schema->nodes[0].kind))
        return fail(RLSHM_E_SCHEMA, "a row is a dict, list or tuple of arrays, not %s",
                    kind_name(schema->nodes[0].kind));
    size_t fields = 0;
    for (size_t i = 0; i < schema->count; i++) {
        const rlshm_node *node = &schema->nodes[i];
        if (kind_is_container(node->kind))
            continue;
        if (node->kind != RLSHM_ARRAY)
            return fail(RLSHM_E_SCHEMA,
                        "field %s is %s, and a row holds only arrays, numbers, text and bytes",
                        PATH_TEXT(schema, i), kind_name(node->kind));
        if (node->array.ndim > RLSHM_MAX_DIMS - MAX_LEADING_AXES)
            return fail(RLSHM_E_SCHEMA, "field %s has more than %d axes", PATH_TEXT(schema, i),
                        RLSHM_MAX_DIMS - MAX_LEADING_AXES);
        fields++;
    }
    if (fields == 0 || fields > RLSHM_MAX_FIELDS)
        return fail(RLSHM_E_SCHEMA, "a row has 1 to %d fields, not %zu", RLSHM_MAX_FIELDS, fields);
    return RLSHM_OK;
}

field *layout_find(const table_layout *layout, const char *path) {
    char own[MAX_ENDS_BYTES];
    for (const field *each = layout->fields; each < layout->fields + layout->field_count; each++)
        if (strcmp(rlshm_tree_path(layout->schema, each->node, own, sizeof own), path) == 0)
            return (field *)each;
    return NULL;
}

rlshm_result layout_mark_named(const table_spec *spec, const char *key, table_layout *layout,
                               rlshm_result (*mark)(table_layout *layout, field *field)) {
    char path[MAX_EXTRAS_BYTES];
    for (const char *branch = NULL; (branch = spec_next_extra(spec, key, branch));) {
        size_t found = 0;
        for (field *each = layout->fields; each < layout->fields + layout->field_count; each++) {
            if (!path_is_within(rlshm_tree_path(layout->schema, each->node, path, sizeof path), branch))
                continue;
            TRY(mark(layout, each));
            found++;
        }
        if (found == 0)
            return fail(RLSHM_E_SCHEMA, "%s names %s, which is not a field", key, branch);
    }
    return RLSHM_OK;
}

static uint64_t alignment_of(const field *field) {
    if (field->frames || field->is_mutable)
        return sizeof(int64_t);
    return field->bytes >= KIB ? CACHE_LINE : rlshm_dtype_size(field->like.dtype);
}

/* Sets each field's offset, and returns the stride. Small fields come first, next to the header and widest
 * first, so that none needs padding. */
static uint64_t assign_offsets(table_layout *layout) {
    static const uint64_t order[] = {8, 4, 2, 1, CACHE_LINE};
    uint64_t end = sizeof(row_header), widest = 8;
    for (size_t pass = 0; pass < COUNT_OF(order); pass++)
        for (field *each = layout->fields; each < layout->fields + layout->field_count; each++)
            if (alignment_of(each) == order[pass]) {
                each->offset = round_up(end, order[pass]);
                end = each->offset + each->stored_bytes;
                widest = MAX(widest, order[pass]);
            }
    return round_up(end, widest);
}

static uint64_t segment_bytes(const table_layout *layout) {
    uint64_t rows = ROWS_OFFSET + layout->slots * layout->stride + cells_segment_bytes(layout);
    return layout_is_prioritized(layout) ? round_up(rows, TREE_ALIGNMENT) + layout->priorities.bytes : rows;
}

/* Shrinks the ring until it, the priorities and the spill index together fit `memory`. A chunk is a small
 * part of the ring, so that writers can go on while a chunk is written. */
static rlshm_result plan_spill(uint64_t memory, table_layout *out) {
    uint64_t index_guess = segment_size(out->capacity / 8 + out->capacity / 64 + memory / 128 + 4 * KIB);
    uint64_t ring = memory > index_guess ? memory - index_guess : 0;
    ring -= ring % (ring < HUGE_PAGE ? 64 * KIB : HUGE_PAGE);
    uint64_t fixed = ROWS_OFFSET + out->priorities.bytes;
    out->slots = ring > fixed ? MIN((ring - fixed) / out->stride, out->capacity) : 0;
    spill_layout *spill = &out->spill;
    spill->chunk_rows = CLAMP(MAX_SPILL_CHUNK_BYTES / out->stride, 1, MAX(out->slots / CHUNKS_IN_RING, 1));
    spill->entries = out->capacity / spill->chunk_rows + 3;
    spill->gap_bits = round_up(spill->entries * spill->chunk_rows, 64);
    spill->bytes = sizeof(spill_index) + spill->entries * sizeof(uint64_t) + spill->gap_bits / 8;
    if (out->slots < CHUNKS_IN_RING || spill->bytes > index_guess || spill->entries > MAX_SPILL_CHUNKS)
        return fail(RLSHM_E_SCHEMA, "memory=%s is too little for %" PRIu64 " rows of %s: give it more",
                    SIZE_TEXT(memory), out->capacity, SIZE_TEXT(out->stride));
    out->run = CLAMP(out->slots / STOPPED_WRITERS, 1, MAX_RUN);
    out->bytes = segment_bytes(out);
    return RLSHM_OK;
}

/* Divides `memory` between the main table and the frames table, and returns the main table's share. Its rows
 * are small beside their frames and every sample reads them, so they get up to half. */
static uint64_t share_memory(uint64_t memory, table_layout *layout) {
    uint64_t rows = MIN(segment_size(layout->bytes), memory / 2);
    layout->frames.memory_bytes = memory - rows;
    /* The spill index has a bit for each block, so this many take a sixteenth of their memory. */
    if (layout->frames.is_packed)
        layout->frames.capacity = CLAMP(layout->frames.memory_bytes / 2, 1, MAX_CAPACITY);
    return rows;
}

rlshm_result layout_compute(const table_spec *spec, const rlshm_tree *schema, table_layout *out) {
    TRY(schema_check(schema));
    out->schema = schema;
    out->field_count = 0;
    for (uint32_t i = 0; i < schema->count; i++)
        if (schema->nodes[i].kind == RLSHM_ARRAY)
            out->fields[out->field_count++] = (field){.like = field_like(&schema->nodes[i]), .node = i};
    for (field *each = out->fields; each < out->fields + out->field_count; each++)
        each->stored_bytes = each->bytes = array_bytes(&each->like);
    TRY(frames_plan(spec, out));
    TRY(cells_plan(spec, out));
    out->stride = assign_offsets(out);
    out->capacity = spec->options.capacity;
    uint64_t row_bytes = out->stride + out->cell_bytes;
    if (row_bytes > MAX_ROW_BYTES || out->capacity > MAX_CAPACITY ||
        out->capacity > ((uint64_t)1 << 60) / row_bytes)
        return fail(RLSHM_E_NO_SPACE, "%" PRIu64 " rows of %s are more than a table can hold", out->capacity,
                    SIZE_TEXT(row_bytes));
    out->run = CLAMP(out->capacity / STOPPED_WRITERS, 1, MAX_RUN);
    out->slots = out->capacity + CLAMP(MAX_SPARE_BYTES / row_bytes, 2, STOPPED_WRITERS);
    out->alpha = spec->options.alpha;
    out->priorities = spec->options.prioritized ? priority_tree_layout_for(out->capacity) : (tree_layout){0};
    out->bytes = segment_bytes(out);
    out->spill = (spill_layout){0};
    uint64_t memory = spec->options.memory_bytes;
    if (memory && out->frames.stacks)
        memory = share_memory(memory, out);
    if (spec->options.memory_bytes && segment_size(out->bytes) > memory)
        TRY(plan_spill(memory, out));
    TRY(ends_mark(spec, out));
    for (const field *each = out->fields; each < out->fields + out->field_count; each++)
        if (each->ends_episode && each->is_mutable)
            return fail(RLSHM_E_SCHEMA,
                        "field %s ends episodes, so it cannot be in mutable=", PATH_TEXT(schema, each->node));
    return RLSHM_OK;
}

rlshm_result layout_reorder(const table_layout *stored, const rlshm_tree *like, table_layout *out) {
    AUTO_FREE uint32_t *partner = malloc(like->count * sizeof *partner);
    if (!partner)
        return fail_memory();
    TRY(tree_match(like, stored->schema, "this row", partner));
    memcpy(out, stored, offsetof(table_layout, fields));
    out->schema = like;
    field *next = out->fields;
    for (uint32_t i = 0; i < like->count; i++) {
        if (like->nodes[i].kind != RLSHM_ARRAY)
            continue;
        const field *same = stored->fields;
        while (same->node != partner[i])
            same++;
        const rlshm_node *own = &stored->schema->nodes[same->node];
        if (!fields_vary_alike(own, &like->nodes[i]))
            return fail(RLSHM_E_SCHEMA, "field %s is not text, bytes or ragged as it is in this row",
                        PATH_TEXT(like, i));
        if (own->array.dtype != like->nodes[i].array.dtype)
            return fail(RLSHM_E_SCHEMA, "field %s is %s, but this row has %s", PATH_TEXT(like, i),
                        ARRAY_TEXT(&own->array), ARRAY_TEXT(&like->nodes[i].array));
        *next = *same;
        next->like = field_like(&like->nodes[i]);
        next++->node = i;
    }
    return RLSHM_OK;
}
