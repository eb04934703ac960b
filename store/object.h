/* An object: a tree and the data of its arrays in one extent of memory.
 *
 * The extent has the size of the encoded tree as a uint64, the encoded tree, and then the arrays, dense
 * and aligned. Tied arrays have the same offset.
 */
#pragma once

#include "shm/tree.h"

typedef struct {
    const rlshm_tree *source;
    rlshm_tree stored; /* the source with the types that will be stored */
    uint32_t *first_tied;
    uint64_t *offsets;
    uint64_t tree_bytes, bytes;
} object_plan;

/* The plan starts zeroed and borrows `source`. `floats`, unless 0, is the type for floating-point arrays. */
rlshm_result object_plan_init(object_plan *plan, const rlshm_tree *source, rlshm_dtype floats);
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

rlshm_result object_write(const object_plan *plan, char *extent, object_data data);
/* With no `data.base`, the arrays have no data. Release the tree with free(). */
rlshm_result object_read(const char *extent, uint64_t bytes, object_data data, rlshm_tree **out);

/* Pairs a model's nodes with an object's, as tree_match() does, and then copies into the arrays marked in
 * `copied`, or into all if that is NULL. Nothing is copied unless all of it can be. */
rlshm_result object_load(const rlshm_tree *model, const rlshm_tree *stored, const uint8_t *copied,
                         uint32_t *partner);
