/* Repairing a damaged chunk by writing it again under the same id. Each record is taken from the old file if
 * it is whole there, or else from memory. A record that is in neither is marked as lost. */
#pragma once

#include "disk/chunk.h"

/* The caller's part in a repair. Any function may be NULL. */
typedef struct {
    /* Writes one record's payload from memory. Returns false if the payload is not there. */
    bool (*refill)(void *context, const chunk *chunk, uint64_t number, char *record);
    /* Is told of each record that is marked as lost. */
    void (*lose)(void *context, const chunk *chunk, uint64_t number);
    /* Returns true to mark a whole record as lost all the same. */
    bool (*gives_up)(void *context, const chunk *chunk, uint64_t number, const char *record);
    void *context;
    uint64_t lost; /* counts the lost records */
} chunk_repair;

/* Writes a repaired copy of a chunk. The old file is in `from`, and may be missing or short. The new file
 * replaces any of that name in `to`, which may be the same directory. The new contents are durable on return,
 * but the name is not until `to` is synced. */
rlshm_result chunk_rewrite(const directory *from, const directory *to, const chunk *chunk,
                           chunk_repair *repair);

/* Searches the checkpoints of all jobs for a whole copy of the chunk, and links it into `into` in place of
 * the damaged file. Returns false if there is no such copy. */
bool chunk_recover(const directory *jobs, const chunk *wanted, const directory *into);

/* Atomically replaces the chunk's file in `to` by a hard link to its file in `from`. */
rlshm_result chunk_replace(const directory *from, const directory *to, uint64_t id);
