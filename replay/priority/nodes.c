#include "replay/priority/nodes.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#define SHARED_NODES 128

ALWAYS_INLINE floats larger(floats a, floats b) {
#ifdef __SSE__
    return _mm_max_ps(a, b);
#else
    return (floats)(((words)a & (a > b)) | ((words)b & ~(a > b)));
#endif
}

ALWAYS_INLINE floats evens(floats a, floats b) {
    return (floats){a[0], a[2], b[0], b[2]};
}

ALWAYS_INLINE float largest(floats lanes) {
    lanes = larger(lanes, (floats){lanes[2], lanes[3], lanes[0], lanes[1]});
    return larger(lanes, (floats){lanes[1], lanes[0], lanes[3], lanes[2]})[0];
}

ALWAYS_INLINE floats total_of_leaves(const floats *leaves) {
    floats sum = {0}, most = {0}, flipped = {0};
    for (int i = 0; i < FAN_OUT / 2; i += 2) {
        floats values = evens(leaves[i], leaves[i + 1]);
        sum += values;
        words laps = (words)(floats){leaves[i][1], leaves[i][3], leaves[i + 1][1], leaves[i + 1][3]};
        most = larger(most, (floats)((words)values & ((laps & IS_DEFAULT) - 1)));
        flipped = larger(flipped, (floats)((LARGEST_BITS - ((words)values & INT32_MAX)) & (values > 0)));
    }
    return (floats){(sum[0] + sum[2]) + (sum[1] + sum[3]), largest(most), largest(flipped)};
}

ALWAYS_INLINE floats total_of_nodes(const floats *nodes) {
    floats sums[4] = {0}, most[4] = {0};
    for (int i = 0; i < FAN_OUT; i++) {
        sums[i % 4] += nodes[i];
        most[i % 4] = larger(most[i % 4], nodes[i]);
    }
    floats total = larger(larger(most[0], most[1]), larger(most[2], most[3]));
    total[SUM] = ((sums[0] + sums[1]) + (sums[2] + sums[3]))[SUM];
    return total;
}

/* The running sums of a node's children, as a 4 x 4 matrix whose sums run down each column in turn. */
typedef struct {
    floats up_to[4];
} prefix_sums;

ALWAYS_INLINE prefix_sums prefix_sums_of(const floats *children, bool are_leaves) {
    floats down[4];
    for (int i = 0; i < 4; i++) {
        down[i] = are_leaves ? evens(children[2 * i], children[2 * i + 1])
                             : evens(evens(children[4 * i], children[4 * i + 1]),
                                     evens(children[4 * i + 2], children[4 * i + 3]));
        if (i > 0)
            down[i] += down[i - 1];
    }
    float one = down[3][0], two = one + down[3][1], three = two + down[3][2];
    floats before = {0, one, two, three};
    return (prefix_sums){{before + down[0], before + down[1], before + down[2], before + down[3]}};
}

/* Counts the running sums that a fraction of the whole passes. */
ALWAYS_INLINE uint32_t count_passed(const prefix_sums *steps, float fraction) {
    float point = fraction * steps->up_to[3][3];
    words passed = (steps->up_to[0] <= point) + (steps->up_to[1] <= point) + (steps->up_to[2] <= point) +
                   (steps->up_to[3] <= point);
    passed += (words){passed[2], passed[3], passed[0], passed[1]};
    passed += (words){passed[1], passed[0], passed[3], passed[2]};
    return (uint32_t)-passed[0];
}

ALWAYS_INLINE uint32_t step_down(child_level next, uint32_t index, uint32_t passed) {
    if (UNLIKELY(passed == FAN_OUT))
        return NO_CHILD;
    uint32_t child = index * FAN_OUT + passed % 4 * 4 + passed / 4;
    const char *below = next.base + child * children_bytes(next);
    if (next.base) {
        __builtin_prefetch(below, 0, 2);
        __builtin_prefetch(below + CACHE_LINE, 0, 2);
    }
    if (next.base && !next.are_leaves) {
        __builtin_prefetch(below + 2 * CACHE_LINE, 0, 2);
        __builtin_prefetch(below + 3 * CACHE_LINE, 0, 2);
    }
    return child;
}

#ifdef __x86_64__
#define WIDE __attribute__((target("avx512f")))

/* Every other lane of two vectors, from lane `first` on. */
WIDE static inline __m512 alternate(__m512 a, __m512 b, int first) {
    __m512i evens = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
    return _mm512_permutex2var_ps(a, _mm512_add_epi32(evens, _mm512_set1_epi32(first)), b);
}

WIDE static inline floats quarter_maximum(__m512 all) {
    all = _mm512_max_ps(all, _mm512_shuffle_f32x4(all, all, _MM_SHUFFLE(1, 0, 3, 2)));
    return _mm512_castps512_ps128(
        _mm512_max_ps(all, _mm512_shuffle_f32x4(all, all, _MM_SHUFFLE(2, 3, 0, 1))));
}

WIDE static inline floats wide_total_of_leaves(const float *leaves) {
    __m512 low = _mm512_loadu_ps(leaves), high = _mm512_loadu_ps(leaves + 16),
           values = alternate(low, high, 0);
    __mmask16 is_given =
        _mm512_testn_epi32_mask(_mm512_castps_si512(alternate(low, high, 1)), _mm512_set1_epi32(IS_DEFAULT));
    __m512i flipped = _mm512_maskz_sub_epi32(_mm512_cmp_ps_mask(values, _mm512_setzero_ps(), _CMP_GT_OQ),
                                             _mm512_set1_epi32(LARGEST_BITS), _mm512_castps_si512(values));
    floats sum = _mm512_castps512_ps128(values) + _mm512_extractf32x4_ps(values, 1) +
                 _mm512_extractf32x4_ps(values, 2) + _mm512_extractf32x4_ps(values, 3);
    return (floats){(sum[0] + sum[2]) + (sum[1] + sum[3]),
                    largest(quarter_maximum(_mm512_maskz_max_ps(is_given, values, _mm512_setzero_ps()))),
                    largest(quarter_maximum(_mm512_castsi512_ps(flipped)))};
}

