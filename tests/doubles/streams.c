/* The fake CUDA driver's streams, events, copies and kernel launches. The kernel runs on the CPU. */
#include "gpu/cuda/kernel.h"
#include "tests/doubles/double.h"

typedef struct work {
    enum { TO_DEVICE, TO_HOST, BETWEEN, KERNEL } kind;
    CUdeviceptr to, from;
    char *host;
    bool owns_host;
    size_t bytes;
    uint32_t count, blocks;
    struct work *next;
} work;

struct CUstream_st {
    int gpu;
    work *first, *last;
    uint64_t queued, done;
};

struct CUevent_st {
    CUstream stream;
    uint64_t after;
};

/* The first four are the devices' default streams. Unlike CUDA's, they wait for no other stream. */
static struct CUstream_st streams[64] = {{0}, {1}, {2}, {3}};
static size_t stream_count = DEVICES;
static int launches;

int fake_launches(void) {
    return launches;
}

CUresult cuStreamCreate(CUstream *phStream, unsigned Flags) {
    LOCKED;
    REQUIRE(stream_count < COUNT_OF(streams) && current_gpu() >= 0 && Flags == CU_STREAM_NON_BLOCKING);
    *phStream = &streams[stream_count++];
    (*phStream)->gpu = current_gpu();
    return CUDA_SUCCESS;
}

static CUstream stream_of(CUstream given) {
    REQUIRE(current_gpu() >= 0 && (!given || given->gpu == current_gpu()));
    return given ? given : &streams[current_gpu()];
}

static void *duplicate(const void *from, size_t bytes) {
    void *copy = malloc(bytes);
    REQUIRE(copy);
    memcpy(copy, from, bytes);
    return copy;
}

static void run_kernel(const work *launch, int gpu) {
    size_t bytes = launch->count * sizeof(gpu_piece);
    AUTO_FREE gpu_piece *pieces = duplicate(resolve(launch->from, bytes, gpu, false), bytes);
    for (gpu_piece *each = pieces; each < pieces + launch->count; each++) {
        uint64_t dense = each->ndim ? 1 : each->elements;
        each->to = resolve((CUdeviceptr)each->to, dense * each->to_size, gpu, true);
        each->from = resolve((CUdeviceptr)each->from, dense * each->from_size, gpu, false);
    }
    for (uint32_t block = launch->blocks; block-- > 0;)
        for (uint32_t thread = 0; thread < KERNEL_THREADS; thread++)
            kernel_thread(pieces, launch->count, block, thread);
}

static void run_copy(const work *copy, int gpu) {
    int from_gpu = copy->kind == BETWEEN ? -1 : gpu;
    char *to = copy->kind == TO_HOST ? copy->host : resolve(copy->to, copy->bytes, gpu, true);
    char *from = copy->kind == TO_DEVICE ? copy->host : resolve(copy->from, copy->bytes, from_gpu, false);
    memcpy(to, from, copy->bytes);
}

static void run_until(CUstream stream, uint64_t done) {
    for (; stream->done < done; stream->done++) {
        AUTO_FREE work *next = stream->first;
        stream->first = next->next;
        if (next->kind == KERNEL)
            run_kernel(next, stream->gpu);
        else
            run_copy(next, stream->gpu);
        if (next->owns_host)
            free(next->host);
    }
}

static CUresult queue(CUstream stream, work wanted) {
    LOCKED;
    work *added = duplicate(&wanted, sizeof wanted);
    if (stream->first)
        stream->last->next = added;
    else
        stream->first = added;
    stream->last = added;
    stream->queued++;
    return CUDA_SUCCESS;
}

void fake_queue_copy(int ordinal, CUdeviceptr to, CUdeviceptr from, size_t bytes) {
    queue(&streams[gpu_at(ordinal)], (work){.kind = BETWEEN, .to = to, .from = from, .bytes = bytes});
}

