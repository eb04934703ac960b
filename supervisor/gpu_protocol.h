/* What the supervisor and a GPU helper say to each other, on the helper's standard input: one order, with at
 * most one descriptor, and then its answer. */
#pragma once

#include "gpu/plugin.h"
#include "shm/error.h"

typedef enum {
    HELPER_ALLOCATE, /* handle; offset: the bytes in use on its GPU; bytes: the budget, or 0. Answer: handle,
                        descriptor */
    HELPER_FREE,     /* a legacy handle */
    HELPER_MAP,  /* handle and descriptor: adds a buffer for the next of the orders below, which unmap all */
    HELPER_READ, /* offset, bytes, and a memfd to put them in */
    HELPER_BROADCAST, /* bytes: from the first buffer to the others, by NCCL */
    HELPER_COPY,      /* the same by plain copies */
} helper_op;

typedef struct {
    helper_op op;
    rlshm_result result;
    gpu_handle handle;
    uint64_t offset, bytes;
    char error[ERROR_BYTES];
} helper_message;
