/* Reads a table's spilled rows as records, for a resize. */
#include "disk/chunk_reader.h"
#include "replay/server/server.h"

#define READS_IN_FLIGHT 8
#define READ_BYTES (256 * KIB)

static rlshm_result take_records(void *context, const span *span, const char *records) {
    memcpy((char *)context + span->tag * span->chunk.record_bytes, records,
           span->count * span->chunk.record_bytes);
    return RLSHM_OK;
}

rlshm_result spilled_to_records(spilled_rows *rows, const ring_reader *source, uint64_t first, uint64_t count,
                                char *records) {
    const table_layout *layout = &source->layout;
    if (!rows->reader)
        TRY(chunk_reader_new(READS_IN_FLIGHT, READ_BYTES, layout->stride, &rows->reader));
    chunk_read how = {.directory = rows->directory, .take = take_records, .context = records};
    for (uint64_t id = first, end = first + count; id < end;) {
        const chunk *home = &rows->chunks[(id - rows->chunks[0].first) / layout->spill.chunk_rows];
        uint64_t stop = MIN(end, home->first + home->count);
        chunk_reader_add(rows->reader, &how,
                         (span){.chunk = *home, .first = id, .count = stop - id, .tag = id - first});
        id = stop;
    }
    rlshm_result result = chunk_reader_finish(rows->reader, &how);
    if (result == RLSHM_E_CORRUPT)
        report_damage(source->shared, chunk_reader_failed_at(rows->reader));
    return result;
}

void spilled_rows_deinit(spilled_rows *rows) {
    chunk_reader_free(rows->reader);
    free(rows->chunks);
}
