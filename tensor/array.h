/* Strided arrays. */
#pragma once

#include "tensor/dtype.h"

/* Keeps every sum of sizes far from overflow. */
#define MAX_ARRAY_BYTES ((uint64_t)1 << 42)

/* Whether the type and the shape are ones that rlshm can hold. The functions below assume so. */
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

/* Whether `array`, less its first `lead` axes, has the shape of `like`. */
static inline bool array_has_shape(const rlshm_array *array, int lead, const rlshm_array *like) {
    if (array->ndim != lead + like->ndim)
        return false;
    for (int axis = 0; axis < like->ndim; axis++)
        if (array->shape[lead + axis] != like->shape[axis])
            return false;
    return true;
}

/* Whether the axes in [first, end) step through memory as one axis whose stride is `*stride`. With
 * `any_stride`, any will do and is stored. The array must have strides. */
bool array_axes_merge(const rlshm_array *array, int first, int end, bool any_stride, int64_t *stride);
/* In bytes, also for an array that has none. */
void array_strides(const rlshm_array *array, int64_t *strides);
bool array_is_dense(const rlshm_array *array);
/* Orders arrays so that those which are the same elements of the same memory compare equal. */
int array_compare_memory(const rlshm_array *a, const rlshm_array *b);

typedef struct {
    char text[160];
} array_text;

array_text array_format(const rlshm_array *array);
/* "float32[4, 84]", valid until the end of the enclosing expression. */
#define ARRAY_TEXT(array) (array_format(array).text)

/* Copies elements [first, end) in row-major order between arrays of one shape, as dtype_convert() does. */
bool array_copy_range(const rlshm_array *to, const rlshm_array *from, uint64_t first, uint64_t end,
                      bool stream);

typedef struct {
    rlshm_array to, from;
} array_pair;

/* Calls visit() for pieces of each pair's elements, on several threads if they are large. A piece starts at a
 * multiple of POOL_PIECE_BYTES in `to`. With `stream`, there is enough to copy around the cache. */
typedef void piece_visitor(void *context, size_t pair, uint64_t first, uint64_t end, bool stream);
rlshm_result array_each_piece(const array_pair *pairs, size_t count, piece_visitor *visit, void *context);

/* The part of `whole` that has this shape and starts at `offset`. `strides` is filled in for it. */
rlshm_array array_narrow(const rlshm_array *whole, const int64_t *offset, const int64_t *shape,
                         int64_t *strides);

/* As memcpy(), by array_copy_all(). */
rlshm_result bytes_copy(void *to, const void *from, uint64_t bytes);

/* Copies whole arrays, on several threads and around the cache if they are large. */
rlshm_result array_copy_all(const array_pair *pairs, size_t count);
