/* Reads and writes with a deep queue, for one thread at a time.
 *
 * The engine uses io_uring. Where that is forbidden, as it is by default in Docker, each transfer is a
 * pread() or pwrite() at the moment it is submitted. Buffers are not registered, so no limit on locked
 * memory applies.
 */
#pragma once

#include "base/base.h"

/* O_DIRECT wants offsets, lengths and addresses that are multiples of this, on any disk. */
#define BLOCK_BYTES (4 * KIB)

typedef struct {
    char *buffer; /* the engine's */
    size_t index; /* among the engine's transfers */
    int fd;
    bool is_write;
    uint64_t offset;
    size_t bytes;
    size_t done; /* less than `bytes` after an error, or at the end of the file */
    int error;   /* an errno, or 0 */
} transfer;

typedef struct engine engine;

rlshm_result engine_new(size_t depth, size_t buffer_bytes, engine **out);
/* Waits for what is under way. A forked child may only free its parent's engines. */
void engine_free(engine *engine);
bool engine_is_inherited(const engine *engine);

/* A transfer that is not under way, for the caller to fill in and submit, or NULL. */
transfer *engine_spare(engine *engine);
void engine_submit(engine *engine, transfer *transfer);
/* Waits for any transfer to end, which then is spare again. NULL if none is under way. */
transfer *engine_collect(engine *engine);
