/* Publishing a version as a stream: the protocol of protocol.h, with the middle left open.
 *
 * At the start, the ranks' layouts are joined (layout.c), and rank 0 is granted a buffer and writes the tree
 * into it. Each entry is then copied straight to its final offset, and listed (blocks.h). Ranks do not meet
 * in between, so they settle in shared memory who writes a block that several bring (claims.c). At the
 * commit, the lists must tile every array, and ranks that brought the same block must agree on a sample of
 * it. */
#pragma once

#include "weights/blocks.h"
#include "weights/weights.h"

/* ---- layout.c ---- */

/* The layout of a version that is about to be streamed. Only rank 0 gets a plan. */
typedef struct {
    object_plan own;      /* of this rank's `like` */
    rlshm_view *previous; /* the newest version, if no rank has a `like` */
    rlshm_tree joined;    /* the entries of all ranks, which point into `own` and `others` */
    rlshm_tree *others[MAX_RANKS];
    object_plan plan; /* its source has the data of the hidden arrays */
} stream_layout;

void stream_layout_deinit(stream_layout *layout);
/* Fills in a zeroed layout. With a rank group, the ranks meet, and `*planned` is rank 0's result after that,
 * which it brings to the next meeting. */
rlshm_result stream_layout_init(stream_layout *layout, rlshm_weights *weights, const rlshm_tree *like,
                                const rlshm_publish_options *options, waiter *wait, rlshm_result *planned);

/* Finds the children of a tree's containers by key, or by position in a list or a tuple. */
typedef struct {
    const rlshm_tree *tree;
    struct child_entry *children;
} child_index;

rlshm_result child_index_init(child_index *index, const rlshm_tree *tree);
/* The child of `parent` that has the key of `like` or, in a sequence, this position. 0 if there is none. */
uint32_t child_index_find(const child_index *index, uint32_t parent, const rlshm_node *like,
                          uint32_t position);

/* ---- claims.c ---- */

/* A block's slot in a hash table, which lies in the scratch room of the draft's buffer. The legal changes of
 * `owner`, each a compare-and-swap but the second:
 *
 *   0            -> writing(r)    rank r is the first to bring the block
 *   writing(r)   -> written(r)    by rank r
 *   written(r)   -> writing(s)    by a rank s below r, which writes the block again
 */
typedef struct {
    _Atomic uint64_t block_id; /* 0 while the slot is free */
    _Atomic uint64_t owner;
} claim;

typedef struct {
    claim *slots;
    uint64_t count;
} claim_table;

/* The number of slots for a version. */
uint64_t claims_needed(const rlshm_tree *stored, int ranks);
/* Claims a block for this rank, and waits while a higher rank is writing it. `*out` is NULL if a lower rank
 * has the block, or this rank has it already. */
rlshm_result claim_take(claim_table table, uint64_t block_id, const rlshm_group *group, waiter *wait,
                        claim **out);
void claim_finish(claim *taken);
