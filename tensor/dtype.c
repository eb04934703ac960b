#include "tensor/dtype.h"

#include "tensor/narrow.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "narrow values are the low bytes of a word");

static const struct type {
    const char *name;
    int size;
    bool is_signed;
} types[] = {
    [RLSHM_BOOL] = {"bool", 1},
    [RLSHM_INT8] = {"int8", 1, true},
    [RLSHM_INT16] = {"int16", 2, true},
    [RLSHM_INT32] = {"int32", 4, true},
    [RLSHM_INT64] = {"int64", 8, true},
    [RLSHM_UINT8] = {"uint8", 1},
    [RLSHM_UINT16] = {"uint16", 2},
    [RLSHM_UINT32] = {"uint32", 4},
    [RLSHM_UINT64] = {"uint64", 8},
    [RLSHM_FLOAT16] = {"float16", 2, true},
    [RLSHM_FLOAT32] = {"float32", 4, true},
    [RLSHM_FLOAT64] = {"float64", 8, true},
    [RLSHM_BFLOAT16] = {"bfloat16", 2, true},
    [RLSHM_FLOAT8_E4M3FN] = {"float8_e4m3fn", 1, true},
    [RLSHM_FLOAT8_E5M2] = {"float8_e5m2", 1, true},
};

const char *rlshm_dtype_name(rlshm_dtype dtype) {
    return dtype_valid(dtype) ? types[dtype].name : NULL;
}

size_t rlshm_dtype_size(rlshm_dtype dtype) {
    return dtype_valid(dtype) ? (size_t)types[dtype].size : 0;
}

/* Here and in store_bits(), each memcpy() has a constant size, so that it compiles to one move. */
ALWAYS_INLINE uint64_t load_bits(const char *from, int size) {
    uint64_t bits = 0;
    if (size == 8)
        memcpy(&bits, from, 8);
    else if (size == 4)
        memcpy(&bits, from, 4);
    else if (size == 2)
        memcpy(&bits, from, 2);
    else
        memcpy(&bits, from, 1);
    return bits;
}

ALWAYS_INLINE void store_bits(char *to, uint64_t bits, int size) {
    if (size == 8)
        memcpy(to, &bits, 8);
    else if (size == 4)
        memcpy(to, &bits, 4);
    else if (size == 2)
        memcpy(to, &bits, 2);
    else
        memcpy(to, &bits, 1);
}

ALWAYS_INLINE __int128_t load_integer(const char *from, rlshm_dtype dtype) {
    int unused_bits = 64 - 8 * types[dtype].size;
    uint64_t bits = load_bits(from, types[dtype].size);
    if (types[dtype].is_signed)
        return (int64_t)(bits << unused_bits) >> unused_bits;
    return dtype == RLSHM_BOOL ? bits != 0 : bits;
}

ALWAYS_INLINE double load_real(const char *from, rlshm_dtype dtype) {
    if (dtype == RLSHM_FLOAT64)
        return (word64){.bits = load_bits(from, 8)}.real;
    if (dtype == RLSHM_FLOAT32)
        return (word32){.bits = (uint32_t)load_bits(from, 4)}.real;
    if (dtype_is_float(dtype))
        return narrow_to_double(load_bits(from, types[dtype].size), narrow_format_of(dtype));
    __int128_t integer = load_integer(from, dtype);
    return integer < 0 ? (double)(int64_t)integer : (double)(uint64_t)integer;
}

static bool convert_to_integers(strided_run to, strided_run from, size_t count) {
    struct type type = types[to.dtype];
    __int128_t end = (__int128_t)1 << (8 * type.size - type.is_signed), first = type.is_signed ? -end : 0;
    bool fits = true;
    for (size_t i = 0; i < count; i++, to.data += to.stride, from.data += from.stride) {
        __int128_t value = load_integer(from.data, from.dtype);
        fits &= value >= first && value < end;
        store_bits(to.data, (uint64_t)value, type.size);
    }
    return fits;
}

static bool convert_to_floats(strided_run to, strided_run from, size_t count) {
    bool fits = true;
    for (size_t i = 0; i < count; i++, to.data += to.stride, from.data += from.stride) {
        double value = load_real(from.data, from.dtype);
        if (to.dtype == RLSHM_FLOAT64) {
            store_bits(to.data, (word64){value}.bits, 8);
        } else if (to.dtype == RLSHM_FLOAT32) {
            fits &= !isinf((float)value) || isinf(value);
            store_bits(to.data, (word32){(float)value}.bits, 4);
        } else {
            store_bits(to.data, narrow_from_double(value, narrow_format_of(to.dtype), &fits),
                       types[to.dtype].size);
        }
    }
    return fits;
}

/* Vector kernels for the casts that are applied to whole models and batches. Those that return a bool return
 * false on overflow. */

