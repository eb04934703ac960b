#include "gpu/upload.h"

rlshm_result upload_open_slow(upload *upload, waiter *wait) {
    uint64_t list_bytes = round_up(upload->count * sizeof(rlshm_array), GPU_ALIGNMENT), bytes = list_bytes;
    int device = RLSHM_HOST;
    for (const rlshm_array *output = upload->outputs; output < upload->outputs + upload->count; output++) {
        TRY(array_check(output));
        if (output->device && device && output->device != device)
            return fail(RLSHM_E_SCHEMA, "the outputs are on more than one GPU");
        device = MAX(device, output->device);
        bytes += output->device ? round_up(array_bytes(output), GPU_ALIGNMENT) : 0;
    }
    TRY(gpu_refuse_capture(device));
    TRY(pinned_take(device, bytes, wait, &upload->buffer));
    rlshm_array *on_host = (rlshm_array *)upload->buffer->memory;
    char *next = upload->buffer->memory + list_bytes;
    for (size_t i = 0; i < upload->count; i++) {
        on_host[i] = upload->outputs[i];
        if (on_host[i].device) {
            on_host[i].data = next;
            on_host[i].device = RLSHM_HOST;
            next += round_up(array_bytes(&on_host[i]), GPU_ALIGNMENT);
        }
    }
    upload->on_host = on_host;
    return RLSHM_OK;
}

/* One kernel fetches all the small outputs straight from the pinned buffer. */
static rlshm_result queue_copies(const upload *upload, void *stream) {
    int device = upload->buffer->device;
    AUTO_FREE array_pair *small = malloc(upload->count * sizeof *small);
    size_t small_count = 0;
    if (!small)
        return fail_memory();
    for (size_t i = 0; i < upload->count; i++) {
        array_pair pair = {.to = upload->outputs[i], .from = upload->on_host[i]};
        uint64_t bytes = array_bytes(&pair.to);
        pair.from.device = device;
        if (pair.to.device && bytes >= SMALL_COPY_BYTES)
            TRY(GPU(copy, device, pair.to.data, RLSHM_HOST, pair.from.data, bytes, stream));
        else if (pair.to.device)
            small[small_count++] = pair;
    }
    return convert_within(device, small, small_count);
}

/* The event is recorded after a failure too, because the earlier copies still read the buffer. */
rlshm_result upload_send_slow(upload *upload) {
    rlshm_result copied = queue_copies(upload, gpu_stream(upload->buffer->device));
    TRY(pinned_mark_busy(upload->buffer));
    return copied;
}
