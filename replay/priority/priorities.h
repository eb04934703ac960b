/* Callers' priorities, and the leaves that they become. */
#pragma once

#include "replay/table.h"

rlshm_result require_prioritized(const table_layout *layout, const char *what);

/* A leaf for each element of `like`, of which only the shape is used. Where `mask` is 0, any number will do.
 * Release the result with free(). */
rlshm_result leaves_of(const table_layout *layout, const rlshm_array *priorities, const rlshm_array *like,
                       const uint8_t *mask, float **out);

/* Turns the leaves of a sample into its importance weights. `least` is the tree's, and may be a moment
 * behind. */
void weights_of(float *leaves, size_t count, float least, float beta);

/* For a sampler that drew an id which will never be a row again. Only a death, damage or the loss of frames
 * leaves such a leaf. */
void leaf_drop(const rlshm_table *table, const table_binding *binding, int64_t id);

/* Drops the leaves of the oldest rows if their frames are gone, so that they scale no weight. */
rlshm_result leaves_sweep(rlshm_table *table, const window *window);
