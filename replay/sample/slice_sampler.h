/* Choosing slices, each valid one with the same probability. A single row is a slice of length 1.
 *
 * A slice is named by its last row and found by following the links back. The slice sampler draws last rows
 * at random and rejects those that end no slice. Once that has cost about as much as a look at every row, it
 * lists the valid ones instead, so a rare slice is found and "none" is an answer.
 */
#pragma once

#include "base/random.h"
#include "replay/table.h"

typedef struct {
    rlshm_table *table;
    const window *window;
    size_t length;
    generator *random;
    uint64_t misses_left;
    uint32_t *valid; /* once listed: last rows, counted from the window's first */
    size_t valid_count;
} slice_sampler;

slice_sampler slice_sampler_start(rlshm_table *table, const window *window, size_t length, generator *random);
void slice_sampler_deinit(slice_sampler *sampler);

/* For a table that spills, where following a link is reading the row: a last row for the caller to try.
 * It counts its failures off `misses_left`. Gives RESULT_AGAIN if the window has no slice. */
rlshm_result slice_sampler_propose(slice_sampler *sampler, uint64_t *last_id);

/* For any other: writes the ids of `count` slices, or gives RESULT_AGAIN if the window has none. */
rlshm_result slice_sampler_choose(slice_sampler *sampler, size_t count, int64_t *ids);
