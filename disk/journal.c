#include "disk/journal.h"

#include <fcntl.h>
#include <sys/stat.h>

#include "disk/manifest.h"
#include "shm/error.h"
#include "shm/random.h"

#define BUFFER_BYTES (4 * MIB)

static uint64_t checksum_of(const char *record, uint64_t size, uint64_t offset) {
    return checksum(record + CHECKSUM_BYTES, size - CHECKSUM_BYTES, offset);
}

journal_name journal_name_of(const char *thing_name) {
    journal_name out;
    snprintf(out.text, sizeof out.text, JOURNAL_PREFIX "%016" PRIx64 "%016" PRIx64,
             checksum(thing_name, strlen(thing_name), 0), checksum(thing_name, strlen(thing_name), 1));
    return out;
}

bool journal_is_named(const char *file) {
    return strncmp(file, JOURNAL_PREFIX, strlen(JOURNAL_PREFIX)) == 0 && !strchr(file, '.');
}

rlshm_result journal_begin(const directory *directory, const char *thing_name, journal_writer *out) {
    *out = (journal_writer){.directory = directory};
    snprintf(out->name.text, sizeof out->name.text, "%.40s.%016" PRIx64, journal_name_of(thing_name).text,
             random_entropy());
    out->fd = openat(directory->fd, out->name.text, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    return out->fd < 0 ? fail_errno("cannot create %s/%s", directory->path, out->name.text) : RLSHM_OK;
}

static rlshm_result drain(journal_writer *writer) {
    for (size_t at = 0; at < writer->buffered; at += record_size((record_head *)(writer->buffer + at))) {
        record_head *head = (record_head *)(writer->buffer + at);
        head->checksum = checksum_of(writer->buffer + at, record_size(head), writer->written + at);
    }
    for (size_t done = 0; done < writer->buffered;) {
        ssize_t count = pwrite(writer->fd, writer->buffer + done, writer->buffered - done,
                               (off_t)(writer->written + done));
        if (count < 0)
            return fail_errno("cannot write %s/%s", writer->directory->path, writer->name.text);
        done += (size_t)count;
    }
    writer->written += writer->buffered;
    writer->buffered = 0;
    return RLSHM_OK;
}

static rlshm_result append(journal_writer *writer, record_head head, char **body) {
    uint64_t size = record_size(&head);
    if (writer->buffered + size > writer->room) {
        TRY(drain(writer));
        free(writer->buffer);
        writer->buffer = malloc(writer->room = MAX(size, BUFFER_BYTES));
    }
    if (!writer->buffer)
        return fail_memory();
    char *record = writer->buffer + writer->buffered;
    memset(record + size - sizeof head, 0, sizeof head);
    *body = mempcpy(record, &head, sizeof head);
    writer->buffered += size;
    return RLSHM_OK;
}

rlshm_result journal_add(journal_writer *writer, const journal_record *record, char **object) {
    record_head head = {0,
                        record->change,
                        (uint16_t)(strlen(record->key) + 1),
                        (uint16_t)record->value_bytes,
                        record->object_bytes,
                        record->change == JOURNAL_START ? FORMAT_VERSION : 0};
    char *body;
    TRY(append(writer, head, &body));
    *object = mempcpy(mempcpy(body, record->key, head.key_bytes), record->value, head.value_bytes);
    return RLSHM_OK;
}

rlshm_result journal_commit(journal_writer *writer) {
    uint64_t padding = -(writer->written + writer->buffered + 2 * sizeof(record_head)) % BLOCK_BYTES;
    char *body;
    TRY(append(writer, (record_head){.change = JOURNAL_PAD, .object_bytes = padding}, &body));
    memset(body, 0, padding);
    TRY(append(writer, (record_head){.change = JOURNAL_COMMIT, .detail = writer->committed}, &body));
    TRY(drain(writer));
    free(TAKE(writer->buffer));
    writer->room = 0;
    fault_point("journal.written");
    if (fsync(writer->fd) < 0)
        return fail_errno("cannot sync %s/%s", writer->directory->path, writer->name.text);
    writer->committed = writer->written;
    return RLSHM_OK;
}

rlshm_result journal_install(journal_writer *writer, const char *thing_name) {
    journal_name proper = journal_name_of(thing_name);
    if (renameat(writer->directory->fd, writer->name.text, writer->directory->fd, proper.text) < 0)
        return fail_errno("cannot rename %s/%s", writer->directory->path, writer->name.text);
    writer->name = proper;
    return RLSHM_OK;
}

void journal_writer_close(journal_writer *writer) {
    if (writer->fd >= 0 && !journal_is_named(writer->name.text))
        directory_remove(writer->directory, writer->name.text);
    close_at(&writer->fd);
    free(TAKE(writer->buffer));
}

rlshm_result journal_read_object(const journal_reader *reader, uint64_t at, uint64_t bytes, char *to) {
    for (uint64_t done = 0; done < bytes;) {
        ssize_t count = pread(reader->fd, to + done, bytes - done, (off_t)(at + done));
        if (count <= 0)
            return count < 0 ? fail_errno("cannot read %s/%s", reader->directory->path, reader->file)
                             : fail_damaged(reader->directory, reader->file, "it is truncated");
        done += (uint64_t)count;
    }
    return RLSHM_OK;
}

/* The record is in the buffer afterwards. Its change is 0 if no whole one is there. */
static rlshm_result read_record(journal_reader *reader, uint64_t at, uint64_t file_bytes, record_head *out) {
    record_head head;
    *out = (record_head){0};
    if (file_bytes - at < sizeof head)
        return RLSHM_OK;
    TRY(journal_read_object(reader, at, sizeof head, (char *)&head));
    if (head.object_bytes > file_bytes || record_size(&head) > file_bytes - at)
        return RLSHM_OK;
    free(reader->buffer);
    reader->buffer = malloc(record_size(&head));
    if (!reader->buffer)
        return fail_memory();
    TRY(journal_read_object(reader, at, record_size(&head), reader->buffer));
    if (head.checksum == checksum_of(reader->buffer, record_size(&head), at) &&
        (!head.key_bytes || !reader->buffer[sizeof head + head.key_bytes - 1]))
        *out = head;
    return RLSHM_OK;
}

/* A batch is begun only once the one before is durable, so a later commit shows that this one was whole. */
static rlshm_result check_tail(const journal_reader *reader, uint64_t wrong_at, uint64_t file_bytes) {
    bool is_damage = reader->end == 0;
    for (uint64_t end = reader->end + BLOCK_BYTES; !is_damage && end <= file_bytes; end += BLOCK_BYTES) {
        record_head head;
        TRY(journal_read_object(reader, end - sizeof head, sizeof head, (char *)&head));
        is_damage = head.change == JOURNAL_COMMIT && head.detail > reader->end &&
                    head.checksum == checksum_of((char *)&head, sizeof head, end - sizeof head);
    }
    return is_damage
               ? fail_damaged(reader->directory, reader->file,
                              "the record at byte %" PRIu64 " is cut off, or its checksum is wrong", wrong_at)
               : RLSHM_OK;
}

rlshm_result journal_reader_open(const directory *directory, const char *file, journal_reader *out) {
    struct stat status;
    *out = (journal_reader){directory, file, openat(directory->fd, file, O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
    if (out->fd < 0 || fstat(out->fd, &status) < 0)
        return fail_errno("cannot read %s/%s", directory->path, file);
    for (uint64_t at = 0;;) {
        record_head head;
        TRY(read_record(out, at, (uint64_t)status.st_size, &head));
        if (!head.change || (at == 0) != (head.change == JOURNAL_START))
            return check_tail(out, at, (uint64_t)status.st_size);
        if (at == 0 && head.detail != FORMAT_VERSION)
            return fail(RLSHM_E_CORRUPT,
                        "%s/%s has format %" PRIu64 ", and this rlshm reads format %d: upgrade it",
                        directory->path, file, head.detail, FORMAT_VERSION);
        at += record_size(&head);
        out->end = head.change == JOURNAL_COMMIT ? at : out->end;
    }
}

rlshm_result journal_next(journal_reader *reader, journal_record *out) {
    for (*out = (journal_record){0}; !out->change && reader->at < reader->end;) {
        record_head head;
        TRY(read_record(reader, reader->at, reader->end, &head));
        if (!head.change)
            return fail_damaged(reader->directory, reader->file, "it changed while it was read");
        const char *key = reader->buffer + sizeof head;
        if (head.key_bytes)
            *out = (journal_record){head.change,          key,
                                    key + head.key_bytes, head.value_bytes,
                                    head.object_bytes,    reader->at + record_label_bytes(&head)};
        reader->at += record_size(&head);
    }
    return RLSHM_OK;
}

void journal_reader_close(journal_reader *reader) {
    close_at(&reader->fd);
    free(TAKE(reader->buffer));
}
