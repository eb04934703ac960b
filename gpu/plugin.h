/* The interface of the GPU plug-ins. The core never links CUDA or NCCL, and loads the plug-ins on first use.
 *
 * A device is RLSHM_CUDA(ordinal), which has a meaning only within one process. Between processes, a GPU is
 * named by its UUID. Each call, other than enter() and leave(), leaves the thread's current context as it
 * was. Only await_device(), release(), release_pinned() and unregister_host() can disturb another thread's
 * capture of a CUDA graph. After a failure, error() says why. */
#pragma once

#include <stdio.h>
#include <string.h>

#include "rlshm.h"

#define GPU_PLUGIN_VERSION 3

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
    rlshm_result (*free_bytes)(int device, uint64_t *bytes);

    /* Allocates memory that other processes can map, and rounds handle->bytes up. Memory that is shared by
     * descriptor needs no context, and the descriptor alone keeps it alive. Legacy memory belongs to this
     * process, which must release() it. */
    rlshm_result (*share)(int device, gpu_handle *handle, int *fd);
    /* Maps shared memory for `device`. Memory that is shared by descriptor may lie on a peer of that GPU. */
    rlshm_result (*map)(int device, const gpu_handle *handle, int fd, bool writable, void **address);
    rlshm_result (*unmap)(int device, const gpu_handle *handle, void *address);
    /* Lets a peer GPU use a mapping of a descriptor too. */
    rlshm_result (*allow_access)(int device, void *address, uint64_t bytes, bool writable);

    /* The steps of map() and unmap(), for addresses that outlast their memory. `memory` is the driver's
     * handle of shared memory, or of new memory of this process, for which create() rounds `*bytes` up. */
    rlshm_result (*reserve)(int device, uint64_t *bytes, void **address);
    rlshm_result (*unreserve)(int device, void *address, uint64_t bytes);
    rlshm_result (*open)(int device, int fd, uint64_t *memory);
    rlshm_result (*create)(int device, uint64_t *bytes, uint64_t *memory);
    rlshm_result (*close)(int device, uint64_t memory);
    rlshm_result (*map_at)(int device, void *address, uint64_t bytes, uint64_t memory, bool writable);
    rlshm_result (*unmap_at)(int device, void *address, uint64_t bytes);

    rlshm_result (*allocate)(int device, uint64_t bytes, void **address);
    rlshm_result (*release)(int device, void *address);
    /* Scratch memory is allocated and freed in the order of a stream, so neither call waits. */
    rlshm_result (*allocate_scratch)(int device, uint64_t bytes, void *stream, void **address);
    rlshm_result (*release_scratch)(int device, void *address, void *stream);
    /* Allocates host memory that any GPU can use directly, at the same address. */
    rlshm_result (*allocate_pinned)(int device, uint64_t bytes, void **address);
    rlshm_result (*release_pinned)(int device, void *address);
    /* Pins existing host memory for all GPUs. `*is_addressable` says whether kernels can use its address. */
    rlshm_result (*register_host)(int device, void *address, uint64_t bytes, bool writable,
                                  bool *is_addressable);
    rlshm_result (*unregister_host)(int device, void *address);

    /* Queues a copy on the stream of `to_device` or, if that is the host, of `from_device`. */
    rlshm_result (*copy)(int to_device, void *to, int from_device, const void *from, uint64_t bytes,
                         void *stream);
    rlshm_result (*zero)(int device, void *address, uint64_t bytes, void *stream);
    rlshm_result (*load_kernel)(int device, const char *name, void **kernel);
    /* Queues a kernel, whose one argument is a struct. */
    rlshm_result (*launch)(int device, void *kernel, uint32_t blocks, const void *arguments, void *stream);

    rlshm_result (*is_capturing)(int device, void *stream, bool *out);
    rlshm_result (*poll_stream)(int device, void *stream, bool *is_done);
    rlshm_result (*await_stream)(int device, void *stream);
    rlshm_result (*await_device)(int device);
    /* Records an event behind the work that is in the stream now. A NULL `*event` is created first. */
    rlshm_result (*record_event)(int device, void *stream, void **event);
    rlshm_result (*poll_event)(int device, void *event, bool *is_done);
    /* Makes the stream's later work wait for the event. */
    rlshm_result (*follow_event)(int device, void *event, void *stream);
    rlshm_result (*destroy_event)(int device, void *event);
    /* Gives a stream that is never captured. With `relaxes`, the thread stays in the relaxed capture mode. */
    rlshm_result (*background_stream)(int device, bool relaxes, void **stream);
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
