#include "replay/picker.h"

#include "shm/error.h"

/* Candidates whose cache misses overlap. */
#define CANDIDATES 16
#define GUESSED_LINKS 32

picker picker_start(const window *window, size_t length, generator *random) {
    return (picker){window, length, random, 64 + window->count / 8, NULL, 0};
}

void picker_deinit(picker *picker) {
    free(picker->valid);
}

/* A link read from a row that is being overwritten may lead anywhere. The slice is then dropped when
 * that row is copied, since a stamp never returns to an earlier value. */
static bool trace(const window *window, uint64_t id, size_t length, int64_t *ids) {
    for (size_t before = length - 1;; before--) {
        if (!window_stores(window, id))
            return false;
        ids[before] = (int64_t)id;
        if (before == 0)
            return true;
        const row_header *row = window_row(window, id);
        if (atomic_load_explicit(&row->step, memory_order_relaxed) < before)
            return false;
        id = atomic_load_explicit(&row->previous_id, memory_order_relaxed);
    }
}

/* A stream's rows are mostly evenly spaced, so the links can be fetched before they are read. */
static void prefetch_links(const window *window, uint64_t id, size_t length) {
    const row_header *row = window_row(window, id);
    uint64_t spacing = id - atomic_load_explicit(&row->previous_id, memory_order_relaxed);
    if (atomic_load_explicit(&row->step, memory_order_relaxed) < length - 1)
        return;
    for (size_t i = 1; i < MIN(length, GUESSED_LINKS) && window_has(window, id -= spacing); i++) {
        __builtin_prefetch(window_row(window, id));
        __builtin_prefetch((char *)window_row(window, id) + CACHE_LINE);
    }
}

static rlshm_result list_valid(picker *picker) {
    const window *window = picker->window;
    will_block();
    /* The longest slice that ends at each row; 0 if the row is not stored. */
    AUTO_FREE uint32_t *reach = malloc(window->count * sizeof *reach);
    picker->valid = malloc(window->count * sizeof *picker->valid);
    if (!reach || !picker->valid)
        return fail_memory();
    for (uint32_t i = 0; i < window->count; i++) {
        const row_header *row = window_row(window, window->first + i);
        reach[i] = row_is_committed(row, window->first + i);
        uint64_t previous = atomic_load_explicit(&row->previous_id, memory_order_relaxed) - window->first;
        if (reach[i] && previous < i && atomic_load_explicit(&row->step, memory_order_relaxed) > 0)
            reach[i] += reach[previous];
        if (reach[i] >= picker->length)
            picker->valid[picker->valid_count++] = i;
    }
    return RLSHM_OK;
}

static rlshm_result choose_from_list(picker *picker, size_t count, int64_t *ids) {
    if (!picker->valid)
        TRY(list_valid(picker));
    for (size_t done = 0; done < count;) {
        if (picker->valid_count == 0)
            return RESULT_AGAIN;
        uint32_t *last = &picker->valid[random_below(picker->random, picker->valid_count)];
        if (trace(picker->window, picker->window->first + *last, picker->length, ids + done * picker->length))
            done++;
        else
            *last = picker->valid[--picker->valid_count]; /* overwritten since */
    }
    return RLSHM_OK;
}

rlshm_result picker_choose(picker *picker, size_t count, int64_t *ids) {
    const window *window = picker->window;
    if (window->count < picker->length)
        return RESULT_AGAIN;
    while (count > 0 && picker->misses_left > 0) {
        uint64_t lasts[CANDIDATES];
        size_t drawn = MIN(count, CANDIDATES);
        for (size_t i = 0; i < drawn; i++) {
            lasts[i] = window->first + random_below(picker->random, window->count);
            __builtin_prefetch(window_row(window, lasts[i]));
        }
        for (size_t i = 0; i < drawn; i++)
            prefetch_links(window, lasts[i], picker->length);
        for (size_t i = 0; i < drawn; i++) {
            if (trace(window, lasts[i], picker->length, ids)) {
                ids += picker->length;
                count--;
            } else if (picker->misses_left > 0) {
                picker->misses_left--;
            }
        }
    }
    return count > 0 ? choose_from_list(picker, count, ids) : RLSHM_OK;
}
