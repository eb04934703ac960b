/* The CUDA plug-in's errors, start-up, devices and contexts, and its table of functions. */
#include "gpu/cuda/driver.h"

#include <stdarg.h>

static _Thread_local char message[512];

static const char *last_error(void) {
    return message;
}

void message_set(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
}

rlshm_result plugin_fail_cuda(CUresult result, const char *call) {
    const char *text = NULL;
    if (cuGetErrorString(result, &text) != CUDA_SUCCESS || !text)
        text = "an unknown error";
    if (result == CUDA_ERROR_OUT_OF_MEMORY)
        return plugin_fail(RLSHM_E_NO_SPACE, "there is no memory left on the GPU");
    return plugin_fail(RLSHM_E_SYSTEM, "CUDA's %.*s failed with %d, %s", (int)strcspn(call, "("), call,
                       result, text);
}

static rlshm_result start(int *count) {
    int version;
    CHECK(cuDriverGetVersion(&version));
    if (version / 1000 < CUDA_VERSION / 1000)
        return plugin_fail(
            RLSHM_E_SYSTEM,
            "the NVIDIA driver is too old: it has CUDA %d.%d, and this rlshm was built for CUDA %d",
            version / 1000, version % 1000 / 10, CUDA_VERSION / 1000);
    CUresult started = cuInit(0);
    if (started == CUDA_ERROR_NO_DEVICE)
        return plugin_fail(RLSHM_E_SYSTEM, "no GPU is visible to this process");
    if (started != CUDA_SUCCESS)
        return plugin_fail_cuda(started, "cuInit");
    CHECK(cuDeviceGetCount(count));
    *count = MIN(*count, RLSHM_MAX_GPUS);
    return RLSHM_OK;
}

rlshm_result device_of(int device, CUdevice *out) {
    int count, ordinal = device - RLSHM_CUDA(0);
    CHECK(cuDeviceGetCount(&count));
    if (ordinal < 0 || ordinal >= MIN(count, RLSHM_MAX_GPUS))
        return plugin_fail(RLSHM_E_SCHEMA, "there is no cuda:%d: this process sees %d GPUs", ordinal, count);
    CHECK(cuDeviceGet(out, ordinal));
    return RLSHM_OK;
}

static rlshm_result identify(int device, gpu_identity *out) {
    CUdevice gpu;
    CUuuid uuid;
    size_t total;
    int maps, exports;
    TRY(device_of(device, &gpu));
    CHECK(cuDeviceGetUuid_v2(&uuid, gpu)); /* v2 tells MIG instances apart */
    CHECK(cuDeviceGetPCIBusId(out->pci_address, sizeof out->pci_address, gpu));
    CHECK(cuDeviceTotalMem(&total, gpu));
    CHECK(cuDeviceGetAttribute(&maps, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, gpu));
    CHECK(
        cuDeviceGetAttribute(&exports, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, gpu));
    memcpy(&out->uuid, &uuid, sizeof uuid);
    out->total_bytes = total;
    out->shares_by_fd = maps && exports;
    return RLSHM_OK;
}

static rlshm_result find(const gpu_uuid *uuid, int *device) {
    int count;
    TRY(start(&count));
    for (*device = RLSHM_CUDA(0); *device < RLSHM_CUDA(count); ++*device) {
        gpu_identity gpu;
        TRY(identify(*device, &gpu));
        if (gpu_uuid_equal(&gpu.uuid, uuid))
            return RLSHM_OK;
    }
    return plugin_fail(RLSHM_E_NOT_FOUND, "%s is not visible to this process: see CUDA_VISIBLE_DEVICES",
                       GPU_UUID_TEXT(uuid));
}

/* A context is never released. Two threads that race to retain it get the same one. */
rlshm_result context_of(int device, CUcontext *out) {
    static CUcontext _Atomic contexts[RLSHM_MAX_GPUS + 1];
    CUdevice gpu;
    TRY(device_of(device, &gpu));
    *out = contexts[device];
    if (!*out)
        CHECK(cuDevicePrimaryCtxRetain(out, gpu));
    contexts[device] = *out;
    return RLSHM_OK;
}

rlshm_result context_enter(int device, bool *entered) {
    CUcontext context;
    TRY(context_of(device, &context));
    CHECK(cuCtxPushCurrent(context));
    *entered = true;
    return RLSHM_OK;
}

void context_leave(const bool *entered) {
    if (*entered)
        cuCtxPopCurrent(&(CUcontext){NULL}); /* fails only with nothing pushed */
}

static rlshm_result enter(int device) {
    return context_enter(device, &(bool){false});
}

static rlshm_result leave(void) {
    context_leave(&(bool){true});
    return RLSHM_OK;
}

__attribute__((visibility("default"))) const gpu_plugin rlshm_gpu_plugin = {
    .version = GPU_PLUGIN_VERSION,
    .error = last_error,
    .start = start,
    .identify = identify,
    .find = find,
    .share = memory_share,
    .map = memory_map,
    .unmap = memory_unmap,
    .allocate = memory_allocate,
    .release = memory_release,
    .allocate_pinned = memory_allocate_pinned,
    .release_pinned = memory_release_pinned,
    .copy = work_copy,
    .convert = work_convert,
    .await_stream = work_await_stream,
    .await_device = work_await_device,
    .record_event = work_record_event,
    .await_event = work_await_event,
    .poll_stream = work_poll_stream,
    .enter = enter,
    .leave = leave,
};
