/* NCCL broadcasts for the supervisor's GPU helper process. That process drives every rank, so no client can
 * hang a broadcast. After an error the helper is killed, which is the only kind of abort that cannot hang. */
#include <nccl.h>

#include "gpu/plugin.h"

/* Making communicators takes seconds, so the communicators for the last set of devices are cached. */
static int ordinals[RLSHM_MAX_GPUS], ranks;
static ncclComm_t communicators[RLSHM_MAX_GPUS];

#define CHECK(call)                                                                                          \
    do {                                                                                                     \
        ncclResult_t checked = (call);                                                                       \
        if (checked != ncclSuccess)                                                                          \
            return ncclGetErrorString(checked);                                                              \
    } while (0)

static const char *connect_devices(const int *devices, int count) {
    bool same = count == ranks;
    for (int rank = 0; same && rank < count; rank++)
        same = RLSHM_CUDA(ordinals[rank]) == devices[rank];
    if (same)
        return NULL;
    while (ranks > 0)
        CHECK(ncclCommDestroy(communicators[--ranks]));
    for (int rank = 0; rank < count; rank++)
        ordinals[rank] = devices[rank] - RLSHM_CUDA(0);
    CHECK(ncclCommInitAll(communicators, count, ordinals));
    ranks = count;
    return NULL;
}

__attribute__((visibility("default"))) nccl_broadcast rlshm_nccl_broadcast;

const char *rlshm_nccl_broadcast(const int *devices, void *const *buffers, int count, uint64_t bytes) {
    const char *error = connect_devices(devices, count);
    if (error)
        return error;
    CHECK(ncclGroupStart()); /* one thread drives all the ranks */
    for (int rank = 0; rank < count; rank++)
        CHECK(ncclBroadcast(buffers[rank], buffers[rank], bytes, ncclUint8, 0, communicators[rank], NULL));
    CHECK(ncclGroupEnd());
    return NULL;
}
