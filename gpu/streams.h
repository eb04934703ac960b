/* The caller's stream on each GPU: queuing kernels there, and waiting for it.
 *
 * A call must not return while a copy of its own can still run, so it cannot give up halfway. It therefore
 * waits first for the work that the caller has queued, which may be long, and only that wait honours the
 * timeout and Ctrl-C. */
#pragma once

#include "base/wait.h"
#include "gpu/gpu.h"
#include "tensor/array.h"

/* The stream that this thread chose for a device with rlshm_use_stream(), or NULL for the default stream. */
void *gpu_stream(int device);

/* A kernel, which each GPU loads on first use. */
typedef struct {
    const char *name;
    void *_Atomic loaded[RLSHM_MAX_GPUS + 1];
} gpu_kernel;

#define GPU_KERNEL(kernel_name)                                                                              \
    { .name = "rlshm_" #kernel_name }

/* Loads a kernel ahead of its first launch, which a capture may not allow. */
rlshm_result gpu_load(gpu_kernel *kernel, int device);
rlshm_result gpu_launch(gpu_kernel *kernel, int device, uint64_t blocks, const void *arguments);

/* Fails if the caller's stream is being captured in a CUDA graph. */
rlshm_result gpu_refuse_capture(int device);

/* These wait for an event, for what is in the caller's stream now, and for the stream of each GPU that has
 * one of the tree's arrays. They wait for at least a second whatever the timeout, so that a timeout of 0 does
 * not fail behind ordinary work. The last two refuse a capture. */
rlshm_result gpu_await_event(int device, void *event, waiter *wait);
rlshm_result gpu_await_stream(int device, waiter *wait);
rlshm_result gpu_await_tree(const rlshm_tree *tree, waiter *wait);
