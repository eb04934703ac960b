/* Writing rows that are on a GPU, at once or deferred.
 *
 * The rows are downloaded (gpu/download.h), and the ordinary writer stores them. It cannot run from the
 * stream, since a CUDA host function may neither wait nor report an error. So a deferred write stays with its
 * writer until the next call, and reserves no ids until then. */
#include "base/options.h"
#include "gpu/transfer.h"
#include "replay/priority/priorities.h"
#include "replay/writer.h"

typedef struct deferred_write {
    pending_write pending; /* as it was before any row was stored */
    download download;
    uint32_t made_in;    /* the process generation: a forked child leaves the rows to its parent */
    bool borrows_values; /* its variable fields point to the caller's memory, so it cannot wait */
    uint8_t *unstored;   /* the mask of a write that has been stored in part, or NULL */
    struct deferred_write *next;
} deferred_write;

/* Starts the download of the fields, and after them the priority and the mask, and points the write at it. */
static rlshm_result start_fetch(pending_write *pending, size_t field_count, const rlshm_array *mask,
                                bool defers, waiter *wait, download *download) {
    rlshm_array arrays[RLSHM_MAX_FIELDS + 2];
    size_t count = field_count;
    memcpy(arrays, pending->arrays, field_count * sizeof *arrays);
    if (pending->priority)
        arrays[count++] = *pending->priority;
    if (mask)
        arrays[count++] = *mask;
    TRY(download_start(arrays, count, defers, wait, download));
    pending->arrays = download->arrays;
    if (pending->priority)
        pending->priority = &download->arrays[field_count];
    if (mask)
        pending->mask = download->arrays[count - 1].data;
    return RLSHM_OK;
}

rlshm_result write_fetch(pending_write *pending, size_t field_count, waiter *wait, download *download) {
    TRY(start_fetch(pending, field_count, NULL, false, wait, download));
    return download_await(download, wait);
}

static void deferred_free(deferred_write *write) {
    if (!write)
        return;
    download_deinit(&write->download);
    free(write->unstored);
    free(write);
}

static void deferred_free_at(deferred_write **write) {
    deferred_free(*write);
}

static deferred_write *take_oldest(rlshm_writer *writer) {
    lock_acquire(&writer->lock);
    deferred_write *oldest = writer->deferred;
    if (oldest)
        writer->deferred = TAKE(oldest->next);
    lock_release(&writer->lock);
    return oldest;
}

/* The list has more than one write only if threads share the writer. */
static void keep(rlshm_writer *writer, deferred_write *write, bool is_oldest) {
    lock_acquire(&writer->lock);
    deferred_write *last = writer->deferred;
    while (last && last->next)
        last = last->next;
    if (is_oldest || !last) {
        write->next = writer->deferred;
        writer->deferred = write;
    } else {
        last->next = write;
    }
    lock_release(&writer->lock);
}

void writer_drop_deferred(rlshm_writer *writer) {
    while (writer->deferred)
        deferred_free(take_oldest(writer));
}

/* After a failure, the write remembers which rows are still to store. */
static rlshm_result commit(rlshm_writer *writer, deferred_write *write, waiter *wait) {
    pending_write pending = write->pending;
    size_t rows = (size_t)leading_rows(&pending.lead);
    AUTO_FREE int64_t *ids = malloc(rows * sizeof *ids + 1);
    AUTO_FREE uint8_t *unstored = malloc(rows + 1);
    if (!ids || !unstored)
        return fail_memory();
    TRY(resource_add_context(&writer->table->resource, download_await(&write->download, wait)));
    pending.ids = ids;
    rlshm_result result = write_from_caller(writer, &pending, waiter_left_s(wait));
    if (result != RLSHM_OK && pending.stored > 0) {
        for (size_t i = 0; i < rows; i++)
            unstored[i] = ids[i] < 0 && (!pending.mask || pending.mask[i]);
        free(write->unstored);
        write->pending.mask = write->unstored = TAKE(unstored);
    }
    return result;
}

static bool may_pass(rlshm_result failure) {
    return failure == RLSHM_E_TIMEOUT || failure == RLSHM_E_INTERRUPTED || failure == RLSHM_E_GONE ||
           failure == RLSHM_E_NO_SPACE;
}

