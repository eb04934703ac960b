/* Copying arrays between any two devices, of which the host is one. If no array is on a GPU, CUDA is not
 * loaded. */
#pragma once

#include "gpu/streams.h"

/* A smaller array is copied by a kernel that takes many, since each copy of its own has a fixed cost. */
#define SMALL_COPY_BYTES (256 * KIB)

/* Arrays that share one allocation start at multiples of this, as the driver's own allocations do. */
#define GPU_ALIGNMENT 256

static inline bool any_on_gpu(const rlshm_array *arrays, size_t count) {
    int devices = 0;
    for (size_t i = 0; i < count; i++)
        devices |= arrays[i].device;
    return devices != RLSHM_HOST;
}

/* Like array_copy_all(), for arrays on any device. The types of a pair must be equal or both floating-point.
 * The copies are ordered after the work on the caller's streams, and none is still running on return, even
 * after a failure. The wait has no limit, so call gpu_await_tree() first. */
rlshm_result transfer_all(const array_pair *pairs, size_t count);

/* Something for the host to do while a GPU copies. */
typedef struct {
    rlshm_result (*run)(void *context);
    void *context;
} host_work;

rlshm_result transfer_all_while(const array_pair *pairs, size_t count, host_work meanwhile);

/* Copies the pairs whose arrays are both on `device`, and skips the others. On a GPU it only queues the
 * kernel, each launch of which takes many pairs. */
rlshm_result convert_within(int device, const array_pair *pairs, size_t count);

/* Returns the same list of arrays, with each array that is on a GPU replaced by a copy on the host. Release
 * the result with free(). */
rlshm_result fetch_to_host(const rlshm_array *arrays, size_t count, rlshm_array **out);
/* The same, after a wait for the caller's streams. */
rlshm_result fetch_after_stream(const rlshm_array *arrays, size_t count, waiter *wait, rlshm_array **out);

/* Allocates a dense array on `device`, which points at the shape of `like`. On a GPU, the memory is only for
 * work in the caller's stream. */
rlshm_result scratch_new(const rlshm_array *like, rlshm_dtype dtype, int device, rlshm_array *out);
/* Frees a scratch array, behind that work. Does nothing if its data is NULL. */
void scratch_free(rlshm_array *scratch);
