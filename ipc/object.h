/* An object: a tree and the data of its arrays in one extent of memory.
 *
 * The extent has the size of the encoded tree as a uint64, the encoded tree, and then the arrays, dense
 * and aligned. Tied arrays have the same offset.
 */
#pragma once

#include "tensor/tree.h"

typedef struct {
    rlshm_dtype floats;        /* unless 0, the type for floating-point arrays of 16 bits or more */
    bool is_packed;            /* small arrays are aligned only as their elements need */
    bool is_untied;            /* each array gets memory of its own */
    const rlshm_shard *shards; /* NULL, or for each node: the object has the whole arrays */
    const rlshm_dtype *dtypes; /* NULL, or for each node: its type in place of `floats`, or 0 for its own */
} object_style;

typedef struct {
    const rlshm_tree *source;
    rlshm_tree stored; /* the source with the types and shapes that will be stored */
    uint32_t *first_tied;
    uint64_t *offsets;
    uint64_t tree_bytes, bytes;
} object_plan;

/* The plan starts zeroed and borrows `source`. */
rlshm_result object_plan_init(object_plan *plan, const rlshm_tree *source, object_style style);
/* The bytes of its largest leaf. */
uint64_t object_largest(const object_plan *plan, size_t *node);
void object_plan_deinit(object_plan *plan);

/* Where an object's arrays are: in its extent, or at the same offsets in memory on a GPU. */
typedef struct {
    char *base;
    uint64_t bytes;
    int device;
} object_data;

/* The part of the extent that is not arrays. */
static inline uint64_t object_head_bytes(const object_plan *plan) {
    return sizeof plan->tree_bytes + plan->tree_bytes;
}

/* Without the data of its arrays. */
void object_write_head(const object_plan *plan, char *extent);
/* `digest` may be NULL. */
rlshm_result object_write(const object_plan *plan, char *extent, object_data data, uint64_t *digest);
/* With no `data.base`, the arrays have no data. Release the tree with free(). */
rlshm_result object_read(const char *extent, uint64_t bytes, object_data data, rlshm_tree **out);

/* Pairs a model's nodes with an object's, as tree_match() does, and then copies into the arrays marked in
 * `copied`, or into all if that is NULL. `shards` may be NULL. Nothing is copied unless all of it can be. */
rlshm_result object_load(const rlshm_tree *model, const rlshm_tree *stored, const uint8_t *copied,
                         const rlshm_shard *shards, uint32_t *partner);

/* ---- digest.c ----
 *
 * An object's digest is the sum of the checksums of its head and of each block of each array, so threads and
 * ranks can each take a share. */

/* Copies `pairs`, whose targets are dense, and adds up their checksums. `nodes` has the node of each. */
rlshm_result digest_copy(array_pair *pairs, const uint32_t *nodes, size_t count, uint64_t *sum);
uint64_t digest_of_head(const char *extent, uint64_t bytes);
/* One of `shares` parts of the digest of an object that has been read. */
rlshm_result digest_object(const char *extent, uint64_t bytes, const rlshm_tree *stored, int share,
                           int shares, uint64_t *sum);
