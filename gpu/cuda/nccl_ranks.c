/* NCCL for one rank of a rank group. The communicator is non-blocking, since a blocking one cannot be aborted
 * safely. */
#include <nccl.h>

#include "gpu/plugin.h"

static const char *text_of(ncclResult_t result) {
    return result == ncclSuccess || result == ncclInProgress ? NULL : ncclGetErrorString(result);
}

static const struct {
    ncclDataType_t type;
    size_t size;
} types[RLSHM_FLOAT8_E5M2 + 1] = {[RLSHM_INT8] = {ncclInt8, 1},       [RLSHM_INT32] = {ncclInt32, 4},
                                  [RLSHM_INT64] = {ncclInt64, 8},     [RLSHM_UINT8] = {ncclUint8, 1},
                                  [RLSHM_UINT32] = {ncclUint32, 4},   [RLSHM_UINT64] = {ncclUint64, 8},
                                  [RLSHM_FLOAT16] = {ncclFloat16, 2}, [RLSHM_FLOAT32] = {ncclFloat32, 4},
                                  [RLSHM_FLOAT64] = {ncclFloat64, 8}, [RLSHM_BFLOAT16] = {ncclBfloat16, 2}};

/* The version is checked at run time: the loaded NCCL may be PyTorch's, and older than the header. Before
 * 2.18 there is no non-blocking communicator. In 2.25 its abort can hang, and in 2.26 it hangs at random. */
static bool takes(rlshm_dtype dtype) {
    int version;
    if (!types[dtype].size || ncclGetVersion(&version) != ncclSuccess)
        return false;
    return (version >= NCCL_VERSION(2, 18, 0) && version < NCCL_VERSION(2, 25, 0)) ||
           version >= NCCL_VERSION(2, 27, 0);
}

static const char *make_id(void *id) {
    return text_of(ncclGetUniqueId(id));
}

static const char *connect_rank(const void *id, int rank, int ranks, void **communicator) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    return text_of(
        ncclCommInitRankConfig((ncclComm_t *)communicator, ranks, *(const ncclUniqueId *)id, rank, &config));
}

static const char *start(void *communicator, const rlshm_array *arrays, size_t count, int root,
                         rlshm_reduction how, void *stream) {
    static const ncclRedOp_t operations[] = {ncclSum, ncclAvg, ncclMin, ncclMax};
    const char *error = text_of(ncclGroupStart());
    if (error)
        return error;
    for (const rlshm_array *each = arrays; !error && each < arrays + count; each++) {
        size_t elements = 1;
        for (int axis = 0; axis < each->ndim; axis++)
            elements *= (size_t)each->shape[axis];
        ncclDataType_t type = types[each->dtype].type;
        error = text_of(
            root < 0
                ? ncclAllReduce(each->data, each->data, elements, type, operations[how], communicator, stream)
                : ncclBroadcast(each->data, each->data, elements, type, root, communicator, stream));
    }
    const char *at_end = text_of(ncclGroupEnd());
    return error ? error : at_end;
}

static const char *poll_rank(void *communicator, bool *is_done) {
    ncclResult_t state = ncclSuccess, result = ncclCommGetAsyncError(communicator, &state);
    *is_done = state != ncclInProgress;
    return text_of(result == ncclSuccess ? state : result);
}

static void abort_rank(void *communicator) {
    ncclCommAbort(communicator); /* after a failure there is nothing more to try */
}

__attribute__((visibility("default"))) const nccl_ranks rlshm_nccl_ranks = {
    .takes = takes,
    .make_id = make_id,
    .connect = connect_rank,
    .start = start,
    .poll = poll_rank,
    .abort = abort_rank,
};
