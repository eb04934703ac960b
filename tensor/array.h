/* Strided arrays: checking, describing and copying them.
 *
 * tensor/ is the data model. An array (rlshm_array) is a view of elements of one type (dtype.h), and owns
 * neither its data nor its shape. A tree (tree.h) nests arrays and plain values in dicts, lists and tuples,
 * and codec.h turns a tree into bytes. The kernels in copy.h and reduce.h do the work on elements. All of
 * this touches host memory only: gpu/transfer.h copies to and from GPUs. */
#pragma once

#include "tensor/dtype.h"

/* The limit on one array. It keeps every sum of sizes far from overflow. */
#define MAX_ARRAY_BYTES ((uint64_t)1 << 42)

/* Checks that rlshm can hold an array of this type, shape and device. The functions below assume so. */
rlshm_result array_check(const rlshm_array *array);

static inline uint64_t array_elements(const rlshm_array *array) {
    uint64_t count = 1;
    for (int axis = 0; axis < array->ndim; axis++)
        count *= (uint64_t)array->shape[axis];
    return count;
}

static inline uint64_t array_bytes(const rlshm_array *array) {
    return array_elements(array) * rlshm_dtype_size(array->dtype);
}

/* Whether `array`, without its first `lead` axes, has the shape of `like`. */
static inline bool array_has_shape(const rlshm_array *array, int lead, const rlshm_array *like) {
    if (array->ndim != lead + like->ndim)
        return false;
    for (int axis = 0; axis < like->ndim; axis++)
        if (array->shape[lead + axis] != like->shape[axis])
            return false;
    return true;
}

/* Whether the axes in [first, end) step through memory as one axis whose stride is `*stride`. With
 * `any_stride`, any stride is accepted, and is stored in `*stride`. The array must have strides. */
bool array_axes_merge(const rlshm_array *array, int first, int end, bool any_stride, int64_t *stride);
/* Writes the array's strides in bytes. An axis of extent 1 or 0, and an array with no strides, get dense
 * ones. */
void array_strides(const rlshm_array *array, int64_t *strides);
/* Whether the elements are contiguous and in row-major order. */
bool array_is_dense(const rlshm_array *array);
/* A sort order in which two arrays are equal if they are the same elements of the same memory. */
int array_compare_memory(const rlshm_array *a, const rlshm_array *b);

typedef struct {
    char text[160];
} array_text;

array_text array_format(const rlshm_array *array);
/* Text such as "float32[4, 84]", valid until the end of the enclosing expression. */
#define ARRAY_TEXT(array) (array_format(array).text)

/* Copies elements [first, end), counted in row-major order, between two arrays of one shape. It converts and
 * returns as dtype_convert() does. With `bypasses_cache`, contiguous runs bypass the cache. */
bool array_copy_range(const rlshm_array *to, const rlshm_array *from, uint64_t first, uint64_t end,
                      bool bypasses_cache);

typedef struct {
    rlshm_array to, from;
} array_pair;

/* array_each_piece() splits each pair's elements into pieces and calls visit() for each, on several threads
 * if the pairs are large. A piece starts at a multiple of POOL_SERIES_PIECE_BYTES in `to`. `bypasses_cache`
 * is true if there is so much to copy that stores should bypass the cache. */
typedef void piece_visitor(void *context, size_t pair, uint64_t first, uint64_t end, bool bypasses_cache);
rlshm_result array_each_piece(const array_pair *pairs, size_t count, piece_visitor *visit, void *context);

/* Returns the part of `whole` that has this shape and starts at `offset`. The result points at `shape` and at
 * `strides`, which this function fills in. */
rlshm_array array_narrow(const rlshm_array *whole, const int64_t *offset, const int64_t *shape,
                         int64_t *strides);

/* Like memcpy(), but through array_copy_all(), so that a large copy uses several threads. Fails only for lack
 * of memory. */
rlshm_result bytes_copy(void *to, const void *from, uint64_t bytes);

/* Copies whole arrays. Large copies use several threads and bypass the cache. */
rlshm_result array_copy_all(const array_pair *pairs, size_t count);
