/* The fake CUDA driver's streams, events and copies. */
#include "tests/doubles/double.h"

/* A copy moves this many bytes at a time. */
#define COPY_UNIT 64

struct CUevent_st {
    CUstream stream;
    uint64_t after;
};

/* The first four are the devices' default streams. Unlike CUDA's, they wait for no other stream. */
static struct CUstream_st streams[64] = {{0}, {1}, {2}, {3}};
static size_t stream_count = DEVICES;
/* What has crossed between the host and a device by copies: their number, and the bytes that were not pinned.
 */
int fake_copies;
long fake_pageable_bytes;

CUresult cuStreamCreate(CUstream *phStream, unsigned Flags) {
    LOCKED;
    REQUIRE(stream_count < COUNT_OF(streams) && current_gpu() >= 0 && Flags == CU_STREAM_NON_BLOCKING);
    *phStream = &streams[stream_count++];
    (*phStream)->gpu = current_gpu();
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream hStream) {
    REQUIRE(hStream);
    return CUDA_SUCCESS;
}

CUstream stream_of(CUstream given) {
    REQUIRE(current_gpu() >= 0 && (!given || given->gpu == current_gpu()));
    return given ? given : &streams[current_gpu()];
}

static void *duplicate(const void *from, size_t bytes) {
    void *copy = malloc(bytes);
    REQUIRE(copy);
    memcpy(copy, from, bytes);
    return copy;
}

static void run_copy(const work *copy, int gpu) {
    static uint64_t turn;
    int from_gpu = copy->kind == BETWEEN ? -1 : gpu;
    char *to = copy->kind == TO_HOST ? copy->host : resolve(copy->to, copy->bytes, gpu, true);
    char *from = copy->kind == TO_DEVICE ? copy->host : resolve(copy->from, copy->bytes, from_gpu, false);
    uint64_t units = round_up(copy->bytes, COPY_UNIT) / COPY_UNIT;
    turn++;
    for (uint64_t i = 0; i < units; i++) {
        uint64_t at = shuffled(i, units, turn) * COPY_UNIT;
        memcpy(to + at, from + at, MIN(COPY_UNIT, copy->bytes - at));
    }
}

static void run_until(CUstream stream, uint64_t done) {
    for (; stream->done < done; stream->done++) {
        AUTO_FREE work *next = stream->first;
        stream->first = next->next;
        if (next->kind == KERNEL_LAUNCH)
            run_kernel(next, stream->gpu);
        else if (next->kind == FILL)
            memset(resolve(next->to, next->bytes, stream->gpu, true), (int)next->count, next->bytes);
        else if (next->kind == FREE)
            free_now(next->to);
        else if (next->kind == AWAIT)
            run_until(next->awaited, next->count);
        else
            run_copy(next, stream->gpu);
        if (next->owned)
            free(next->host);
    }
}

CUresult queue_work(CUstream stream, work wanted) {
    UNLESS_LOST;
    if (fake_idle)
        return CUDA_SUCCESS;
    LOCKED;
    work *added = duplicate(&wanted, sizeof wanted);
    added->next = NULL;
    if (added->owned)
        added->host = duplicate(added->host, added->owned);
    if (stream->capture)
        return capture_add(stream->capture, added);
    *(stream->first ? &stream->last->next : &stream->first) = added;
    stream->last = added;
    stream->queued++;
    return CUDA_SUCCESS;
}

void fake_queue_copy(int ordinal, CUdeviceptr to, CUdeviceptr from, size_t bytes) {
    queue_work(&streams[gpu_at(ordinal)], (work){.kind = BETWEEN, .to = to, .from = from, .bytes = bytes});
}

static bool count_copy(const void *host, size_t bytes) {
    bool is_pageable = !is_pinned(host, bytes);
    fake_copies++;
    fake_pageable_bytes += is_pageable ? (long)bytes : 0;
    return is_pageable;
}

/* Pageable memory is read at once, and pinned memory when the stream gets there. A graph reads either at each
 * launch. */
