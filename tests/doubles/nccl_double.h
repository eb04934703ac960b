/* A fake NCCL that runs on the fake CUDA driver. It is built as libnccl.so.2. */
#pragma once

#include <nccl.h>

#include "tests/doubles/double.h"

typedef struct {
    void *buffer;
    size_t count;
    ncclDataType_t type;
    int root; /* -1 for a sum */
} rank_call;

struct ncclComm {
    int ordinal, rank, ranks;
    /* The rest is used only by a process that is a single rank. */
    char id[32];
    rank_call calls[64];
    int queued, sent, done;
};

/* Queues a single rank's call, which then advances in ncclCommGetAsyncError(). */
ncclResult_t rank_queue(ncclComm_t comm, rank_call call, const void *source, cudaStream_t stream);
