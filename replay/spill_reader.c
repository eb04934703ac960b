#include "replay/spill_reader.h"

#include <sys/stat.h>

#include "tensor/copy.h"

#define DEPTH 64
/* Neighbouring rows are read together, up to this much. */
#define PIECE_BYTES (60 * KIB)
#define BUFFER_BYTES (4 * MIB)
#define ASK_SECONDS 10

typedef struct {
    const table_binding *binding;
    wanted_row *rows;
    char *const *columns;
    bool stream;
    chunk_read chunk_read;
    chunk_reader *reader;
    span pending;
} fetch;

static row_header *slot_of(const table_binding *binding, uint64_t id) {
    return layout_row(&binding->layout, binding->shared, id % binding->layout.slots);
}

/* In this order, because a row leaves the ring only after it has been spilled. */
bool spill_stores(const table_binding *binding, uint64_t id) {
    const spill_layout *spill = &binding->layout.spill;
    return spill_has_row(binding->index, spill, id) || row_is_committed(slot_of(binding, id), id) ||
           spill_has_row(binding->index, spill, id);
}

static void copy_out(const fetch *job, const char *row, size_t place) {
    const table_layout *layout = &job->binding->layout;
    for (size_t f = 0; job->columns && f < layout->field_count; f++) {
        size_t offset = layout->fields[f].offset,
               width = job->columns[f] ? layout->fields[f].stored_bytes : 0;
        if (job->stream && width > 0)
            copy_stream(job->columns[f] + place * width, row + offset, width);
        else if (width > 0)
            memcpy(job->columns[f] + place * width, row + offset, width);
    }
}

/* As gather_block() does it. */
static bool take_from_ring(const fetch *job, wanted_row *wanted) {
    const row_header *row = slot_of(job->binding, wanted->id);
    read_link(&job->binding->layout, row, wanted);
    if (!wanted->stored)
        return false;
    copy_out(job, (const char *)row, wanted->place);
    fault_point("table.copying");
    atomic_thread_fence(memory_order_acquire);
    return wanted->stored = row_is_committed(row, wanted->id);
}

static rlshm_result take_records(void *context, const span *span, const char *records) {
    const fetch *job = context;
    for (wanted_row *wanted = job->rows + span->tag; wanted < job->rows + span->tag + span->count; wanted++) {
        read_link(&job->binding->layout, (const row_header *)records, wanted);
        wanted->stored = wanted->previous_id != GAP_LINK;
        copy_out(job, records, wanted->place);
        records += span->chunk.record_bytes;
    }
    return RLSHM_OK;
}

/* The table has moved on, has given those rows up, or is gone. */
static bool was_dropped(void *context, const span *span) {
    const table_binding *binding = ((fetch *)context)->binding;
    return !spill_has_row(binding->index, &binding->layout.spill, span->first) ||
           !segment_is_live(binding->shared);
}

static rlshm_result flush(rlshm_table *table, fetch *job) {
    if (job->pending.count == 0)
        return RLSHM_OK;
    if (!job->reader) {
        will_block();
        job->reader = atomic_exchange(&table->idle_reader, NULL);
        if (job->reader && chunk_reader_is_inherited(job->reader))
            chunk_reader_free(TAKE(job->reader));
    }
    uint64_t stride = job->binding->layout.stride;
    if (!job->reader)
        TRY(chunk_reader_new(CLAMP(BUFFER_BYTES / MAX(stride, PIECE_BYTES), 4, DEPTH), PIECE_BYTES, stride,
                             &job->reader));
    fault_point("spill.reading");
    chunk_reader_add(job->reader, &job->chunk_read, job->pending);
    job->pending.count = 0;
    return RLSHM_OK;
}

static rlshm_result ask_disk(rlshm_table *table, fetch *job, size_t i) {
    const table_binding *binding = job->binding;
    const spill_layout *spill = &binding->layout.spill;
    uint64_t id = job->rows[i].id;
    if (id >= atomic_load(&binding->index->spilled))
        return RLSHM_OK;
    chunk home = spill_chunk(binding->index, spill, binding->layout.stride, id / spill->chunk_rows);
    if (!spill_has_row(binding->index, spill, id)) /* which also says that the entry was still that chunk's */
        return RLSHM_OK;
    span *pending = &job->pending;
    if (pending->count && pending->chunk.id == home.id && pending->first + pending->count == id &&
        pending->tag + pending->count == i) {
        pending->count++;
        return RLSHM_OK;
    }
    TRY(flush(table, job));
    *pending = (span){home, id, 1, i};
    return RLSHM_OK;
}

static rlshm_result fetch_once(rlshm_table *table, const window *window, wanted_row *rows, size_t count,
                               char *const *columns, uint64_t *failed_at) {
    const table_binding *binding = window->binding;
    uint64_t bytes = columns ? count * binding->layout.stride : 0;
    fetch job = {binding,
                 rows,
                 columns,
                 bytes >= STREAM_WORTH_BYTES,
                 {&table->spill_directory, take_records, was_dropped, &job}};
    if (bytes >= LONG_COPY_BYTES)
        will_block();
    rlshm_result result = RLSHM_OK;
    for (size_t i = 0; i < count && result == RLSHM_OK; i++) {
        rows[i].stored = false;
        if (window_has(window, rows[i].id) && !take_from_ring(&job, &rows[i]))
            result = ask_disk(table, &job, i);
    }
    if (result == RLSHM_OK)
        result = flush(table, &job);
    if (!job.reader)
        return result;
    result = chunk_reader_finish(job.reader, &job.chunk_read);
    *failed_at = chunk_reader_failed_at(job.reader);
    chunk_reader_free(atomic_exchange(&table->idle_reader, job.reader));
    return result;
}

rlshm_result spill_fetch(rlshm_table *table, const window *window, wanted_row *rows, size_t count,
                         char *const *columns) {
    uint64_t failed_at = 0;
    struct stat folder;
    rlshm_result result = fetch_once(table, window, rows, count, columns, &failed_at);
    if (result == RLSHM_E_CORRUPT && fstat(table->spill_directory.fd, &folder) == 0 && folder.st_nlink == 0) {
        waiter wait = waiter_start(ASK_SECONDS);
        TRY(table_find_spill(table, window->binding->binding.resource_id, &wait));
        result = fetch_once(table, window, rows, count, columns, &failed_at);
    }
    if (result == RLSHM_E_CORRUPT)
        report_damage(window->binding->shared, failed_at);
    return result;
}
