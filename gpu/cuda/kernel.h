/* The body of the copy-and-cast kernel. It is plain C, so that the tests can run the same code on the CPU.
 * Elements are aligned to their size, as they must be on a GPU. */
#pragma once

#include "gpu/piece.h"
#include "tensor/narrow.h"

typedef struct __attribute__((aligned(16), may_alias)) {
    uint32_t words[4];
} wide;

typedef struct __attribute__((aligned(8), may_alias)) {
    uint16_t halves[4];
} four_halves;

PORTABLE uint64_t element_load(const char *from, int size) {
    if (size == 8)
        return *(const uint64_t *)from;
    if (size == 4)
        return *(const uint32_t *)from;
    if (size == 2)
        return *(const uint16_t *)from;
    return *(const uint8_t *)from;
}

PORTABLE void element_store(char *to, uint64_t bits, int size) {
    if (size == 8)
        *(uint64_t *)to = bits;
    else if (size == 4)
        *(uint32_t *)to = (uint32_t)bits;
    else if (size == 2)
        *(uint16_t *)to = (uint16_t)bits;
    else
        *(uint8_t *)to = (uint8_t)bits;
}

PORTABLE uint64_t element_cast(uint64_t bits, rlshm_dtype to, rlshm_dtype from) {
    word64 real;
    word32 single;
    bool fits = true;
    real.bits = bits;
    single.bits = (uint32_t)bits;
    if (to == from)
        return bits;
    if (from != RLSHM_FLOAT64)
        real.real = from == RLSHM_FLOAT32 ? single.real : narrow_to_double(bits, narrow_format_of(from));
    single.real = (float)real.real;
    if (to == RLSHM_FLOAT64)
        return real.bits;
    if (to == RLSHM_FLOAT32)
        return single.bits;
    return narrow_from_double(real.real, narrow_format_of(to), &fits);
}

/* The fast path, in 16-byte loads, for what whole models need: dense copies, and dense casts from float32 to
 * bfloat16. Returns the first element that is still to do. */
PORTABLE uint64_t convert_wide(const gpu_piece *piece, uint64_t first, uint64_t end, uint32_t thread) {
    bool copies = piece->to_dtype == piece->from_dtype;
    bool halves = piece->to_dtype == RLSHM_BFLOAT16 && piece->from_dtype == RLSHM_FLOAT32;
    if (piece->ndim != 0 || ((uintptr_t)piece->to | (uintptr_t)piece->from) % sizeof(wide) != 0 ||
        !(copies || halves))
        return first;
    uint32_t per_move = (uint32_t)sizeof(wide) / piece->from_size, moves = (uint32_t)(end - first) / per_move;
    const wide *__restrict__ from = (const wide *)(piece->from + first * piece->from_size);
    char *__restrict__ to = piece->to + first * piece->to_size;
    for (uint32_t i = thread; copies && i < moves; i += KERNEL_THREADS)
        ((wide *)to)[i] = from[i];
    for (uint32_t i = thread; halves && i < moves; i += KERNEL_THREADS) {
        wide in = from[i];
        four_halves out = {{bfloat16_of(in.words[0]), bfloat16_of(in.words[1]), bfloat16_of(in.words[2]),
                            bfloat16_of(in.words[3])}};
        ((four_halves *)to)[i] = out;
    }
    return first + (uint64_t)moves * per_move;
}

/* Does the work of one thread: finds its block's piece, and converts its part of that block's elements. */
PORTABLE void kernel_thread(const gpu_piece *pieces, uint32_t count, uint32_t block, uint32_t thread) {
    uint32_t low = 0;
    for (uint32_t high = count; high - low > 1;) {
        uint32_t middle = (low + high) / 2;
        if (pieces[middle].first_block <= block)
            low = middle;
        else
            high = middle;
    }
    const gpu_piece *piece = &pieces[low];
    uint64_t share = KERNEL_BLOCK_BYTES / piece->to_size, first = (block - piece->first_block) * share;
    uint64_t end = first + share < piece->elements ? first + share : piece->elements;
    for (uint64_t i = convert_wide(piece, first, end, thread) + thread; i < end; i += KERNEL_THREADS) {
        int64_t rest = (int64_t)i, to = piece->ndim ? 0 : rest * piece->to_size,
                from = piece->ndim ? 0 : rest * piece->from_size;
        for (int axis = piece->ndim - 1; axis >= 0; rest /= piece->shape[axis--]) {
            to += rest % piece->shape[axis] * piece->to_strides[axis];
            from += rest % piece->shape[axis] * piece->from_strides[axis];
        }
        uint64_t bits = element_load(piece->from + from, piece->from_size);
        element_store(piece->to + to,
                      element_cast(bits, (rlshm_dtype)piece->to_dtype, (rlshm_dtype)piece->from_dtype),
                      piece->to_size);
    }
}
