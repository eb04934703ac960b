#include "disk/chunk_writer.h"

#include <fcntl.h>

#include "base/error.h"

#define DEPTH 16
#define MAX_BUFFER_BYTES (32 * MIB)
/* Closing files drains the queue of writes, so it is put off until this many are open. */
#define MAX_OPEN_FILES 64

struct chunk_writer {
    engine *engine;
    const directory *directory;
    size_t piece_bytes, open_count;
    struct {
        int fd;
        uint64_t id;
    } open[MAX_OPEN_FILES];
    uint64_t *closed_ids; /* of the files that are written and closed, but not synced */
    size_t closed_count;
};

rlshm_result chunk_writer_new(const directory *directory, size_t piece_bytes, size_t max_record_bytes,
                              chunk_writer **out) {
    size_t buffer_bytes = round_up(MAX(piece_bytes, max_record_bytes), BLOCK_BYTES) + BLOCK_BYTES;
    AUTO_FREE chunk_writer *made = calloc(1, sizeof *made);
    if (!made)
        return fail_memory();
    made->directory = directory;
    made->piece_bytes = piece_bytes;
    TRY(engine_new(CLAMP(MAX_BUFFER_BYTES / buffer_bytes, 1, DEPTH), buffer_bytes, &made->engine));
    *out = TAKE(made);
    return RLSHM_OK;
}

void chunk_writer_free(chunk_writer *writer) {
    if (!writer)
        return;
    engine_free(writer->engine);
    while (writer->open_count > 0)
        close(writer->open[--writer->open_count].fd);
    free(writer->closed_ids);
    free(writer);
}

void chunk_writer_free_at(chunk_writer **writer) {
    chunk_writer_free(*writer);
}

static rlshm_result fail_file(const chunk_writer *writer, const char *verb, uint64_t id) {
    int saved = errno;
    const char *name = CHUNK_NAME(id);
    errno = saved;
    return fail_errno("cannot %s %s/%s", verb, writer->directory->path, name);
}

static rlshm_result check_finished_write(const chunk_writer *writer, const io_request *ended) {
    size_t file = 0;
    if (!ended->error)
        return RLSHM_OK;
    while (file < writer->open_count && writer->open[file].fd != ended->fd)
        file++;
    ASSERT(file < writer->open_count); /* a file stays open until its writes have ended */
    errno = ended->error;
    return fail_file(writer, "write", writer->open[file].id);
}

static rlshm_result collect_writes(chunk_writer *writer) {
    for (io_request *ended; (ended = engine_collect(writer->engine));)
        TRY(check_finished_write(writer, ended));
    return RLSHM_OK;
}

/* An fsync here would flush the drive's cache, and a table's writers could wait a second for the next copy.
 * sync_file_range() flushes nothing, and reports any failed write that a later descriptor might not see. */
static rlshm_result close_unsynced(chunk_writer *writer) {
    uint64_t *ids = realloc(writer->closed_ids, (writer->closed_count + MAX_OPEN_FILES) * sizeof *ids);
    if (!ids)
        return fail_memory();
    writer->closed_ids = ids;
    TRY(collect_writes(writer));
    for (; writer->open_count > 0; close(writer->open[--writer->open_count].fd)) {
        uint64_t id = ids[writer->closed_count++] = writer->open[writer->open_count - 1].id;
        if (sync_file_range(writer->open[writer->open_count - 1].fd, 0, 0,
                            SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE |
                                SYNC_FILE_RANGE_WAIT_AFTER) < 0)
            return fail_file(writer, "write", id);
    }
    return RLSHM_OK;
}

/* An fsync is not ordered after queued writes, so those are collected first. A failed fsync is never retried,
 * because the kernel reports the loss only once. */
rlshm_result chunk_writer_sync(chunk_writer *writer) {
    TRY(close_unsynced(writer));
    while (writer->closed_count > 0) {
        uint64_t id = writer->closed_ids[--writer->closed_count];
        AUTO_CLOSE int fd = chunk_open(writer->directory, id, O_WRONLY);
        if (fd < 0 || fsync(fd) < 0)
            return fail_file(writer, "sync", id);
    }
    return RLSHM_OK;
}

/* The file's blocks are allocated in advance. It can then take many direct writes in parallel, and a full
 * disk is noticed straight away. */
static rlshm_result create_file(chunk_writer *writer, const chunk *chunk, int *fd) {
    if (writer->open_count == MAX_OPEN_FILES)
        TRY(close_unsynced(writer));
    *fd = chunk_open(writer->directory, chunk->id, O_WRONLY | O_CREAT | O_EXCL);
    if (*fd < 0)
        return fail_file(writer, "create", chunk->id);
    writer->open[writer->open_count].fd = *fd;
    writer->open[writer->open_count++].id = chunk->id;
    if (WITH_ROOM(fallocate(*fd, 0, 0, (off_t)chunk_file_bytes(chunk))) < 0 && errno != EOPNOTSUPP)
        return fail_file(writer, "write", chunk->id);
    return RLSHM_OK;
}

rlshm_result chunk_writer_add(chunk_writer *writer, const chunk *chunk, record_source source, void *context) {
    int fd;
    TRY(create_file(writer, chunk, &fd));
    /* Records do not end on block boundaries, so the last partial block of one piece starts the next
     * piece. */
    char left_over[BLOCK_BYTES];
    size_t left = 0;
    uint64_t most = MAX(writer->piece_bytes / chunk->record_bytes, 1);
    for (uint64_t done = 0, offset = 0; done < chunk->count; done += most) {
        io_request *write;
        while (!(write = engine_idle_request(writer->engine)))
            TRY(check_finished_write(writer, engine_collect(writer->engine)));
        uint64_t count = MIN(most, chunk->count - done);
        memcpy(write->buffer, left_over, left);
        char *record = write->buffer + left;
        TRY(source(context, chunk->first + done, count, record));
        for (uint64_t i = 0; i < count; i++, record += chunk->record_bytes)
            memcpy(record, &(uint64_t){record_checksum(chunk, chunk->first + done + i, record)},
                   CHECKSUM_BYTES);

        size_t filled = (size_t)(record - write->buffer);
        left = done + count == chunk->count ? 0 : filled % BLOCK_BYTES;
        memcpy(left_over, record - left, left);
        memset(record, 0, round_up(filled, BLOCK_BYTES) - filled);
        write->fd = fd;
        write->is_write = true;
        write->offset = offset;
        write->bytes = round_up(filled - left, BLOCK_BYTES);
        offset += write->bytes;
        if (write->bytes > 0)
            engine_submit(writer->engine, write);
    }
    return RLSHM_OK;
}
