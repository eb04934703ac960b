/* A journal is a file of changes to keyed entries. Changes are appended in batches, and each batch takes
 * effect wholly or not at all.
 *
 * A batch ends with a commit record at the end of a block, so a torn write cannot harm an earlier batch. The
 * first batch leads to the whole state, and the file gets its proper name only once that batch is durable.
 * docs/format.md specifies the bytes.
 *
 * Beside each journal is its length file. That is written after each commit, so it never overstates the
 * length. It distinguishes a journal that was truncated or deleted from one whose last batch was never
 * finished. */
#pragma once

#include "disk/manifest.h"

#define JOURNAL_PREFIX "journal-"
#define LENGTH_PREFIX "length-"

typedef struct {
    char text[64];
} journal_name;

/* Returns the file name of a resource's journal. */
journal_name journal_name_of(const char *resource_name);
/* Whether a file has the proper name of a journal. False for a journal that has not been installed yet. */
bool journal_is_named(const char *file);

/* Whether a directory entry stands for a journal: it is either the journal itself, or the length file of a
 * missing journal. If so, `*out` is the journal's file name. */
bool journal_is_listed(const directory *directory, const char *entry, journal_name *out);

#define MAX_JOURNAL_SPEC 256

/* The contents of a length file. The name and the spec are copied from the start record, in case that is
 * lost. */
typedef struct {
    uint64_t checksum; /* of the rest */
    uint64_t file_id;  /* random; the journal's start record has the same id as its object */
    uint64_t bytes;    /* the journal is at least this long */
    uint64_t spec_bytes;
    char name[NAME_FIELD], spec[MAX_JOURNAL_SPEC];
} journal_length;
static_assert(sizeof(journal_length) == 496, "journal_length is part of the format");

/* Reads the length file of the journal `file`. Returns zeros if the length file is missing or damaged. */
journal_length journal_read_length(const directory *directory, const char *file);
/* Makes every length file in the directory durable. */
rlshm_result journal_sync_lengths(const directory *directory);
/* Deletes a journal's length file and then the journal. The caller syncs the directory to make that
 * durable. */
rlshm_result journal_delete(const directory *directory, const char *file);

typedef enum { JOURNAL_START = 1, JOURNAL_SET, JOURNAL_ERASE, JOURNAL_PAD, JOURNAL_COMMIT } journal_change;

/* The head of a record on disk. It is followed by the key with its NUL, the value, the object, and zeros up
 * to a multiple of the head's size. */
typedef struct {
    uint64_t checksum; /* of the rest of the record, seeded with its offset */
    uint32_t change;
    uint16_t key_bytes, value_bytes;
    uint64_t object_bytes;
    uint64_t detail; /* in a start record, the format version; in a commit record, where its batch began */
} record_head;
static_assert(sizeof(record_head) == 32, "record_head is part of the format");

/* The size of the head, the key and the value, which is the offset of the object within the record. */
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
    uint64_t object_bytes; /* 0 means that the entry keeps its current object */
    uint64_t object_at;    /* the object's offset in the file; set by journal_next() */
} journal_record;

typedef struct {
    const directory *directory;
    journal_name name;
    int fd, length_fd;
    journal_length length;
    uint64_t committed, written, reserved; /* file offsets: durable, written and allocated up to here */
    char *buffer;                          /* the records that follow `written` */
    size_t buffered, room;
} journal_writer;

#define JOURNAL_WRITER_NONE ((journal_writer){.fd = -1, .length_fd = -1})

/* Creates a file that is to replace the resource's journal, and adds its start record. After any failure, a
 * writer can only be closed. */
rlshm_result journal_begin(const directory *directory, const char *resource_name, const void *spec,
                           size_t spec_bytes, journal_writer *out);
/* Allocates disk space, so that writes up to the offset `end` cannot find the disk full. Unlike the other
 * functions, this one leaves the writer usable if it fails. */
rlshm_result journal_reserve(journal_writer *writer, uint64_t end);
/* Adds a record to the current batch. The caller copies the record's object to `*object` before its next
 * call. */
rlshm_result journal_add(journal_writer *writer, const journal_record *record, char **object);
/* Writes what the current batch has so far to the disk, so that the commit of a long batch has little to do.
 */
rlshm_result journal_write_out(journal_writer *writer);
/* Ends the current batch and makes it durable. Fails if the file has been deleted or replaced meanwhile. */
rlshm_result journal_commit(journal_writer *writer);
/* Durably renames the file to the journal's proper name, and writes its length file. Commit first. */
rlshm_result journal_install(journal_writer *writer);
/* Closes the file, and removes it unless it was installed. */
void journal_writer_close(journal_writer *writer);
/* The same, but another thread waits for the file system to free a large file's blocks. */
void journal_writer_close_soon(journal_writer *writer);

typedef struct {
    const directory *directory;
    const char *file;
    int fd;
    uint64_t file_bytes;
    uint64_t at, end; /* the offset of the next record, and the end of the last whole batch */
    char *buffer;
    journal_length start; /* from the start record or, if that is lost, from the length file */
    bool skips_damage;
} journal_reader;

#define JOURNAL_READER_NONE ((journal_reader){.fd = -1})

/* Opens a journal and checks the whole file. An unfinished last batch is left out; any other fault is
 * RLSHM_E_CORRUPT. */
rlshm_result journal_reader_open(const directory *directory, const char *file, journal_reader *out);
/* Checks the file from the offset `first`, where a batch starts, and makes the reader continue from there.
 * `first` must be within the file. */
rlshm_result journal_check_from(journal_reader *reader, uint64_t first);
/* After RLSHM_E_CORRUPT, makes the reader skip the damage and return the records that are whole. */
rlshm_result journal_salvage(journal_reader *reader);
/* Reads the next change. `*out` is valid until the next call. After the last change, `out->change` is 0. */
rlshm_result journal_next(journal_reader *reader, journal_record *out);
rlshm_result journal_read_object(const journal_reader *reader, uint64_t at, uint64_t bytes, char *to);
void journal_reader_close(journal_reader *reader);
