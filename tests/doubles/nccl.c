/* The fake NCCL for one process that drives all ranks. For each broadcast, it appends the pid and the number
 * of ranks to $FAKE_GPU/nccl.log. */
#include <limits.h>
#include <nccl.h>

#include "tests/doubles/nccl_double.h"

static struct {
    ncclComm_t comm;
    void *buffer;
    size_t bytes;
} calls[DEVICES];
static int call_count = -1; /* -1 until ncclGroupStart() */

const char *ncclGetErrorString(ncclResult_t result) {
    return result == ncclInvalidUsage ? "invalid usage" : "unhandled system error";
}

ncclResult_t ncclCommInitAll(ncclComm_t *comm, int ndev, const int *devlist) {
    for (int rank = 0; rank < ndev; rank++)
        for (int other = 0; other < rank; other++)
            if (devlist[other] == devlist[rank])
                return ncclInvalidUsage;
    if (switched_on("nccl-fails"))
        return ncclSystemError;
    for (int rank = 0; rank < ndev; rank++) {
        comm[rank] = malloc(sizeof **comm);
        REQUIRE(comm[rank]);
        *comm[rank] = (struct ncclComm){.ordinal = devlist[rank], .rank = rank, .ranks = ndev};
    }
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    free(comm);
    return ncclSuccess;
}

ncclResult_t ncclGroupStart(void) {
    call_count = 0;
    return ncclSuccess;
}

ncclResult_t ncclBroadcast(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                           int root, ncclComm_t comm, cudaStream_t stream) {
    if (comm->id[0])
        return rank_queue(comm,
                          (rank_call){.buffer = recvbuff, .count = count, .type = datatype, .root = root},
                          sendbuff, stream);
    REQUIRE(call_count == comm->rank && sendbuff == recvbuff && datatype == ncclUint8 && root == 0 &&
            !stream);
    calls[call_count++] = (typeof(calls[0])){comm, recvbuff, count};
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void) {
    char path[PATH_MAX];
    if (call_count == 0) /* the calls went to rank_queue() */
        return ncclInProgress;
    REQUIRE(call_count > 0 && call_count == calls[0].comm->ranks);
    snprintf(path, sizeof path, "%s/nccl.log", getenv("FAKE_GPU"));
    FILE *log = fopen(path, "a");
    if (log) {
        fprintf(log, "%d %d\n", getpid(), call_count);
        fclose(log);
    }
    while (switched_on("nccl-hangs"))
        usleep(10000);
    for (int rank = 1; rank < call_count; rank++)
        fake_queue_copy(calls[rank].comm->ordinal, (CUdeviceptr)calls[rank].buffer,
                        (CUdeviceptr)calls[0].buffer, calls[0].bytes);
    call_count = -1;
    return ncclSuccess;
}
