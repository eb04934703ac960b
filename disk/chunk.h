/* A chunk is an immutable file of records of one size, followed by zeros up to a whole block.
 *
 * A record is a checksum and a payload. The checksum is seeded with the chunk's id and the record's number.
 * So a single record can be read and trusted, and a record at the wrong position or in the wrong file fails
 * its check. A chunk's id is random, and is also its file name. docs/format.md specifies the bytes. */
#pragma once

#include "base/checksum.h"
#include "disk/engine.h"
#include "disk/files.h"

#define CHECKSUM_BYTES 8
#define MAX_RECORD_BYTES (16 * GIB)
#define MAX_CHUNK_BYTES ((uint64_t)1 << 46)

typedef struct {
    uint64_t id;
    uint64_t first, count; /* the range of record numbers; in a table, these are row ids */
    uint64_t record_bytes;
} chunk;
static_assert(sizeof(chunk) == 32, "chunk is part of the manifest");

static inline uint64_t chunk_file_bytes(const chunk *chunk) {
    return round_up(chunk->count * chunk->record_bytes, BLOCK_BYTES);
}

#define CHUNK_NAME_BYTES 24
const char *chunk_name(uint64_t id, char name[CHUNK_NAME_BYTES]);
/* A chunk's file name, valid until the end of the enclosing block. */
#define CHUNK_NAME(id) chunk_name(id, (char[CHUNK_NAME_BYTES]){0})

static inline uint64_t record_checksum(const chunk *chunk, uint64_t number, const char *record) {
    return checksum(record + CHECKSUM_BYTES, chunk->record_bytes - CHECKSUM_BYTES, chunk->id + number);
}

/* A record is lost if it was found damaged and could not be repaired. Its checksum is then inverted, and its
 * payload is filled with this byte. */
#define LOST_BYTE 0xff

typedef enum { RECORD_WHOLE, RECORD_LOST, RECORD_DAMAGED } record_state;

static inline record_state record_check(const chunk *chunk, uint64_t number, const char *record) {
    uint64_t stored, computed = record_checksum(chunk, number, record);
    memcpy(&stored, record, sizeof stored);
    if (LIKELY(stored == computed))
        return RECORD_WHOLE;
    return stored == ~computed ? RECORD_LOST : RECORD_DAMAGED;
}

/* Opens a chunk's file, with O_DIRECT if the file system supports that. On failure, returns -1 and sets
 * errno. */
int chunk_open(const directory *directory, uint64_t id, int flags);
/* Checks that the chunk's file exists and has the right size. It does not read the records. */
rlshm_result chunk_check_file(const directory *directory, const chunk *chunk);
/* Makes a hard link to the chunk in another directory. */
rlshm_result chunk_link(const directory *from, const directory *to, uint64_t id);
