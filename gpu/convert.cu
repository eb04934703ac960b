/* The copy-and-cast kernel. convert.h has its arguments. */
#include "gpu/convert.h"

typedef struct __attribute__((aligned(8), may_alias)) {
    uint16_t halves[4];
} four_halves;

PORTABLE void store_wide(char *to, uint32_t index, wide value, bool halves) {
    if (!halves) {
        ((wide *)to)[index] = value;
        return;
    }
    four_halves narrow = {{bfloat16_of(value.words[0]), bfloat16_of(value.words[1]),
                           bfloat16_of(value.words[2]), bfloat16_of(value.words[3])}};
    ((four_halves *)to)[index] = narrow;
}

/* The fast path, in 16-byte loads, for what whole models need: dense copies, and dense casts from float32 to
 * bfloat16. Returns the first element that is still to do. */
PORTABLE uint64_t convert_wide(const convert_piece *piece, uint64_t first, uint64_t end, uint32_t thread) {
    bool halves = piece->to_dtype == RLSHM_BFLOAT16 && piece->from_dtype == RLSHM_FLOAT32;
    if (piece->ndim != 0 || ((uintptr_t)piece->to | (uintptr_t)piece->from) % sizeof(wide) != 0 ||
        !(halves || piece->to_dtype == piece->from_dtype))
        return first;
    uint32_t per_move = (uint32_t)sizeof(wide) / piece->from_size, moves = (uint32_t)(end - first) / per_move;
    const wide *from = (const wide *)(piece->from + first * piece->from_size);
    char *to = piece->to + first * piece->to_size;
    uint32_t move = thread;
    for (; move + (LOADS_AT_ONCE - 1) * KERNEL_THREADS < moves; move += LOADS_AT_ONCE * KERNEL_THREADS) {
        wide values[LOADS_AT_ONCE];
        UNROLLED
        for (uint32_t i = 0; i < LOADS_AT_ONCE; i++)
            values[i] = from[move + i * KERNEL_THREADS];
        UNROLLED
        for (uint32_t i = 0; i < LOADS_AT_ONCE; i++)
            store_wide(to, move + i * KERNEL_THREADS, values[i], halves);
    }
    for (; move < moves; move += KERNEL_THREADS)
        store_wide(to, move, from[move], halves);
    return first + (uint64_t)moves * per_move;
}

/* Finds the block's piece, and converts this thread's part of that block's elements. */
KERNEL(convert, convert_arguments) {
    uint32_t low = 0;
    for (uint32_t high = arguments->piece_count; high - low > 1;) {
        uint32_t middle = (low + high) / 2;
        if (arguments->pieces[middle].first_block <= block)
            low = middle;
        else
            high = middle;
    }
    const convert_piece *piece = &arguments->pieces[low];
    uint64_t share = CONVERT_BLOCK_BYTES / piece->to_size, first = (block - piece->first_block) * share;
    uint64_t end = first + share < piece->elements ? first + share : piece->elements;
    for (uint64_t i = convert_wide(piece, first, end, thread) + thread; i < end; i += KERNEL_THREADS) {
        int64_t rest = (int64_t)i, to = piece->ndim ? 0 : rest * piece->to_size,
                from = piece->ndim ? 0 : rest * piece->from_size;
        for (int at = piece->ndim - 1; at >= 0; at--) {
            const convert_axis *axis = &arguments->axes[piece->first_axis + at];
            to += rest % axis->extent * axis->to_stride;
            from += rest % axis->extent * axis->from_stride;
            rest /= axis->extent;
        }
        uint64_t bits = element_load(piece->from + from, piece->from_size);
        element_store(piece->to + to,
                      element_cast(bits, (rlshm_dtype)piece->to_dtype, (rlshm_dtype)piece->from_dtype),
                      piece->to_size);
    }
}
