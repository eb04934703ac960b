#include "disk/engine.h"

#include <liburing.h>
#include <sys/mman.h>

#include "base/error.h"
#include "base/lock.h"
#include "base/text.h"
#include "shm/mapping.h"

/* Small transfers go to the kernel this many bytes at a time. */
#define SUBMIT_BYTES (256 * KIB)
#define MAX_CALL_BYTES GIB

struct engine {
    struct io_uring ring;
    bool has_ring;
    uint32_t generation;
    char *memory;
    size_t memory_bytes, unsubmitted_bytes;
    size_t depth, spare_count, ended_count;
    transfer **spare, **ended; /* two stacks */
    transfer transfers[];
};

rlshm_result engine_new(size_t depth, size_t buffer_bytes, engine **out) {
    AUTO_FREE engine *made = calloc(1, sizeof *made + depth * (sizeof(transfer) + 2 * sizeof(void *)));
    if (!made)
        return fail_memory();
    made->memory_bytes = depth * buffer_bytes;
    made->memory = map_aligned(made->memory_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    if (!made->memory)
        return fail_errno("cannot allocate %s of disk buffers", SIZE_TEXT(made->memory_bytes));
    madvise(made->memory, made->memory_bytes, MADV_HUGEPAGE);
    /* Copy-on-write after a fork would part a buffer from the pages that the disk is filling. */
    madvise(made->memory, made->memory_bytes, MADV_WIPEONFORK);
    made->depth = made->spare_count = depth;
    made->spare = (transfer **)(made->transfers + depth);
    made->ended = made->spare + depth;
    for (size_t i = 0; i < depth; i++) {
        made->transfers[i] = (transfer){.buffer = made->memory + i * buffer_bytes, .index = i};
        made->spare[depth - 1 - i] = &made->transfers[i];
    }
    made->generation = process_generation;
    made->has_ring = io_uring_queue_init((unsigned)depth, &made->ring, 0) == 0;
    *out = TAKE(made);
    return RLSHM_OK;
}

bool engine_is_inherited(const engine *engine) {
    return engine->generation != process_generation;
}

void engine_free(engine *engine) {
    if (!engine)
        return;
    while (!engine_is_inherited(engine) && engine_collect(engine))
        continue;
    if (engine->has_ring)
        io_uring_queue_exit(&engine->ring);
    munmap(engine->memory, engine->memory_bytes);
    free(engine);
}

transfer *engine_spare(engine *engine) {
    return engine->spare_count ? engine->spare[engine->spare_count - 1] : NULL;
}

/* Takes the result of one call. False if there is more to do. */
static bool advance(transfer *transfer, ssize_t result) {
    if (result == -EINTR || result == -EAGAIN)
        return false;
    if (result < 0 || (result == 0 && transfer->is_write))
        transfer->error = result < 0 ? (int)-result : ENOSPC;
    transfer->done += (size_t)MAX(result, 0);
    return result <= 0 || transfer->done == transfer->bytes ||
           (!transfer->is_write && transfer->done % BLOCK_BYTES);
}

static ssize_t call_now(const transfer *transfer) {
    char *data = transfer->buffer + transfer->done;
    size_t bytes = transfer->bytes - transfer->done;
    off_t offset = (off_t)(transfer->offset + transfer->done);
    ssize_t result = transfer->is_write ? pwrite(transfer->fd, data, bytes, offset)
                                        : pread(transfer->fd, data, bytes, offset);
    return result < 0 ? -errno : result;
}

static void queue(engine *engine, transfer *transfer) {
    struct io_uring_sqe *entry = io_uring_get_sqe(&engine->ring); /* the ring has one for each transfer */
    unsigned bytes = (unsigned)MIN(transfer->bytes - transfer->done, MAX_CALL_BYTES);
    io_uring_prep_rw(transfer->is_write ? IORING_OP_WRITE : IORING_OP_READ, entry, transfer->fd,
                     transfer->buffer + transfer->done, bytes, transfer->offset + transfer->done);
    io_uring_sqe_set_data(entry, transfer);
    engine->unsubmitted_bytes += bytes;
    if (engine->unsubmitted_bytes >= SUBMIT_BYTES && io_uring_submit(&engine->ring) >= 0)
        engine->unsubmitted_bytes = 0;
}

void engine_submit(engine *engine, transfer *transfer) {
    engine->spare_count--;
    transfer->done = 0;
    transfer->error = 0;
    if (engine->has_ring) {
        queue(engine, transfer);
        return;
    }
    while (!advance(transfer, call_now(transfer)))
        continue;
    engine->ended[engine->ended_count++] = transfer;
}

static transfer *await_completion(engine *engine) {
    for (;;) {
        struct io_uring_cqe *completion;
        if (io_uring_peek_cqe(&engine->ring, &completion) != 0) {
            /* It fails for a signal or a passing shortage. Giving up would leave the buffers in use. */
            int result = io_uring_submit_and_wait(&engine->ring, 1);
            if (result < 0 && result != -EINTR)
                usleep(1000);
            engine->unsubmitted_bytes = 0;
            continue;
        }
        transfer *ended = io_uring_cqe_get_data(completion);
        int result = completion->res;
        io_uring_cqe_seen(&engine->ring, completion);
        if (advance(ended, result))
            return ended;
        queue(engine, ended);
    }
}

transfer *engine_collect(engine *engine) {
    if (engine->spare_count == engine->depth)
        return NULL;
    transfer *ended = engine->has_ring ? await_completion(engine) : engine->ended[--engine->ended_count];
    engine->spare[engine->spare_count++] = ended;
    return ended;
}
