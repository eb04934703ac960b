/* Writing a damaged chunk again, under the same id. Each record comes from the old file if it is whole there,
 * or else from memory, or else is marked as lost. */
#pragma once

#include "disk/chunk.h"

/* Either function may be NULL. */
typedef struct {
    /* Writes one record's payload, or gives false. */
    bool (*refill)(void *context, const chunk *chunk, uint64_t number, char *record);
    void (*lose)(void *context, const chunk *chunk, uint64_t number);
    void *context;
    uint64_t lost; /* counts the lost records */
} chunk_repair;

/* The old file is in `from`, and may be missing or short. The new one replaces any of that name in `to`,
 * which may be the same directory. Its contents are durable on return; its name is not. */
rlshm_result chunk_rewrite(const directory *from, const directory *to, const chunk *chunk,
                           chunk_repair *repair);

/* Looks through the checkpoints of `jobs` for a whole file of that chunk, and puts it in place of the one
 * that `into` has. False if there is none. */
bool chunk_recover(const directory *jobs, const chunk *wanted, const directory *into);

/* Puts the file that `from` has in place of the one that `to` has. */
rlshm_result chunk_replace(const directory *from, const directory *to, uint64_t id);
