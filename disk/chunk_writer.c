#include "disk/chunk_writer.h"

#include <fcntl.h>

#include "base/error.h"

#define DEPTH 16
#define MAX_BUFFER_BYTES (32 * MIB)
/* Syncing empties the queue, so it is put off until this many files are open. */
#define MAX_OPEN_FILES 64

struct chunk_writer {
    engine *engine;
    const directory *directory;
    size_t piece_bytes, open_count;
    struct {
        int fd;
        uint64_t id;
    } open[MAX_OPEN_FILES];
};

rlshm_result chunk_writer_new(const directory *directory, size_t piece_bytes, size_t record_bytes,
                              chunk_writer **out) {
    size_t buffer_bytes = round_up(MAX(piece_bytes, record_bytes), BLOCK_BYTES) + BLOCK_BYTES;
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

static rlshm_result check_ended(const chunk_writer *writer, const transfer *ended) {
    size_t file = 0;
    if (!ended->error)
        return RLSHM_OK;
    while (writer->open[file].fd != ended->fd)
        file++;
    errno = ended->error;
    return fail_file(writer, "write", writer->open[file].id);
}

/* An fsync is not ordered after writes that are still queued. One that fails is never tried again: the
 * kernel reports the loss only once. */
rlshm_result chunk_writer_sync(chunk_writer *writer) {
    for (transfer *ended; (ended = engine_collect(writer->engine));)
        TRY(check_ended(writer, ended));
    for (; writer->open_count > 0; close(writer->open[--writer->open_count].fd))
        if (fsync(writer->open[writer->open_count - 1].fd) < 0)
            return fail_file(writer, "sync", writer->open[writer->open_count - 1].id);
    return RLSHM_OK;
}

/* With its blocks allocated, a file takes many direct writes at once, and a full disk shows at once. */
static rlshm_result create(chunk_writer *writer, const chunk *chunk, int *fd) {
    if (writer->open_count == MAX_OPEN_FILES)
        TRY(chunk_writer_sync(writer));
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
    TRY(create(writer, chunk, &fd));
    /* Records do not end where blocks do. What is left over of one piece starts the next. */
    char left_over[BLOCK_BYTES];
    size_t left = 0;
    uint64_t most = MAX(writer->piece_bytes / chunk->record_bytes, 1);
    for (uint64_t done = 0, offset = 0; done < chunk->count; done += most) {
        transfer *write;
        while (!(write = engine_spare(writer->engine)))
            TRY(check_ended(writer, engine_collect(writer->engine)));
        uint64_t count = MIN(most, chunk->count - done);
        char *record = (char *)memcpy(write->buffer, left_over, left) + left;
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
