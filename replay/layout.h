/* The geometry of a table: where fields lie in a row, how many slots the ring has, and how it spills.
 *
 * The supervisor and each client compute the layout from the spec (spec.h), so nobody trusts a size or an
 * offset in shared memory. The ring's segment holds a table_shared (rows.h), then the slots, and then the
 * cells of mutable fields (fields/cells.h) and the priority tree, if there are any.
 */
#pragma once

#include "replay/fields/reference.h"
#include "replay/priority/priority_tree.h"
#include "replay/rows.h"
#include "replay/spec.h"
#include "replay/spill_index.h"
#include "tensor/tree.h"

#define MAX_CAPACITY UINT32_MAX
/* So many threads can update mutable fields at once. */
#define CELL_SEATS 64

typedef struct {
    uint64_t offset, stored_bytes;
    uint64_t bytes;   /* as the caller sees it; `stored_bytes` differs for shared frames and cells */
    rlshm_array like; /* its type and shape */
    uint32_t node;    /* in the schema */
    bool ends_episode;
    /* A field that shares frames or is compressed is stored as `frames` references (fields/reference.h), and
     * `stack` numbers its frames' kind. The caller's elements lie as [outer, frames, inner]. `frames` is 0
     * for any other field. */
    uint16_t frames;
    uint8_t stack;
    bool is_successor; /* this field is the next value of the other field of its stack */
    uint64_t outer;
    bool is_mutable; /* it lies at `cell_offset` in the row's cell, and its `stored_bytes` is 0 */
    uint64_t cell_offset;
} field;

/* The data in a row of a frames table that holds packed values (fields/packed.h). */
#define PACKED_BLOCK_BYTES (128 - (int64_t)sizeof(row_header))

/* The size of the frames table. Each of its rows has room for one frame of each stack, or else is a block. */
typedef struct {
    size_t stacks;
    uint64_t frame_bytes[MAX_STACKS];
    uint64_t row_bytes, most_per_row; /* a row's data, and the most rows that one main row needs */
    uint64_t capacity, memory_bytes;  /* when it is made */
    bool is_packed, has_variable_fields, is_compressed[MAX_STACKS];
    uint64_t item_bytes[MAX_STACKS]; /* of one step along a variable field's length; 0 for any other stack */
    uint64_t largest_bytes;          /* of any frame */
} frames_layout;

typedef struct {
    /* The table keeps the newest `capacity` ids. The ring has a few more slots than that, or fewer if the
     * table spills. */
    uint64_t capacity, slots;
    uint64_t stride;       /* the bytes of a slot, with its header */
    uint64_t cell_bytes;   /* 0 unless a field is mutable */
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

/* Calls mark() for each field that an EXTRA_ key of the spec names, by its own path or by a branch's. */
rlshm_result layout_mark_named(const table_spec *spec, const char *key, table_layout *layout,
                               rlshm_result (*mark)(table_layout *layout, field *field));

/* In fields/frame_layout.c: marks the fields that share frames, and sizes the frames table. */
rlshm_result frames_plan(const table_spec *spec, table_layout *layout);
/* The capacity of the frames table, if its frames are whole, for a table of so many rows. */
uint64_t frames_capacity_for(const frames_layout *frames, uint64_t rows);

/* The fields of the frames table are arrays of bytes. These give their number, and the size of each. */
static inline size_t frames_column_count(const frames_layout *frames) {
    return frames->is_packed ? 1 : frames->stacks;
}

static inline uint64_t frames_column_bytes(const frames_layout *frames, size_t column) {
    return frames->is_packed ? PACKED_BLOCK_BYTES : frames->frame_bytes[column];
}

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
