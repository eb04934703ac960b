/* A table's priorities, as they lie in shared memory: a leaf for each of its newest ids, under a wide tree.
 *
 * A leaf is one word, a value and the lap of its id, so a late update cannot land on a newer row. A writer
 * sets it before it commits the row. A value of 0 is no row.
 *
 * A node is the sum, the largest and the least of its children, and a counter, and changes by one CAS. To
 * refresh it: read it, work it out from its children, CAS; on failure try once more. If that fails too,
 * somebody who read the children after the first failure has succeeded. Then move up. Nothing is ever
 * adjusted by a difference, so nothing drifts, and nobody waits. The supervisor refreshes what a dead client
 * may have left half done.
 */
#pragma once

#include "base/random.h"

#define FAN_OUT 16
#define MAX_LEVELS 8
#define TREE_ALIGNMENT 256

/* 2^32 leaves of this size still have a sum. */
#define MAX_LEAF 1e28F
#define PRIORITY_EPSILON 1e-8

typedef struct {
    uint64_t capacity, bytes;
    int levels; /* of nodes. Level 0 is above the leaves, and the last is the root */
    uint64_t nodes[MAX_LEVELS], offsets[MAX_LEVELS];
} tree_layout;

tree_layout tree_layout_for(uint64_t capacity);

typedef struct {
    const tree_layout *layout;
    char *base;
} priority_tree;

/* All are 0 if there is no row. `most` leaves out the values that rows got by default: rows that cannot be
 * drawn yet would hand an outlier on for ever. */
typedef struct {
    float sum, most, least;
} tree_totals;

tree_totals tree_root(priority_tree tree);

/* 0 unless the leaf is that id's. */
float tree_leaf(priority_tree tree, uint64_t id);

/* These two leave the nodes to a refresh. The first gives the leaf to the id, unless a newer one has it. */
void tree_claim(priority_tree tree, uint64_t id, float value, bool is_default);
/* Changes the values of those ids that have a leaf with a row. Negative ids are skipped. */
void tree_change(priority_tree tree, const int64_t *ids, const float *values, size_t count);

void tree_refresh_ids(priority_tree tree, const int64_t *ids, size_t count);
/* Above the leaves of consecutive ids. */
void tree_refresh_run(priority_tree tree, uint64_t first, uint64_t count);

/* Draws ids in proportion to their values, and gives those too. Where it meets a part that is being emptied,
 * the id is -1. `head` is about the table's. */
void tree_draw(priority_tree tree, uint64_t head, generator *random, size_t count, int64_t *ids,
               float *values);
