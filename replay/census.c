/* Which rows a table has: counting, listing and reading them by id. */
#include "replay/columns.h"
#include "replay/gather.h"
#include "replay/spill_reader.h"

static bool stores(const window *window, uint64_t id) {
    return window->grip->index ? spill_stores(window->grip, id) : window_stores(window, id);
}

/* A shared count could not survive a writer's death between a commit and its addition, so the stamps are
 * counted. A block found to have no gap is not read again, until spilled rows are lost. */
static uint64_t count_block(table_grip *grip, const window *window, uint64_t block) {
    uint64_t first = MAX(block * CENSUS_BLOCK, window->first);
    uint64_t end = MIN((block + 1) * CENSUS_BLOCK, window->first + window->count), stored = 0;
    _Atomic uint64_t *whole = &grip->whole_blocks[block % grip->census_blocks];
    uint64_t mark = block + 1 + (grip->index ? atomic_load(&grip->index->lost_rows) << 32 : 0);
    if (atomic_load_explicit(whole, memory_order_relaxed) == mark)
        return end - first;
    for (uint64_t id = first; id < end; id++)
        stored += stores(window, id);
    if (stored == end - first && end % CENSUS_BLOCK == 0 && first == block * CENSUS_BLOCK)
        atomic_store_explicit(whole, mark, memory_order_relaxed);
    return stored;
}

/* An empty window if the table has no fields yet. */
static rlshm_result look(rlshm_table *table, double timeout_s, table_grip **grip, window *out) {
    waiter wait = waiter_start(timeout_s);
    TRY(table_acquire(table, UNDEFINED_PEEK, &wait, grip));
    *out = *grip ? window_now(*grip) : (window){0};
    return RLSHM_OK;
}

rlshm_result rlshm_table_size(rlshm_table *table, int64_t *size, double timeout_s) {
    table_grip *grip;
    window window;
    TRY(look(table, timeout_s, &grip, &window));
    *size = 0;
    for (uint64_t block = window.first / CENSUS_BLOCK; block * CENSUS_BLOCK < window.first + window.count;
         block++)
        *size += (int64_t)count_block(grip, &window, block);
    return RLSHM_OK;
}

rlshm_result rlshm_table_ids(rlshm_table *table, int64_t **ids, int64_t *count, double timeout_s) {
    table_grip *grip;
    window window;
    TRY(look(table, timeout_s, &grip, &window));
    int64_t *list = malloc((window.count + 1) * sizeof *list);
    if (!list)
        return fail_memory();
    if (window.count > 16 * CENSUS_BLOCK)
        will_block();
    *count = 0;
    for (uint64_t id = window.first; id < window.first + window.count; id++)
        if (stores(&window, id))
            list[(*count)++] = (int64_t)id;
    *ids = list;
    return RLSHM_OK;
}

static rlshm_result fail_missing(const rlshm_table *table, int64_t id) {
    return thing_blame(&table->thing, fail(RLSHM_E_NOT_FOUND,
                                           "there is no row %" PRId64 ": it was overwritten, or "
                                           "never written",
                                           id));
}

static rlshm_result read_spilled(rlshm_table *table, const window *window, const int64_t *ids, size_t count,
                                 const rlshm_array *outputs) {
    AUTO_FREE wanted_row *rows = malloc(count * sizeof *rows);
    if (!rows)
        return fail_memory();
    for (size_t i = 0; i < count; i++)
        rows[i] = (wanted_row){.id = (uint64_t)ids[i], .place = i};
    TRY(thing_blame(&table->thing, spill_fetch(table, window, rows, count, outputs)));
    for (size_t i = 0; i < count; i++)
        if (!rows[i].stored)
            return fail_missing(table, ids[i]);
    return RLSHM_OK;
}

static rlshm_result read_resident(rlshm_table *table, const window *window, const int64_t *ids, size_t count,
                                  const rlshm_array *outputs) {
    AUTO_FREE int64_t *found = malloc(count * sizeof *found);
    if (!found)
        return fail_memory();
    for (size_t i = 0; i < count; i++) {
        found[i] = ids[i];
        if (!window_has(window, (uint64_t)found[i]))
            return fail_missing(table, found[i]);
    }
    if (gather(window, found, 0, count, outputs) > 0)
        for (size_t i = 0; i < count; i++)
            if (found[i] == NO_ROW)
                return fail_missing(table, ids[i]);
    return RLSHM_OK;
}

rlshm_result rlshm_table_read(rlshm_table *table, const int64_t *ids, int64_t count,
                              const rlshm_array *fields, double timeout_s) {
    table_grip *grip;
    window window;
    TRY(look(table, timeout_s, &grip, &window));
    if (grip)
        TRY(thing_blame(&table->thing, columns_check_output(&grip->layout, fields, &(leading){1, {count}})));
    if (count <= 0)
        return RLSHM_OK;
    if (!grip)
        return fail_missing(table, ids[0]);
    AUTO(parcel_deinit) parcel parcel = {0};
    TRY(parcel_open(&table->courier, fields, grip->layout.field_count, &parcel));
    TRY((grip->index ? read_spilled : read_resident)(table, &window, ids, (size_t)count, parcel.on_host));
    return parcel_send(&parcel);
}
