/* Reaching the arrays of a mapped buffer, from the host or from a GPU. */
#include "gpu/import.h"
#include "weights/weights.h"

const gpu_handle *buffer_gpu(const mapping *buffer) {
    return buffer->gpu_import->handle.bytes ? &buffer->gpu_import->handle : NULL;
}

int tree_first_gpu(const rlshm_tree *tree) {
    for (const rlshm_node *node = tree->nodes; node < tree->nodes + tree->count; node++)
        if (node->kind == RLSHM_ARRAY && node->array.device)
            return node->array.device;
    return RLSHM_HOST;
}

rlshm_result buffer_descriptor(const held_buffer *buffer, waiter *wait, reply *out) {
    map_request wanted = {.segment_id = buffer->segment_id};
    request ask = {.op = OP_MAP_GPU,
                   .subject = buffer->binding->resource_id,
                   .fields = STRUCT_AT(&wanted),
                   .keeps_fd = true};
    return job_call(buffer->weights->resource.job, &ask, out, wait);
}

rlshm_result buffer_confirm(const held_buffer *buffer, waiter *wait) {
    const gpu_handle *handle = buffer_gpu(buffer->mapping);
    return handle && handle->is_legacy ? buffer_descriptor(buffer, wait, NULL) : RLSHM_OK;
}

static object_data data_on(const gpu_import *import, int device) {
    return (object_data){.base = import->addresses[device], .bytes = import->handle.bytes, .device = device};
}

/* The driver tells only by failing that two GPUs are not peers. A legacy handle can be open only once in a
 * process, so it is left to its own GPU. */
rlshm_result buffer_reach(const held_buffer *buffer, int device, waiter *wait, object_data *out) {
    gpu_import *import = buffer->mapping->gpu_import;
    if (!import->addresses[device] && !import->handle.is_legacy && !(import->not_peers & gpu_bit(device))) {
        AUTO(reply_deinit) reply memory = {0};
        TRY(buffer_descriptor(buffer, wait, &memory));
        if (gpu_import_map(import, device, memory.has_fd ? memory.fd : -1) != RLSHM_OK)
            import->not_peers |= gpu_bit(device);
    }
    *out = data_on(import, device);
    return RLSHM_OK;
}

static rlshm_result map_at_home(const held_buffer *buffer, waiter *wait, object_data *out) {
    gpu_import *import = buffer->mapping->gpu_import;
    const resource *resource = &buffer->weights->resource;
    int home = import->home;
    if (!home)
        TRY(resource_add_context(resource, GPU(find, &import->handle.uuid, &home)));
    import->home = home;
    if (!import->addresses[home]) {
        AUTO(reply_deinit) reply memory = {0};
        TRY(buffer_descriptor(buffer, wait, &memory));
        rlshm_result result = gpu_import_map(import, home, memory.has_fd ? memory.fd : -1);
        if (result != RLSHM_OK) {
            TRY(buffer_confirm(buffer, wait));
            return resource_add_context(resource, result);
        }
    }
    *out = data_on(import, home);
    return RLSHM_OK;
}

rlshm_result buffer_data(const held_buffer *buffer, int user, waiter *wait, object_data *out) {
    mapping *segment = buffer->mapping;
    if (!buffer_gpu(segment)) {
        *out = (object_data){.base = segment->base + OBJECT_OFFSET, .bytes = segment->bytes - OBJECT_OFFSET};
        return user && segment->mode != MAPPING_VIEW ? gpu_import_register(segment->gpu_import, user)
                                                     : RLSHM_OK;
    }
    if (user)
        TRY(buffer_reach(buffer, user, wait, out));
    return user && out->base ? RLSHM_OK : map_at_home(buffer, wait, out);
}
