/* The geometry of a table: where fields lie in a row, how many slots the ring has, and how it spills.
 *
 * The supervisor and each client compute the layout from the spec (spec.h), so nobody trusts a size or an
 * offset in shared memory. The ring's segment holds a table_shared (rows.h), then the slots, and then the
 * priority tree if there is one.
 */
#pragma once

#include "replay/priority/priority_tree.h"
#include "replay/rows.h"
#include "replay/spec.h"
#include "replay/spill_index.h"
#include "tensor/tree.h"

#define MAX_CAPACITY UINT32_MAX

typedef struct {
    uint64_t offset, stored_bytes;
    uint64_t bytes;   /* as the caller sees it; `stored_bytes` differs only for shared frames */
    rlshm_array like; /* its type and shape */
    uint32_t node;    /* in the schema */
    bool ends_episode;
    /* A field that shares frames is stored as `frames` row ids of the frames table, and `stack` is its column
     * there. The caller's elements lie as [outer, frames, inner]. `frames` is 0 for any other field. */
    uint16_t frames;
    uint8_t stack;
    bool is_successor; /* this field is the next value of the other field of its stack */
    uint64_t outer;
} field;

/* The size of the frames table. Each of its rows has room for one frame of each stack. */
typedef struct {
    size_t stacks;
    uint64_t frame_bytes[MAX_STACKS];
    uint64_t row_bytes, most_per_row; /* a row's data, and the most rows that one main row needs */
    uint64_t capacity, memory_bytes;
} frames_layout;

typedef struct {
    /* The table keeps the newest `capacity` ids. The ring has a few more slots than that, or fewer if the
     * table spills. */
    uint64_t capacity, slots;
    uint64_t stride;       /* the bytes of a slot, with its header */
    uint64_t run;          /* the most ids that a writer reserves at once */
    uint64_t bytes;        /* of the segment */
    bool has_episodes;     /* a field ends episodes, or the table is one endless stream */
    bool ends_need_all;    /* an episode ends once every one of several elements is set */
    uint64_t end_elements; /* the most elements of any field that ends episodes */
    spill_layout spill;    /* all zero unless the ring has fewer slots than the table has rows */
    frames_layout frames;  /* all zero unless the table shares frames */
    double alpha;
    tree_layout priorities; /* all zero unless the table is prioritized */
    const rlshm_tree *schema;
    size_t field_count;
    field fields[RLSHM_MAX_FIELDS];
} table_layout;

/* Fails unless the tree can be the schema of a row. */
rlshm_result schema_check(const rlshm_tree *schema);

/* The layout borrows `schema`. */
rlshm_result layout_compute(const table_spec *spec, const rlshm_tree *schema, table_layout *out);
/* The same layout, with its fields in the order of `like`, which must have the same ones. */
rlshm_result layout_reorder(const table_layout *stored, const rlshm_tree *like, table_layout *out);

/* The field with this path, or NULL. */
field *layout_find(const table_layout *layout, const char *path);

/* In fields/frame_layout.c: marks the fields that share frames, and sizes the frames table. */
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
