/* The leaves and nodes of a priority tree (priority_tree.h), and the vector kernels on a node's children. On
 * x86-64 the kernels are chosen at run time. All versions add in the same order, so a seed gives the same
 * draws on each. */
#pragma once

#include "replay/priority/priority_tree.h"

typedef float floats __attribute__((vector_size(16), may_alias));
typedef int32_t words __attribute__((vector_size(16), may_alias));

/* The lanes of a node. The least value is stored as LARGEST_BITS minus its bits. A maximum then finds it, and
 * 0 means none, so zeroed memory is an empty tree. */
enum { SUM, MOST, FLIPPED_LEAST, COUNTER };
#define LARGEST_BITS 0x7f7fffff

typedef union {
    floats lanes;
    words bits;
    __uint128_t whole;
} node;

#define IS_DEFAULT 1

typedef union {
    struct {
        float value;
        uint32_t lap; /* in steps of 2, from 2, plus IS_DEFAULT */
    };
    uint64_t whole;
} leaf;

/* One level's children: FAN_OUT leaves or nodes for each of the level's nodes. */
typedef struct {
    const char *base;
    bool are_leaves;
    uint64_t parents; /* the number of the level's nodes */
} child_level;

static inline size_t children_bytes(child_level level) {
    return FAN_OUT * (level.are_leaves ? sizeof(leaf) : sizeof(node));
}

static inline const floats *children_at(child_level level, uint32_t index) {
    return (const floats *)(level.base + index * children_bytes(level));
}

/* Computes each listed node from its children, but for its counter. */
void nodes_total(child_level level, const uint32_t *indexes, size_t count, node *totals);

#define NO_CHILD UINT32_MAX

/* Replaces each index by that of a child, which its fraction picks in proportion to the children's sums, or
 * by NO_CHILD. Prefetches the children of that child, if `next` has a base. An index that is NO_CHILD stays
 * so. */
void nodes_choose(child_level level, child_level next, const float *fractions, size_t count,
                  uint32_t *indexes);

/* The versions for any processor. */
void nodes_total_narrow(child_level level, const uint32_t *indexes, size_t count, node *totals);
void nodes_choose_narrow(child_level level, child_level next, const float *fractions, size_t count,
                         uint32_t *indexes);
