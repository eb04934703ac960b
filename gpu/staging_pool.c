#include "gpu/staging_pool.h"

#define ALIGNMENT 256

static rlshm_result pinned_buffer_await(pinned_buffer *buffer) {
    return buffer->event ? GPU(await_event, buffer->device, TAKE(buffer->event)) : RLSHM_OK;
}

static rlshm_result pinned_buffer_release(pinned_buffer *buffer) {
    TRY(pinned_buffer_await(buffer));
    buffer->bytes = 0;
    return buffer->memory ? GPU(release_pinned, buffer->device, TAKE(buffer->memory)) : RLSHM_OK;
}

void staging_pool_deinit(staging_pool *staging) {
    for (size_t i = 0; i < COUNT_OF(staging->buffers); i++)
        pinned_buffer_release(&staging->buffers[i]);
}

/* Takes a pinned buffer, waits for its last copy, and points `on_host` into it. upload_deinit() gives the
 * buffer back, also after a failure. */
rlshm_result upload_open_slow(staging_pool *staging, upload *upload) {
    uint64_t list_bytes = round_up(upload->count * sizeof(rlshm_array), ALIGNMENT), bytes = list_bytes;
    for (const rlshm_array *output = upload->outputs; output < upload->outputs + upload->count; output++) {
        TRY(array_check(output));
        if (output->device && upload->device && output->device != upload->device)
            return fail(RLSHM_E_SCHEMA, "the outputs are on more than one GPU");
        upload->device = MAX(upload->device, output->device);
        bytes += output->device ? round_up(array_bytes(output), ALIGNMENT) : 0;
    }
    /* A thread may hold a buffer for as long as it waits for rows, so other threads never wait for its
     * lock. */
    pinned_buffer *buffer = &staging->buffers[staging->next++ % COUNT_OF(staging->buffers)];
    if (!lock_try(&buffer->lock))
        buffer = &upload->spare;
    upload->buffer = buffer;
    if (buffer->bytes < bytes || buffer->device != upload->device)
        TRY(pinned_buffer_release(buffer));
    else
        TRY(pinned_buffer_await(buffer));
    if (!buffer->memory) {
        TRY(GPU(allocate_pinned, upload->device, bytes, &buffer->memory));
        buffer->device = upload->device;
        buffer->bytes = bytes;
    }
    rlshm_array *on_host = buffer->memory;
    char *next = (char *)buffer->memory + list_bytes;
    for (size_t i = 0; i < upload->count; i++) {
        on_host[i] = upload->outputs[i];
        if (on_host[i].device) {
            on_host[i].data = next;
            on_host[i].device = RLSHM_HOST;
            next += round_up(array_bytes(&on_host[i]), ALIGNMENT);
        }
    }
    upload->on_host = on_host;
    return RLSHM_OK;
}

static rlshm_result queue_copies(const upload *upload, void *stream) {
    for (size_t i = 0; i < upload->count; i++) {
        const rlshm_array *output = &upload->outputs[i];
        if (output->device && array_bytes(output) > 0)
            TRY(GPU(copy, output->device, output->data, RLSHM_HOST, upload->on_host[i].data,
                    array_bytes(output), stream));
    }
    return RLSHM_OK;
}

/* The event is recorded after a failure too, because the earlier copies still read the buffer. */
rlshm_result upload_send_slow(upload *upload) {
    void *stream = gpu_stream(upload->device);
    rlshm_result copied = queue_copies(upload, stream);
    TRY(GPU(record_event, upload->device, stream, &upload->buffer->event));
    return copied;
}

void upload_deinit_slow(upload *upload) {
    if (upload->buffer == &upload->spare)
        pinned_buffer_release(&upload->spare);
    else
        lock_release(&upload->buffer->lock);
}
