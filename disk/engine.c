#include "disk/engine.h"

#include <liburing.h>
#include <sys/mman.h>

#include "base/error.h"
#include "base/lock.h"
#include "base/text.h"
#include "shm/mapping.h"

/* Small requests are passed to the kernel together, once they add up to this many bytes. */
#define SUBMIT_BYTES (256 * KIB)
#define MAX_CALL_BYTES GIB

typedef struct {
    struct io_uring ring;
    uint32_t generation; /* the process_generation in which it was made */
} reusable_ring;

/* Some milliseconds after a ring is closed, the kernel interrupts each thread that used it, as a signal
 * would. A program would see an EINTR or a short write. So an engine leaves its ring here for the next one.
 */
static reusable_ring *_Atomic spare_rings[256];
bool engine_closes_rings;

static void ring_close(reusable_ring *closing) {
    io_uring_queue_exit(&closing->ring);
    free(closing);
}

/* Returns NULL if io_uring is refused. */
static reusable_ring *ring_take(void) {
    for (size_t i = 0; i < COUNT_OF(spare_rings); i++) {
        reusable_ring *spare = spare_rings[i] ? atomic_exchange(&spare_rings[i], NULL) : NULL;
        if (spare && spare->generation == process_generation)
            return spare;
        if (spare)
            ring_close(spare);
    }
    AUTO_FREE reusable_ring *made = malloc(sizeof *made);
    if (!made || io_uring_queue_init(ENGINE_MAX_DEPTH, &made->ring, 0) != 0)
        return NULL;
    made->generation = process_generation;
    return TAKE(made);
}

static void ring_give_back(reusable_ring *idle) {
    for (size_t i = 0; !engine_closes_rings && i < COUNT_OF(spare_rings); i++)
        if (atomic_compare_exchange_strong(&spare_rings[i], &(reusable_ring *){NULL}, idle))
            return;
    ring_close(idle);
}

struct engine {
    reusable_ring *uring; /* NULL without io_uring */
    uint32_t generation;  /* the process_generation in which the engine was made */
    char *memory;
    size_t memory_bytes, unsubmitted_bytes;
    size_t depth, idle_count, ended_count;
    io_request **idle, **ended; /* two stacks; `ended` is used only without io_uring */
    io_request requests[];
};

rlshm_result engine_new(size_t depth, size_t buffer_bytes, engine **out) {
    ASSERT(depth > 0 && depth <= ENGINE_MAX_DEPTH);
    AUTO_FREE engine *made = calloc(1, sizeof *made + depth * (sizeof(io_request) + 2 * sizeof(void *)));
    if (!made)
        return fail_memory();
    made->memory_bytes = depth * buffer_bytes;
    made->memory = map_aligned(made->memory_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    if (!made->memory)
        return fail_errno("cannot allocate %s of disk buffers", SIZE_TEXT(made->memory_bytes));
    madvise(made->memory, made->memory_bytes, MADV_HUGEPAGE);
    /* After a fork, copy-on-write would separate a buffer from the pages that the disk is filling. */
    madvise(made->memory, made->memory_bytes, MADV_WIPEONFORK);
    made->depth = made->idle_count = depth;
    made->idle = (io_request **)(made->requests + depth);
    made->ended = made->idle + depth;
    for (size_t i = 0; i < depth; i++) {
        made->requests[i] = (io_request){.buffer = made->memory + i * buffer_bytes, .index = i};
        made->idle[depth - 1 - i] = &made->requests[i];
    }
    made->generation = process_generation;
    made->uring = ring_take();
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
    if (engine->uring)
        ring_give_back(engine->uring);
    munmap(engine->memory, engine->memory_bytes);
    free(engine);
}

io_request *engine_idle_request(engine *engine) {
    return engine->idle_count ? engine->idle[engine->idle_count - 1] : NULL;
}

/* Accounts for the result of one read or write call. Returns true if the request has ended. */
static bool advance(io_request *request, ssize_t result) {
    if (result == -EINTR || result == -EAGAIN)
        return false;
    if (result < 0 || (result == 0 && request->is_write))
        request->error = result < 0 ? (int)-result : ENOSPC;
    request->done += (size_t)MAX(result, 0);
    return result <= 0 || request->done == request->bytes ||
           (!request->is_write && request->done % BLOCK_BYTES);
}

static ssize_t call_synchronously(const io_request *request) {
    char *data = request->buffer + request->done;
    size_t bytes = request->bytes - request->done;
    off_t offset = (off_t)(request->offset + request->done);
    ssize_t result = request->is_write ? pwrite(request->fd, data, bytes, offset)
                                       : pread(request->fd, data, bytes, offset);
    return result < 0 ? -errno : result;
}

static void enqueue(engine *engine, io_request *request) {
    struct io_uring_sqe *entry = io_uring_get_sqe(&engine->uring->ring);
    ASSERT(entry); /* the ring has an entry for each request */
    unsigned bytes = (unsigned)MIN(request->bytes - request->done, MAX_CALL_BYTES);
    io_uring_prep_rw(request->is_write ? IORING_OP_WRITE : IORING_OP_READ, entry, request->fd,
                     request->buffer + request->done, bytes, request->offset + request->done);
    io_uring_sqe_set_data(entry, request);
    engine->unsubmitted_bytes += bytes;
    if (engine->unsubmitted_bytes >= SUBMIT_BYTES && io_uring_submit(&engine->uring->ring) >= 0)
        engine->unsubmitted_bytes = 0;
}

void engine_submit(engine *engine, io_request *request) {
    ASSERT(request == engine_idle_request(engine));
    engine->idle_count--;
    request->done = 0;
    request->error = 0;
    if (engine->uring) {
        enqueue(engine, request);
        return;
    }
    while (!advance(request, call_synchronously(request)))
        continue;
    engine->ended[engine->ended_count++] = request;
}

static io_request *await_completion(engine *engine) {
    for (;;) {
        struct io_uring_cqe *completion;
        if (io_uring_peek_cqe(&engine->uring->ring, &completion) != 0) {
            /* This fails only for a signal or a brief shortage. Giving up would leave the buffers in use. */
            int result = io_uring_submit_and_wait(&engine->uring->ring, 1);
            if (result < 0 && result != -EINTR)
                usleep(1000);
            engine->unsubmitted_bytes = 0;
            continue;
        }
        io_request *ended = io_uring_cqe_get_data(completion);
        int result = completion->res;
        io_uring_cqe_seen(&engine->uring->ring, completion);
        if (advance(ended, result))
            return ended;
        enqueue(engine, ended);
    }
}

io_request *engine_collect(engine *engine) {
    if (engine->idle_count == engine->depth)
        return NULL;
    io_request *ended = engine->uring ? await_completion(engine) : engine->ended[--engine->ended_count];
    engine->idle[engine->idle_count++] = ended;
    return ended;
}
