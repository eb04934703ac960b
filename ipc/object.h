/* An object: a tree and the data of its arrays in one extent of memory.
 *
 * The extent holds the size of the encoded tree as a uint64, then the encoded tree, then the arrays, dense
 * and aligned. Tied arrays, which share memory in the source, have the same offset.
 */
#pragma once

#include "tensor/tree.h"

/* How a tree is stored. */
typedef struct {
    bool lacks_data;           /* only the layout is wanted, so the arrays need no data */
    bool is_packed;            /* small arrays are aligned only as their elements need */
    bool keeps_offsets;        /* leave room for texts to change without moving the arrays */
    bool is_untied;            /* tied arrays are stored separately */
    const rlshm_shard *shards; /* NULL, or one for each node. The object has the whole arrays */
    const rlshm_dtype *dtypes; /* NULL, or for each node the type to store it as, or 0 for its own */
} object_style;

/* The layout of an object that is about to be written. */
typedef struct {
    const rlshm_tree *source;
    rlshm_tree stored;    /* the source with the types and shapes that will be stored */
    uint32_t *first_tied; /* for each node, the first node that shares its memory, or itself */
    uint64_t *offsets;
    uint64_t tree_bytes, bytes;
} object_plan;

/* The plan starts zeroed, and borrows `source`. Release it whatever the result. */
rlshm_result object_plan_init(object_plan *plan, const rlshm_tree *source, object_style style);
/* The same for a source that has passed tree_check(). */
rlshm_result object_plan_of_checked(object_plan *plan, const rlshm_tree *source, object_style style);
/* Returns the size of the largest leaf, and puts the leaf's index in `*node`. */
uint64_t object_largest(const object_plan *plan, size_t *node);
void object_plan_deinit(object_plan *plan);

/* Where an object's arrays are: in its extent, or at the same offsets in memory on a GPU. */
typedef struct {
    char *base;
    uint64_t bytes;
    int device;
} object_data;

/* The size of the head, which is the part of the extent before the arrays. */
static inline uint64_t object_head_bytes(const object_plan *plan) {
    return sizeof plan->tree_bytes + plan->tree_bytes;
}

void object_write_head(const object_plan *plan, char *extent);
/* Writes the head to `extent` and the arrays to `data`. `digest` may be NULL. */
rlshm_result object_write(const object_plan *plan, char *extent, object_data data, uint64_t *digest);
/* Decodes an object into a tree whose arrays point into `data`. If `data.base` is NULL, the arrays have no
 * data. Release the tree with free(). */
rlshm_result object_read(const char *extent, uint64_t bytes, object_data data, rlshm_tree **out);

/* How to load a model from an object. */
typedef struct {
    uint32_t *partner; /* for each node of the model, the object's node, as tree_match() gives it */
    array_pair *pairs; /* the copies to make; there is room for one for each node */
    size_t pair_count;
    int64_t *strides; /* of the shards in `pairs` */
} load_plan;

/* What to load of a model. Each pointer is NULL or has an element for each node. */
typedef struct {
    const uint8_t *copied; /* the arrays to copy into; all if NULL */
    const rlshm_shard *shards;
    bool is_partial; /* match as tree_match_common() does */
    uint8_t *loaded; /* gets 1 for a node with a partner */
} load_choice;

/* Checks a model against an object, and lists the copies. The plan starts zeroed. Release it whatever the
 * result. */
rlshm_result load_plan_init(load_plan *plan, const rlshm_tree *model, const rlshm_tree *stored,
                            load_choice choice);
void load_plan_deinit(load_plan *plan);

/* ---- digest.c ----
 *
 * An object's digest is the sum of the checksums of its head and of each block of each array, so threads and
 * ranks can each take a share. */

/* Copies `pairs`, whose targets are dense, and adds their checksums to `*sum`. `nodes` has each pair's node
 * index. */
rlshm_result digest_copy(array_pair *pairs, const uint32_t *nodes, size_t count, uint64_t *sum);
uint64_t digest_of_head(const char *extent, uint64_t bytes);
/* Computes part `share` of the digest of an object that has been read. The `shares` parts add up to the
 * digest. */
rlshm_result digest_object(const char *extent, uint64_t bytes, const rlshm_tree *stored, int share,
                           int shares, uint64_t *sum);
