/* Loading the GPU plug-in, and calling it. */
#pragma once

#include "base/error.h"
#include "gpu/plugin.h"

/* Loads it on first use. Fails with the reason if there is no plug-in, driver or GPU. */
rlshm_result gpu_require(const gpu_plugin **out);

/* Calls one of its functions, and makes its error ours. */
#define GPU(function, ...)                                                                                   \
    ({                                                                                                       \
        const gpu_plugin *plugin_;                                                                           \
        rlshm_result result_ = gpu_require(&plugin_);                                                        \
        if (result_ == RLSHM_OK && (result_ = plugin_->function(__VA_ARGS__)) != RLSHM_OK)                   \
            error_set("%s", plugin_->error());                                                               \
        result_;                                                                                             \
    })

/* The calling thread's. */
void *gpu_stream(int device);
