/* Compiles every kernel for the GPU. gpu/kernel.h says how one is written. */
#include "gpu/kernel.h"

#define KERNEL(name, type)                                                                                   \
    static_assert(sizeof(type) <= KERNEL_ARGUMENT_BYTES, "the arguments are too large");                     \
    PORTABLE void name##_thread(const type *arguments, uint32_t block, uint32_t thread);                     \
    extern "C" __global__ void __launch_bounds__(KERNEL_THREADS)                                             \
        rlshm_##name(const __grid_constant__ type arguments) {                                               \
        name##_thread(&arguments, blockIdx.x, threadIdx.x);                                                  \
    }                                                                                                        \
    PORTABLE void name##_thread(const type *arguments, uint32_t block, uint32_t thread)

#include <all_kernels.h>
