/* What all kernels share.
 *
 * A kernel is a .cu file that its folder's CMakeLists.txt passes to add_kernels(). It is written as
 *
 *     KERNEL(name, struct_of_arguments) { the work of one thread, given `arguments`, `block` and `thread` }
 *
 * and launched through gpu_launch(). Kernels are plain C with no barriers and no shared memory, so that the
 * tests can run the same source on the CPU, one thread after another. A kernel never traps, since that would
 * end all use of CUDA in the process. Its arguments go by value, so a CUDA graph can capture them. */
#pragma once

#include "tensor/narrow.h"

#define KERNEL_THREADS 256
/* The limit on the size of a kernel's arguments. */
#define KERNEL_ARGUMENT_BYTES 4096
/* A thread loads this many values before it stores any, since memory is fast only with many loads under
 * way. */
#define LOADS_AT_ONCE 4

#ifdef __CUDACC__
#define UNROLLED _Pragma("unroll")
#else
#define UNROLLED
#endif

/* The widest load. */
typedef struct __attribute__((aligned(16), may_alias)) {
    uint32_t words[4];
} wide;

/* Elements are aligned to their size, as they must be on a GPU. */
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
