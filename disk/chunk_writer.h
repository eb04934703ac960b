/* Writing chunks. Records are checksummed in a private buffer and written from it, so what is on disk
 * agrees with its checksums whatever happens to the source meanwhile. */
#pragma once

#include "disk/chunk.h"

typedef struct chunk_writer chunk_writer;

/* Writes the payloads of `count` records, which lie `record_bytes` apart and start with room for the
 * checksum. It is called in order. */
typedef rlshm_result (*record_source)(void *context, uint64_t first, uint64_t count, char *records);

rlshm_result chunk_writer_new(const directory *directory, size_t piece_bytes, size_t record_bytes,
                              chunk_writer **out);
/* Chunks that were not synced are left for the caller to remove. */
void chunk_writer_free(chunk_writer *writer);
void chunk_writer_free_at(chunk_writer **writer);

/* Creates the file and queues all of it. After a failure, the writer can only be freed. */
rlshm_result chunk_writer_add(chunk_writer *writer, const chunk *chunk, record_source source, void *context);
/* The contents of all chunks so far are durable on return; their names are not. */
rlshm_result chunk_writer_sync(chunk_writer *writer);
