/* The fake CUDA driver's devices and contexts. */
#include <limits.h>

#include "tests/doubles/double.h"

struct CUctx_st {
    int unused;
};

static pthread_mutex_t mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static struct CUctx_st contexts[DEVICES];
static _Thread_local CUcontext stack[8];
static _Thread_local int depth;
int fake_lost, fake_failed_launch, fake_stalled, fake_idle;
int fake_contexts; /* a bit for each GPU on which this process has made one */

bool lock_driver(void) {
    return pthread_mutex_lock(&mutex) == 0;
}

void unlock_driver(const bool *locked) {
    (void)locked;
    pthread_mutex_unlock(&mutex);
}

bool switched_on(const char *name) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", getenv("FAKE_GPU") ? getenv("FAKE_GPU") : "/nonexistent", name);
    return access(path, F_OK) == 0;
}

int gpu_at(int ordinal) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    visible = visible ? visible : "0,1,2,3";
    visible += strncmp(visible, "MIG-", 4) == 0 ? 4 : 0;
    return ordinal >= 0 && 2 * (size_t)ordinal < strlen(visible) ? visible[2 * ordinal] - '0' : -1;
}

int gpu_of(CUcontext context) {
    return (int)(context - contexts);
}

int current_gpu(void) {
    return depth ? gpu_of(stack[depth - 1]) : -1;
}

int fake_context_depth(void) {
    return depth;
}

CUresult cuGetErrorString(CUresult error, const char **pStr) {
    *pStr = error == CUDA_ERROR_INVALID_CONTEXT ? "invalid device context" : "refused";
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *driverVersion) {
    *driverVersion = switched_on("old-driver") ? 11080 : CUDA_VERSION;
    return CUDA_SUCCESS;
}

CUresult cuInit(unsigned Flags) {
    return Flags == 0 && gpu_at(0) >= 0 ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDeviceGetCount(int *count) {
    for (*count = 0; gpu_at(*count) >= 0;)
        ++*count;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    *device = ordinal;
    return gpu_at(ordinal) < 0 ? CUDA_ERROR_INVALID_DEVICE : CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice dev) {
    memset(uuid, 0xa0 + gpu_at(dev), sizeof *uuid);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *pciBusId, int len, CUdevice dev) {
    static const char *const buses[] = {"1B", "3B", "9B", "D8"};
    snprintf(pciBusId, (size_t)len, "0000:%s:00.0", buses[gpu_at(dev) & 3]);
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice dev) {
    *bytes = gpu_at(dev) >= 0 ? GIB : 0;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *pi, CUdevice_attribute attrib, CUdevice dev) {
    *pi = gpu_at(dev) >= 0 && !(attrib == CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED &&
                                switched_on("no-fd"));
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *pctx, CUdevice dev) {
    if (switched_on("exclusive"))
        return CUDA_ERROR_DEVICE_UNAVAILABLE;
    int gpu = gpu_at(dev);
    REQUIRE(gpu >= 0);
    fake_contexts |= 1 << gpu;
    *pctx = &contexts[gpu];
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext ctx) {
    REQUIRE(depth < (int)COUNT_OF(stack));
    stack[depth++] = ctx;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *pctx) {
    REQUIRE(depth > 0);
    *pctx = stack[--depth];
    return CUDA_SUCCESS;
}
