/* A fake CUDA driver for machines with no GPU. It is built as libcuda.so.1, and the real plug-in runs on it.
 *
 * It has four devices, in the order of $CUDA_VISIBLE_DEVICES, whose memory is in memfds. Only a kernel can
 * dereference a device address. Queued work runs as late as CUDA allows, which is when something waits for
 * it, and the bytes of a copy arrive in no order. Whatever would be undefined on a GPU, such as work on
 * memory that has been unmapped or a misaligned load, ends the process. A call that CUDA forbids during a
 * capture ruins it.
 *
 * A file in $FAKE_GPU switches a behaviour on: "old-driver", "no-fd", "no-peers", "no-registering",
 * "exclusive", "full", "nccl-2.26", "nccl-hangs" or "nccl-fails". The fake_ variables below do so for one
 * process. */
#pragma once

#include <cuda.h>
#include <pthread.h>

#include "base/base.h"

#define DEVICES 4
#define GRANULE (2 * MIB)

#define REQUIRE(condition)                                                                                   \
    do {                                                                                                     \
        if (!(condition)) {                                                                                  \
            fprintf(stderr, "fake CUDA: %s: not %s\n", __func__, #condition);                                \
            abort();                                                                                         \
        }                                                                                                    \
    } while (0)

/* LOCKED holds the driver's one recursive mutex until the end of the scope. */
bool lock_driver(void);
void unlock_driver(const bool *locked);
#define LOCKED AUTO(unlock_driver) __attribute__((unused)) bool locked = lock_driver()

/* Whether $FAKE_GPU has a file of that name. */
bool switched_on(const char *name);
int gpu_at(int ordinal); /* the physical GPU behind a visible ordinal, or -1 */
int current_gpu(void);   /* -1 with no context */
int gpu_of(CUcontext context);

extern int fake_lost;          /* every call that needs a context fails */
extern int fake_failed_launch; /* the launch with this number, counting from now, fails */
extern int fake_stalled;       /* polling runs no work */
extern int fake_idle;          /* work is dropped, so that only the host's cost is left */

#define UNLESS_LOST                                                                                          \
    if (fake_lost)                                                                                           \
    return CUDA_ERROR_LAUNCH_FAILED

/* ---- memory.c ---- */

/* Returns the host address behind `bytes` of device memory. `gpu` must have access to it, unless that is -1.
 */
char *resolve(CUdeviceptr pointer, size_t bytes, int gpu, bool to_write);
/* Whether host memory is pinned or registered. A range must not be so in part. */
bool is_pinned(const void *address, size_t bytes);
/* Makes a GPU's addresses usable by its kernels, or with -1 unusable again. */
void expose_memory(int gpu);
void free_now(CUdeviceptr pointer);
int fake_regions(void); /* counts allocations and reservations */

/* ---- streams.c ---- */

typedef struct work {
    enum { TO_DEVICE, TO_HOST, BETWEEN, FILL, KERNEL_LAUNCH, FREE, AWAIT } kind;
    CUdeviceptr to, from;
    char *host;   /* the host's side of a copy, or a kernel's arguments */
    size_t owned; /* the size of `host`, if that is this item's own copy */
    size_t bytes;
    CUfunction kernel;
    CUstream awaited;
    uint64_t count; /* a kernel's blocks, or how much of `awaited` must be done */
    struct work *next;
} work;

struct CUstream_st {
    int gpu;
    work *first, *last;
    uint64_t queued, done;
    CUgraph capture; /* NULL unless it is being captured */
};

CUstream stream_of(CUstream given);
/* Queues a copy of `wanted`, or adds it to the stream's capture. */
CUresult queue_work(CUstream stream, work wanted);
/* Queues a copy between devices on a default stream, for the fake NCCL. */
void fake_queue_copy(int ordinal, CUdeviceptr to, CUdeviceptr from, size_t bytes);

/* ---- graphs.c ---- */

CUresult capture_add(CUgraph graph, work *item);
/* These ruin the captures that forbid the call, and return the driver's error if there are any. */
CUresult check_unsafe_call(void);
CUresult check_not_capturing(CUstream stream);
CUresult check_none_capturing(int gpu);

#define PASS(call)                                                                                           \
    do {                                                                                                     \
        CUresult passed = (call);                                                                            \
        if (passed != CUDA_SUCCESS)                                                                          \
            return passed;                                                                                   \
    } while (0)

/* ---- kernels.c ---- */

/* The ith of `count` numbers in an order that `turn` chooses. */
uint64_t shuffled(uint64_t i, uint64_t count, uint64_t turn);
void run_kernel(const work *launch, int gpu);
