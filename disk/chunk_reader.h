/* Reading records, many at a time. Only records whose checksums hold are handed on. */
#pragma once

#include "disk/chunk.h"

/* Some consecutive records of a chunk. */
typedef struct {
    chunk chunk;
    uint64_t first, count;
    uint64_t tag; /* the caller's, for the first record; it counts up with them */
} span;

typedef struct chunk_reader chunk_reader;

/* Spans come in any order, and in pieces. */
typedef struct {
    const directory *directory;
    rlshm_result (*take)(void *context, const span *span, const char *records);
    /* If not NULL: asked about a file that is not there. True says that it is no loss. */
    bool (*excuse)(void *context, const span *span);
    void *context;
    bool refuses_lost; /* a lost record is an error, since its payload would pass for data */
} chunk_read;

/* Each transfer is about `piece_bytes`, and at least one record of up to `record_bytes`. */
rlshm_result chunk_reader_new(size_t depth, size_t piece_bytes, size_t record_bytes, chunk_reader **out);
void chunk_reader_free(chunk_reader *reader);
bool chunk_reader_is_inherited(const chunk_reader *reader);

/* Asks for a span. The first failure stops further reads, and comes from chunk_reader_finish(). */
void chunk_reader_add(chunk_reader *reader, const chunk_read *job, span wanted);
/* Waits for all that was asked for. The reader can then be used again. */
rlshm_result chunk_reader_finish(chunk_reader *reader, const chunk_read *job);

/* After chunk_reader_finish() has failed: the first record of the span that did. */
uint64_t chunk_reader_failed_at(const chunk_reader *reader);

/* Reads every byte, and gives RLSHM_E_CORRUPT if any is wrong. */
rlshm_result chunks_check(const directory *directory, const chunk *chunks, size_t count);

/* Checks and reads whole chunks, and adds their bytes to `*progress` along the way. `job->take` may be
 * NULL, and is called from several threads. */
rlshm_result chunks_read(const chunk_read *job, const chunk *chunks, size_t count,
                         _Atomic uint64_t *progress);
