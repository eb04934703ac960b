/* The arguments of the copy-and-cast kernel. One launch takes a list of pieces, one for each pair of
 * arrays. */
#pragma once

#include "rlshm.h"

#define KERNEL_NAME "rlshm_convert"
#define KERNEL_THREADS 256
/* Each thread block writes this many bytes of one piece. */
#define KERNEL_BLOCK_BYTES 65536

/* Two arrays of one shape, whose types are the same or both floating-point. */
typedef struct {
    char *to;
    const char *from;
    uint64_t elements;
    uint32_t first_block; /* the first thread block that works on this piece */
    uint8_t to_dtype, from_dtype, to_size, from_size;
    int32_t ndim; /* 0 if both are dense */
    int64_t shape[RLSHM_MAX_DIMS], to_strides[RLSHM_MAX_DIMS], from_strides[RLSHM_MAX_DIMS];
} gpu_piece;
