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
    /* Of a process that is one rank: */
    char id[32];
    rank_call calls[64];
    int queued, sent, done;
};

ncclResult_t rank_queue(ncclComm_t comm, rank_call call, const void *source, cudaStream_t stream);