WIDE static inline floats wide_total_of_nodes(const float *nodes) {
    __m512 a = _mm512_loadu_ps(nodes), b = _mm512_loadu_ps(nodes + 16), c = _mm512_loadu_ps(nodes + 32),
           d = _mm512_loadu_ps(nodes + 48), sums = a + b + c + d;
    sums += _mm512_shuffle_f32x4(sums, sums, _MM_SHUFFLE(2, 3, 0, 1));
    sums += _mm512_shuffle_f32x4(sums, sums, _MM_SHUFFLE(1, 0, 3, 2));
    floats total = quarter_maximum(_mm512_max_ps(_mm512_max_ps(a, b), _mm512_max_ps(c, d)));
    total[SUM] = sums[SUM];
    return total;
}

WIDE static void wide_total(child_level level, const uint32_t *indexes, size_t count, node *totals) {
    for (size_t i = 0; i < count; i++) {
        const float *children = (const float *)children_at(level, indexes[i]);
        totals[i].lanes = level.are_leaves ? wide_total_of_leaves(children) : wide_total_of_nodes(children);
    }
}

/* The matrix of prefix_sums_of(), row by row. */
WIDE static inline __m512 wide_prefix_sums(const float *children, bool are_leaves) {
    __m512 down = alternate(_mm512_loadu_ps(children), _mm512_loadu_ps(children + 16), 0);
    if (!are_leaves)
        down =
            alternate(down, alternate(_mm512_loadu_ps(children + 32), _mm512_loadu_ps(children + 48), 0), 0);
    for (int row = 1; row < 4; row++)
        down = _mm512_mask_add_ps(down, (__mmask16)(0xf << 4 * row), down,
                                  _mm512_shuffle_f32x4(down, down, _MM_SHUFFLE(2, 1, 0, 0)));
    __m512 last = _mm512_shuffle_f32x4(down, down, 0xff), before = _mm512_maskz_permute_ps(0xeeee, last, 0);
    before = _mm512_mask_add_ps(before, 0xcccc, before, _mm512_permute_ps(last, 0x55));
    return down + _mm512_mask_add_ps(before, 0x8888, before, _mm512_permute_ps(last, 0xaa));
}

WIDE static void wide_choose(child_level level, child_level next, const float *fractions, size_t count,
                             uint32_t *indexes) {
    for (size_t i = 0; i < count; i++) {
        if (UNLIKELY(indexes[i] == NO_CHILD))
            continue;
        __m512 sums = wide_prefix_sums((const float *)children_at(level, indexes[i]), level.are_leaves);
        __m512 point = _mm512_permutexvar_ps(_mm512_set1_epi32(FAN_OUT - 1), sums) * fractions[i];
        uint32_t passed = (uint32_t)__builtin_popcount(_mm512_cmp_ps_mask(sums, point, _CMP_LE_OQ));
        indexes[i] = step_down(next, indexes[i], passed);
    }
}
#endif

VECTORISED void nodes_total_narrow(child_level level, const uint32_t *indexes, size_t count, node *totals) {
    for (size_t i = 0; i < count; i++) {
        const floats *children = children_at(level, indexes[i]);
        totals[i].lanes = level.are_leaves ? total_of_leaves(children) : total_of_nodes(children);
    }
}

ALWAYS_INLINE prefix_sums prefix_sums_at(child_level level, uint32_t index) {
    const floats *children = children_at(level, index);
    return level.are_leaves ? prefix_sums_of(children, true) : prefix_sums_of(children, false);
}

VECTORISED void nodes_choose_narrow(child_level level, child_level next, const float *fractions, size_t count,
                                    uint32_t *indexes) {
    /* Near the root, many draws pass each node, so its sums are computed once. */
    prefix_sums shared[SHARED_NODES];
    uint64_t shared_count = level.parents <= MIN(SHARED_NODES, count / 2) ? level.parents : 0;
    for (uint32_t index = 0; index < shared_count; index++)
        shared[index] = prefix_sums_at(level, index);
    for (size_t i = 0; i < count; i++) {
        if (indexes[i] < shared_count) {
            indexes[i] = step_down(next, indexes[i], count_passed(&shared[indexes[i]], fractions[i]));
        } else if (LIKELY(indexes[i] != NO_CHILD)) {
            prefix_sums steps = prefix_sums_at(level, indexes[i]);
            indexes[i] = step_down(next, indexes[i], count_passed(&steps, fractions[i]));
        }
    }
}

#ifdef __x86_64__
#define WIDE_OR(wide, narrow) (__builtin_cpu_supports("avx512f") ? (wide) : (narrow))
#else
#define WIDE_OR(wide, narrow) (narrow)
#endif

void nodes_total(child_level level, const uint32_t *indexes, size_t count, node *totals) {
    WIDE_OR(wide_total, nodes_total_narrow)(level, indexes, count, totals);
}

void nodes_choose(child_level level, child_level next, const float *fractions, size_t count,
                  uint32_t *indexes) {
    WIDE_OR(wide_choose, nodes_choose_narrow)(level, next, fractions, count, indexes);
}
