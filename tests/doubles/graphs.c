/* The fake CUDA driver's stream capture. A graph is the work that was queued, with its arguments as they
 * were. */
#include "tests/doubles/double.h"

struct CUgraph_st {
    work *first, *last;
    CUstream stream;
    CUstreamCaptureMode mode;
    pthread_t thread;
    bool is_ruined;
    CUgraph next; /* among those that are being captured */
};

static CUgraph capturing;
static _Thread_local CUstreamCaptureMode thread_mode;

static CUresult ruin(CUgraph graph) {
    graph->is_ruined = true;
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

CUresult check_unsafe_call(void) {
    CUresult result = CUDA_SUCCESS;
    UNLESS_LOST;
    for (CUgraph each = capturing; each && thread_mode != CU_STREAM_CAPTURE_MODE_RELAXED; each = each->next) {
        bool is_own = pthread_equal(each->thread, pthread_self());
        if (is_own
                ? each->mode != CU_STREAM_CAPTURE_MODE_RELAXED
                : each->mode == CU_STREAM_CAPTURE_MODE_GLOBAL && thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL)
            result = ruin(each);
    }
    return result;
}

CUresult check_not_capturing(CUstream stream) {
    return stream->capture ? ruin(stream->capture) : CUDA_SUCCESS;
}

CUresult check_none_capturing(int gpu) {
    CUresult result = CUDA_SUCCESS;
    for (CUgraph each = capturing; each; each = each->next)
        if (each->stream->gpu == gpu)
            result = ruin(each);
    return result;
}

CUresult capture_add(CUgraph graph, work *item) {
    *(graph->first ? &graph->last->next : &graph->first) = item;
    graph->last = item;
    return graph->is_ruined ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    CUstreamCaptureMode old = thread_mode;
    thread_mode = *mode;
    *mode = old;
    return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream hStream, CUstreamCaptureStatus *captureStatus) {
    UNLESS_LOST;
    *captureStatus =
        stream_of(hStream)->capture ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream hStream, CUstreamCaptureMode mode) {
    LOCKED;
    CUgraph graph = malloc(sizeof *graph);
    REQUIRE(graph && hStream && !hStream->capture);
    *graph =
        (struct CUgraph_st){.stream = hStream, .mode = mode, .thread = pthread_self(), .next = capturing};
    hStream->capture = capturing = graph;
    return CUDA_SUCCESS;
}

/* Graphs are never freed. */
CUresult cuStreamEndCapture(CUstream hStream, CUgraph *phGraph) {
    LOCKED;
    CUgraph *link = &capturing;
    *phGraph = TAKE(hStream->capture);
    REQUIRE(*phGraph);
    while (*link != *phGraph)
        link = &(*link)->next;
    *link = (*phGraph)->next;
    return (*phGraph)->is_ruined ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}

/* A graph stands for its executable form too. */
CUresult cuGraphLaunch(CUgraphExec hGraphExec, CUstream hStream) {
    LOCKED;
    for (const work *item = ((CUgraph)hGraphExec)->first; item; item = item->next)
        PASS(queue_work(stream_of(hStream), *item));
    return CUDA_SUCCESS;
}
