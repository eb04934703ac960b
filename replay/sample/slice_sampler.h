/* The slice sampler chooses slices, each valid one with the same probability.
 *
 * A slice is identified by its last row, and found by following the links back. The sampler draws last rows
 * at random, and rejects those that end no slice. Once the rejections have cost about as much as a scan of
 * every row, it lists the valid last rows instead. So it finds a rare slice, and can tell that there is none.
 */
#pragma once

#include "base/random.h"
#include "replay/table.h"

/* Whether a slice that needs `before` more rows can go back from a row, given that row's header. A stream's
 * links go on over its resets, where only the step starts again. Its first row links to itself. */
static inline bool link_leads_back(uint64_t id, uint64_t previous_id, uint32_t step, size_t before,
                                   bool crosses_episodes) {
    return crosses_episodes ? before == 0 || previous_id < id : step >= before;
}

typedef struct {
    rlshm_table *table;
    const window *window;
    size_t length;
    bool crosses_episodes;
    rng *random;
    uint64_t misses_left;
    uint32_t *valid; /* once listed: last rows, counted from the window's first */
    size_t valid_count;
} slice_sampler;

slice_sampler slice_sampler_start(rlshm_table *table, const window *window, size_t length,
                                  bool crosses_episodes, rng *random);
void slice_sampler_deinit(slice_sampler *sampler);

/* For a table that spills, where following a link means reading the row. Proposes a last row for the caller
 * to try, and the caller subtracts its failures from `misses_left`. Returns RESULT_AGAIN if the window has no
 * slice. */
rlshm_result slice_sampler_propose(slice_sampler *sampler, uint64_t *last_id);

/* For a table that does not spill. Writes the ids of `count` slices, or returns RESULT_AGAIN if the window
 * has no slice. */
rlshm_result slice_sampler_choose(slice_sampler *sampler, size_t count, int64_t *ids);
