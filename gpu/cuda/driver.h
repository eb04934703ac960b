/* Declarations that the files of the CUDA plug-in share. The plug-in is a library of its own: it uses only
 * the CUDA driver API, and has its own error message. gpu/plugin.h describes its functions. */
#pragma once

#include <cuda.h>

#include "base/base.h"
#include "gpu/plugin.h"

void message_set(const char *format, ...) PRINTF(1, 2);
#define plugin_fail(code, ...) (message_set(__VA_ARGS__), (rlshm_result)(code))
/* Sets the message for a failed driver call, and returns the result code for it. */
rlshm_result plugin_fail_cuda(CUresult result, const char *call);

/* Returns from the calling function unless a driver call succeeds. */
#define CHECK(call)                                                                                          \
    do {                                                                                                     \
        CUresult checked = (call);                                                                           \
        if (checked != CUDA_SUCCESS)                                                                         \
            return plugin_fail_cuda(checked, #call);                                                         \
    } while (0)

static inline CUdeviceptr pointer_of(const void *address) {
    return (CUdeviceptr)(uintptr_t)address;
}

static inline void *address_of(CUdeviceptr pointer) {
    return (void *)(uintptr_t)pointer; // NOLINT(performance-no-int-to-ptr)
}

rlshm_result device_of(int device, CUdevice *out);
/* Returns the device's primary context, which the CUDA runtime, and so PyTorch, also uses. */
rlshm_result context_of(int device, CUcontext *out);

/* What to restore at the end of a call. */
typedef struct {
    bool has_entered;
    CUstreamCaptureMode capture_mode;
} device_scope;

rlshm_result scope_enter(int device, device_scope *scope);
void scope_leave(device_scope *scope);

/* Makes a device's context current until the end of the scope. It also puts the thread in the relaxed capture
 * mode, without which most calls would ruin a CUDA graph that another thread is capturing. */
#define ON_DEVICE(device)                                                                                    \
    AUTO(scope_leave) device_scope scope = {0};                                                              \
    TRY(scope_enter(device, &scope))

/* These fill in the plug-in's table with the functions of memory.c and of work.c. */
void memory_functions(gpu_plugin *table);
void work_functions(gpu_plugin *table);
