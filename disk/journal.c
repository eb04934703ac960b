#include "disk/journal.h"

#include <fcntl.h>
#include <sys/stat.h>

#include "base/error.h"
#include "base/random.h"
#include "base/wait.h"

#define BUFFER_BYTES (4 * MIB)
#define LARGE_FILE_BYTES (64 * MIB)

static uint64_t checksum_of(const char *record, uint64_t size, uint64_t offset) {
    return checksum(record + CHECKSUM_BYTES, size - CHECKSUM_BYTES, offset);
}

journal_name journal_name_of(const char *resource_name) {
    journal_name out;
    snprintf(out.text, sizeof out.text, JOURNAL_PREFIX "%016" PRIx64 "%016" PRIx64,
             checksum(resource_name, strlen(resource_name), 0),
             checksum(resource_name, strlen(resource_name), 1));
    return out;
}

bool journal_is_named(const char *file) {
    return strncmp(file, JOURNAL_PREFIX, strlen(JOURNAL_PREFIX)) == 0 && !strchr(file, '.');
}

static journal_name with_prefix(const char *prefix, const char *file) {
    journal_name out;
    snprintf(out.text, sizeof out.text, "%s%.48s", prefix, strchr(file, '-') + 1);
    return out;
}

static bool is_length_file(const char *file) {
    return strncmp(file, LENGTH_PREFIX, strlen(LENGTH_PREFIX)) == 0;
}

bool journal_is_listed(const directory *directory, const char *entry, journal_name *out) {
    if (!journal_is_named(entry) && !is_length_file(entry))
        return false;
    *out = with_prefix(JOURNAL_PREFIX, entry);
    return !is_length_file(entry) || faccessat(directory->fd, out->text, F_OK, 0) < 0;
}

