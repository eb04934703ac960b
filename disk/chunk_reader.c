#include "disk/chunk_reader.h"

#include <fcntl.h>

#include "base/error.h"
#include "base/pool.h"

#define MAX_BUFFER_BYTES (32 * MIB)
#define BULK_DEPTH 16
#define BULK_PIECE_BYTES MIB
/* Checking and storing what was read takes more than one core to keep up with a fast disk. */
#define BULK_THREADS 4

struct chunk_reader {
    engine *engine;
    size_t piece_bytes;
    uint64_t failed_at;
    rlshm_result result;
    char error[ERROR_BYTES];
    span spans[]; /* for each of the engine's requests, what it is reading */
};

rlshm_result chunk_reader_new(size_t depth, size_t piece_bytes, size_t record_bytes, chunk_reader **out) {
    size_t buffer_bytes = round_up(MAX(piece_bytes, record_bytes), BLOCK_BYTES) + BLOCK_BYTES;
    depth = CLAMP(MAX_BUFFER_BYTES / buffer_bytes, 1, depth);
    AUTO_FREE chunk_reader *made = calloc(1, sizeof *made + depth * sizeof made->spans[0]);
    if (!made)
        return fail_memory();
    made->piece_bytes = piece_bytes;
    TRY(engine_new(depth, buffer_bytes, &made->engine));
    *out = TAKE(made);
    return RLSHM_OK;
}

void chunk_reader_free(chunk_reader *reader) {
    if (reader)
        engine_free(reader->engine);
    free(reader);
}

bool chunk_reader_is_inherited(const chunk_reader *reader) {
    return engine_is_inherited(reader->engine);
}

static void keep_first_error(chunk_reader *reader, const span *span, rlshm_result result) {
    if (result == RLSHM_OK || reader->result != RLSHM_OK)
        return;
    reader->result = result;
    reader->failed_at = span->first;
    snprintf(reader->error, sizeof reader->error, "%s", rlshm_last_error());
}

static uint64_t offset_of(const span *span, uint64_t record) {
    return (span->first + record - span->chunk.first) * span->chunk.record_bytes;
}

/* Checks a finished read, and passes its records to the caller. */
static rlshm_result deliver(const chunk_read *how, const io_request *read, const span *span) {
    const chunk *chunk = &span->chunk;
    const char *name = CHUNK_NAME(chunk->id), *records = read->buffer + (offset_of(span, 0) - read->offset);
    errno = read->error;
    if (read->error == EIO)
        return fail_damaged(how->directory, name, "the disk cannot read it");
    if (read->error)
        return fail_errno("cannot read %s/%s", how->directory->path, name);
    if (read->done < read->bytes)
        return fail_damaged(how->directory, name, "it is truncated");
    for (uint64_t i = 0; i < span->count; i++) {
        record_state state = record_check(chunk, span->first + i, records + i * chunk->record_bytes);
        if (state == RECORD_DAMAGED || (state == RECORD_LOST && how->refuses_lost))
            return fail_damaged(how->directory, name, "the checksum at byte %" PRIu64 " is wrong",
                                offset_of(span, i));
    }
    if (span->first + span->count == chunk->first + chunk->count)
        for (const char *padding = records + span->count * chunk->record_bytes;
             padding < read->buffer + read->bytes; padding++)
            if (*padding)
                return fail_damaged(how->directory, name, "the padding at its end is not zero");
    return how->take ? how->take(how->context, span, records) : RLSHM_OK;
}

static bool collect_one(chunk_reader *reader, const chunk_read *how) {
    io_request *read = engine_collect(reader->engine);
    if (!read)
        return false;
    close(read->fd);
    if (reader->result == RLSHM_OK)
        keep_first_error(reader, &reader->spans[read->index],
                         deliver(how, read, &reader->spans[read->index]));
    return true;
}

