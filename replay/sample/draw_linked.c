/* Draws slices by their backward links. This needs no index, so its cost does not grow with the table. */
#include "replay/sample/sample.h"
#include "replay/sample/slice_sampler.h"

/* Reads the candidate slices straight into the output, from their last rows back. Each step of all the slices
 * is one spill_fetch(). `*whole` is the number of slices that were complete. */
static rlshm_result follow_links(sample *sample, slice_sampler *sampler, wanted_row *rows, size_t count,
                                 size_t *whole) {
    char *columns[RLSHM_MAX_FIELDS];
    columns_at(&sampler->window->binding->layout, sample->outputs, 0, columns);
    for (size_t before = sample->length; before-- > 0 && count > 0;) {
        size_t kept = 0;
        TRY(resource_add_context(&sampler->table->resource,
                                 spill_fetch(sampler->table, sampler->window, rows, count, columns)));
        for (const wanted_row *row = rows; row < rows + count; row++)
            if (row->stored &&
                link_leads_back(row->id, row->previous_id, row->step, before, sampler->crosses_episodes)) {
                sample->ids[row->output_index] = (int64_t)row->id;
                rows[kept++] = (wanted_row){.id = row->previous_id, .output_index = row->output_index - 1};
            }
        count = kept;
    }
    *whole = count;
    return RLSHM_OK;
}

/* A slice's first id is written last, so a slice that failed on the way still counts as missing. */
static rlshm_result draw_spilled(sample *sample, slice_sampler *sampler) {
    AUTO_FREE wanted_row *rows = malloc(sample->slices * sizeof *rows);
    if (!rows)
        return fail_memory();
    for (size_t whole = 0, count;; sampler->misses_left -= MIN(count - whole, sampler->misses_left)) {
        count = 0;
        for (size_t slice = 0; slice < sample->slices; slice++)
            if (slice_is_missing(sample, slice)) {
                rows[count].output_index = (slice + 1) * sample->length - 1;
                TRY(slice_sampler_propose(sampler, &rows[count++].id));
            }
        TRY(follow_links(sample, sampler, rows, count, &whole));
        sample->complete = whole == count;
        /* A listed slice fails only if the window has moved on. */
        if (sample->complete || sampler->valid)
            return RLSHM_OK;
    }
}

rlshm_result draw_linked(sample *sample, const window *window) {
    AUTO(slice_sampler_deinit)
    slice_sampler sampler = slice_sampler_start(sample->table, window, sample->length,
                                                sample->options->cross_episodes, &sample->random);
    if (window->binding->index)
        return draw_spilled(sample, &sampler);
    for (size_t first, end = 0; next_missing(sample, &first, &end);) {
        int64_t *ids = sample->ids + first * sample->length;
        rlshm_result result = slice_sampler_choose(&sampler, end - first, ids);
        if (result != RLSHM_OK) {
            memset(ids, NO_ROW, (end - first) * sample->length * sizeof *ids);
            return result;
        }
        TRY(sample_fetch(sample, window, first, end));
    }
    return RLSHM_OK;
}
