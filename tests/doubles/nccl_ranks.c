/* The fake NCCL for processes that are one rank each. The ranks pass float32s through files in $FAKE_GPU, and
 * a call advances only when it is polled. As in real NCCL, a call never ends if a rank has died. */
#include <limits.h>

#include "tests/doubles/nccl_double.h"

static const char *path_of(ncclComm_t comm, const char *what, int call, int rank) {
    static char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s-%s-%d-%d", getenv("FAKE_GPU"), what, comm->id, call, rank);
    return path;
}

ncclResult_t ncclGetVersion(int *version) {
    *version = switched_on("nccl-2.26") ? NCCL_VERSION(2, 26, 2) : NCCL_VERSION(2, 27, 0);
    return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *uniqueId) {
    static int made;
    snprintf(uniqueId->internal, sizeof uniqueId->internal, "%d.%d", getpid(), made++);
    return switched_on("nccl-fails") ? ncclSystemError : ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t *config) {
    REQUIRE(config->blocking == 0 && current_gpu() >= 0);
    *comm = malloc(sizeof **comm);
    REQUIRE(*comm);
    **comm = (struct ncclComm){.ordinal = current_gpu(), .rank = rank, .ranks = nranks};
    memcpy((*comm)->id, commId.internal, sizeof(*comm)->id - 1);
    return ncclInProgress;
}

ncclResult_t rank_queue(ncclComm_t comm, rank_call call, const void *source, cudaStream_t stream) {
    REQUIRE(source == call.buffer && call.type == ncclFloat32 && comm->queued < (int)COUNT_OF(comm->calls));
    cuStreamSynchronize((CUstream)stream);
    comm->calls[comm->queued++] = call;
    return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
    REQUIRE(op == ncclSum);
    return rank_queue(comm, (rank_call){.buffer = recvbuff, .count = count, .type = datatype, .root = -1},
                      sendbuff, stream);
}

static float *numbers_of(ncclComm_t comm, const rank_call *call) {
    return (float *)resolve((CUdeviceptr)call->buffer, call->count * sizeof(float), comm->ordinal, true);
}

static void send_numbers(ncclComm_t comm, const rank_call *call) {
    AUTO_FREE char *partial = strdup(path_of(comm, "partial", comm->sent, comm->rank));
    FILE *file = fopen(partial, "w");
    REQUIRE(file && fwrite(numbers_of(comm, call), sizeof(float), call->count, file) == call->count &&
            fclose(file) == 0);
    rename(partial, path_of(comm, "terms", comm->sent++, comm->rank));
}

static bool receive_numbers(ncclComm_t comm, const rank_call *call) {
    for (int rank = 0; rank < comm->ranks; rank++)
        if (access(path_of(comm, "terms", comm->done, rank), F_OK) < 0)
            return false;
    float *own = numbers_of(comm, call), term;
    memset(own, 0, call->count * sizeof(float));
    for (int rank = 0; rank < comm->ranks; rank++) {
        FILE *file = fopen(path_of(comm, "terms", comm->done, rank), "r");
        REQUIRE(file);
        for (size_t i = 0;
             (call->root < 0 || call->root == rank) && i < call->count && fread(&term, sizeof term, 1, file);
             i++)
            own[i] += term;
        fclose(file);
    }
    return true;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError) {
    while (comm->sent < comm->queued && !switched_on("nccl-hangs"))
        send_numbers(comm, &comm->calls[comm->sent]);
    while (comm->done < comm->sent && receive_numbers(comm, &comm->calls[comm->done]))
        comm->done++;
    *asyncError = comm->done < comm->queued ? ncclInProgress : ncclSuccess;
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    FILE *file = fopen(path_of(comm, "aborted", 0, comm->rank), "w");
    if (file)
        fclose(file);
    free(comm);
    return ncclSuccess;
}
