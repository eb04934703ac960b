/* Loading the GPU plug-in, and calling it.
 *
 * The core library never links CUDA, so it runs on machines that have none. All GPU work goes through a table
 * of functions (plugin.h), which the plug-in in cuda/ fills in and which is loaded on first use. Built on
 * that table are transfer.h, which copies and casts arrays between devices, staging_pool.h, which uploads
 * results without waiting for them, and import.h, which maps another process's GPU memory. */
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

/* The stream that this thread chose for a device with rlshm_use_stream(), or NULL for the default stream. */
void *gpu_stream(int device);
