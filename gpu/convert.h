/* The copy-and-cast kernel, which copies many pairs of arrays within one GPU in each launch. */
#pragma once

#include "gpu/kernel.h"

/* Each thread block writes this many bytes of one piece. */
#define CONVERT_BLOCK_BYTES 65536
#define CONVERT_PIECES 78
#define CONVERT_AXES 40

/* Two arrays of one shape, whose types are the same or both floating-point. */
typedef struct {
    char *to;
    const char *from;
    uint64_t elements;
    uint32_t first_block; /* the first thread block that works on this piece */
    uint8_t to_dtype, from_dtype, to_size, from_size;
    uint8_t ndim; /* 0 if both are dense */
    uint8_t first_axis;
} convert_piece;

typedef struct {
    int64_t extent, to_stride, from_stride;
} convert_axis;

typedef struct {
    uint32_t piece_count, axis_count;
    convert_piece pieces[CONVERT_PIECES];
    convert_axis axes[CONVERT_AXES];
} convert_arguments;
