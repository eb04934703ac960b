/* Which of a table's fields a mirror has, and where they lie in its rows. */
#include "base/text.h"
#include "replay/mirror/mirror.h"

/* The kernels count the units of a field in 32 bits. */
#define MAX_FIELD_BYTES GIB

static rlshm_result mark_wanted(const table_layout *layout, const char *const *paths, bool *wanted) {
    memset(wanted, !paths, layout->field_count);
    if (paths && !*paths)
        return fail(RLSHM_E_SCHEMA, "fields= names no field");
    for (; paths && *paths; paths++) {
        bool is_found = false;
        for (size_t f = 0; f < layout->field_count; f++)
            if (path_is_within(PATH_TEXT(layout->schema, layout->fields[f].node), *paths))
                is_found = wanted[f] = true;
        if (!is_found)
            return fail(RLSHM_E_SCHEMA, "fields= names %s, which is not a field", *paths);
    }
    return RLSHM_OK;
}

typedef struct {
    const table_layout *layout;
    const bool *wanted;
    bool keeps_all;
    rlshm_mirror *mirror;
    size_t next_node, next_field;
} pruning;

/* Copies the next subtree to the mirror's schema, without the fields that are not wanted and the containers
 * that this leaves empty. Returns whether anything is left of it. */
static bool prune(pruning *walk) {
    const rlshm_node *node = &walk->layout->schema->nodes[walk->next_node++];
    rlshm_mirror *mirror = walk->mirror;
    size_t at = mirror->schema.count++;
    rlshm_node *copy = (rlshm_node *)&mirror->schema.nodes[at];
    *copy = *node;
    copy->children = 0;
    for (uint32_t i = 0; i < node_children(node); i++)
        copy->children += prune(walk);
    bool is_kept = copy->children > 0 || walk->keeps_all;
    if (node->kind == RLSHM_ARRAY) {
        size_t f = walk->next_field++;
        table_layout *batch = &mirror->batch_layout;
        is_kept = walk->wanted[f];
        if (is_kept) {
            mirror->table_fields[batch->field_count] = (uint16_t)f;
            batch->fields[batch->field_count] = walk->layout->fields[f];
            batch->fields[batch->field_count++].node = (uint32_t)at;
        }
    }
    if (!is_kept)
        mirror->schema.count = at;
    return is_kept;
}

static uint64_t alignment_of(const field *field) {
    return 1U << __builtin_ctzll(field->stored_bytes | sizeof(wide));
}

/* Places the frame ids first, and then the other fields, widest alignment first. */
static rlshm_result lay_out(const table_layout *layout, const bool *wanted, mirror_ring *ring) {
    uint64_t end = 0;
    for (size_t f = 0; f < layout->field_count; f++) {
        const field *each = &layout->fields[f];
        if (wanted[f] && each->bytes > MAX_FIELD_BYTES)
            return fail(RLSHM_E_SCHEMA, "field %s has %s in each row, and a mirror takes up to %s",
                        PATH_TEXT(layout->schema, each->node), SIZE_TEXT(each->bytes),
                        SIZE_TEXT(MAX_FIELD_BYTES));
        ring->offsets[f] = wanted[f] && each->frames ? (uint32_t)end : NOT_MIRRORED;
        end += wanted[f] && each->frames ? each->stored_bytes : 0;
    }
    for (uint64_t alignment = sizeof(wide); alignment > 0; alignment /= 2)
        for (size_t f = 0; f < layout->field_count; f++)
            if (wanted[f] && !layout->fields[f].frames && alignment_of(&layout->fields[f]) == alignment) {
                end = round_up(end, alignment);
                ring->offsets[f] = (uint32_t)end;
                end += layout->fields[f].stored_bytes;
            }
    if (layout->stride >= NOT_MIRRORED)
        return fail(RLSHM_E_SCHEMA, "a row has %s, and a mirror takes less than 4 GiB",
                    SIZE_TEXT(layout->stride));
    /* A GPU reads memory in sectors of 32 bytes. */
    ring->device.stride = round_up(end, end > 4 * CACHE_LINE ? 32 : sizeof(wide));
    ring->device.capacity = layout->capacity;
    ring->table_stride = layout->stride;
    return RLSHM_OK;
}

rlshm_result mirror_select(rlshm_mirror *mirror, const table_layout *layout, const table_layout *frames,
                           const field_roles *roles, const char *const *paths) {
    bool wanted[RLSHM_MAX_FIELDS], wanted_stacks[RLSHM_MAX_FIELDS] = {0};
    TRY(mark_wanted(layout, paths, wanted));
    mirror->schema.nodes = malloc(layout->schema->count * sizeof(rlshm_node));
    if (!mirror->schema.nodes)
        return fail_memory();
    mirror->batch_layout.schema = &mirror->schema;
    prune(&(pruning){.layout = layout, .wanted = wanted, .keeps_all = !paths, .mirror = mirror});
    for (size_t f = 0; f < layout->field_count; f++) {
        const field *each = &layout->fields[f];
        wanted[f] |= (roles->of[f] & ~ROLE_NEXT) != 0; /* n-step returns read the flags */
        if (wanted[f] && each->frames) {
            wanted_stacks[each->stack] = true;
            mirror->frame_id_count += each->frames;
        }
    }
    TRY(lay_out(layout, wanted, &mirror->rows));
    return frames && mirror->frame_id_count ? lay_out(frames, wanted_stacks, &mirror->frames) : RLSHM_OK;
}
