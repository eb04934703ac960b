/* Which rows a table has: counting and listing them. */
#include "replay/fetch.h"
#include "replay/sample/episode_index.h"
#include "tensor/copy.h"

/* What was found in a block of ids. */
typedef struct {
    uint64_t rows, stored; /* `rows` includes the rows whose frames are gone, and `stored` does not */
    uint64_t least_frame, most_frame;
} block_count;

static void count_plain(const window *window, uint64_t first, uint64_t end, int64_t *ids, block_count *out) {
    for (uint64_t id = first; id < end; id++) {
        bool stored = window->binding->index ? spill_stores(window->binding, id) : window_stores(window, id);
        if (ids)
            ids[out->stored] = (int64_t)id;
        out->stored += stored;
    }
    out->rows = out->stored;
}

static rlshm_result count_shared(rlshm_table *table, const window *window, uint64_t first, uint64_t end,
                                 int64_t *ids, block_count *out) {
    wanted_row rows[ROW_COUNT_BLOCK];
    for (uint64_t id = first; id < end; id++)
        rows[id - first] = (wanted_row){.id = id};
    TRY(table_read_headers(table, window, rows, end - first));
    out->least_frame = UINT64_MAX;
    for (const wanted_row *row = rows; row < rows + (end - first); row++) {
        if (ids)
            ids[out->stored] = (int64_t)row->id;
        out->rows += row->stored;
        out->stored += row_is_readable(window, row);
        out->least_frame = MIN(out->least_frame, row->oldest_frame);
        out->most_frame = MAX(out->most_frame, row->oldest_frame);
    }
    return RLSHM_OK;
}

/* A shared counter would go wrong if a writer died between a commit and the increment, so the stamps are
 * counted instead. A block with no gap is cached, and is not read again until spilled rows are lost or its
 * frames start to go. */
static rlshm_result count_block(rlshm_table *table, const window *window, uint64_t block, int64_t *ids,
                                block_count *out) {
    table_binding *binding = (table_binding *)window->binding;
    uint64_t first = MAX(block * ROW_COUNT_BLOCK, window->first);
    uint64_t end = MIN((block + 1) * ROW_COUNT_BLOCK, window->first + window->count);
    full_block *known = &binding->full_blocks[block % binding->row_count_blocks];
    uint64_t mark = block + 1 + (binding->index ? atomic_load(&binding->index->lost_rows) << 32 : 0);
    if (known->mark == mark &&
        (known->least_frame >= window->first_frame || known->most_frame < window->first_frame)) {
        out->stored = known->least_frame >= window->first_frame ? end - first : 0;
        for (uint64_t i = 0; ids && i < out->stored; i++)
            ids[i] = (int64_t)(first + i);
        return RLSHM_OK;
    }
    if (window->frames)
        TRY(count_shared(table, window, first, end, ids, out));
    else
        count_plain(window, first, end, ids, out);
    if (out->rows == ROW_COUNT_BLOCK) {
        known->least_frame = out->least_frame;
        known->most_frame = out->most_frame;
        known->mark = mark;
    }
    return RLSHM_OK;
}

rlshm_result window_count(rlshm_table *table, const window *window, int64_t *ids, int64_t *count) {
    bool bypasses_cache = ids && window->count * sizeof *ids >= NONTEMPORAL_COPY_BYTES;
    *count = 0;
    fault_point("table.counting");
    if (ids && window->count > 16 * ROW_COUNT_BLOCK)
        will_block();
    for (uint64_t block = window->first / ROW_COUNT_BLOCK;
         block * ROW_COUNT_BLOCK < window->first + window->count; block++) {
        block_count found = {0};
        int64_t staged[ROW_COUNT_BLOCK], *place = ids ? ids + *count : NULL;
        TRY(resource_add_context(&table->resource,
                                 count_block(table, window, block, bypasses_cache ? staged : place, &found)));
        if (bypasses_cache)
            copy_nontemporal(place, staged, found.stored * sizeof *ids);
        *count += (int64_t)found.stored;
    }
    return RLSHM_OK;
}

/* A plain table's rows leave only as the window moves on. So ids that were all stored are not read again, and
 * the cost does not grow with the table. */
