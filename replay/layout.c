#include "replay/layout.h"

#include "shm/error.h"
#include "shm/text.h"

#define MAX_ROW_BYTES (16 * GIB)
#define MAX_LEADING_AXES 2

/* A ring has more slots than this many writers can hold at once, unless it is a few large rows. */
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
            return fail(RLSHM_E_SCHEMA, "field %s is %s, and a row holds only arrays and numbers",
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

/* Marks the field at `parent`.`name`. `parent` may be empty. */
static bool mark_end(table_layout *layout, const char *parent, const char *name) {
    char wanted[2 * MAX_ENDS_BYTES], path[MAX_ENDS_BYTES];
    snprintf(wanted, sizeof wanted, "%s%s%s", parent, *parent ? "." : "", name);
    for (field *each = layout->fields; each < layout->fields + layout->field_count; each++)
        if (strcmp(rlshm_tree_path(layout->schema, each->node, path, sizeof path), wanted) == 0) {
            each->ends_episode = true;
            return true;
        }
    return false;
}

static bool mark_usual_ends(table_layout *layout, const char *parent) {
    static const char *const names[] = {"done", "terminated", "truncated"};
    bool any = false;
    for (size_t i = 0; i < COUNT_OF(names); i++)
        any |= mark_end(layout, parent, names[i]);
    return any;
}

static rlshm_result mark_ends(const table_spec *spec, table_layout *layout) {
    layout->has_episodes =
        spec->options.ends_given || mark_usual_ends(layout, "next") || mark_usual_ends(layout, "");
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

static uint64_t alignment_of(const field *field) {
    return field->bytes >= KIB ? CACHE_LINE : rlshm_dtype_size(field->like.dtype);
}

/* Small fields first, next to the header and widest first, so that none needs padding. */
static uint64_t place_fields(table_layout *layout) {
    static const uint64_t order[] = {8, 4, 2, 1, CACHE_LINE};
    uint64_t end = sizeof(row_header), widest = 8;
    for (size_t pass = 0; pass < COUNT_OF(order); pass++)
        for (field *each = layout->fields; each < layout->fields + layout->field_count; each++)
            if (alignment_of(each) == order[pass]) {
                each->offset = round_up(end, order[pass]);
                end = each->offset + each->bytes;
                widest = MAX(widest, order[pass]);
            }
    return round_up(end, widest);
}

/* The ring and the index together fit the memory. A chunk is a small part of the ring, so that writers go
 * on while one is written. */
static rlshm_result plan_spill(uint64_t memory, table_layout *out) {
    uint64_t index_guess = segment_size(out->capacity / 8 + out->capacity / 64 + memory / 128 + 4 * KIB);
    uint64_t ring = memory > index_guess ? memory - index_guess : 0;
    ring -= ring % (ring < HUGE_PAGE ? 64 * KIB : HUGE_PAGE);
    out->slots = ring > ROWS_OFFSET ? MIN((ring - ROWS_OFFSET) / out->stride, out->capacity) : 0;
    spill_layout *spill = &out->spill;
    spill->chunk_rows = CLAMP(MAX_SPILL_CHUNK_BYTES / out->stride, 1, MAX(out->slots / CHUNKS_IN_RING, 1));
    spill->entries = out->capacity / spill->chunk_rows + 3;
    spill->gap_bits = round_up(spill->entries * spill->chunk_rows, 64);
    spill->bytes = sizeof(spill_index) + spill->entries * sizeof(uint64_t) + spill->gap_bits / 8;
    if (out->slots < CHUNKS_IN_RING || spill->bytes > index_guess || spill->entries > MAX_SPILL_CHUNKS)
        return fail(RLSHM_E_SCHEMA, "memory=%s is too little for %" PRIu64 " rows of %s: give it more",
                    SIZE_TEXT(memory), out->capacity, SIZE_TEXT(out->stride));
    out->run = CLAMP(out->slots / STOPPED_WRITERS, 1, MAX_RUN);
    out->bytes = ROWS_OFFSET + out->slots * out->stride;
    return RLSHM_OK;
}

rlshm_result layout_compute(const table_spec *spec, const rlshm_tree *schema, table_layout *out) {
    TRY(schema_check(schema));
    out->schema = schema;
    out->field_count = 0;
    for (uint32_t i = 0; i < schema->count; i++)
        if (schema->nodes[i].kind == RLSHM_ARRAY)
            out->fields[out->field_count++] = (field){
                .bytes = array_bytes(&schema->nodes[i].array), .like = schema->nodes[i].array, .node = i};
    out->stride = place_fields(out);
    out->capacity = spec->options.capacity;
    if (out->stride > MAX_ROW_BYTES || out->capacity > MAX_CAPACITY ||
        out->capacity > ((uint64_t)1 << 60) / out->stride)
        return fail(RLSHM_E_NO_SPACE, "%" PRIu64 " rows of %s are more than a table can hold", out->capacity,
                    SIZE_TEXT(out->stride));
    out->run = CLAMP(out->capacity / STOPPED_WRITERS, 1, MAX_RUN);
    out->slots = out->capacity + CLAMP(MAX_SPARE_BYTES / out->stride, 2, STOPPED_WRITERS);
    out->bytes = ROWS_OFFSET + out->slots * out->stride;
    out->spill = (spill_layout){0};
    if (spec->options.memory_bytes && segment_size(out->bytes) > spec->options.memory_bytes)
        TRY(plan_spill(spec->options.memory_bytes, out));
    return mark_ends(spec, out);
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
        if (same->like.dtype != like->nodes[i].array.dtype)
            return fail(RLSHM_E_SCHEMA, "field %s is %s, but this row has %s", PATH_TEXT(like, i),
                        ARRAY_TEXT(&same->like), ARRAY_TEXT(&like->nodes[i].array));
        *next++ = (field){same->offset, same->bytes, like->nodes[i].array, i, same->ends_episode};
    }
    return RLSHM_OK;
}
