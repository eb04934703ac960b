/* Loading the GPU plug-in, and calling it.
 *
 * The core library never links CUDA, so it runs on machines that have none. All GPU work goes through a table
 * of functions (plugin.h), which the plug-in in cuda/ fills in and which is loaded on first use. Built on
 * that table are:
 *
 *   streams.h        the caller's stream, launching kernels (kernel.h), and waiting
 *   transfer.h       copying and casting arrays between devices
 *   upload.h         sending a call's results to a GPU through pinned memory (pinned_pool.h)
 *   download.h       fetching a call's arguments the same way
 *   registration.h   pinning shared memory, so that a GPU copies it directly
 *   import.h         mapping another process's GPU memory
 *   range.h          addresses that stay while the memory behind them changes
 *   leftovers.h      releasing any of these without disturbing a CUDA graph's capture
 */
#pragma once

#include "base/error.h"
#include "gpu/plugin.h"

/* Returns the plug-in, and loads it on first use. Fails with the reason if there is no plug-in, driver or
 * GPU, or if this process was forked after CUDA started. */
rlshm_result gpu_require(const gpu_plugin **out);

/* Calls one of the plug-in's functions. After a failure, the plug-in's message becomes the thread's error. */
#define GPU(function, ...)                                                                                   \
    ({                                                                                                       \
        const gpu_plugin *plugin_;                                                                           \
        rlshm_result result_ = gpu_require(&plugin_);                                                        \
        if (result_ == RLSHM_OK && (result_ = plugin_->function(__VA_ARGS__)) != RLSHM_OK)                   \
            error_set("%s", plugin_->error());                                                               \
        result_;                                                                                             \
    })

/* The same for cleaning up, which must leave the thread's error alone. Such a call fails only if the GPU is
 * lost or in a forked child, and then nothing is left to release. */
#define GPU_CLEAN_UP(function, ...)                                                                          \
    do {                                                                                                     \
        const gpu_plugin *plugin_ = gpu_in_use();                                                            \
        if (plugin_)                                                                                         \
            plugin_->function(__VA_ARGS__);                                                                  \
    } while (0)

/* Returns the plug-in if this process has started it, and else NULL. */
const gpu_plugin *gpu_in_use(void);

/* A GPU's bit in a set of GPUs. */
static inline uint64_t gpu_bit(int device) {
    return (uint64_t)1 << (unsigned)(device - RLSHM_CUDA(0)) % RLSHM_MAX_GPUS;
}
