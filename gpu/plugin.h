/* What the GPU plug-ins offer. The core never links CUDA or NCCL: it loads these on first use.
 *
 * A device is RLSHM_CUDA(ordinal), which means something only in one process; between processes a GPU is
 * its UUID. Each call leaves the thread's current context as it was. After a failure, error() says why.
 */
#pragma once

#include <stdio.h>
#include <string.h>

#include "gpu/piece.h"

#define GPU_PLUGIN_VERSION 2

typedef struct {
    uint8_t bytes[16];
} gpu_uuid;

static inline bool gpu_uuid_equal(const gpu_uuid *a, const gpu_uuid *b) {
    return memcmp(a, b, sizeof *a) == 0;
}

#define GPU_UUID_BYTES 41
/* As nvidia-smi prints it. */
static inline const char *gpu_uuid_text(const gpu_uuid *uuid, char text[GPU_UUID_BYTES]) {
    char *end = text + sprintf(text, "GPU");
    for (int i = 0; i < 16; i++)
        end += sprintf(end, "%s%02x", i == 0 || (i >= 4 && i <= 10 && i % 2 == 0) ? "-" : "", uuid->bytes[i]);
    return text;
}
#define GPU_UUID_TEXT(uuid) gpu_uuid_text(uuid, (char[GPU_UUID_BYTES]){0})

typedef struct {
    gpu_uuid uuid;
    char pci_address[16];
    uint64_t total_bytes;
    bool shares_by_fd;
} gpu_identity;

/* Memory that other processes can map: with a descriptor beside this, or by the legacy handle in it. */
typedef struct {
    gpu_uuid uuid;
    uint64_t bytes;
    bool is_legacy;
    uint64_t exporter, exported_at; /* of legacy memory: which process has it, and its address there */
    char legacy[64];
} gpu_handle;

typedef struct {
    uint32_t version;
    const char *(*error)(void);
    rlshm_result (*start)(int *count); /* before any other; may be repeated */
    rlshm_result (*identify)(int device, gpu_identity *out);
    rlshm_result (*find)(const gpu_uuid *uuid, int *device);

    /* Rounds handle->bytes up. By descriptor it needs no context, and the descriptor alone keeps the memory.
     * Legacy memory is this process's, to release(). */
    rlshm_result (*share)(int device, gpu_handle *handle, int *fd);
    rlshm_result (*map)(int device, const gpu_handle *handle, int fd, bool writable, void **address);
    rlshm_result (*unmap)(int device, const gpu_handle *handle, void *address);
    rlshm_result (*allocate)(int device, uint64_t bytes, void **address);
    rlshm_result (*release)(int device, void *address);
    /* Host memory that any GPU reads directly. */
    rlshm_result (*allocate_pinned)(int device, uint64_t bytes, void **address);
    rlshm_result (*release_pinned)(int device, void *address);

    /* Queues a copy on the stream of `to_device` or, if that is the host, of `from_device`. */
    rlshm_result (*copy)(int to_device, void *to, int from_device, const void *from, uint64_t bytes,
                         void *stream);
    /* Runs all the pieces in one kernel, and waits for the stream. */
    rlshm_result (*convert)(int device, const gpu_piece *pieces, uint32_t count, uint32_t blocks,
                            void *stream);
    rlshm_result (*await_stream)(int device, void *stream);
    rlshm_result (*await_device)(int device);
    /* An event after what the stream holds now. Awaiting it destroys it. */
    rlshm_result (*mark)(int device, void *stream, void **event);
    rlshm_result (*await_mark)(int device, void *event);
    rlshm_result (*poll_stream)(int device, void *stream, bool *is_done);
    /* Makes a device's context current, for NCCL, and then the one before again. */
    rlshm_result (*enter)(int device);
    rlshm_result (*leave)(void);
} gpu_plugin;

/* The NCCL plug-in's function for the supervisor's helper. It queues a copy of the first buffer to the others
 * on the devices' default streams, and returns NULL or an error's text. It may hang. */
typedef const char *nccl_broadcast(const int *devices, void *const *buffers, int count, uint64_t bytes);

/* And those for a rank of a group, on the current device. None waits for another rank. Each returns NULL or
 * an error's text. */
typedef struct {
    bool (*takes)(rlshm_dtype dtype);
    const char *(*make_id)(void *id);
    const char *(*connect)(const void *id, int rank, int ranks, void **communicator);
    /* A broadcast from `root` or, if that is negative, a reduction. */
    const char *(*start)(void *communicator, const rlshm_array *arrays, size_t count, int root,
                         rlshm_reduction how, void *stream);
    /* Done means that the last call is in the stream. */
    const char *(*poll)(void *communicator, bool *is_done);
    void (*abort)(void *communicator);
} nccl_ranks;
