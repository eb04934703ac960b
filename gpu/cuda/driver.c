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

/* What the user can do about an error, or "". */
static const char *advice_for(CUresult result) {
    switch (result) {
    case CUDA_ERROR_DEVICE_UNAVAILABLE:
        return ": if the GPU is in exclusive-process mode, only one process can have a context there, and "
               "sharing weights on it needs the default compute mode or MPS";
    case CUDA_ERROR_NO_BINARY_FOR_GPU:
    case CUDA_ERROR_UNSUPPORTED_PTX_VERSION:
        return ": this build has no kernels for this GPU, so build rlshm with a CUDA toolkit that supports "
               "it";
    case CUDA_ERROR_ECC_UNCORRECTABLE:
    case CUDA_ERROR_ILLEGAL_ADDRESS:
    case CUDA_ERROR_ASSERT:
    case CUDA_ERROR_MISALIGNED_ADDRESS:
    case CUDA_ERROR_LAUNCH_FAILED:
    case CUDA_ERROR_UNKNOWN:
        return ": the GPU is lost to this process, so start another, which will find the job's data unharmed";
    default:
        return "";
    }
}

rlshm_result plugin_fail_cuda(CUresult result, const char *call) {
    const char *text = NULL;
    if (cuGetErrorString(result, &text) != CUDA_SUCCESS || !text)
        text = "an unknown error";
    if (result == CUDA_ERROR_OUT_OF_MEMORY)
        return plugin_fail(RLSHM_E_NO_SPACE, "there is no memory left on the GPU");
    return plugin_fail(RLSHM_E_SYSTEM, "CUDA's %.*s failed with %d, %s%s", (int)strcspn(call, "("), call,
                       result, text, advice_for(result));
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
    *out = 0;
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
    *out = (unsigned)device <= RLSHM_MAX_GPUS ? contexts[device] : NULL;
    if (*out)
        return RLSHM_OK;
    CUdevice gpu;
    TRY(device_of(device, &gpu));
    CHECK(cuDevicePrimaryCtxRetain(out, gpu));
    contexts[device] = *out;
    return RLSHM_OK;
}

static rlshm_result enter(int device) {
    CUcontext context;
    TRY(context_of(device, &context));
    CHECK(cuCtxPushCurrent(context));
    return RLSHM_OK;
}

static rlshm_result leave(void) {
    CHECK(cuCtxPopCurrent(&(CUcontext){NULL}));
    return RLSHM_OK;
}

rlshm_result scope_enter(int device, device_scope *scope) {
    TRY(enter(device));
    *scope = (device_scope){.has_entered = true, .capture_mode = CU_STREAM_CAPTURE_MODE_RELAXED};
    CHECK(cuThreadExchangeStreamCaptureMode(&scope->capture_mode));
    return RLSHM_OK;
}

/* These calls can fail only if the GPU is lost. */
void scope_leave(device_scope *scope) {
    if (!scope->has_entered)
        return;
    cuThreadExchangeStreamCaptureMode(&scope->capture_mode);
    cuCtxPopCurrent(&(CUcontext){NULL});
}

static rlshm_result free_bytes(int device, uint64_t *bytes) {
    ON_DEVICE(device);
    CHECK(cuMemGetInfo(bytes, &(size_t){0}));
    return RLSHM_OK;
}

__attribute__((visibility("default"))) gpu_plugin rlshm_gpu_plugin = {
    .version = GPU_PLUGIN_VERSION,
    .error = last_error,
    .start = start,
    .identify = identify,
    .find = find,
    .free_bytes = free_bytes,
    .enter = enter,
    .leave = leave,
};

__attribute__((constructor)) static void add_functions(void) {
    memory_functions(&rlshm_gpu_plugin);
    work_functions(&rlshm_gpu_plugin);
}
