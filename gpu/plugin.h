/* The interface of the GPU plug-ins. The core never links CUDA or NCCL, and loads the plug-ins on first use.
 *
 * A device is RLSHM_CUDA(ordinal), which has a meaning only within one process. Between processes, a GPU is
 * named by its UUID. Each call, other than enter() and leave(), leaves the thread's current context as it
 * was. After a failure, error() says why. */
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
/* Formats a UUID as nvidia-smi prints it. */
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

/* Describes GPU memory that other processes can map, either through a descriptor that is sent with this
 * struct or through the legacy IPC handle in it. */
typedef struct {
    gpu_uuid uuid;
    uint64_t bytes;
    bool is_legacy;
    uint64_t exporter, exported_at; /* for legacy memory: the process that owns it, and its address there */
    char legacy[64];
} gpu_handle;

typedef struct {
    uint32_t version;
    const char *(*error)(void);
    rlshm_result (*start)(int *count); /* call it first; it may be repeated */
    rlshm_result (*identify)(int device, gpu_identity *out);
    rlshm_result (*find)(const gpu_uuid *uuid, int *device);

    /* Allocates memory that other processes can map, and rounds handle->bytes up. Memory that is shared by
     * descriptor needs no context, and the descriptor alone keeps it alive. Legacy memory belongs to this
     * process, which must release() it. */
    rlshm_result (*share)(int device, gpu_handle *handle, int *fd);
    rlshm_result (*map)(int device, const gpu_handle *handle, int fd, bool writable, void **address);
    rlshm_result (*unmap)(int device, const gpu_handle *handle, void *address);
    rlshm_result (*allocate)(int device, uint64_t bytes, void **address);
    rlshm_result (*release)(int device, void *address);
    /* Allocates host memory that any GPU can read directly. */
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
    /* Records a new event behind the work that is in the stream now. await_event() waits for it and destroys
     * it. */
    rlshm_result (*record_event)(int device, void *stream, void **event);
    rlshm_result (*await_event)(int device, void *event);
    rlshm_result (*poll_stream)(int device, void *stream, bool *is_done);
    /* enter() makes a device's context current, as NCCL needs. leave() restores the previous context. */
    rlshm_result (*enter)(int device);
    rlshm_result (*leave)(void);
} gpu_plugin;

/* The NCCL plug-in's function for the supervisor's GPU helper process. It queues a copy of the first buffer
 * to the others, on the devices' default streams, and returns NULL or an error's text. It may hang. */
typedef const char *nccl_broadcast(const int *devices, void *const *buffers, int count, uint64_t bytes);

/* The NCCL plug-in's functions for one rank of a rank group, on the current device. None waits for another
 * rank. Those that return text return NULL on success, or else the error. */
typedef struct {
    /* Whether the NCCL library is recent enough, and supports this type. */
    bool (*takes)(rlshm_dtype dtype);
    /* Writes an ncclUniqueId to `id`. Rank 0 makes it, and every rank passes it to connect(). */
    const char *(*make_id)(void *id);
    const char *(*connect)(const void *id, int rank, int ranks, void **communicator);
    /* Starts a broadcast from `root` or, if `root` is negative, an all-reduce. */
    const char *(*start)(void *communicator, const rlshm_array *arrays, size_t count, int root,
                         rlshm_reduction how, void *stream);
    /* `*is_done` means that the last call has been queued on its stream, not that it has run. */
    const char *(*poll)(void *communicator, bool *is_done);
    void (*abort)(void *communicator);
} nccl_ranks;
