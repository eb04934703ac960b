/* PORTABLE marks a function that both the host and the GPU kernels compile, so that they follow one rule.
 * Such code keeps to what C and C++ have in common. */
#pragma once

#include "rlshm.h"

#ifdef __CUDACC__
#define PORTABLE static __device__ __forceinline__
#else
#define PORTABLE static inline
#endif
