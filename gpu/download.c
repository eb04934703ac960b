#include "gpu/download.h"

#include "gpu/transfer.h"

/* More than this would take too much of the GPU's memory for packing, and of pinned memory for good. */
#define MAX_PACKED_BYTES (256 * MIB)

static uint64_t room_for(const rlshm_array *array) {
    return round_up(array_bytes(array), GPU_ALIGNMENT);
}

/* Lists the arrays as they will lie in `memory`: those from the GPU first, and then those copied on the host.
 */
static rlshm_result place_arrays(const rlshm_array *arrays, size_t count, bool copies_all, char *memory,
                                 uint64_t gpu_bytes, rlshm_array **out) {
    rlshm_array *placed = *out = malloc(count * (sizeof *placed + RLSHM_MAX_DIMS * sizeof(int64_t)) + 1);
    if (!placed)
        return fail_memory();
    int64_t *shape = (int64_t *)(placed + count);
    char *from_gpu = memory, *from_host = memory + gpu_bytes;
    for (size_t i = 0; i < count; i++, shape += RLSHM_MAX_DIMS) {
        const rlshm_array *given = &arrays[i];
        placed[i] = *given;
        if (!given->device && !copies_all)
            continue;
        char **next = given->device ? &from_gpu : &from_host;
        for (int axis = 0; axis < given->ndim; axis++)
            shape[axis] = given->shape[axis];
        placed[i] = (rlshm_array){.data = *next, .dtype = given->dtype, .ndim = given->ndim, .shape = shape};
        *next += room_for(given);
    }
    return RLSHM_OK;
}

/* Queues the kernel and the copy, and meanwhile copies the arrays that are on the host. */
static rlshm_result pack(const rlshm_array *arrays, size_t count, const download *download, char *scratch,
                         uint64_t gpu_bytes) {
    const pinned_buffer *buffer = download->buffer;
    AUTO_FREE array_pair *pairs = malloc(count * sizeof *pairs + 1);
    if (!pairs)
        return fail_memory();
    for (size_t i = 0; i < count; i++) {
        pairs[i] = (array_pair){.to = download->arrays[i], .from = arrays[i]};
        pairs[i].to.device = arrays[i].device;
        if (arrays[i].device)
            pairs[i].to.data = scratch + ((char *)download->arrays[i].data - buffer->memory);
    }
    TRY(convert_within(buffer->device, pairs, count));
    if (gpu_bytes > 0)
        TRY(GPU(copy, RLSHM_HOST, buffer->memory, buffer->device, scratch, gpu_bytes,
                gpu_stream(buffer->device)));
    return convert_within(RLSHM_HOST, pairs, count);
}

rlshm_result download_start(const rlshm_array *arrays, size_t count, bool outlasts_call, waiter *wait,
                            download *out) {
    uint64_t gpus = 0, gpu_bytes = 0, host_bytes = 0;
    for (const rlshm_array *each = arrays; each < arrays + count; each++) {
        TRY(array_check(each));
        gpus |= each->device ? gpu_bit(each->device) : 0;
        gpu_bytes += each->device ? room_for(each) : 0;
        host_bytes += !each->device && outlasts_call ? room_for(each) : 0;
    }
    ASSERT(gpus);
    if (__builtin_popcountll(gpus) > 1 || gpu_bytes + host_bytes > MAX_PACKED_BYTES)
        return fetch_after_stream(arrays, count, wait, &out->arrays);
    int device = RLSHM_CUDA(__builtin_ctzll(gpus));
    void *scratch;
    TRY(gpu_refuse_capture(device));
    rlshm_result result = GPU(allocate_scratch, device, gpu_bytes, gpu_stream(device), &scratch);
    if (result == RLSHM_E_NO_SPACE) /* dense arrays can do without */
        return fetch_after_stream(arrays, count, wait, &out->arrays);
    TRY(result);
    result = pinned_take(device, gpu_bytes + host_bytes, wait, &out->buffer);
    if (result == RLSHM_OK)
        result = place_arrays(arrays, count, outlasts_call, out->buffer->memory, gpu_bytes, &out->arrays);
    if (result == RLSHM_OK)
        result = pack(arrays, count, out, scratch, gpu_bytes);
    GPU_CLEAN_UP(release_scratch, device, scratch, gpu_stream(device));
    if (out->buffer)
        TRY(pinned_mark_busy(out->buffer));
    return result;
}

rlshm_result download_await(const download *download, waiter *wait) {
    return download->buffer ? gpu_await_event(download->buffer->device, download->buffer->event, wait)
                            : RLSHM_OK;
}