/* A file is open only during a read, so that no reader keeps a deleted chunk on the disk. */
static rlshm_result start_read(chunk_reader *reader, const chunk_read *how, const span *piece) {
    io_request *read;
    while (!(read = engine_idle_request(reader->engine)))
        collect_one(reader, how);
    read->fd = chunk_open(how->directory, piece->chunk.id, O_RDONLY);
    if (read->fd < 0 && errno != ENOENT)
        return fail_errno("cannot read %s/%s", how->directory->path, CHUNK_NAME(piece->chunk.id));
    if (read->fd < 0 && how->may_be_missing && how->may_be_missing(how->context, piece))
        return RLSHM_OK;
    if (read->fd < 0)
        return fail(RLSHM_E_CORRUPT, "%s/%s is missing", how->directory->path, CHUNK_NAME(piece->chunk.id));
    read->is_write = false;
    read->offset = offset_of(piece, 0) / BLOCK_BYTES * BLOCK_BYTES;
    read->bytes = round_up(offset_of(piece, piece->count), BLOCK_BYTES) - read->offset;
    reader->spans[read->index] = *piece;
    engine_submit(reader->engine, read);
    return RLSHM_OK;
}

void chunk_reader_add(chunk_reader *reader, const chunk_read *how, span wanted) {
    uint64_t most = MAX(reader->piece_bytes / wanted.chunk.record_bytes, 1);
    for (uint64_t done = 0; done < wanted.count && reader->result == RLSHM_OK; done += most) {
        span piece = {.chunk = wanted.chunk,
                      .first = wanted.first + done,
                      .count = MIN(most, wanted.count - done),
                      .tag = wanted.tag + done};
        keep_first_error(reader, &piece, start_read(reader, how, &piece));
    }
}

rlshm_result chunk_reader_finish(chunk_reader *reader, const chunk_read *how) {
    while (collect_one(reader, how))
        continue;
    rlshm_result result = reader->result;
    reader->result = RLSHM_OK;
    return result == RLSHM_OK ? RLSHM_OK : fail(result, "%s", reader->error);
}

uint64_t chunk_reader_failed_at(const chunk_reader *reader) {
    return reader->failed_at;
}

/* One call of chunks_read(). Each thread has its own reader, and claims whole chunks through `next`. */
typedef struct {
    const chunk_read *how;
    const chunk *chunks;
    size_t count, record_bytes;
    _Atomic size_t next;
    _Atomic uint64_t *progress;
    _Atomic rlshm_result result;
    char error[ERROR_BYTES];
} bulk_read;

static rlshm_result read_next_chunks(bulk_read *all) {
    chunk_reader *reader;
    TRY(chunk_reader_new(BULK_DEPTH, BULK_PIECE_BYTES, all->record_bytes, &reader));
    for (size_t i; all->result == RLSHM_OK && reader->result == RLSHM_OK && (i = all->next++) < all->count;) {
        const chunk *whole = &all->chunks[i];
        chunk_reader_add(reader, all->how,
                         (span){.chunk = *whole, .first = whole->first, .count = whole->count});
        *all->progress += chunk_file_bytes(whole);
    }
    rlshm_result result = chunk_reader_finish(reader, all->how);
    chunk_reader_free(reader);
    return result;
}

static void bulk_read_thread(void *context, size_t thread) {
    bulk_read *all = context;
    (void)thread;
    rlshm_result none = RLSHM_OK, result = all->next < all->count ? read_next_chunks(all) : RLSHM_OK;
    if (result != RLSHM_OK && atomic_compare_exchange_strong(&all->result, &none, result))
        snprintf(all->error, sizeof all->error, "%s", rlshm_last_error());
}

rlshm_result chunks_read(const chunk_read *how, const chunk *chunks, size_t count,
                         _Atomic uint64_t *progress) {
    bulk_read all = {.how = how, .chunks = chunks, .count = count, .progress = progress};
    uint64_t bytes = 0;
    for (size_t i = 0; i < count; i++) {
        TRY(chunk_check_file(how->directory, &chunks[i]));
        all.record_bytes = MAX(all.record_bytes, chunks[i].record_bytes);
        bytes += chunk_file_bytes(&chunks[i]);
    }
    pool_run(bulk_read_thread, &all, MIN(count, BULK_THREADS), bytes);
    return all.result == RLSHM_OK ? RLSHM_OK : fail(all.result, "%s", all.error);
}

rlshm_result chunks_check(const directory *directory, const chunk *chunks, size_t count) {
    _Atomic uint64_t progress = 0;
    return chunks_read(&(chunk_read){.directory = directory}, chunks, count, &progress);
}