rlshm_result window_size(rlshm_table *table, const window *whole, int64_t *size) {
    table_binding *binding = (table_binding *)whole->binding;
    if (!binding || binding->index || whole->frames)
        return window_count(table, whole, NULL, size);
    uint64_t end = whole->first + whole->count, known = binding->gapless_end;
    window rest = window_end(whole, true, end - MIN(known, end));
    TRY(window_count(table, &rest, NULL, size));
    if ((uint64_t)*size == rest.count)
        atomic_store_explicit(&binding->gapless_end, end, memory_order_relaxed);
    *size += (int64_t)(rest.first - whole->first);
    return RLSHM_OK;
}

rlshm_result rlshm_table_size(rlshm_table *table, int64_t *size, double timeout_s) {
    ENTER_TABLE(table);
    window window;
    do {
        TRY(table_current_window(table, timeout_s, &window));
        TRY(window_size(table, &window, size));
    } while (window_check_live(&window) == RESULT_STALE);
    return RLSHM_OK;
}

rlshm_result rlshm_table_written(rlshm_table *table, int64_t *written, double timeout_s) {
    ENTER_TABLE(table);
    window window;
    TRY(table_current_window(table, timeout_s, &window));
    *written = (int64_t)(window.first + window.count);
    return RLSHM_OK;
}

static rlshm_result list_ids(rlshm_table *table, int64_t *ids, int64_t room, int64_t *count,
                             double timeout_s) {
    ENTER_TABLE(table);
    window window;
    TRY(table_current_window(table, timeout_s, &window));
    if (!ids) {
        *count = (int64_t)window.count;
        return RLSHM_OK;
    }
    window.count = MIN(window.count, (uint64_t)MAX(room, 0));
    TRY(window_count(table, &window, ids, count));
    TRY(window_check_live(&window));
    given_ids_add(&table->given, window.first + window.count, 1);
    return RLSHM_OK;
}

rlshm_result rlshm_table_ids_into(rlshm_table *table, int64_t *ids, int64_t *count, double timeout_s) {
    rlshm_result result = RESULT_STALE;
    for (int64_t room = ids ? *count : 0; result == RESULT_STALE;)
        result = list_ids(table, ids, room, count, timeout_s);
    return result;
}

rlshm_result rlshm_table_ids(rlshm_table *table, int64_t **ids, int64_t *count, double timeout_s) {
    waiter wait = waiter_start(timeout_s);
    TRY(rlshm_table_ids_into(table, NULL, count, timeout_s));
    AUTO_FREE int64_t *list = malloc(((size_t)*count + 1) * sizeof *list);
    if (!list)
        return fail_memory();
    TRY(rlshm_table_ids_into(table, list, count, waiter_left_s(&wait)));
    *ids = TAKE(list);
    return RLSHM_OK;
}

static rlshm_result list_episodes(rlshm_table *table, int64_t **ids, int64_t **episodes, int64_t *count,
                                  double timeout_s) {
    ENTER_TABLE(table);
    window window;
    TRY(table_current_window(table, timeout_s, &window));
    AUTO_FREE int64_t *rows = malloc((window.count + 1) * sizeof *rows),
                      *firsts = malloc((window.count + 1) * sizeof *rows);
    AUTO(episode_index_leave) lock *held = NULL;
    waiter wait = waiter_start(timeout_s);
    if (!rows || !firsts)
        return fail_memory();
    if (window.binding)
        TRY(episode_index_enter(table, &window, &wait, &held));
    *count = 0;
    for (uint64_t id = window.first; window.binding && id < window.first + window.count; id++) {
        const episode_position *found = episode_index_find(table->episode_index, id);
        episode *own = found ? found->episode : NULL;
        if (own)
            episode_update(table->episode_index, &window, own);
        if (own && found->position - own->begin < own->end - own->begin) {
            bool is_unordered =
                episode_id(own, own->begin) < atomic_load(&window.binding->shared->unordered_end);
            firsts[*count] = (int64_t)(is_unordered ? id : episode_id(own, own->begin));
            rows[(*count)++] = (int64_t)id;
        }
    }
    TRY(window_check_live(&window));
    fault_point("table.listed");
    *ids = TAKE(rows);
    *episodes = TAKE(firsts);
    return RLSHM_OK;
}

rlshm_result rlshm_table_episodes(rlshm_table *table, int64_t **ids, int64_t **episodes, int64_t *count,
                                  double timeout_s) {
    rlshm_result result = RESULT_STALE;
    while (result == RESULT_STALE)
        result = list_episodes(table, ids, episodes, count, timeout_s);
    return result;
}
