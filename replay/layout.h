/* Where a table's fields lie in its rows. The supervisor and each client work this out from the spec, so
 * nobody trusts a size or an offset in shared memory. */
#pragma once

#include "replay/priority/priority_tree.h"
#include "replay/rows.h"
#include "replay/spec.h"
#include "replay/spill_index.h"
#include "tensor/tree.h"

#define MAX_CAPACITY UINT32_MAX

typedef struct {
    uint64_t offset, stored_bytes;
    uint64_t bytes;   /* as the caller sees it */
    rlshm_array like; /* its type and shape */
    uint32_t node;    /* in the schema */
    bool ends_episode;
    /* A field that shares frames is stored as their ids in the table's part. Its elements lie as
     * [outer, frames, inner]. */
    uint16_t frames;
    uint8_t stack;
    bool is_successor; /* it is the next value of its stack's other field */
    uint64_t outer;
} field;

/* The part of a table that shares frames is a table too. One of its rows has room for a frame of each stack.
 */
typedef struct {
    size_t stacks;
    uint64_t frame_bytes[MAX_STACKS];
    uint64_t row_bytes, most_per_row; /* of its rows: their data, and how many one of the table's can need */
    uint64_t capacity, memory_bytes;
} frames_layout;

typedef struct {
    uint64_t capacity, slots;
    uint64_t stride;
    uint64_t run;          /* the most ids that a writer reserves at once */
    uint64_t bytes;        /* of the segment */
    bool has_episodes;     /* some field ends them, or the table is one endless stream */
    bool ends_need_all;    /* an episode ends once every one of several elements is set */
    uint64_t end_elements; /* the most that a field which ends episodes has */
    spill_layout spill;    /* all zero unless the ring has fewer slots than the table has rows */
    frames_layout frames;  /* all zero unless it shares frames */
    double alpha;
    tree_layout priorities; /* all zero unless it is prioritized. They follow the rows */
    const rlshm_tree *schema;
    size_t field_count;
    field fields[RLSHM_MAX_FIELDS];
} table_layout;

/* Whether a tree can be a row. */
rlshm_result schema_check(const rlshm_tree *schema);

/* The layout borrows `schema`. */
rlshm_result layout_compute(const table_spec *spec, const rlshm_tree *schema, table_layout *out);
/* The same layout, with its fields in the order of `like`, which must have the same ones. */
rlshm_result layout_reorder(const table_layout *stored, const rlshm_tree *like, table_layout *out);

/* The field with this path, or NULL. */
field *layout_find(const table_layout *layout, const char *path);

/* In frame_layout.c: marks the fields that share frames, and sizes the part. */
rlshm_result frames_plan(const table_spec *spec, table_layout *layout);

static inline bool layout_is_prioritized(const table_layout *layout) {
    return layout->priorities.capacity != 0;
}

static inline priority_tree layout_tree(const table_layout *layout, void *base) {
    return (priority_tree){&layout->priorities, (char *)base + layout->bytes - layout->priorities.bytes};
}

static inline bool layout_spills(const table_layout *layout) {
    return layout->spill.chunk_rows != 0;
}

static inline row_header *layout_row(const table_layout *layout, void *base, uint64_t slot) {
    return (row_header *)((char *)base + ROWS_OFFSET + slot * layout->stride);
}
