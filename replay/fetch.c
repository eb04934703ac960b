#include "replay/fetch.h"

#include "replay/fields/packed.h"
#include "tensor/copy.h"

#define HEADERS_AHEAD 16

rlshm_result table_read_headers(rlshm_table *table, const window *window, wanted_row *rows, size_t count) {
    if (window->binding->index)
        return spill_fetch(table, window, rows, count, NULL);
    for (wanted_row *wanted = rows; wanted < rows + count; wanted++) {
        if (wanted + HEADERS_AHEAD < rows + count && window_has(window, wanted[HEADERS_AHEAD].id))
            __builtin_prefetch(window_row(window, wanted[HEADERS_AHEAD].id));
        wanted->stored = false;
        if (!window_has(window, wanted->id))
            continue;
        read_link(&window->binding->layout, window_row(window, wanted->id), wanted);
        atomic_thread_fence(memory_order_acquire); /* as in gather_block() */
        wanted->stored &= window_stores(window, wanted->id);
    }
    return RLSHM_OK;
}

rlshm_result table_drop_missing(rlshm_table *table, const window *window, int64_t *ids, size_t count,
                                row_filter *keeps, const void *context, bool *whole) {
    for (size_t at = 0; at < count; at += HEADERS_AT_ONCE) {
        wanted_row rows[HEADERS_AT_ONCE];
        size_t piece = MIN(count - at, HEADERS_AT_ONCE);
        for (size_t i = 0; i < piece; i++)
            rows[i] = (wanted_row){.id = (uint64_t)ids[at + i]};
        TRY(table_read_headers(table, window, rows, piece));
        for (size_t i = 0; i < piece; i++)
            if (!row_is_readable(window, &rows[i]) || (keeps && !keeps(context, &rows[i]))) {
                ids[at + i] = NO_ROW;
                *whole = false;
            }
    }
    return RLSHM_OK;
}

static rlshm_result fetch_spilled(rlshm_table *table, const window *window, int64_t *ids, size_t count,
                                  char *const *columns, bool *whole) {
    AUTO_FREE wanted_row *rows = malloc(count * sizeof *rows);
    if (!rows)
        return fail_memory();
    for (size_t i = 0; i < count; i++)
        rows[i] = (wanted_row){.id = (uint64_t)ids[i], .output_index = i};
    TRY(spill_fetch(table, window, rows, count, columns));
    for (size_t i = 0; i < count; i++) {
        ids[i] = rows[i].stored ? ids[i] : NO_ROW;
        *whole &= rows[i].stored;
    }
    return RLSHM_OK;
}

/* Without a branch, so that it is vectorised. The top bit of a difference shows an id that is outside. */
static bool window_has_all(const window *window, const int64_t *ids, size_t count) {
    uint64_t first = window->first, last = first + window->count - 1, outside = 0;
    for (size_t i = 0; i < count; i++)
        outside |= ((uint64_t)ids[i] - first) | (last - (uint64_t)ids[i]);
    return outside >> 63 == 0;
}

/* Copies the fields as they are stored, so a field that shares frames gives frame ids. */
static rlshm_result fetch_stored(rlshm_table *table, const window *window, int64_t *ids, size_t count,
                                 char *const *columns, bool *whole) {
    const table_layout *layout = &window->binding->layout;
    if (window->binding->index)
        return fetch_spilled(table, window, ids, count, columns, whole);
    if (LIKELY(window_has_all(window, ids, count))) {
        *whole &= gather(window, ids, count, columns) == 0;
        return RLSHM_OK;
    }
    for (size_t first = 0, end; first < count; first = end + 1) {
        for (end = first; end < count && window_has(window, (uint64_t)ids[end]);)
            end++;
        char *shifted[RLSHM_MAX_FIELDS];
        for (size_t f = 0; end > first && f < layout->field_count; f++)
            shifted[f] = columns[f] ? columns[f] + first * gathered_bytes(&layout->fields[f]) : NULL;
        *whole &= (end == first || gather(window, ids + first, end - first, shifted) == 0) && end == count;
        if (end < count)
            ids[end] = NO_ROW;
    }
    return RLSHM_OK;
}

/* Transposes each row from [frames, outer, inner], as it was fetched, to the caller's [outer, frames,
 * inner]. */
static rlshm_result restack(const field *field, char *column, size_t count) {
    AUTO_FREE char *by_frame = malloc(field->bytes);
    if (!by_frame)
        return fail_memory();
    for (char *stack = column; stack < column + count * field->bytes; stack += field->bytes)
        copy_transposed(stack, memcpy(by_frame, stack, field->bytes), field->frames, field->outer,
                        field->bytes / field->frames / field->outer);
    return RLSHM_OK;
}

/* Fetches one field's frames. Its frame ids are rows of the frames table, already in the output's order. */
static rlshm_result fetch_frames(rlshm_table *table, const window *rows, const field *field,
                                 int64_t *frame_ids, int64_t *ids, size_t count, char *column, bool *whole) {
    window frames = window_now(rows->frames);
    char *columns[RLSHM_MAX_FIELDS];
    bool all = true;
    for (size_t i = 0; i < rows->frames->layout.field_count; i++)
        columns[i] = i == field->stack ? column : NULL;
    for (size_t i = 0; !*whole && i < count; i++)
        if (ids[i] == NO_ROW)
            memset(frame_ids + i * field->frames, NO_ROW, field->stored_bytes);
    TRY(fetch_stored(table->frames, &frames, frame_ids, count * field->frames, columns, &all));
    for (size_t i = 0; !all && i < count * field->frames; i++)
        if (frame_ids[i] == NO_ROW)
            ids[i / field->frames] = NO_ROW;
    *whole &= all;
    return RLSHM_OK;
}

static rlshm_result fetch_shared(rlshm_table *table, const window *window, int64_t *ids, size_t count,
                                 char *const *columns, bool *whole) {
    const table_layout *layout = &window->binding->layout;
    AUTO_FREE void *frame_ids =
        malloc(count * layout->frames.stacks * layout->frames.most_per_row * sizeof(int64_t));
    if (!frame_ids)
        return fail_memory();
    char *stored[RLSHM_MAX_FIELDS], *next = frame_ids;
    for (size_t f = 0; f < layout->field_count; f++) {
        stored[f] = columns[f] && layout->fields[f].frames ? next : columns[f];
        next += layout->fields[f].frames ? count * layout->fields[f].stored_bytes : 0;
    }
    TRY(fetch_stored(table, window, ids, count, stored, whole));
    if (layout->frames.is_packed)
        TRY(packed_fetch(table, window, stored, ids, count, columns, whole));
    for (size_t f = 0; f < layout->field_count; f++) {
        const field *field = &layout->fields[f];
        if (columns[f] && field->frames && !layout->frames.is_packed)
            TRY(fetch_frames(table, window, field, (int64_t *)stored[f], ids, count, columns[f], whole));
        if (columns[f] && field->frames && field->outer > 1)
            TRY(restack(field, columns[f], count));
    }
    if (!segment_is_live(window->binding->shared)) { /* after clear(), the frames are a new table's */
        memset(ids, NO_ROW, count * sizeof *ids);
        *whole = false;
    }
    return RLSHM_OK;
}

rlshm_result table_fetch(rlshm_table *table, const window *window, int64_t *ids, size_t count,
                         char *const *columns, bool *whole) {
    return count == 0
               ? RLSHM_OK
               : (window->frames ? fetch_shared : fetch_stored)(table, window, ids, count, columns, whole);
}
