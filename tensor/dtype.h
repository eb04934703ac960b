/* Element types, and conversion between them. */
#pragma once

#include "base/base.h"

static inline bool dtype_valid(rlshm_dtype dtype) {
    return dtype >= RLSHM_BOOL && dtype <= RLSHM_FLOAT8_E5M2;
}

static inline bool dtype_is_float(rlshm_dtype dtype) {
    return dtype >= RLSHM_FLOAT16 && dtype <= RLSHM_FLOAT8_E5M2;
}

/* Whether a conversion is allowed: a bool to any type, an integer to any number, and a float only to a
 * float. */
static inline bool dtype_converts(rlshm_dtype to, rlshm_dtype from) {
    return dtype_valid(from) &&
           (from == RLSHM_BOOL || (dtype_is_float(from) ? dtype_is_float(to) : to != RLSHM_BOOL));
}

/* A sequence of elements that are `stride` bytes apart. They need not be aligned. */
typedef struct {
    char *data;
    int64_t stride;
    rlshm_dtype dtype;
} strided_run;

/* Converts `count` elements. dtype_converts() must hold for the types. Floats round to nearest even, as in
 * PyTorch. Returns false if an integer did not fit or a finite value overflowed; the other elements are still
 * converted. */
bool dtype_convert(strided_run to, strided_run from, size_t count);
