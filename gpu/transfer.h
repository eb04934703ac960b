/* Copying arrays between any two devices, of which the host is one. If no array is on a GPU, CUDA is not
 * loaded. */
#pragma once

#include "gpu/gpu.h"
#include "tensor/array.h"

static inline bool any_on_gpu(const rlshm_array *arrays, size_t count) {
    int devices = 0;
    for (size_t i = 0; i < count; i++)
        devices |= arrays[i].device;
    return devices != RLSHM_HOST;
}

/* Like array_copy_all(), for arrays on any device. The types of a pair must be equal or both floating-point.
 * The copies are ordered after the work on the caller's streams, and none is still running on return, even
 * after a failure. All pairs within one GPU share one kernel launch. */
rlshm_result transfer_all(const array_pair *pairs, size_t count);

/* Returns the same list of arrays, with each array that is on a GPU replaced by a copy on the host. Release
 * the result with free(). */
rlshm_result fetch_to_host(const rlshm_array *arrays, size_t count, rlshm_array **out);

/* Allocates a dense array on `device`. The array points at the shape of `like`. */
rlshm_result scratch_new(const rlshm_array *like, rlshm_dtype dtype, int device, rlshm_array *out);
/* Frees a scratch array. Does nothing if its data is NULL. */
void scratch_free(rlshm_array *scratch);
