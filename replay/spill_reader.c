#include "replay/spill_reader.h"

#include <sys/stat.h>

#include "tensor/copy.h"

/* Neighbouring rows are read together, up to this much. */
#define PIECE_BYTES (60 * KIB)
#define BUFFER_BYTES (4 * MIB)
#define REQUEST_TIMEOUT_S 10

typedef struct {
    const table_binding *binding;
    wanted_row *rows;
    char *const *columns;
    bool bypasses_cache;
    chunk_read chunk_read;
    chunk_reader *reader;
    span pending;
} fetch_task;

static row_header *slot_of(const table_binding *binding, uint64_t id) {
    return layout_row(&binding->layout, binding->shared, id % binding->layout.slots);
}

/* The index is checked again last, since the row may be spilled and overwritten between the first two
 * checks. */
bool spill_stores(const table_binding *binding, uint64_t id) {
    const spill_layout *spill = &binding->layout.spill;
    return spill_has_row(binding->index, spill, id) || row_is_committed(slot_of(binding, id), id) ||
           spill_has_row(binding->index, spill, id);
}

static void row_to_columns(const fetch_task *task, const char *row, size_t output_index) {
    const table_layout *layout = &task->binding->layout;
    for (size_t f = 0; task->columns && f < layout->field_count; f++) {
        size_t offset = layout->fields[f].offset,
               width = task->columns[f] ? layout->fields[f].stored_bytes : 0;
        if (task->bypasses_cache && width > 0)
            copy_nontemporal(task->columns[f] + output_index * width, row + offset, width);
        else if (width > 0)
            memcpy(task->columns[f] + output_index * width, row + offset, width);
    }
}

/* Copies a row from the ring between two checks of its stamp, as gather_block() does. */
static bool take_from_ring(const fetch_task *task, wanted_row *wanted) {
    const row_header *row = slot_of(task->binding, wanted->id);
    read_link(&task->binding->layout, row, wanted);
    if (!wanted->stored)
        return false;
    row_to_columns(task, (const char *)row, wanted->output_index);
    fault_point("table.copying");
    atomic_thread_fence(memory_order_acquire);
    wanted->stored = row_is_committed(row, wanted->id);
    return wanted->stored;
}

static rlshm_result take_records(void *context, const span *span, const char *records) {
    const fetch_task *task = context;
    for (wanted_row *wanted = task->rows + span->tag; wanted < task->rows + span->tag + span->count;
         wanted++) {
        read_link(&task->binding->layout, (const row_header *)records, wanted);
        wanted->stored = wanted->previous_id != GAP_LINK;
        row_to_columns(task, records, wanted->output_index);
        records += span->chunk.record_bytes;
    }
    return RLSHM_OK;
}

/* True if a missing file is no damage: its rows have left the table or were given up, or the table is
 * gone. */
static bool was_dropped(void *context, const span *span) {
    const table_binding *binding = ((fetch_task *)context)->binding;
    return !spill_has_row(binding->index, &binding->layout.spill, span->first) ||
           !segment_is_live(binding->shared);
}

/* Submits the pending span of rows to the chunk reader. */
static rlshm_result flush(rlshm_table *table, fetch_task *task) {
    if (task->pending.count == 0)
        return RLSHM_OK;
    if (!task->reader) {
        will_block();
        task->reader = atomic_exchange(&table->idle_reader, NULL);
        if (task->reader && chunk_reader_is_inherited(task->reader))
            chunk_reader_free(TAKE(task->reader));
    }
    uint64_t stride = task->binding->layout.stride;
    if (!task->reader)
        TRY(chunk_reader_new(CLAMP(BUFFER_BYTES / MAX(stride, PIECE_BYTES), 4, ENGINE_MAX_DEPTH), PIECE_BYTES,
                             stride, &task->reader));
    fault_point("spill.reading");
    chunk_reader_add(task->reader, &task->chunk_read, task->pending);
    task->pending.count = 0;
    return RLSHM_OK;
}

/* Adds row `i` to the pending span if it follows on from that span, and otherwise starts a new span. */
static rlshm_result queue_disk_read(rlshm_table *table, fetch_task *task, size_t i) {
    const table_binding *binding = task->binding;
    const spill_layout *spill = &binding->layout.spill;
    uint64_t id = task->rows[i].id;
    if (id >= atomic_load(&binding->index->spilled))
        return RLSHM_OK;
    chunk home = spill_chunk(binding->index, spill, binding->layout.stride, id / spill->chunk_rows);
    if (!spill_has_row(binding->index, spill, id)) /* this also proves that `home` was not a reused entry */
        return RLSHM_OK;
    span *pending = &task->pending;
    if (pending->count && pending->chunk.id == home.id && pending->first + pending->count == id &&
        pending->tag + pending->count == i) {
        pending->count++;
        return RLSHM_OK;
    }
    TRY(flush(table, task));
    *pending = (span){home, id, 1, i};
    return RLSHM_OK;
}

static rlshm_result fetch_once(rlshm_table *table, const window *window, wanted_row *rows, size_t count,
                               char *const *columns, uint64_t *failed_at) {
    const table_binding *binding = window->binding;
    uint64_t bytes = columns ? count * binding->layout.stride : 0;
    fetch_task task = {.binding = binding,
                       .rows = rows,
                       .columns = columns,
                       .bypasses_cache = bytes >= NONTEMPORAL_COPY_BYTES,
                       .chunk_read = {&table->spill_directory, take_records, was_dropped, &task}};
    if (bytes >= LONG_COPY_BYTES)
        will_block();
    rlshm_result result = RLSHM_OK;
    for (size_t i = 0; i < count && result == RLSHM_OK; i++) {
        rows[i].stored = false;
        if (window_has(window, rows[i].id) && !take_from_ring(&task, &rows[i]))
            result = queue_disk_read(table, &task, i);
    }
    if (result == RLSHM_OK)
        result = flush(table, &task);
    if (!task.reader)
        return result;
    result = chunk_reader_finish(task.reader, &task.chunk_read);
    *failed_at = chunk_reader_failed_at(task.reader);
    chunk_reader_free(atomic_exchange(&table->idle_reader, task.reader));
    return result;
}

rlshm_result spill_fetch(rlshm_table *table, const window *window, wanted_row *rows, size_t count,
                         char *const *columns) {
    uint64_t failed_at = 0;
    struct stat folder;
    rlshm_result result = fetch_once(table, window, rows, count, columns, &failed_at);
    if (result == RLSHM_E_CORRUPT && fstat(table->spill_directory.fd, &folder) == 0 && folder.st_nlink == 0) {
        waiter wait = waiter_start(REQUEST_TIMEOUT_S);
        TRY(table_find_spill(table, window->binding->binding.resource_id, &wait));
        result = fetch_once(table, window, rows, count, columns, &failed_at);
    }
    if (result == RLSHM_E_CORRUPT)
        report_damage(window->binding->shared, failed_at);
    return result;
}
