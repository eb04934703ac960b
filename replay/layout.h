/* Where a table's fields lie in its rows. The supervisor and each client work this out from the spec, so
 * nobody trusts a size or an offset in shared memory. */
#pragma once

#include "replay/rows.h"
#include "replay/spec.h"
#include "replay/spill_index.h"
#include "shm/tree.h"

#define MAX_CAPACITY UINT32_MAX

typedef struct {
    uint64_t offset, bytes;
    rlshm_array like; /* its type and shape */
    uint32_t node;    /* in the schema */
    bool ends_episode;
} field;

typedef struct {
    uint64_t capacity, slots;
    uint64_t stride;
    uint64_t run;       /* the most ids that a writer reserves at once */
    uint64_t bytes;     /* of the segment */
    bool has_episodes;  /* some field ends them, or the table is one endless stream */
    spill_layout spill; /* all zero unless the ring has fewer slots than the table has rows */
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

static inline bool layout_spills(const table_layout *layout) {
    return layout->spill.chunk_rows != 0;
}

static inline row_header *layout_row(const table_layout *layout, void *base, uint64_t slot) {
    return (row_header *)((char *)base + ROWS_OFFSET + slot * layout->stride);
}
