/* A fake CUDA driver for machines with no GPU. It is built as libcuda.so.1, and the real plug-in runs on it.
 *
 * It has four devices, in the order of $CUDA_VISIBLE_DEVICES, whose memory is in memfds. A device address
 * cannot be dereferenced. Queued work runs as late as CUDA allows, which is when something waits for it.
 * Whatever would be undefined on a GPU, such as work on memory that has been unmapped, aborts the process.
 *
 * A file in $FAKE_GPU switches a behaviour on: "old-driver", "no-fd", "full", "nccl-hangs" or
 * "nccl-fails". */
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

/* Returns the host address behind `bytes` of device memory. The memory must be on `gpu`, unless that is
 * -1. */
char *resolve(CUdeviceptr pointer, size_t bytes, int gpu, bool to_write);
bool is_pinned(const void *address);

/* Queues a copy between devices on a default stream, for the fake NCCL. */
void fake_queue_copy(int ordinal, CUdeviceptr to, CUdeviceptr from, size_t bytes);
