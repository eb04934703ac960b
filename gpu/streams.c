#include "gpu/streams.h"

/* A sleep costs more than a short kernel, so a wait spins at first, as CUDA's own waits do. */
#define SPIN_NS (20 * MILLISECOND_NS)
#define NAP_US 100
#define LEAST_WAIT_NS SECOND_NS

static _Thread_local void *streams[RLSHM_MAX_GPUS + 1];

void rlshm_use_stream(int device, void *stream) {
    if (device > RLSHM_HOST && device <= RLSHM_MAX_GPUS)
        streams[device] = stream;
}

void *gpu_stream(int device) {
    return device > RLSHM_HOST && device <= RLSHM_MAX_GPUS ? streams[device] : NULL;
}

rlshm_result rlshm_gpu_background_stream(int device, void **stream) {
    return GPU(background_stream, device, true, stream);
}

rlshm_result gpu_load(gpu_kernel *kernel, int device) {
    void *loaded;
    if (LIKELY(kernel->loaded[device]))
        return RLSHM_OK;
    TRY(GPU(load_kernel, device, kernel->name, &loaded));
    kernel->loaded[device] = loaded;
    return RLSHM_OK;
}

rlshm_result gpu_launch(gpu_kernel *kernel, int device, uint64_t blocks, const void *arguments) {
    ASSERT(blocks > 0 && blocks <= INT32_MAX);
    TRY(gpu_load(kernel, device));
    return GPU(launch, device, kernel->loaded[device], (uint32_t)blocks, arguments, gpu_stream(device));
}

rlshm_result gpu_refuse_capture(int device) {
    bool is_capturing;
    TRY(GPU(is_capturing, device, gpu_stream(device), &is_capturing));
    if (is_capturing)
        return fail(RLSHM_E_SCHEMA, "this call does part of its work on the host, so a CUDA graph cannot "
                                    "capture it: make it before the capture, or between replays");
    return RLSHM_OK;
}

rlshm_result gpu_await_event(int device, void *event, waiter *wait) {
    waiter_left_ns(wait); /* starts its clock */
    for (int64_t since_ns = clock_ns();; cpu_relax()) {
        bool is_done;
        TRY(GPU(poll_event, device, event, &is_done));
        if (is_done)
            return RLSHM_OK;
        int64_t waited_ns = clock_ns() - since_ns;
        if (waited_ns < SPIN_NS)
            continue;
        if (waited_ns < LEAST_WAIT_NS)
            TRY(waiter_tick(wait, "the work that is queued on cuda:%d", device - RLSHM_CUDA(0)));
        else
            TRY(waiter_pause(wait, 0, "the work that is queued on cuda:%d", device - RLSHM_CUDA(0)));
        usleep(NAP_US);
    }
}

/* Other threads may keep a stream busy for ever, so this waits for an event and not for the stream. */
rlshm_result gpu_await_stream(int device, waiter *wait) {
    bool is_idle;
    void *event = NULL;
    TRY(gpu_refuse_capture(device));
    TRY(GPU(poll_stream, device, gpu_stream(device), &is_idle));
    if (is_idle)
        return RLSHM_OK;
    rlshm_result result = GPU(record_event, device, gpu_stream(device), &event);
    if (result == RLSHM_OK)
        result = gpu_await_event(device, event, wait);
    if (event)
        GPU_CLEAN_UP(destroy_event, device, event);
    return result;
}

rlshm_result gpu_await_tree(const rlshm_tree *tree, waiter *wait) {
    uint64_t awaited = 0;
    for (const rlshm_node *node = tree->nodes; node < tree->nodes + tree->count; node++) {
        if (LIKELY(node->kind != RLSHM_ARRAY || !node->array.device) || awaited & gpu_bit(node->array.device))
            continue;
        awaited |= gpu_bit(node->array.device);
        TRY(gpu_await_stream(node->array.device, wait));
    }
    return RLSHM_OK;
}
