/* The entry point of the copy-and-cast kernel. Its body is in kernel.h. */
#include "gpu/cuda/kernel.h"

extern "C" __global__ void __launch_bounds__(KERNEL_THREADS)
    rlshm_convert(const gpu_piece *pieces, uint32_t count) {
    kernel_thread(pieces, count, blockIdx.x, threadIdx.x);
}
