/* Floats narrower than float32, bit by bit. The GPU's kernel shares this, so a cast is the same on both. */
#pragma once

#include <math.h>

#include "rlshm.h"

#ifdef __CUDACC__
#define PORTABLE static __device__ __forceinline__
#else
#define PORTABLE static inline
#endif

typedef union {
    double real;
    uint64_t bits;
} word64;

typedef union {
    float real;
    uint32_t bits;
} word32;

/* float8_e4m3fn has no infinity: it saturates, and only all ones is NaN. */
typedef struct {
    int fraction_bits, bias;
    uint64_t sign, largest, overflow;
} format;

PORTABLE format format_of(rlshm_dtype dtype) {
    const format half = {10, 15, 0x8000, 0x7bff, 0x7c00}, brain = {7, 127, 0x8000, 0x7f7f, 0x7f80};
    const format e4m3 = {3, 7, 0x80, 0x7e, 0x7e}, e5m2 = {2, 15, 0x80, 0x7b, 0x7c};
    return dtype == RLSHM_FLOAT16         ? half
           : dtype == RLSHM_BFLOAT16      ? brain
           : dtype == RLSHM_FLOAT8_E4M3FN ? e4m3
                                          : e5m2;
}

PORTABLE double widen(uint64_t bits, format narrow) {
    uint64_t magnitude = bits & (narrow.sign - 1), one = 1ULL << narrow.fraction_bits;
    int exponent = (int)(magnitude >> narrow.fraction_bits);
    word64 scale;
    scale.bits = (uint64_t)((exponent ? exponent : 1) - narrow.bias - narrow.fraction_bits + 1023) << 52;
    double value = (double)((magnitude & (one - 1)) | (exponent ? one : 0)) * scale.real;
    if (magnitude > narrow.largest)
        value = magnitude == narrow.overflow ? INFINITY : NAN;
    return bits & narrow.sign ? -value : value;
}

/* Rounds to nearest even. Clears `*fits` if a value overflows. */
PORTABLE uint64_t narrow(double value, format narrow, bool *fits) {
    word64 word = {value};
    uint64_t sign = word.bits >> 63 ? narrow.sign : 0;
    if (isnan(value))
        return sign | (narrow.sign - 1);
    int exponent = (int)(word.bits >> 52 & 0x7ff) - 1023 + narrow.bias;
    int shift = 52 - narrow.fraction_bits + (exponent < 1 ? 1 - exponent : 0);
    shift = shift < 62 ? shift : 62;
    uint64_t significand = (word.bits & ((1ULL << 52) - 1)) | 1ULL << 52;
    significand += (1ULL << (shift - 1)) - 1 + (significand >> shift & 1);
    /* The leading one, or a carry out of the fraction, adds to the exponent. */
    uint64_t magnitude =
        ((uint64_t)(exponent > 1 ? exponent - 1 : 0) << narrow.fraction_bits) + (significand >> shift);
    if (magnitude <= narrow.largest)
        return sign | magnitude;
    *fits &= isinf(value) && narrow.overflow != narrow.largest;
    return sign | narrow.overflow;
}

/* The same for the bits of a float32, in a form that vectorises. */
PORTABLE uint16_t bfloat16_of(uint32_t bits) {
    return (
        uint16_t)(((bits & 0x7fffffff) > 0x7f800000 ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >>
                  16);
}
