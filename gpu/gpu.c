#include "gpu/gpu.h"

#include <dlfcn.h>

#include "base/lock.h"
#include "base/wait.h"

#define PLUGIN_FILE "librlshm_cuda.so"

static const gpu_plugin *_Atomic loaded;
static _Atomic uint32_t started_in; /* the process_generation in which CUDA was started */

/* The plug-in is never closed, since CUDA cannot be unloaded. */
static rlshm_result load(const gpu_plugin **out) {
    void *library = dlopen(PLUGIN_FILE, RTLD_NOW | RTLD_LOCAL);
    const char *why = library ? "" : dlerror();
    if (strncmp(why, "libcuda.so", strlen("libcuda.so")) == 0)
        return fail(RLSHM_E_SYSTEM, "there is no NVIDIA driver here (%s)", why);
    if (strstr(why, "undefined symbol"))
        return fail(RLSHM_E_SYSTEM, "the NVIDIA driver is too old: upgrade it (%s)", why);
    if (!library)
        return fail(RLSHM_E_SYSTEM,
                    "this rlshm has no GPU plug-in: build it where the CUDA toolkit is installed (%s)", why);
    *out = dlsym(library, "rlshm_gpu_plugin");
    if (!*out || (*out)->version != GPU_PLUGIN_VERSION)
        return fail(RLSHM_E_SYSTEM, PLUGIN_FILE " is of another version of rlshm");
    int count;
    rlshm_result result = (*out)->start(&count);
    return result == RLSHM_OK ? RLSHM_OK : fail(result, "%s", (*out)->error());
}

rlshm_result gpu_require(const gpu_plugin **out) {
    will_block();
    *out = atomic_load(&loaded);
    if (*out && started_in != process_generation)
        return fail(RLSHM_E_SYSTEM,
                    "CUDA cannot be used in a child that was forked after it started: use spawn");
    if (*out)
        return RLSHM_OK;
    TRY(load(out));
    started_in = process_generation;
    atomic_store(&loaded, *out);
    return RLSHM_OK;
}

rlshm_result rlshm_gpu_count(int *count) {
    return GPU(start, count);
}

const gpu_plugin *gpu_in_use(void) {
    return started_in == process_generation ? atomic_load(&loaded) : NULL;
}
