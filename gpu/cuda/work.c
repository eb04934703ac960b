/* Queuing copies and kernels on CUDA streams, and waiting for them. */
#include "gpu/cuda/driver.h"
#include "gpu/kernel.h"

extern const char kernel_image[];
__asm__(".pushsection .rodata\n.balign 64\nkernel_image: .incbin \"" KERNEL_IMAGE "\"\n.popsection");

static rlshm_result copy(int to_device, void *to, int from_device, const void *from, uint64_t bytes,
                         void *stream) {
    ON_DEVICE(to_device ? to_device : from_device);
    if (!from_device) {
        CHECK(cuMemcpyHtoDAsync(pointer_of(to), from, bytes, stream));
    } else if (!to_device) {
        CHECK(cuMemcpyDtoHAsync(to, pointer_of(from), bytes, stream));
    } else { /* without peer access, this call goes through the host */
        CUcontext to_context, from_context;
        TRY(context_of(to_device, &to_context));
        TRY(context_of(from_device, &from_context));
        CHECK(cuMemcpyPeerAsync(pointer_of(to), to_context, pointer_of(from), from_context, bytes, stream));
    }
    return RLSHM_OK;
}

static rlshm_result zero(int device, void *address, uint64_t bytes, void *stream) {
    ON_DEVICE(device);
    CHECK(cuMemsetD8Async(pointer_of(address), 0, bytes, stream));
    return RLSHM_OK;
}

/* The module is never unloaded, nor is a second copy that two racing threads may load. */
static rlshm_result load_kernel(int device, const char *name, void **kernel) {
    static CUmodule _Atomic modules[RLSHM_MAX_GPUS + 1];
    ON_DEVICE(device);
    CUmodule module = modules[device];
    if (!module)
        CHECK(cuModuleLoadData(&module, kernel_image));
    modules[device] = module;
    CHECK(cuModuleGetFunction((CUfunction *)kernel, module, name));
    return RLSHM_OK;
}

static rlshm_result launch(int device, void *kernel, uint32_t blocks, const void *arguments, void *stream) {
    ON_DEVICE(device);
    CHECK(cuLaunchKernel(kernel, blocks, 1, 1, KERNEL_THREADS, 1, 1, 0, stream, (void *[]){(void *)arguments},
                         NULL));
    return RLSHM_OK;
}

/* The default stream takes part in the capture of any blocking stream, and the driver then gives an error. */
static rlshm_result is_capturing(int device, void *stream, bool *out) {
    ON_DEVICE(device);
    CUstreamCaptureStatus status;
    CUresult result = cuStreamIsCapturing(stream, &status);
    if (result != CUDA_SUCCESS && result != CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)
        return plugin_fail_cuda(result, "cuStreamIsCapturing");
    *out = result != CUDA_SUCCESS || status != CU_STREAM_CAPTURE_STATUS_NONE;
    return RLSHM_OK;
}

static rlshm_result read_progress(CUresult state, const char *call, bool *is_done) {
    *is_done = state == CUDA_SUCCESS;
    return *is_done || state == CUDA_ERROR_NOT_READY ? RLSHM_OK : plugin_fail_cuda(state, call);
}

static rlshm_result poll_stream(int device, void *stream, bool *is_done) {
    ON_DEVICE(device);
    return read_progress(cuStreamQuery(stream), "cuStreamQuery", is_done);
}

static rlshm_result await_stream(int device, void *stream) {
    ON_DEVICE(device);
    CHECK(cuStreamSynchronize(stream));
    return RLSHM_OK;
}

static rlshm_result await_device(int device) {
    ON_DEVICE(device);
    CHECK(cuCtxSynchronize());
    return RLSHM_OK;
}

static rlshm_result record_event(int device, void *stream, void **event) {
    ON_DEVICE(device);
    if (!*event)
        CHECK(cuEventCreate((CUevent *)event, CU_EVENT_DISABLE_TIMING));
    CHECK(cuEventRecord(*event, stream));
    return RLSHM_OK;
}

static rlshm_result poll_event(int device, void *event, bool *is_done) {
    ON_DEVICE(device);
    return read_progress(cuEventQuery(event), "cuEventQuery", is_done);
}

static rlshm_result follow_event(int device, void *event, void *stream) {
    ON_DEVICE(device);
    CHECK(cuStreamWaitEvent(stream, event, 0));
    return RLSHM_OK;
}

static rlshm_result destroy_event(int device, void *event) {
    ON_DEVICE(device);
    CHECK(cuEventDestroy(event));
    return RLSHM_OK;
}

/* The stream is never destroyed, since PyTorch's allocator remembers every stream that it has seen. */
static rlshm_result background_stream(int device, bool relaxes, void **stream) {
    static CUstream _Atomic streams[RLSHM_MAX_GPUS + 1];
    ON_DEVICE(device);
    CUstream made;
    if (!streams[device]) {
        CHECK(cuStreamCreate(&made, CU_STREAM_NON_BLOCKING));
        if (!atomic_compare_exchange_strong(&streams[device], &(CUstream){NULL}, made))
            CHECK(cuStreamDestroy(made));
    }
    *stream = streams[device];
    if (relaxes)
        scope.capture_mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    return RLSHM_OK;
}

void work_functions(gpu_plugin *table) {
    table->copy = copy;
    table->zero = zero;
    table->load_kernel = load_kernel;
    table->launch = launch;
    table->is_capturing = is_capturing;
    table->poll_stream = poll_stream;
    table->await_stream = await_stream;
    table->await_device = await_device;
    table->record_event = record_event;
    table->poll_event = poll_event;
    table->follow_event = follow_event;
    table->destroy_event = destroy_event;
    table->background_stream = background_stream;
}
