/* A table's priorities, as they lie in shared memory: a leaf for each of the newest ids, under a wide tree.
 *
 * A leaf is one word, with a value and the lap of its id (the number of times that ids have wrapped around
 * the capacity). So a late update cannot land on a newer row. A writer sets the leaf before it commits the
 * row. A value of 0 means no row.
 *
 * A node holds the sum, the largest and the least of its children, and a counter. It changes by one CAS. To
 * refresh a node, a client reads it, recomputes it from its children and tries the CAS, twice if need be. If
 * the second CAS fails too, another client that read the children after the first failure has succeeded. The
 * client then moves up a level. Nodes are never adjusted by a difference, so nothing drifts, and nobody
 * waits. The supervisor finishes the refresh of a client that has died.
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

tree_layout priority_tree_layout_for(uint64_t capacity);

typedef struct {
    const tree_layout *layout;
    char *base;
} priority_tree;

/* All are 0 if the table has no row. `most` leaves out the values that rows got by default. Otherwise rows
 * that cannot be drawn yet would pass an outlier on to newer rows for ever. */
typedef struct {
    float sum, most, least;
} tree_totals;

tree_totals priority_tree_root(priority_tree tree);

/* The value of an id's leaf, or 0 if the leaf belongs to another id. */
float priority_tree_leaf(priority_tree tree, uint64_t id);
/* The same, but negative if the row got its value by default. */
float priority_tree_signed_leaf(priority_tree tree, uint64_t id);

/* Gives the leaf to the id, unless a newer id has it. The caller then refreshes the nodes above. */
void priority_tree_claim(priority_tree tree, uint64_t id, float value, bool is_default);
/* Changes the value of each id that still has its leaf and a row, and skips negative ids. The caller then
 * refreshes the nodes above. */
void priority_tree_change(priority_tree tree, const int64_t *ids, const float *values, size_t count);

void priority_tree_refresh_ids(priority_tree tree, const int64_t *ids, size_t count);
/* Refreshes the nodes above the leaves of consecutive ids. */
void priority_tree_refresh_run(priority_tree tree, uint64_t first, uint64_t count);

/* Draws ids in proportion to their values, and gives the values too. A draw that runs into a subtree which is
 * being emptied gives the id -1. `head` is the table's head, and need not be exact. */
void priority_tree_draw(priority_tree tree, uint64_t head, rng *random, size_t count, int64_t *ids,
                        float *values);
