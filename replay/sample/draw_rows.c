/* Draws single rows. Nearly every id in a window, and nearly every leaf, has a stored row, so rows are copied
 * without checking first, and the few misses are drawn again. */
#include "replay/priority/priorities.h"
#include "replay/sample/sample.h"

#define BLOCK 512

static void propose_uniformly(sample *sample, const window *window, size_t first, size_t end) {
    rng random = sample->random;
    const uint64_t oldest = window->first, count = window->count;
    for (size_t i = first; i < end; i++)
        sample->ids[i] = (int64_t)(oldest + random_below(&random, count));
    sample->random = random;
}

static rlshm_result drop_if_gone(rlshm_table *table, const window *window, uint64_t id) {
    const table_binding *binding = window->binding;
    wanted_row row = {.id = id};
    bool was_spilled = binding->index && id < atomic_load(&binding->index->spilled);
    TRY(table_read_headers(table, window, &row, 1));
    if (id < window->first || (row.stored ? row.oldest_frame < window->first_frame : was_spilled))
        leaf_drop(table, binding, (int64_t)id);
    return RLSHM_OK;
}

static rlshm_result draw_by_priority(sample *sample, const window *window, size_t first, size_t end) {
    int64_t drawn[BLOCK];
    priority_tree_draw(binding_tree(window->binding), window->first + window->count, &sample->random,
                       end - first, drawn, sample->leaves + first);
    memcpy(sample->ids + first, drawn, (end - first) * sizeof *drawn);
    TRY(sample_fetch(sample, window, first, end));
    for (size_t i = first; !sample->complete && i < end; i++)
        if (sample->ids[i] == NO_ROW && drawn[i - first] >= 0)
            TRY(drop_if_gone(sample->table, window, (uint64_t)drawn[i - first]));
    return RLSHM_OK;
}

rlshm_result draw_rows(sample *sample, const window *window) {
    if (window->count == 0)
        return RESULT_AGAIN;
    for (size_t first, end = 0; next_missing(sample, &first, &end);) {
        if (layout_is_prioritized(&window->binding->layout)) {
            for (; first < end; first += BLOCK)
                TRY(draw_by_priority(sample, window, first, MIN(first + BLOCK, end)));
        } else {
            propose_uniformly(sample, window, first, end);
            TRY(sample_fetch(sample, window, first, end));
        }
    }
    return RLSHM_OK;
}
