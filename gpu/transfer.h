/* Copying arrays between any two places. With no GPU among them, CUDA is never loaded. */
#pragma once

#include "gpu/gpu.h"
#include "tensor/array.h"

static inline bool any_on_gpu(const rlshm_array *arrays, size_t count) {
    int devices = 0;
    for (size_t i = 0; i < count; i++)
        devices |= arrays[i].device;
    return devices != RLSHM_HOST;
}

/* As array_copy_all(), for types that are the same or both floating-point. It comes after the caller's
 * streams, and is complete on return, also after a failure. All pairs within one GPU take one kernel. */
rlshm_result transfer_all(const array_pair *pairs, size_t count);

/* The same arrays, with those on a GPU copied to the host. The result is one block: release it with free().
 */
rlshm_result fetch_to_host(const rlshm_array *arrays, size_t count, rlshm_array **out);

/* A dense array that borrows the shape of `like`. */
rlshm_result scratch_new(const rlshm_array *like, rlshm_dtype dtype, int device, rlshm_array *out);
/* Does nothing if it has no data. */
void scratch_free(rlshm_array *scratch);
