/* Converts callers' priorities to leaves of the priority tree (priority_tree.h), and leaves to importance
 * weights. A leaf is (priority + PRIORITY_EPSILON) ^ alpha. */
#pragma once

#include "replay/table.h"

rlshm_result require_prioritized(const table_layout *layout, const char *what);

/* Converts an array to dense numbers of one type on the host. The caller frees `*out`, also after a
 * failure. */
rlshm_result read_numbers(const rlshm_array *given, rlshm_dtype dtype, const char *what, void **out);

/* Gives a leaf for each element of `like`, of which only the shape is used. A priority is not checked where
 * `mask` is 0. The caller frees `*out`. */
rlshm_result leaves_of(const table_layout *layout, const rlshm_array *priorities, const rlshm_array *like,
                       const uint8_t *mask, float **out);

/* Turns the leaves of a sample into importance weights, in place. `least` is the tree's smallest leaf, and
 * may be slightly out of date. If it is 0, the sample's smallest is used. */
void weights_of(float *leaves, size_t count, float least, float beta);

/* Clears the leaf of an id that a sampler drew and that will never have a row again. Only a writer's death,
 * damage or the loss of frames leaves such a leaf behind. */
void leaf_drop(const rlshm_table *table, const table_binding *binding, int64_t id);

/* Drops the leaves of the oldest rows if their frames are gone, so that they scale no weight. */
rlshm_result leaves_sweep(rlshm_table *table, const window *window);

/* The checks of leaves_of() that do not read the priorities. */
rlshm_result priorities_check(const table_layout *layout, const rlshm_array *priorities,
                              const rlshm_array *like);
