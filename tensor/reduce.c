#include "tensor/reduce.h"

#define BLOCK 1024
/* `to` is either one of the inputs or disjoint from both, so no iteration reads what another wrote. */
#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

/* NOLINTBEGIN(bugprone-macro-parentheses): these are types */
#define EACH(type, expression)                                                                               \
    INDEPENDENT for (size_t i = 0; i < count; i++) {                                                         \
        type x = ((const type *)a)[i], y = ((const type *)b)[i];                                             \
        ((type *)to)[i] = (type)(expression);                                                                \
    }

/* Integers are added as the unsigned `sum_type`, so that they wrap around. */
#define DEFINE(name, type, sum_type, x_is_nan)                                                               \
    VECTORISED static void name(rlshm_reduction how, void *to, const void *a, const void *b, size_t count) { \
        if (how == RLSHM_MIN)                                                                                \
            EACH(type, x < y || (x_is_nan) ? x : y)                                                          \
        else if (how == RLSHM_MAX)                                                                           \
            EACH(type, x > y || (x_is_nan) ? x : y)                                                          \
        else                                                                                                 \
            EACH(sum_type, x + y)                                                                            \
    }
/* NOLINTEND(bugprone-macro-parentheses) */

DEFINE(of_int8, int8_t, uint8_t, false)
DEFINE(of_int16, int16_t, uint16_t, false)
DEFINE(of_int32, int32_t, uint32_t, false)
DEFINE(of_int64, int64_t, uint64_t, false)
DEFINE(of_uint8, uint8_t, uint8_t, false)
DEFINE(of_uint16, uint16_t, uint16_t, false)
DEFINE(of_uint32, uint32_t, uint32_t, false)
DEFINE(of_uint64, uint64_t, uint64_t, false)
DEFINE(of_float32, float, float, isnan(x))
DEFINE(of_float64, double, double, isnan(x))

static strided_run lane_of(const void *data, rlshm_dtype dtype, size_t from) {
    size_t size = rlshm_dtype_size(dtype);
    return (strided_run){(char *)data + from * size, (int64_t)size, dtype};
}

void reduce_pair(rlshm_dtype dtype, rlshm_reduction how, void *to, const void *a, const void *b,
                 size_t count) {
    static typeof(of_int8) *const kernels[RLSHM_FLOAT8_E5M2 + 1] = {
        [RLSHM_BOOL] = of_uint8,      [RLSHM_INT8] = of_int8,      [RLSHM_INT16] = of_int16,
        [RLSHM_INT32] = of_int32,     [RLSHM_INT64] = of_int64,    [RLSHM_UINT8] = of_uint8,
        [RLSHM_UINT16] = of_uint16,   [RLSHM_UINT32] = of_uint32,  [RLSHM_UINT64] = of_uint64,
        [RLSHM_FLOAT32] = of_float32, [RLSHM_FLOAT64] = of_float64};
    if (kernels[dtype]) {
        kernels[dtype](dtype == RLSHM_BOOL && how == RLSHM_SUM ? RLSHM_MAX : how, to, a, b, count);
        return;
    }
    /* Narrow floats have no kernel, and go through float32. */
    for (size_t at = 0; at < count; at += BLOCK) {
        float x[BLOCK], y[BLOCK];
        size_t size = MIN(BLOCK, count - at);
        dtype_convert(lane_of(x, RLSHM_FLOAT32, 0), lane_of(a, dtype, at), size);
        dtype_convert(lane_of(y, RLSHM_FLOAT32, 0), lane_of(b, dtype, at), size);
        of_float32(how, x, x, y, size);
        dtype_convert(lane_of(to, dtype, at), lane_of(x, RLSHM_FLOAT32, 0), size);
    }
}

void reduce_divide(rlshm_dtype dtype, void *values, int by, size_t count) {
    for (size_t at = 0; at < count; at += BLOCK) {
        double x[BLOCK];
        size_t size = MIN(BLOCK, count - at);
        dtype_convert(lane_of(x, RLSHM_FLOAT64, 0), lane_of(values, dtype, at), size);
        for (size_t i = 0; i < size; i++)
            x[i] /= by;
        dtype_convert(lane_of(values, dtype, at), lane_of(x, RLSHM_FLOAT64, 0), size);
    }
}
