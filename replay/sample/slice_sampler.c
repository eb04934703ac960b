#include "replay/sample/slice_sampler.h"

#include "replay/fetch.h"

/* Candidates are drawn this many at a time, so that their cache misses overlap. */
#define CANDIDATES 16
#define GUESSED_LINKS 32
#define LISTED_AT_ONCE 8192

slice_sampler slice_sampler_start(rlshm_table *table, const window *window, size_t length,
                                  bool crosses_episodes, rng *random) {
    return (slice_sampler){.table = table,
                           .window = window,
                           .length = length,
                           .crosses_episodes = crosses_episodes,
                           .random = random,
                           .misses_left = 64 + window->count / (window->binding->index ? 64 : 8),
                           .valid = NULL,
                           .valid_count = 0};
}

void slice_sampler_deinit(slice_sampler *sampler) {
    free(sampler->valid);
}

/* Follows the links back from a last row. A link read from a row that is being overwritten may lead anywhere.
 * The slice is then dropped when that row is copied, since a stamp never returns to an earlier value. */
static bool trace(const slice_sampler *sampler, uint64_t id, int64_t *ids) {
    const window *window = sampler->window;
    bool crosses_episodes = sampler->crosses_episodes;
    uint64_t spacing = 1;
    for (size_t before = sampler->length - 1;; before--, id -= spacing) {
        const row_header *row = window_has(window, id) ? window_row(window, id) : NULL;
        if (!row || !row_is_committed(row, id))
            return false;
        ids[before] = (int64_t)id;
        if (before == 0)
            return true;
        uint64_t previous_id = atomic_load_explicit(&row->previous_id, memory_order_relaxed);
        uint32_t step = atomic_load_explicit(&row->step, memory_order_relaxed);
        if (!link_leads_back(id, previous_id, step, before, crosses_episodes))
            return false;
        /* With a branch here, the processor goes on to the next row before this one's link has arrived. The
         * empty statement keeps the compiler from removing that branch. */
        if (UNLIKELY(id - previous_id != spacing)) {
            spacing = id - previous_id;
            __asm__ volatile("" : "+r"(spacing));
        }
    }
}

/* A stream's rows are mostly evenly spaced, so the links can be fetched before they are read. */
static void prefetch_links(const slice_sampler *sampler, uint64_t id) {
    const window *window = sampler->window;
    size_t length = sampler->length;
    const row_header *row = window_row(window, id);
    uint64_t spacing = id - atomic_load_explicit(&row->previous_id, memory_order_relaxed);
    if (!sampler->crosses_episodes && atomic_load_explicit(&row->step, memory_order_relaxed) < length - 1)
        return;
    for (size_t i = 1; i < MIN(length, GUESSED_LINKS) && window_has(window, id -= spacing); i++) {
        __builtin_prefetch(window_row(window, id));
        __builtin_prefetch((char *)window_row(window, id) + CACHE_LINE);
    }
}

static rlshm_result read_links(const slice_sampler *sampler, uint64_t first, size_t count, wanted_row *rows) {
    for (size_t i = 0; i < count; i++)
        rows[i] = (wanted_row){.id = first + i};
    return resource_add_context(&sampler->table->resource,
                                table_read_headers(sampler->table, sampler->window, rows, count));
}

static rlshm_result list_valid(slice_sampler *sampler) {
    const window *window = sampler->window;
    will_block();
    /* The longest slice that ends at each row; 0 if the row is not stored. */
    AUTO_FREE uint32_t *reach = malloc(window->count * sizeof *reach);
    AUTO_FREE wanted_row *rows = malloc(LISTED_AT_ONCE * sizeof *rows);
    sampler->valid = malloc(window->count * sizeof *sampler->valid);
    if (!reach || !rows || !sampler->valid)
        return fail_memory();
    for (uint32_t i = 0; i < window->count; i++) {
        if (i % LISTED_AT_ONCE == 0)
            TRY(read_links(sampler, window->first + i, MIN(LISTED_AT_ONCE, window->count - i), rows));
        const wanted_row *row = &rows[i % LISTED_AT_ONCE];
        uint64_t previous = row->previous_id - window->first;
        bool is_linked = row->stored && previous < i &&
                         link_leads_back(row->id, row->previous_id, row->step, 1, sampler->crosses_episodes);
        reach[i] = row->stored + (is_linked ? reach[previous] : 0);
        if (reach[i] >= sampler->length)
            sampler->valid[sampler->valid_count++] = i;
    }
    return RLSHM_OK;
}

rlshm_result slice_sampler_propose(slice_sampler *sampler, uint64_t *last_id) {
    const window *window = sampler->window;
    if (window->count >= sampler->length && sampler->misses_left > 0) {
        *last_id = window->first + random_below(sampler->random, window->count);
        return RLSHM_OK;
    }
    if (window->count >= sampler->length && !sampler->valid)
        TRY(list_valid(sampler));
    if (sampler->valid_count == 0)
        return RESULT_AGAIN;
    *last_id = window->first + sampler->valid[random_below(sampler->random, sampler->valid_count)];
    return RLSHM_OK;
}

static rlshm_result choose_from_list(slice_sampler *sampler, size_t count, int64_t *ids) {
    if (!sampler->valid)
        TRY(list_valid(sampler));
    for (size_t done = 0; done < count;) {
        if (sampler->valid_count == 0)
            return RESULT_AGAIN;
        uint32_t *last = &sampler->valid[random_below(sampler->random, sampler->valid_count)];
        if (trace(sampler, sampler->window->first + *last, ids + done * sampler->length))
            done++;
        else
            *last = sampler->valid[--sampler->valid_count]; /* overwritten since */
    }
    return RLSHM_OK;
}

rlshm_result slice_sampler_choose(slice_sampler *sampler, size_t count, int64_t *ids) {
    const window *window = sampler->window;
    if (window->count < sampler->length)
        return RESULT_AGAIN;
    while (count > 0 && sampler->misses_left > 0) {
        uint64_t lasts[CANDIDATES];
        size_t drawn = MIN(count, CANDIDATES);
        for (size_t i = 0; i < drawn; i++) {
            lasts[i] = window->first + random_below(sampler->random, window->count);
            __builtin_prefetch(window_row(window, lasts[i]));
        }
        for (size_t i = 0; i < drawn; i++)
            prefetch_links(sampler, lasts[i]);
        for (size_t i = 0; i < drawn; i++) {
            if (trace(sampler, lasts[i], ids)) {
                ids += sampler->length;
                count--;
            } else if (sampler->misses_left > 0) {
                sampler->misses_left--;
            }
        }
    }
    return count > 0 ? choose_from_list(sampler, count, ids) : RLSHM_OK;
}
