/* Declarations that the files of the CUDA plug-in share. The plug-in is a library of its own: it uses only
 * the CUDA driver API, and has its own error message. gpu/plugin.h describes the memory_ and work_
 * functions. */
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

rlshm_result context_enter(int device, bool *entered);
void context_leave(const bool *entered);

/* Makes a device's context current until the end of the scope. */
#define ON_DEVICE(device)                                                                                    \
    AUTO(context_leave) bool entered = false;                                                                \
    TRY(context_enter(device, &entered))

rlshm_result memory_share(int device, gpu_handle *handle, int *fd);
rlshm_result memory_map(int device, const gpu_handle *handle, int fd, bool writable, void **address);
rlshm_result memory_unmap(int device, const gpu_handle *handle, void *address);
rlshm_result memory_allocate(int device, uint64_t bytes, void **address);
rlshm_result memory_release(int device, void *address);
rlshm_result memory_allocate_pinned(int device, uint64_t bytes, void **address);
rlshm_result memory_release_pinned(int device, void *address);

rlshm_result work_copy(int to_device, void *to, int from_device, const void *from, uint64_t bytes,
                       void *stream);
rlshm_result work_convert(int device, const gpu_piece *pieces, uint32_t count, uint32_t blocks, void *stream);
rlshm_result work_await_stream(int device, void *stream);
rlshm_result work_poll_stream(int device, void *stream, bool *is_done);
rlshm_result work_await_device(int device);
rlshm_result work_record_event(int device, void *stream, void **event);
rlshm_result work_await_event(int device, void *event);