VECTORISED static bool bfloat16_from_float32(char *restrict to, const char *from, size_t count) {
    uint32_t overflowed = 0;
    for (size_t i = 0; i < count; i++) {
        uint32_t bits;
        memcpy(&bits, from + 4 * i, 4);
        uint16_t half = bfloat16_of(bits);
        overflowed |= (bits & 0x7fffffff) - 0x7f7f8000 < 0x8000;
        memcpy(to + 2 * i, &half, 2);
    }
    return !overflowed;
}

VECTORISED static void float32_from_bfloat16(char *restrict to, const char *from, size_t count) {
    for (size_t i = 0; i < count; i++) {
        uint16_t half;
        memcpy(&half, from + 2 * i, 2);
        uint32_t bits = (uint32_t)half << 16;
        memcpy(to + 4 * i, &bits, 4);
    }
}

VECTORISED static void float64_from_float32(char *restrict to, const char *from, size_t count) {
    for (size_t i = 0; i < count; i++) {
        float value;
        memcpy(&value, from + 4 * i, 4);
        memcpy(to + 8 * i, &(double){value}, 8);
    }
}

VECTORISED static bool float32_from_float64(char *restrict to, const char *from, size_t count) {
    uint32_t overflowed = 0;
    for (size_t i = 0; i < count; i++) {
        word64 wide;
        memcpy(&wide, from + 8 * i, 8);
        word32 narrow = {(float)wide.real};
        overflowed |= (narrow.bits << 1 == 0xff000000) & (wide.bits << 1 != 0xffe0000000000000);
        memcpy(to + 4 * i, &narrow, 4);
    }
    return !overflowed;
}

#if defined(__x86_64__)
/* In these two functions, `count` must be a multiple of eight. */
__attribute__((target("avx2,f16c"))) static bool float16_from_float32(char *to, const char *from,
                                                                      size_t count) {
    __m256 overflowed = _mm256_setzero_ps();
    for (size_t i = 0; i < count; i += 8) {
        __m256 values = _mm256_loadu_ps((const void *)(from + 4 * i));
        __m256 size = _mm256_andnot_ps(_mm256_set1_ps(-0.0F), values);
        overflowed = _mm256_or_ps(overflowed,
                                  _mm256_and_ps(_mm256_cmp_ps(size, _mm256_set1_ps(65520), _CMP_GE_OQ),
                                                _mm256_cmp_ps(size, _mm256_set1_ps(INFINITY), _CMP_LT_OQ)));
        _mm_storeu_si128((void *)(to + 2 * i), _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
    }
    return _mm256_movemask_ps(overflowed) == 0;
}

__attribute__((target("avx2,f16c"))) static void float32_from_float16(char *to, const char *from,
                                                                      size_t count) {
    for (size_t i = 0; i < count; i += 8)
        _mm256_storeu_ps((void *)(to + 4 * i),
                         _mm256_cvtph_ps(_mm_loadu_si128((const void *)(from + 2 * i))));
}
#endif

/* Converts as many elements as a vector kernel can, and returns that number. */
static size_t convert_dense(strided_run to, strided_run from, size_t count, bool *fits) {
    if (to.dtype == RLSHM_BFLOAT16 && from.dtype == RLSHM_FLOAT32) {
        *fits = bfloat16_from_float32(to.data, from.data, count);
        return count;
    }
    if (to.dtype == RLSHM_FLOAT32 && from.dtype == RLSHM_BFLOAT16) {
        float32_from_bfloat16(to.data, from.data, count);
        return count;
    }
    if (to.dtype == RLSHM_FLOAT64 && from.dtype == RLSHM_FLOAT32) {
        float64_from_float32(to.data, from.data, count);
        return count;
    }
    if (to.dtype == RLSHM_FLOAT32 && from.dtype == RLSHM_FLOAT64) {
        *fits = float32_from_float64(to.data, from.data, count);
        return count;
    }
#if defined(__x86_64__)
    size_t vectored = __builtin_cpu_supports("avx2") ? count / 8 * 8 : 0; /* a CPU with AVX2 has F16C */
    if (vectored && to.dtype == RLSHM_FLOAT16 && from.dtype == RLSHM_FLOAT32) {
        *fits = float16_from_float32(to.data, from.data, vectored);
        return vectored;
    }
    if (vectored && to.dtype == RLSHM_FLOAT32 && from.dtype == RLSHM_FLOAT16) {
        float32_from_float16(to.data, from.data, vectored);
        return vectored;
    }
#endif
    return 0;
}

bool dtype_convert(strided_run to, strided_run from, size_t count) {
    int size = types[to.dtype].size;
    if (to.dtype == from.dtype) {
        for (size_t i = 0; i < count; i++, to.data += to.stride, from.data += from.stride)
            store_bits(to.data, load_bits(from.data, size), size);
        return true;
    }
    bool fits = true;
    if (to.stride == size && from.stride == types[from.dtype].size) {
        size_t done = convert_dense(to, from, count, &fits);
        to.data += (int64_t)done * to.stride;
        from.data += (int64_t)done * from.stride;
        count -= done;
    }
    return (dtype_is_float(to.dtype) ? convert_to_floats : convert_to_integers)(to, from, count) && fits;
}
