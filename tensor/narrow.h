/* Conversions for floats that are narrower than float32, done on their bits. The GPU kernel compiles this
 * file too, so a cast gives the same result on the host and on a GPU. */
#pragma once

#include <math.h>

#include "tensor/portable.h"

typedef union {
    double real;
    uint64_t bits;
} word64;

typedef union {
    float real;
    uint32_t bits;
} word32;

/* The layout of a narrow float. `sign` is the sign bit, `largest` is the bits of the largest finite value,
 * and `overflow` is what a larger value becomes: infinity, as a rule. float8_e4m3fn has no infinity, so it
 * saturates, and its only NaN is all ones. */
typedef struct {
    int fraction_bits, bias;
    uint64_t sign, largest, overflow;
} narrow_format;

PORTABLE narrow_format narrow_format_of(rlshm_dtype dtype) {
    const narrow_format half = {10, 15, 0x8000, 0x7bff, 0x7c00}, brain = {7, 127, 0x8000, 0x7f7f, 0x7f80};
    const narrow_format e4m3 = {3, 7, 0x80, 0x7e, 0x7e}, e5m2 = {2, 15, 0x80, 0x7b, 0x7c};
    if (dtype == RLSHM_FLOAT16)
        return half;
    if (dtype == RLSHM_BFLOAT16)
        return brain;
    return dtype == RLSHM_FLOAT8_E4M3FN ? e4m3 : e5m2;
}

PORTABLE double narrow_to_double(uint64_t bits, narrow_format format) {
    uint64_t magnitude = bits & (format.sign - 1), one = 1ULL << format.fraction_bits;
    int exponent = (int)(magnitude >> format.fraction_bits);
    word64 scale;
    scale.bits = (uint64_t)((exponent ? exponent : 1) - format.bias - format.fraction_bits + 1023) << 52;
    double value = (double)((magnitude & (one - 1)) | (exponent ? one : 0)) * scale.real;
    if (magnitude > format.largest)
        value = magnitude == format.overflow ? INFINITY : NAN;
    return bits & format.sign ? -value : value;
}

/* Rounds to nearest even. Clears `*fits` if a value overflows. */
PORTABLE uint64_t narrow_from_double(double value, narrow_format format, bool *fits) {
    word64 word = {value};
    uint64_t sign = word.bits >> 63 ? format.sign : 0;
    if (isnan(value))
        return sign | (format.sign - 1);
    int exponent = (int)(word.bits >> 52 & 0x7ff) - 1023 + format.bias;
    int shift = 52 - format.fraction_bits + (exponent < 1 ? 1 - exponent : 0);
    shift = shift < 62 ? shift : 62;
    uint64_t significand = (word.bits & ((1ULL << 52) - 1)) | 1ULL << 52;
    significand += (1ULL << (shift - 1)) - 1 + (significand >> shift & 1);
    /* The leading one, or a carry out of the fraction, adds to the exponent. */
    uint64_t magnitude =
        ((uint64_t)(exponent > 1 ? exponent - 1 : 0) << format.fraction_bits) + (significand >> shift);
    if (magnitude <= format.largest)
        return sign | magnitude;
    *fits &= isinf(value) && format.overflow != format.largest;
    return sign | format.overflow;
}

/* Rounds the bits of a float32 to a bfloat16, as narrow_from_double() would, in a form that vectorises. */
PORTABLE uint16_t bfloat16_of(uint32_t bits) {
    bool is_nan = (bits & 0x7fffffff) > 0x7f800000;
    return (uint16_t)((is_nan ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}