CUresult cuMemcpyHtoDAsync(CUdeviceptr dstDevice, const void *srcHost, size_t ByteCount, CUstream hStream) {
    LOCKED;
    bool is_read_now = count_copy(srcHost, ByteCount) && !stream_of(hStream)->capture;
    return queue_work(stream_of(hStream), (work){.kind = TO_DEVICE,
                                                 .to = dstDevice,
                                                 .host = (char *)srcHost,
                                                 .owned = is_read_now ? ByteCount : 0,
                                                 .bytes = ByteCount});
}

CUresult cuMemcpyDtoHAsync(void *dstHost, CUdeviceptr srcDevice, size_t ByteCount, CUstream hStream) {
    LOCKED;
    count_copy(dstHost, ByteCount);
    return queue_work(stream_of(hStream),
                      (work){.kind = TO_HOST, .from = srcDevice, .host = dstHost, .bytes = ByteCount});
}

CUresult cuMemcpyPeerAsync(CUdeviceptr dstDevice, CUcontext dstContext, CUdeviceptr srcDevice,
                           CUcontext srcContext, size_t ByteCount, CUstream hStream) {
    LOCKED;
    resolve(dstDevice, ByteCount, gpu_of(dstContext), true);
    resolve(srcDevice, ByteCount, gpu_of(srcContext), false);
    return queue_work(stream_of(hStream),
                      (work){.kind = BETWEEN, .to = dstDevice, .from = srcDevice, .bytes = ByteCount});
}

CUresult cuMemsetD8Async(CUdeviceptr dstDevice, unsigned char uc, size_t N, CUstream hStream) {
    return queue_work(stream_of(hStream), (work){.kind = FILL, .to = dstDevice, .bytes = N, .count = uc});
}

CUresult cuStreamSynchronize(CUstream hStream) {
    LOCKED;
    PASS(check_not_capturing(stream_of(hStream)));
    PASS(check_unsafe_call());
    run_until(stream_of(hStream), stream_of(hStream)->queued);
    return CUDA_SUCCESS;
}

/* Each poll runs one more item of queued work. */
static CUresult poll_until(CUstream stream, uint64_t done) {
    PASS(check_unsafe_call());
    if (stream->done >= done)
        return CUDA_SUCCESS;
    if (!fake_stalled)
        run_until(stream, stream->done + 1);
    return CUDA_ERROR_NOT_READY;
}

CUresult cuStreamQuery(CUstream hStream) {
    LOCKED;
    PASS(check_not_capturing(stream_of(hStream)));
    return poll_until(stream_of(hStream), stream_of(hStream)->queued);
}

CUresult cuCtxSynchronize(void) {
    LOCKED;
    UNLESS_LOST;
    PASS(check_none_capturing(stream_of(NULL)->gpu));
    for (CUstream each = streams; each < streams + stream_count; each++)
        if (each->gpu == stream_of(NULL)->gpu)
            run_until(each, each->queued);
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *phEvent, unsigned Flags) {
    REQUIRE(Flags == CU_EVENT_DISABLE_TIMING);
    UNLESS_LOST;
    *phEvent = calloc(1, sizeof **phEvent);
    REQUIRE(*phEvent);
    (*phEvent)->stream = stream_of(NULL);
    return CUDA_SUCCESS;
}

/* Events within a capture are not modelled. */
CUresult cuEventRecord(CUevent hEvent, CUstream hStream) {
    LOCKED;
    UNLESS_LOST;
    PASS(check_not_capturing(stream_of(hStream)));
    *hEvent = (struct CUevent_st){stream_of(hStream), stream_of(hStream)->queued};
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent hEvent) {
    LOCKED;
    return poll_until(hEvent->stream, hEvent->after);
}

CUresult cuStreamWaitEvent(CUstream hStream, CUevent hEvent, unsigned Flags) {
    LOCKED;
    REQUIRE(Flags == 0);
    PASS(check_not_capturing(stream_of(hStream)));
    return queue_work(stream_of(hStream),
                      (work){.kind = AWAIT, .awaited = hEvent->stream, .count = hEvent->after});
}

CUresult cuEventDestroy(CUevent hEvent) {
    free(hEvent);
    return CUDA_SUCCESS;
}
