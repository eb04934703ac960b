/* The I/O engine keeps many reads or writes in flight. Only one thread at a time may use an engine.
 *
 * The engine uses io_uring. Where that is forbidden, as it is by default in Docker, each request is a pread()
 * or pwrite() at the moment it is submitted. Buffers are not registered, so no limit on locked memory
 * applies. */
#pragma once

#include "base/base.h"

/* Offsets, lengths and addresses that are multiples of this suit O_DIRECT on any disk. */
#define BLOCK_BYTES (4 * KIB)

/* One read or write. The caller sets `fd`, `is_write`, `offset` and `bytes`, and the engine sets the rest. */
typedef struct {
    char *buffer; /* owned by the engine */
    size_t index; /* of this request, from 0 to the engine's depth - 1 */
    int fd;
    bool is_write;
    uint64_t offset;
    size_t bytes;
    size_t done; /* less than `bytes` after an error, or at the end of the file */
    int error;   /* an errno, or 0 */
} io_request;

typedef struct engine engine;

#define ENGINE_MAX_DEPTH 64

/* Set by the supervisor, which expects interruptions, so that it keeps no descriptor of an idle ring. */
extern bool engine_closes_rings;

/* Makes an engine with `depth` requests, each with a buffer of `buffer_bytes`. */
rlshm_result engine_new(size_t depth, size_t buffer_bytes, engine **out);
/* Waits for the requests in flight, and frees the engine. */
void engine_free(engine *engine);
/* True in a forked child of the process that made the engine. The child may only free it. */
bool engine_is_inherited(const engine *engine);

/* Returns a request for the caller to fill in and submit, or NULL if all are in flight. The request is not
 * reserved, so submit it before any other call on the engine. */
io_request *engine_idle_request(engine *engine);
void engine_submit(engine *engine, io_request *request);
/* Waits for any request to end, and returns it, now idle again. Returns NULL if none is in flight. */
io_request *engine_collect(engine *engine);