journal_length journal_read_length(const directory *directory, const char *file) {
    journal_length found;
    AUTO_CLOSE int fd =
        openat(directory->fd, with_prefix(LENGTH_PREFIX, file).text, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    bool is_whole = fd >= 0 && read(fd, &found, sizeof found) == sizeof found &&
                    found.checksum == checksum_of((char *)&found, sizeof found, 0) &&
                    !found.name[RLSHM_MAX_NAME] && found.spec_bytes <= sizeof found.spec &&
                    strcmp(journal_name_of(found.name).text, file) == 0;
    return is_whole ? found : (journal_length){0};
}

static rlshm_result sync_length(void *context, const char *file) {
    const directory *job = context;
    AUTO_CLOSE int fd = is_length_file(file) ? openat(job->fd, file, O_RDONLY | O_CLOEXEC | O_NONBLOCK) : -1;
    return fd >= 0 && fsync(fd) < 0 ? fail_errno("cannot sync %s/%s", job->path, file) : RLSHM_OK;
}

rlshm_result journal_sync_lengths(const directory *directory) {
    return directory_each(directory, sync_length, (void *)directory);
}

rlshm_result journal_delete(const directory *directory, const char *file) {
    if (unlinkat(directory->fd, with_prefix(LENGTH_PREFIX, file).text, 0) == 0)
        TRY(directory_sync(directory));
    if (unlinkat(directory->fd, file, 0) < 0 && errno != ENOENT)
        return fail_errno("cannot delete %s/%s", directory->path, file);
    return RLSHM_OK;
}

rlshm_result journal_begin(const directory *directory, const char *resource_name, const void *spec,
                           size_t spec_bytes, journal_writer *out) {
    ASSERT(spec_bytes <= MAX_JOURNAL_SPEC);
    *out = (journal_writer){.directory = directory,
                            .length_fd = -1,
                            .length = {.file_id = random_entropy() | 1, .spec_bytes = spec_bytes}};
    journal_length *start = &out->length;
    snprintf(start->name, sizeof start->name, "%s", resource_name);
    memcpy(start->spec, spec, spec_bytes);
    snprintf(out->name.text, sizeof out->name.text, "%.40s.%016" PRIx64, journal_name_of(resource_name).text,
             start->file_id);
    out->fd = WITH_ROOM(openat(directory->fd, out->name.text, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
    if (out->fd < 0)
        return fail_errno("cannot create %s/%s", directory->path, out->name.text);
    journal_record first = {.change = JOURNAL_START,
                            .key = resource_name,
                            .value = spec,
                            .value_bytes = spec_bytes,
                            .object_bytes = sizeof start->file_id};
    char *object;
    TRY(journal_add(out, &first, &object));
    memcpy(object, &start->file_id, sizeof start->file_id);
    return RLSHM_OK;
}

rlshm_result journal_reserve(journal_writer *writer, uint64_t end) {
    uint64_t from = MAX(writer->reserved, writer->written);
    if (end > from &&
        WITH_ROOM(fallocate(writer->fd, FALLOC_FL_KEEP_SIZE, (off_t)from, (off_t)(end - from))) < 0 &&
        errno != EOPNOTSUPP)
        return fail_errno("cannot extend %s/%s", writer->directory->path, writer->name.text);
    writer->reserved = MAX(from, end);
    return RLSHM_OK;
}

/* A length that is missing or too low can only hide later damage, so a failure here is ignored. */
static void write_length_file(journal_writer *writer) {
    writer->length.bytes = writer->committed;
    writer->length.checksum = checksum_of((char *)&writer->length, sizeof writer->length, 0);
    if (writer->length_fd >= 0)
        file_write_at(writer->length_fd, &writer->length, sizeof writer->length, 0);
}

/* Checksums are computed only now, since callers fill in their objects after journal_add(). */
static rlshm_result write_buffer(journal_writer *writer) {
    for (size_t at = 0; at < writer->buffered; at += record_size((record_head *)(writer->buffer + at))) {
        record_head *head = (record_head *)(writer->buffer + at);
        head->checksum = checksum_of(writer->buffer + at, record_size(head), writer->written + at);
    }
    if (!file_write_at(writer->fd, writer->buffer, writer->buffered, writer->written))
        return fail_errno("cannot write %s/%s", writer->directory->path, writer->name.text);
    writer->written += writer->buffered;
    writer->buffered = 0;
    return RLSHM_OK;
}

/* Makes room for a record in the buffer and writes its head. `*body` is where the rest goes. */
static rlshm_result append(journal_writer *writer, record_head head, char **body) {
    uint64_t size = record_size(&head);
    if (writer->buffered + size > writer->room) {
        TRY(write_buffer(writer));
        free(writer->buffer);
        writer->room = MAX(size, BUFFER_BYTES);
        writer->buffer = malloc(writer->room);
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
    record_head head = {.change = record->change,
                        .key_bytes = (uint16_t)(strlen(record->key) + 1),
                        .value_bytes = (uint16_t)record->value_bytes,
                        .object_bytes = record->object_bytes,
                        .detail = record->change == JOURNAL_START ? FORMAT_VERSION : 0};
    char *body;
    TRY(append(writer, head, &body));
    char *value = mempcpy(body, record->key, head.key_bytes);
    *object = mempcpy(value, record->value, head.value_bytes);
    return RLSHM_OK;
}

rlshm_result journal_write_out(journal_writer *writer) {
    TRY(write_buffer(writer));
    return fdatasync(writer->fd) == 0
               ? RLSHM_OK
               : fail_errno("cannot sync %s/%s", writer->directory->path, writer->name.text);
}

rlshm_result journal_commit(journal_writer *writer) {
    uint64_t padding = -(writer->written + writer->buffered + 2 * sizeof(record_head)) % BLOCK_BYTES;
    char *body;
    TRY(append(writer, (record_head){.change = JOURNAL_PAD, .object_bytes = padding}, &body));
    memset(body, 0, padding);
    TRY(append(writer, (record_head){.change = JOURNAL_COMMIT, .detail = writer->committed}, &body));
    TRY(write_buffer(writer));
    free(TAKE(writer->buffer));
    writer->room = 0;
    fault_point("journal.written");
    if (fsync(writer->fd) < 0)
        return fail_errno("cannot sync %s/%s", writer->directory->path, writer->name.text);
    if (!file_is_in_place(writer->directory, writer->name.text, writer->fd))
        return fail(RLSHM_E_CORRUPT, "%s/%s was deleted or replaced", writer->directory->path,
                    writer->name.text);
    writer->committed = writer->written;
    write_length_file(writer);
    return RLSHM_OK;
}

/* The journal's name is made durable before the length file is created. Otherwise a power cut could leave
 * only the length file, and the journal would look deleted. */
rlshm_result journal_install(journal_writer *writer) {
    ASSERT(writer->committed > 0 && !journal_is_named(writer->name.text));
    journal_name proper = journal_name_of(writer->length.name);
    TRY(file_rename(writer->directory, writer->name.text, proper.text));
    writer->name = proper;
    TRY(directory_sync(writer->directory));
    writer->length_fd = openat(writer->directory->fd, with_prefix(LENGTH_PREFIX, proper.text).text,
                               O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    write_length_file(writer);
    return RLSHM_OK;
}

void journal_writer_close(journal_writer *writer) {
    if (writer->fd >= 0 && !journal_is_named(writer->name.text))
        directory_remove(writer->directory, writer->name.text);
    close_at(&writer->fd);
    close_at(&writer->length_fd);
    free(TAKE(writer->buffer));
}

static void *close_file(void *fd) {
    close((int)(intptr_t)fd);
    return NULL;
}

void journal_writer_close_soon(journal_writer *writer) {
    int fd = writer->written > LARGE_FILE_BYTES ? fcntl(writer->fd, F_DUPFD_CLOEXEC, 0) : -1;
    journal_writer_close(writer);
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): never followed */
    if (fd >= 0 && thread_start(close_file, (void *)(intptr_t)fd) != RLSHM_OK)
        close(fd);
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

/* Reads the record at `at` into the reader's buffer. `out->change` is 0 if there is no whole record there. */
static rlshm_result read_record(journal_reader *reader, uint64_t at, uint64_t file_bytes, record_head *out) {
    record_head head;
    *out = (record_head){0};
    if (file_bytes - at < sizeof head)
        return RLSHM_OK;
    TRY(journal_read_object(reader, at, sizeof head, (char *)&head));
    if (!head.change || head.change > JOURNAL_COMMIT || head.object_bytes > file_bytes ||
        record_size(&head) > file_bytes - at)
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

/* Finds the last commit record beyond `reader->end`, and reports where it ends and where its batch began.
 * Both are 0 if there is none. */
static rlshm_result find_last_commit(const journal_reader *reader, uint64_t *end, uint64_t *began) {
    *end = *began = 0;
    for (uint64_t at = reader->file_bytes / BLOCK_BYTES * BLOCK_BYTES; at > reader->end; at -= BLOCK_BYTES) {
        record_head head;
        TRY(journal_read_object(reader, at - sizeof head, sizeof head, (char *)&head));
        if (head.change == JOURNAL_COMMIT &&
            head.checksum == checksum_of((char *)&head, sizeof head, at - sizeof head)) {
            *end = at;
            *began = head.detail;
            break;
        }
    }
    return RLSHM_OK;
}

/* Decides whether the first bad record is damage, or only part of an unfinished last batch. A batch is begun
 * only once the one before is durable, so the commit of a later batch shows that this one was once whole. */
static rlshm_result check_tail(const journal_reader *reader, uint64_t wrong_at) {
    uint64_t last_end, last_began;
    TRY(find_last_commit(reader, &last_end, &last_began));
    bool is_damage = reader->end == 0 || last_began > reader->end || reader->end < reader->start.bytes;
    return is_damage
               ? fail_damaged(reader->directory, reader->file,
                              "the record at byte %" PRIu64 " is cut off, or its checksum is wrong", wrong_at)
               : RLSHM_OK;
}

/* Parses the start record, which is in the reader's buffer. The length file's length applies only if it has
 * the same file id. */
static rlshm_result read_start(journal_reader *reader, const record_head *head) {
    const char *name = reader->buffer + sizeof *head;
    if (head->detail == 0 || head->detail > FORMAT_VERSION)
        return fail(RLSHM_E_CORRUPT,
                    "%s/%s has format %" PRIu64 ", and this rlshm reads up to %d: upgrade it",
                    reader->directory->path, reader->file, head->detail, FORMAT_VERSION);
    if (!head->key_bytes || head->key_bytes > RLSHM_MAX_NAME + 1 || head->value_bytes > MAX_JOURNAL_SPEC ||
        strcmp(journal_name_of(name).text, reader->file) != 0)
        return fail_damaged(reader->directory, reader->file, "it is not the journal of that name");
    journal_length start = {.spec_bytes = head->value_bytes};
    memcpy(start.name, name, head->key_bytes);
    memcpy(start.spec, name + head->key_bytes, head->value_bytes);
    memcpy(&start.file_id, reader->buffer + record_label_bytes(head),
           MIN(head->object_bytes, sizeof start.file_id));
    start.bytes = start.file_id == reader->start.file_id ? reader->start.bytes : 0;
    reader->start = start;
    return RLSHM_OK;
}

rlshm_result journal_check_from(journal_reader *reader, uint64_t first) {
    reader->at = reader->end = first;
    for (uint64_t at = first;;) {
        record_head head;
        TRY(read_record(reader, at, reader->file_bytes, &head));
        if (!head.change || (at == 0) != (head.change == JOURNAL_START))
            return check_tail(reader, at);
        if (at == 0)
            TRY(read_start(reader, &head));
        at += record_size(&head);
        reader->end = head.change == JOURNAL_COMMIT ? at : reader->end;
    }
}

/* The length file is read before the journal is measured, since a journal that is in use grows. */
rlshm_result journal_reader_open(const directory *directory, const char *file, journal_reader *out) {
    struct stat status;
    *out =
        (journal_reader){.directory = directory, .file = file, .start = journal_read_length(directory, file)};
    out->fd = openat(directory->fd, file, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (out->fd < 0 && errno == ENOENT)
        return fail(RLSHM_E_CORRUPT, "%s/%s is missing", directory->path, file);
    if (out->fd < 0 || fstat(out->fd, &status) < 0)
        return fail_errno("cannot read %s/%s", directory->path, file);
    out->file_bytes = (uint64_t)status.st_size;
    return journal_check_from(out, 0);
}

rlshm_result journal_salvage(journal_reader *reader) {
    uint64_t last_end, last_began;
    if (!reader->start.name[0] || reader->fd < 0)
        return RLSHM_E_CORRUPT;
    TRY(find_last_commit(reader, &last_end, &last_began));
    reader->end = MAX(MAX(reader->end, last_end), MIN(reader->start.bytes, reader->file_bytes));
    reader->skips_damage = true;
    return RLSHM_OK;
}

rlshm_result journal_next(journal_reader *reader, journal_record *out) {
    for (*out = (journal_record){0}; !out->change && reader->at < reader->end;) {
        record_head head;
        TRY(read_record(reader, reader->at, reader->end, &head));
        if (!head.change && !reader->skips_damage)
            return fail_damaged(reader->directory, reader->file, "it changed while it was read");
        if (head.key_bytes && head.change != JOURNAL_START) {
            const char *key = reader->buffer + sizeof head;
            *out = (journal_record){.change = head.change,
                                    .key = key,
                                    .value = key + head.key_bytes,
                                    .value_bytes = head.value_bytes,
                                    .object_bytes = head.object_bytes,
                                    .object_at = reader->at + record_label_bytes(&head)};
        }
        /* After damage the head is zero, so this steps to the next offset where a record could begin. */
        reader->at += record_size(&head);
    }
    return RLSHM_OK;
}

void journal_reader_close(journal_reader *reader) {
    close_at(&reader->fd);
    free(TAKE(reader->buffer));
}
