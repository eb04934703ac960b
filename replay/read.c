/* Reading rows by id, and finding the ids at either end of a table. */
#include "base/options.h"
#include "replay/columns.h"
#include "replay/fetch.h"
#include "replay/sample/selection.h"

static rlshm_result fail_missing(const rlshm_table *table, int64_t id) {
    return resource_add_context(&table->resource, fail(RLSHM_E_NOT_FOUND,
                                                       "there is no row %" PRId64 ": it was overwritten, or "
                                                       "never written",
                                                       id));
}

/* Moves the rows that were found to the front, and returns their number. */
static size_t close_gaps(const table_layout *layout, char *const *columns, int64_t *ids, size_t count) {
    size_t kept = 0;
    for (size_t first = 0, end; first < count; first = end + 1) {
        for (end = first; end < count && ids[end] != NO_ROW;)
            end++;
        for (size_t f = 0; end > first && f < layout->field_count; f++) {
            uint64_t bytes = layout->fields[f].bytes;
            if (columns[f])
                memmove(columns[f] + kept * bytes, columns[f] + first * bytes, (end - first) * bytes);
        }
        memmove(ids + kept, ids + first, (end - first) * sizeof *ids);
        kept += end - first;
    }
    return kept;
}

static rlshm_result read_rows(rlshm_table *table, const window *window, const int64_t *ids, size_t count,
                              const rlshm_row_options *options, rlshm_batch *batch) {
    const table_layout *layout = &window->binding->layout;
    AUTO_FREE int64_t *found = malloc(count * sizeof *found);
    if (!found)
        return fail_memory();
    rlshm_array by_field[RLSHM_MAX_FIELDS];
    char *columns[RLSHM_MAX_FIELDS];
    bool whole = true;
    columns_at(layout, selection_spread(options->selection, layout, batch->fields, by_field), 0, columns);
    memcpy(found, ids, count * sizeof *ids);
    TRY(resource_add_context(&table->resource,
                             table_fetch_selected(table, window, found, count, columns, &whole)));
    if (!whole)
        TRY(window_check_live(window));
    for (size_t i = 0; !whole && !options->skips_missing && i < count; i++)
        if (found[i] == NO_ROW)
            return fail_missing(table, ids[i]);
    batch->count = (int64_t)(whole ? count : close_gaps(layout, columns, found, count));
    if (batch->ids)
        memcpy(batch->ids, found, (size_t)batch->count * sizeof *found);
    given_ids_add(&table->given, window->first + window->count, 1);
    return RLSHM_OK;
}

static rlshm_result try_read(rlshm_table *table, const int64_t *ids, int64_t count,
                             const rlshm_row_options *options, rlshm_batch *batch, double timeout_s) {
    rlshm_row_options chosen;
    TRY(OPTIONS_READ(&chosen, options));
    TRY(resource_add_context(&table->resource, selection_check(chosen.selection, table)));
    if (selection_has_future(chosen.selection))
        return resource_add_context(
            &table->resource,
            fail(RLSHM_E_SCHEMA, "future= chooses steps at random, so only samples take it"));
    ENTER_TABLE(table);
    window window;
    batch->count = 0;
    TRY(table_current_window(table, timeout_s, &window));
    if (!window.binding)
        return count <= 0 || chosen.skips_missing ? RLSHM_OK : fail_missing(table, ids[0]);
    const table_layout *outputs = selection_outputs(chosen.selection, &window.binding->layout);
    TRY(resource_add_context(&table->resource,
                             columns_check_output(outputs, batch->fields, &(leading_axes){1, {count}})));
    if (count == 0)
        return RLSHM_OK;
    AUTO(upload_deinit) upload upload = {0};
    waiter wait = waiter_start(timeout_s);
    TRY(resource_add_context(&table->resource,
                             upload_open(batch->fields, outputs->field_count, &wait, &upload)));
    rlshm_batch on_host = {.fields = upload.on_host, .ids = batch->ids};
    TRY(read_rows(table, &window, ids, (size_t)count, &chosen, &on_host));
    batch->count = on_host.count;
    return upload_send(&upload);
}

rlshm_result rlshm_table_read_with(rlshm_table *table, const int64_t *ids, int64_t count,
                                   const rlshm_row_options *options, rlshm_batch *batch, double timeout_s) {
    rlshm_result result = RESULT_STALE;
    while (result == RESULT_STALE)
        result = try_read(table, ids, count, options, batch, timeout_s);
    return result;
}

rlshm_result rlshm_table_read(rlshm_table *table, const int64_t *ids, int64_t count,
                              const rlshm_array *fields, double timeout_s) {
    return rlshm_table_read_with(table, ids, count, NULL, &(rlshm_batch){.fields = fields}, timeout_s);
}

/* Gaps are rare, so the range of ids that is searched starts at `most` and seldom has to double. */
rlshm_result rlshm_table_end_ids(rlshm_table *table, bool newest, int64_t most, int64_t **ids, int64_t *count,
                                 double timeout_s) {
    if (most < 0)
        return resource_add_context(&table->resource,
                                    fail(RLSHM_E_SCHEMA, "cannot list %" PRId64 " rows", most));
    ENTER_TABLE(table);
    for (uint64_t span = (uint64_t)most;;) {
        window whole;
        TRY(table_current_window(table, timeout_s, &whole));
        window part = window_end(&whole, newest, span);
        int64_t found = 0;
        AUTO_FREE int64_t *list = malloc((part.count + 1) * sizeof *list);
        if (!list)
            return fail_memory();
        if (part.count > 0)
            TRY(window_count(table, &part, list, &found));
        if (window_check_live(&whole) == RESULT_STALE)
            continue;
        if (found < most && part.count < whole.count) {
            span *= 2;
            continue;
        }
        *count = MIN(found, most);
        memmove(list, list + (newest ? found - *count : 0), (size_t)*count * sizeof *list);
        given_ids_add(&table->given, whole.first + whole.count, 1);
        *ids = TAKE(list);
        return RLSHM_OK;
    }
}
