/* Writing chunks. Records are copied to a private buffer, checksummed there and written from there, so a file
 * agrees with its checksums even if the source changes meanwhile. */
#pragma once

#include "disk/chunk.h"

typedef struct chunk_writer chunk_writer;

/* Fills in the payloads of `count` records, numbered from `first`. The records are the chunk's `record_bytes`
 * apart, and each starts with room for its checksum. The writer asks for records in ascending order. */
typedef rlshm_result (*record_source)(void *context, uint64_t first, uint64_t count, char *records);

/* Each write is of about `piece_bytes`, but of at least one record. `max_record_bytes` is the size of the
 * largest record that will be written. `directory` must outlive the writer. */
rlshm_result chunk_writer_new(const directory *directory, size_t piece_bytes, size_t max_record_bytes,
                              chunk_writer **out);
/* Chunks that were not synced are left for the caller to remove. */
void chunk_writer_free(chunk_writer *writer);
void chunk_writer_free_at(chunk_writer **writer);

/* Creates a chunk's file and queues all its writes. After a failure, the writer can only be freed. */
rlshm_result chunk_writer_add(chunk_writer *writer, const chunk *chunk, record_source source, void *context);
/* Makes the contents of all chunks so far durable. Their names are not durable until the directory is
 * synced. */
rlshm_result chunk_writer_sync(chunk_writer *writer);
