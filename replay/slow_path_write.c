/* The slow-path write: one that has priorities, or goes to a table with limits or shared frames. The whole
 * write is checked and converted first, and then stored in pieces with writer_store_in_binding(). */
#include "replay/fields/variable.h"
#include "replay/limits.h"
#include "replay/priority/priorities.h"
#include "replay/writer.h"

/* A ring of whole frames does not grow, so in a tiny one many writers could push out each other's frames for
 * ever. After this many attempts, the row is stored whatever has become of its frames. */
#define GUARDED_ATTEMPTS 8

static void staging_deinit(staging *staging) {
    free(staging->bytes);
}

/* Sets up the columns to store. They are the given ones, except that a field which shares frames gets room
 * for its frame ids. */
static rlshm_result plan_columns(const table_layout *layout, size_t rows, const column *given, column *stored,
                                 char **frame_ids) {
    memcpy(stored, given, layout->field_count * sizeof *given);
    if (!layout->frames.stacks)
        return RLSHM_OK;
    char *next = *frame_ids =
        malloc(rows * layout->frames.stacks * layout->frames.most_per_row * sizeof(int64_t) + 1);
    if (!next)
        return fail_memory();
    for (size_t f = 0; f < layout->field_count; f++)
        if (layout->fields[f].frames) {
            stored[f] = (column){next, (int64_t)layout->fields[f].stored_bytes};
            next += rows * layout->fields[f].stored_bytes;
        }
    return RLSHM_OK;
}

/* Stores the next `count` rows, or some of them before a failure. */
static rlshm_result store_piece(rlshm_writer *writer, table_binding *binding, pending_write *pending,
                                int64_t count, write_guard *guard, waiter *wait) {
    int64_t later = pending->left - count;
    pending->left = count;
    pending->guard = guard;
    rlshm_result result = writer_store_in_binding(writer, binding, pending, wait);
    pending->guard = NULL;
    pending->left += later;
    return result;
}

/* Stores some of the next `most` rows, each after its frames. If other writers get so far ahead meanwhile
 * that the frames are given up, it stores those again, and then for one row only, which is quicker. */
static rlshm_result store_with_frames(rlshm_writer *writer, table_binding *binding, pending_write *pending,
                                      int64_t most, const column *given, waiter *wait) {
    int64_t count = MIN(most, frames_piece_rows(&binding->layout));
    for (int64_t attempt = 1, left = pending->left;; attempt++, count = 1) {
        write_guard guard;
        TRY(frames_store(writer, binding, pending, count, given, pending->columns, wait, &guard));
        bool is_guarded = binding->layout.frames.is_packed || attempt <= GUARDED_ATTEMPTS;
        rlshm_result result = store_piece(writer, binding, pending, count, is_guarded ? &guard : NULL, wait);
        if (result != RESULT_AGAIN)
            return result;
        if (pending->left < left)
            return RLSHM_OK;
        if (attempt > GUARDED_ATTEMPTS)
            TRY(waiter_pause(wait, 0,
                             "a row of table \"%s\" to be written before other writers replace all its rows",
                             writer->table->resource.name));
    }
}

static rlshm_result store_pieces(rlshm_writer *writer, table_binding *binding, pending_write *pending,
                                 const column *given, waiter *wait) {
    for (int64_t admitted = 0; pending->left > 0;) {
        int64_t left = pending->left;
        if (admitted == 0)
            TRY(limits_admit_write(writer->table, binding, left, wait, &admitted));
        TRY(binding->layout.frames.stacks ? store_with_frames(writer, binding, pending, admitted, given, wait)
                                          : store_piece(writer, binding, pending, admitted, NULL, wait));
        admitted -= left - pending->left;
    }
    return RLSHM_OK;
}

rlshm_result slow_path_write(rlshm_writer *writer, table_binding *binding, pending_write *pending,
                             waiter *wait) {
    const table_layout *layout = &binding->layout;
    const resource *resource = &writer->table->resource;
    size_t rows = (size_t)leading_rows(&pending->lead);
    column given[RLSHM_MAX_FIELDS], stored[RLSHM_MAX_FIELDS];
    AUTO(staging_deinit) staging converted = {0};
    AUTO_FREE float *leaves = NULL;
    AUTO_FREE char *frame_ids = NULL;
    TRY(resource_add_context(resource,
                             columns_for_write(layout, pending->arrays, &pending->lead, &converted, given)));
    if (layout->frames.has_variable_fields)
        TRY(resource_add_context(resource, values_check(layout, given, rows, pending->mask)));
    if (pending->priority)
        TRY(resource_add_context(
            resource, leaves_of(layout, pending->priority,
                                &(rlshm_array){.ndim = pending->lead.ndim, .shape = pending->lead.shape},
                                pending->mask, &leaves)));
    TRY(plan_columns(layout, rows, given, stored, &frame_ids));
    pending->columns = stored;
    pending->leaves = leaves;
    rlshm_result result = store_pieces(writer, binding, pending, given, wait);
    pending->columns = NULL;
    pending->leaves = NULL;
    return result;
}
