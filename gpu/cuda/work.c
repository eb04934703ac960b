/* Queuing copies and the kernel on CUDA streams, and waiting for them. */
#include <pthread.h>

#include "gpu/cuda/driver.h"

extern const char kernel_image[];
__asm__(".pushsection .rodata\n.balign 64\nkernel_image: .incbin \"" KERNEL_IMAGE "\"\n.popsection");

/* A device's loaded kernel, and the device memory that holds the list of pieces for a launch. */
typedef struct {
    pthread_mutex_t mutex;
    CUfunction kernel;
    CUdeviceptr list;
    size_t list_bytes;
} kernel_cache;

static kernel_cache kernel_caches[RLSHM_MAX_GPUS + 1] = {
    [0 ... RLSHM_MAX_GPUS] = {PTHREAD_MUTEX_INITIALIZER}};

rlshm_result work_copy(int to_device, void *to, int from_device, const void *from, uint64_t bytes,
                       void *stream) {
    ON_DEVICE(to_device ? to_device : from_device);
    if (!from_device) {
        CHECK(cuMemcpyHtoDAsync(pointer_of(to), from, bytes, stream));
    } else if (!to_device) {
        CHECK(cuMemcpyDtoHAsync(to, pointer_of(from), bytes, stream));
    } else { /* this call needs no peer access */
        CUcontext to_context, from_context;
        TRY(context_of(to_device, &to_context));
        TRY(context_of(from_device, &from_context));
        CHECK(cuMemcpyPeerAsync(pointer_of(to), to_context, pointer_of(from), from_context, bytes, stream));
    }
    return RLSHM_OK;
}

/* Loads the kernel on first use, and grows the list's memory to at least `list_bytes`. */
static rlshm_result kernel_cache_prepare(kernel_cache *cache, size_t list_bytes) {
    if (!cache->kernel) {
        CUmodule module;
        CHECK(cuModuleLoadData(&module, kernel_image));
        CHECK(cuModuleGetFunction(&cache->kernel, module, KERNEL_NAME));
    }
    if (cache->list_bytes >= list_bytes)
        return RLSHM_OK;
    if (cache->list_bytes)
        CHECK(cuMemFree(cache->list));
    cache->list_bytes = 0;
    CHECK(cuMemAlloc(&cache->list, round_up(list_bytes, MIB)));
    cache->list_bytes = round_up(list_bytes, MIB);
    return RLSHM_OK;
}

static rlshm_result launch(kernel_cache *cache, const gpu_piece *pieces, uint32_t count, uint32_t blocks,
                           CUstream stream) {
    TRY(kernel_cache_prepare(cache, count * sizeof *pieces));
    CHECK(cuMemcpyHtoDAsync(cache->list, pieces, count * sizeof *pieces, stream));
    CHECK(cuLaunchKernel(cache->kernel, blocks, 1, 1, KERNEL_THREADS, 1, 1, 0, stream,
                         (void *[]){&cache->list, &count}, NULL));
    CHECK(cuStreamSynchronize(stream));
    return RLSHM_OK;
}

rlshm_result work_convert(int device, const gpu_piece *pieces, uint32_t count, uint32_t blocks,
                          void *stream) {
    ON_DEVICE(device);
    pthread_mutex_lock(&kernel_caches[device].mutex);
    rlshm_result result = launch(&kernel_caches[device], pieces, count, blocks, stream);
    pthread_mutex_unlock(&kernel_caches[device].mutex);
    return result;
}

rlshm_result work_await_stream(int device, void *stream) {
    ON_DEVICE(device);
    CHECK(cuStreamSynchronize(stream));
    return RLSHM_OK;
}

rlshm_result work_poll_stream(int device, void *stream, bool *is_done) {
    ON_DEVICE(device);
    CUresult state = cuStreamQuery(stream);
    *is_done = state != CUDA_ERROR_NOT_READY;
    return *is_done ? work_await_stream(device, stream) : RLSHM_OK; /* this reports any error */
}

rlshm_result work_await_device(int device) {
    ON_DEVICE(device);
    CHECK(cuCtxSynchronize());
    return RLSHM_OK;
}

rlshm_result work_record_event(int device, void *stream, void **event) {
    ON_DEVICE(device);
    CHECK(cuEventCreate((CUevent *)event, CU_EVENT_DISABLE_TIMING));
    CHECK(cuEventRecord(*event, stream));
    return RLSHM_OK;
}

rlshm_result work_await_event(int device, void *event) {
    ON_DEVICE(device);
    CHECK(cuEventSynchronize(event));
    CHECK(cuEventDestroy(event));
    return RLSHM_OK;
}
