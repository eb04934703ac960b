/* The messages between the supervisor and a GPU helper, on the helper's standard input. The supervisor sends
 * one command, with at most one descriptor, and waits for the answer. */
#pragma once

#include "base/error.h"
#include "gpu/plugin.h"

typedef enum {
    HELPER_ALLOCATE, /* handle, used_bytes, budget_bytes. Answer: handle, descriptor */
    HELPER_FREE,     /* a legacy handle */
    HELPER_MAP,  /* handle, descriptor: maps a buffer for the next command below, which unmaps all buffers */
    HELPER_READ, /* offset, bytes, and a memfd to put them in */
    HELPER_BROADCAST, /* bytes: from the first buffer to the others, by NCCL */
    HELPER_COPY,      /* the same by plain copies */
} helper_op;

typedef struct {
    helper_op op;
    rlshm_result result;
    gpu_handle handle;
    uint64_t offset, bytes;
    uint64_t used_bytes, budget_bytes; /* on the handle's GPU; a budget of 0 is the default */
    char error[ERROR_BYTES];
} helper_message;
