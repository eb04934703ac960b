#include "tensor/copy.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define PAGE (4 * KIB)
#define STRIPES 4

/* Intel's prefetchers stop at the end of a page, so on Intel several pages are read side by side. On AMD that
 * would be up to eight times slower, as loads wait for stores that have the same offset in another page. */
#define DEFINE_STREAM(name, isa, vector, load, store)                                                        \
    __attribute__((target(isa))) static inline void name##_line(char *to, const char *from) {                \
        for (size_t i = 0; i < CACHE_LINE; i += sizeof(vector))                                              \
            store((void *)(to + i), load((const void *)(from + i)));                                         \
    }                                                                                                        \
    __attribute__((target(isa))) static void name(char *to, const char *from, size_t bytes) {                \
        while (__builtin_cpu_is("intel") && bytes >= STRIPES * CACHE_LINE) {                                 \
            size_t stripe = MIN(PAGE, bytes / STRIPES / CACHE_LINE * CACHE_LINE);                            \
            for (size_t at = 0; at < stripe; at += CACHE_LINE)                                               \
                for (size_t i = 0; i < STRIPES; i++)                                                         \
                    name##_line(to + i * stripe + at, from + i * stripe + at);                               \
            to += STRIPES * stripe, from += STRIPES * stripe, bytes -= STRIPES * stripe;                     \
        }                                                                                                    \
        for (size_t at = 0; at < bytes; at += CACHE_LINE)                                                    \
            name##_line(to + at, from + at);                                                                 \
    }

DEFINE_STREAM(stream_avx512, "avx512f", __m512i, _mm512_loadu_si512, _mm512_stream_si512)
DEFINE_STREAM(stream_avx2, "avx2", __m256i, _mm256_loadu_si256, _mm256_stream_si256)
DEFINE_STREAM(stream_sse2, "sse2", __m128i, _mm_loadu_si128, _mm_stream_si128)

void copy_nontemporal(void *to, const void *from, size_t bytes) {
    if (bytes < KIB) {
        memcpy(to, from, bytes);
        return;
    }
    size_t head = -(uintptr_t)to % CACHE_LINE, body = (bytes - head) / CACHE_LINE * CACHE_LINE;
    void (*kernel)(char *, const char *, size_t) = stream_sse2;
    if (__builtin_cpu_supports("avx512f"))
        kernel = stream_avx512;
    else if (__builtin_cpu_supports("avx2"))
        kernel = stream_avx2;
    memcpy(to, from, head);
    kernel((char *)to + head, (const char *)from + head, body);
    memcpy((char *)to + head + body, (const char *)from + head + body, bytes - head - body);
    _mm_sfence();
}
#else
void copy_nontemporal(void *to, const void *from, size_t bytes) {
    memcpy(to, from, bytes);
}
#endif

/* Copies `width` bytes, where unit <= width <= 2 * unit, in one move or two that overlap. */
ALWAYS_INLINE void move(char *to, const char *from, size_t unit, size_t width) {
    memcpy(to, from, unit);
    if (!__builtin_constant_p(width) || width != unit)
        memcpy(to + width - unit, from + width - unit, unit);
}

/* Expands loop(unit, width) with a constant unit, so that no small field costs a call to memcpy(). The
 * function that uses this defines `count`, TO() and FROM(). */
#define BY_WIDTH(width, loop)                                                                                \
    switch (width) {                                                                                         \
    case 0:                                                                                                  \
        break;                                                                                               \
    case 1:                                                                                                  \
        loop(1, 1);                                                                                          \
        break;                                                                                               \
    case 2 ... 3:                                                                                            \
        loop(2, width);                                                                                      \
        break;                                                                                               \
    case 4:                                                                                                  \
        loop(4, 4);                                                                                          \
        break;                                                                                               \
    case 5 ... 7:                                                                                            \
        loop(4, width);                                                                                      \
        break;                                                                                               \
    case 8:                                                                                                  \
        loop(8, 8);                                                                                          \
        break;                                                                                               \
    case 9 ... 15:                                                                                           \
        loop(8, width);                                                                                      \
        break;                                                                                               \
    case 16:                                                                                                 \
        loop(16, 16);                                                                                        \
        break;                                                                                               \
    case 17 ... 32:                                                                                          \
        loop(16, width);                                                                                     \
        break;                                                                                               \
    case 33 ... 64:                                                                                          \
        loop(32, width);                                                                                     \
        break;                                                                                               \
    case 65 ... 128:                                                                                         \
        loop(64, width);                                                                                     \
        break;                                                                                               \
    default:                                                                                                 \
        for (size_t i = 0; i < count; i++)                                                                   \
            memcpy(TO(i, width), FROM(i), width);                                                            \
    }

#define EACH_ROW(unit, width)                                                                                \
    _Pragma("GCC unroll 4") for (size_t i = 0; i < count; i++) move(TO(i, width), FROM(i), unit, width)

void copy_gather(char *restrict column, char *const *rows, size_t offset, size_t width, size_t count) {
#define TO(i, width) (column + (i) * (width))
#define FROM(i) (rows[i] + offset)
    BY_WIDTH(width, EACH_ROW)
#undef TO
#undef FROM
}

void copy_scatter(char *const *rows, size_t offset, const char *column, int64_t stride, const int64_t *picks,
                  size_t width, size_t count) {
#define TO(i, width) (rows[i] + offset)
#define FROM(i) (column + picks[i] * stride)
    if (picks) {
        BY_WIDTH(width, EACH_ROW)
        return;
    }
#undef FROM
#define FROM(i) (column + (int64_t)(i)*stride)
    BY_WIDTH(width, EACH_ROW)
#undef TO
#undef FROM
}

ALWAYS_INLINE void transpose(char *restrict to, const char *restrict from, size_t rows, size_t columns,
                             size_t width, bool by_rows) {
    for (size_t a = 0; a < (by_rows ? rows : columns); a++)
        for (size_t b = 0; b < (by_rows ? columns : rows); b++) {
            size_t i = by_rows ? a : b, j = by_rows ? b : a;
            if (width == 1)
                to[j * rows + i] = from[i * columns + j];
            else
                memcpy(to + (j * rows + i) * width, from + (i * columns + j) * width, width);
        }
}

/* Stacks of four grey frames, as the last axis, are common. With constant sizes the compiler turns their
 * loops into vector shuffles. */
void copy_transposed(char *to, const char *from, size_t rows, size_t columns, size_t width) {
    if (width == 1 && columns == 4)
        transpose(to, from, rows, 4, 1, true);
    else if (width == 1 && rows == 4)
        transpose(to, from, 4, columns, 1, false);
    else
        transpose(to, from, rows, columns, width, rows > columns);
}
