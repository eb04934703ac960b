/* Lists of the blocks that publishers write, and the check that they tile each array of a version. A gap
 * would keep whatever the buffer held before, and an overlap would depend on who came last. */
#pragma once

#include "collective/group.h"
#include "tensor/tree.h"

/* A box within an array. Empty boxes are not listed. */
typedef struct {
    uint32_t node;   /* the array's node, or that of the first array that it is tied to */
    uint32_t named;  /* the node that the publisher named */
    uint64_t source; /* the same for boxes that were cut from equal shards, and otherwise different */
    uint16_t ndim, rank;
    uint32_t is_repeat; /* set by the check: a lower rank, or a tied array, has the same block */
    /* A checksum of a few of a streamed shard's values, and a code for the type and the axes that they came
     * with. Repeats with the same code must have the same checksum. Both are 0 if the values may differ. */
    uint32_t sample, sample_form;
    int64_t box[]; /* the offset along each axis, and then the shape */
} block;

typedef struct {
    char *data;
    size_t bytes, room;
} block_list;

static inline block *block_after(const block *each) {
    return (block *)(each->box + (size_t)2 * each->ndim);
}

void block_list_deinit(block_list *list);
/* Adds a block with the members of `head`. A NULL `offset` is all zeros. */
rlshm_result block_list_add(block_list *list, const block *head, const int64_t *offset, const int64_t *shape);
/* Adds the boxes that make up elements [first, end) of an array of this shape, in row-major order. */
rlshm_result block_list_add_range(block_list *list, const block *head, const int64_t *shape, int64_t first,
                                  int64_t end);

/* Checks that the blocks of all ranks tile the arrays of `whole`, and marks the repeats in `own`. Arrays that
 * are tied to an earlier one by `first_tied`, and hidden arrays, need no blocks, unless `first_tied` is NULL.
 * `group` may be NULL. Otherwise the call begins with a meeting, to which it brings `own_result`. */
rlshm_result blocks_check(block_list *own, rlshm_result own_result, const rlshm_tree *whole,
                          const uint32_t *first_tied, rlshm_group *group, waiter *wait);
