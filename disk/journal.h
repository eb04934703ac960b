/* A journal: changes to keyed entries, appended in batches that each count wholly or not at all.
 *
 * A batch ends with a commit record at the end of a block, so a torn write harms no earlier one. The first
 * batch has the whole state, and the file gets its name only once that is durable. docs/format.md specifies
 * the bytes.
 *
 * Beside each journal is its length file, which is written after each commit and so never says too much. It
 * tells a journal that was cut short or deleted from one whose last batch was never finished.
 */
#pragma once

#include "disk/manifest.h"

#define JOURNAL_PREFIX "journal-"
#define LENGTH_PREFIX "length-"

typedef struct {
    char text[64];
} journal_name;

journal_name journal_name_of(const char *resource_name);
/* False also for one that is still in the making. */
bool journal_is_named(const char *file);

/* Whether an entry of the directory stands for a journal: the journal itself, or the length file of one that
 * is missing. */
bool journal_is_listed(const directory *directory, const char *entry, journal_name *out);

#define MAX_JOURNAL_SPEC 256

typedef struct {
    uint64_t checksum; /* of the rest */
    uint64_t file_id;  /* random, and the object of that file's start */
    uint64_t bytes;
    uint64_t spec_bytes; /* the name and the spec are those of the start, in case that is lost */
    char name[NAME_FIELD], spec[MAX_JOURNAL_SPEC];
} journal_length;
static_assert(sizeof(journal_length) == 496, "journal_length is part of the format");

/* Zeros unless the length file is there and whole. */
journal_length journal_read_length(const directory *directory, const char *file);
/* Makes every length file in the directory durable. */
rlshm_result journal_sync_lengths(const directory *directory);
/* Deletes a journal, after its length file. That is durable once the directory is synced. */
rlshm_result journal_delete(const directory *directory, const char *file);

typedef enum { JOURNAL_START = 1, JOURNAL_SET, JOURNAL_ERASE, JOURNAL_PAD, JOURNAL_COMMIT } journal_change;

/* Then come the key with its NUL, the value and the object, and zeros up to a multiple of its own size. */
typedef struct {
    uint64_t checksum; /* of the rest of the record, seeded with its offset */
    uint32_t change;
    uint16_t key_bytes, value_bytes;
    uint64_t object_bytes;
    uint64_t detail; /* of a start, the format; of a commit, where its batch began */
} record_head;
static_assert(sizeof(record_head) == 32, "record_head is part of the format");

static inline uint64_t record_label_bytes(const record_head *head) {
    return sizeof *head + head->key_bytes + head->value_bytes;
}

static inline uint64_t record_size(const record_head *head) {
    return round_up(record_label_bytes(head) + head->object_bytes, sizeof *head);
}

typedef struct {
    journal_change change;
    const char *key;
    const void *value;
    size_t value_bytes;
    uint64_t object_bytes; /* with 0, an entry keeps the object that it has */
    uint64_t object_at;    /* in the file, once it has been read */
} journal_record;

typedef struct {
    const directory *directory;
    journal_name name;
    int fd, length_fd;
    journal_length length;
    uint64_t committed, written, reserved; /* offsets */
    char *buffer;                          /* what follows `written` */
    size_t buffered, room;
} journal_writer;

#define JOURNAL_WRITER_NONE ((journal_writer){.fd = -1, .length_fd = -1})

/* Begins a file that is to replace the resource's journal. After any failure, a writer can only be closed. */
rlshm_result journal_begin(const directory *directory, const char *resource_name, const void *spec,
                           size_t spec_bytes, journal_writer *out);
/* Sets room on the disk aside, so that writes up to that offset cannot find it full. A failure of this one
 * does the writer no harm. */
rlshm_result journal_reserve(journal_writer *writer, uint64_t end);
/* `*object` is where to put its object, before the next call. */
rlshm_result journal_add(journal_writer *writer, const journal_record *record, char **object);
/* All so far is durable on return. It fails if the file has lost its name meanwhile. */
rlshm_result journal_commit(journal_writer *writer);
/* Gives it its name and its length file, durably. */
rlshm_result journal_install(journal_writer *writer);
/* Removes the file unless it was installed. */
void journal_writer_close(journal_writer *writer);

typedef struct {
    const directory *directory;
    const char *file;
    int fd;
    uint64_t file_bytes;
    uint64_t at, end; /* the end of the last whole batch */
    char *buffer;
    journal_length start; /* what its first record says or, where that is lost, its length file */
    bool skips_damage;
} journal_reader;

#define JOURNAL_READER_NONE ((journal_reader){.fd = -1})

/* Checks the whole file. An unfinished last batch is left out; anything else that is wrong is damage. After
 * RLSHM_E_CORRUPT, journal_salvage() lets the reader give those records that are whole. */
rlshm_result journal_reader_open(const directory *directory, const char *file, journal_reader *out);
/* The same for only what follows a commit. `first` is within the file. */
rlshm_result journal_check_from(journal_reader *reader, uint64_t first);
rlshm_result journal_salvage(journal_reader *reader);
/* The next change. The record lasts until the next call. Its change is 0 after the last. */
rlshm_result journal_next(journal_reader *reader, journal_record *out);
rlshm_result journal_read_object(const journal_reader *reader, uint64_t at, uint64_t bytes, char *to);
void journal_reader_close(journal_reader *reader);