rlshm_result rlshm_writer_flush(rlshm_writer *writer, double timeout_s) {
    for (waiter wait = waiter_start(timeout_s); writer->deferred;) {
        AUTO(deferred_free_at) deferred_write *write = take_oldest(writer);
        rlshm_result result =
            write && write->made_in == process_generation ? commit(writer, write, &wait) : RLSHM_OK;
        if (may_pass(result)) {
            keep(writer, TAKE(write), true);
            return fail_within(result, "the rows of an earlier write with wait=False are not yet stored");
        }
        if (result != RLSHM_OK)
            return fail_within(result, "an earlier write with wait=False failed");
    }
    return RLSHM_OK;
}

static rlshm_result check_mask(const rlshm_array *mask, const rlshm_array *rows) {
    TRY(array_check(mask));
    if (mask->dtype != RLSHM_BOOL)
        return fail(RLSHM_E_SCHEMA, "mask= must be of type bool, not %s", rlshm_dtype_name(mask->dtype));
    if (!array_has_shape(mask, 0, rows) || (!mask->device && !array_is_dense(mask)))
        return fail(RLSHM_E_SCHEMA,
                    "mask= must have the leading axes of the rows, and on the host be dense: %s",
                    ARRAY_TEXT(rows));
    return RLSHM_OK;
}

static rlshm_result check_write(const table_layout *layout, const pending_write *pending,
                                const rlshm_array *mask) {
    rlshm_array rows = {.dtype = RLSHM_BOOL, .ndim = pending->lead.ndim, .shape = pending->lead.shape};
    TRY(columns_check_input(layout, pending->arrays, &pending->lead));
    if (pending->priority)
        TRY(priorities_check(layout, pending->priority, &rows));
    return mask ? check_mask(mask, &rows) : RLSHM_OK;
}

/* Checks the write, and starts its download if any of its arrays is on a GPU. */
static rlshm_result prepare(rlshm_writer *writer, const rlshm_write_options *options, waiter *wait,
                            deferred_write *write) {
    rlshm_table *table = writer->table;
    pending_write *pending = &write->pending;
    const rlshm_array *mask = options->mask;
    table_binding *binding;
    ENTER_TABLE(table);
    TRY(job_require_writable(table->resource.job));
    TRY(table_acquire(table, UNDEFINED_WRITE, wait, &binding));
    size_t fields = binding->layout.field_count;
    TRY(resource_add_context(&table->resource, check_write(&binding->layout, pending, mask)));
    write->borrows_values = binding->layout.frames.has_variable_fields;
    pending->mask = mask ? mask->data : NULL;
    if (!any_on_gpu(pending->arrays, fields) && !(mask && mask->device) &&
        !(pending->priority && pending->priority->device))
        return RLSHM_OK;
    return resource_add_context(&table->resource,
                                start_fetch(pending, fields, mask, options->defers, wait, &write->download));
}

rlshm_result rlshm_writer_write(rlshm_writer *writer, const rlshm_array *fields,
                                const rlshm_write_options *options, int64_t *ids, double timeout_s) {
    rlshm_write_options chosen;
    TRY(OPTIONS_READ(&chosen, options));
    AUTO(deferred_free_at) deferred_write *write = malloc(sizeof *write);
    if (!write)
        return fail_memory();
    *write = (deferred_write){.pending = pending_write_of(writer, fields, chosen.has_time, chosen.steps),
                              .made_in = process_generation};
    write->pending.priority = chosen.priority;
    TRY(leading_check(&write->pending.lead));
    if (ids)
        memset(ids, -1, (size_t)leading_rows(&write->pending.lead) * sizeof *ids);
    /* The download starts first, so that the GPU works while the host stores the rows before. */
    waiter wait = waiter_start(timeout_s);
    TRY(prepare(writer, &chosen, &wait, write));
    if (writer->deferred)
        TRY(rlshm_writer_flush(writer, waiter_left_s(&wait)));
    if (chosen.defers && write->download.buffer && !write->borrows_values) {
        keep(writer, TAKE(write), false);
        return RLSHM_OK;
    }
    TRY(resource_add_context(&writer->table->resource, download_await(&write->download, &wait)));
    write->pending.ids = chosen.defers ? NULL : ids;
    return write_from_caller(writer, &write->pending, wait.started_ns ? waiter_left_s(&wait) : timeout_s);
}