/* Pageable memory is read at once, and pinned memory when the stream gets there. */
CUresult cuMemcpyHtoDAsync(CUdeviceptr dstDevice, const void *srcHost, size_t ByteCount, CUstream hStream) {
    LOCKED;
    bool staged = !is_pinned(srcHost);
    char *host = staged ? duplicate(srcHost, ByteCount) : (char *)srcHost;
    return queue(
        stream_of(hStream),
        (work){.kind = TO_DEVICE, .to = dstDevice, .host = host, .owns_host = staged, .bytes = ByteCount});
}

CUresult cuMemcpyDtoHAsync(void *dstHost, CUdeviceptr srcDevice, size_t ByteCount, CUstream hStream) {
    return queue(stream_of(hStream),
                 (work){.kind = TO_HOST, .from = srcDevice, .host = dstHost, .bytes = ByteCount});
}

CUresult cuMemcpyPeerAsync(CUdeviceptr dstDevice, CUcontext dstContext, CUdeviceptr srcDevice,
                           CUcontext srcContext, size_t ByteCount, CUstream hStream) {
    LOCKED;
    resolve(dstDevice, ByteCount, gpu_of(dstContext), true);
    resolve(srcDevice, ByteCount, gpu_of(srcContext), false);
    return queue(stream_of(hStream),
                 (work){.kind = BETWEEN, .to = dstDevice, .from = srcDevice, .bytes = ByteCount});
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    *module = (CUmodule)stream_of(NULL);
    bool is_fat_binary = *(const uint32_t *)image == 0xba55ed50;
    return is_fat_binary ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuModuleGetFunction(CUfunction *hfunc, CUmodule hmod, const char *name) {
    *hfunc = (CUfunction)hmod;
    return strcmp(name, KERNEL_NAME) == 0 ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernel(CUfunction f, unsigned gridDimX, unsigned gridDimY, unsigned gridDimZ,
                        unsigned blockDimX, unsigned blockDimY, unsigned blockDimZ, unsigned sharedMemBytes,
                        CUstream hStream, void **kernelParams, void **extra) {
    REQUIRE((CUstream)f == stream_of(NULL) && gridDimX > 0 && blockDimX == KERNEL_THREADS);
    REQUIRE(gridDimY * gridDimZ * blockDimY * blockDimZ == 1 && !sharedMemBytes && !extra);
    launches++;
    return queue(stream_of(hStream), (work){.kind = KERNEL,
                                            .from = *(CUdeviceptr *)kernelParams[0],
                                            .count = *(uint32_t *)kernelParams[1],
                                            .blocks = gridDimX});
}

CUresult cuStreamSynchronize(CUstream hStream) {
    LOCKED;
    run_until(stream_of(hStream), stream_of(hStream)->queued);
    return CUDA_SUCCESS;
}

/* Each query runs one more item of queued work. */
CUresult cuStreamQuery(CUstream hStream) {
    LOCKED;
    CUstream stream = stream_of(hStream);
    if (stream->done == stream->queued)
        return CUDA_SUCCESS;
    run_until(stream, stream->done + 1);
    return CUDA_ERROR_NOT_READY;
}

CUresult cuCtxSynchronize(void) {
    LOCKED;
    for (CUstream each = streams; each < streams + stream_count; each++)
        if (each->gpu == stream_of(NULL)->gpu)
            run_until(each, each->queued);
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *phEvent, unsigned Flags) {
    REQUIRE(Flags == CU_EVENT_DISABLE_TIMING);
    *phEvent = calloc(1, sizeof **phEvent);
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent hEvent, CUstream hStream) {
    LOCKED;
    *hEvent = (struct CUevent_st){stream_of(hStream), stream_of(hStream)->queued};
    return CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent hEvent) {
    LOCKED;
    run_until(hEvent->stream, hEvent->after);
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent hEvent) {
    free(hEvent);
    return CUDA_SUCCESS;
}
