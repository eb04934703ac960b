/* Reading the records of chunks, with many reads in flight. Only records that pass their checksum, or are
 * marked as lost, reach the caller. */
#pragma once

#include "disk/chunk.h"

/* Some consecutive records of a chunk. */
typedef struct {
    chunk chunk;
    uint64_t first, count;
    uint64_t tag; /* the caller's own number for the first record; later records count up from it */
} span;

typedef struct chunk_reader chunk_reader;

/* Where to read from, and what to do with the records. take() gets the spans in any order, and may get one
 * span in several pieces. `take` may be NULL, to only check the records. */
typedef struct {
    const directory *directory;
    rlshm_result (*take)(void *context, const span *span, const char *records);
    /* If not NULL, this is called when a chunk's file is missing. It returns true to skip the span without
     * error. */
    bool (*may_be_missing)(void *context, const span *span);
    void *context;
    bool refuses_lost; /* makes a lost record an error, where its payload would be mistaken for data */
} chunk_read;

/* Makes a reader with up to `depth` reads in flight. Each read is of about `piece_bytes`, but of at least one
 * record. `record_bytes` is the size of the largest record that will be read. */
rlshm_result chunk_reader_new(size_t depth, size_t piece_bytes, size_t record_bytes, chunk_reader **out);
void chunk_reader_free(chunk_reader *reader);
/* True in a forked child of the process that made the reader. The child may only free it. */
bool chunk_reader_is_inherited(const chunk_reader *reader);

/* Starts to read a span. The first failure stops further reads, and chunk_reader_finish() returns it. */
void chunk_reader_add(chunk_reader *reader, const chunk_read *how, span wanted);
/* Waits for all spans that were added. The reader can then be used again. */
rlshm_result chunk_reader_finish(chunk_reader *reader, const chunk_read *how);

/* After chunk_reader_finish() has failed, returns the first record number of the piece that failed. */
uint64_t chunk_reader_failed_at(const chunk_reader *reader);

/* Reads every byte of the chunks, and returns RLSHM_E_CORRUPT if any is wrong. */
rlshm_result chunks_check(const directory *directory, const chunk *chunks, size_t count);

/* Reads and checks whole chunks, and adds their sizes to `*progress` along the way. `how->take` is called
 * from several threads at once. */
rlshm_result chunks_read(const chunk_read *how, const chunk *chunks, size_t count,
                         _Atomic uint64_t *progress);
