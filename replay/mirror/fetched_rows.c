/* Rows that a GPU cannot copy from the table's memory, because they are compressed or on disk. The host reads
 * them as any reader does, and lays them out as the mirror has them. */
#include "replay/mirror/mirror.h"

/* Sets each id to NO_ROW unless its row is stored. */
static rlshm_result read_headers(rlshm_table *table, const window *window, int64_t *ids, size_t count,
                                 row_header *out) {
    AUTO_FREE wanted_row *found = calloc(count, sizeof *found);
    if (!found)
        return fail_memory();
    for (size_t i = 0; i < count; i++)
        found[i].id = (uint64_t)ids[i];
    TRY(table_read_headers(table, window, found, count));
    for (size_t i = 0; i < count; i++) {
        const wanted_row *row = &found[i];
        row_state state = ROW_COMMITTED;
        if (!row->stored) {
            state = binding_may_yet_store(window->binding, row->id) ? ROW_CLAIMED : ROW_VOID;
            ids[i] = NO_ROW;
        }
        out[i] = (row_header){.stamp = stamp_of(row->id, state),
                              .previous_id = row->previous_id,
                              .step = row->step,
                              .end_mark = row->ends ? end_mark_of(row->id) : 0};
    }
    return RLSHM_OK;
}

static rlshm_result read_fields(const rlshm_mirror *mirror, const window *window, int64_t *ids, size_t count,
                                char *rows) {
    const table_layout *layout = &window->binding->layout;
    const mirror_ring *ring = &mirror->rows;
    /* The fields lie in columns as they do in a row, so each column is aligned as its field is. */
    AUTO_FREE char *by_field = malloc(count * ring->device.stride + 1);
    char *columns[RLSHM_MAX_FIELDS];
    if (!by_field)
        return fail_memory();
    for (size_t f = 0; f < layout->field_count; f++)
        columns[f] = ring->offsets[f] == NOT_MIRRORED ? NULL : by_field + count * ring->offsets[f];
    TRY(table_fetch_selected(mirror->table, window, ids, count, columns, &(bool){true}));
    for (size_t i = 0; i < count; i++, rows += ring->device.stride)
        for (size_t f = 0; ids[i] != NO_ROW && f < layout->field_count; f++)
            if (columns[f])
                memcpy(rows + ring->offsets[f], columns[f] + i * layout->fields[f].bytes,
                       layout->fields[f].bytes);
    return RLSHM_OK;
}

rlshm_result mirror_fetch_rows(const rlshm_mirror *mirror, const window *range, uint64_t first, size_t count,
                               row_header *headers, char *rows, waiter *wait) {
    AUTO_FREE int64_t *ids = malloc(count * sizeof *ids);
    if (!ids)
        return fail_memory();
    window with_frames = *range;
    /* The blocks move to a larger ring now and then, and the old one lacks the newest. */
    do {
        if (range->binding->layout.frames.stacks)
            TRY(window_add_frames(mirror->table, wait, &with_frames));
        for (size_t i = 0; i < count; i++)
            ids[i] = (int64_t)(first + i);
        fault_point("mirror.fetching");
        TRY(read_headers(mirror->table, &with_frames, ids, count, headers));
        TRY(read_fields(mirror, &with_frames, ids, count, rows));
        if (!binding_is_live(&range->binding->binding))
            return RESULT_STALE;
    } while (with_frames.frames && !binding_is_live(&with_frames.frames->binding));
    for (size_t i = 0; i < count; i++)
        if (ids[i] == NO_ROW && row_is_committed(&headers[i], first + i))
            headers[i].stamp = stamp_of(first + i, ROW_VOID);
    return RLSHM_OK;
}
