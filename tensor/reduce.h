/* Element-wise reductions of dense host arrays. */
#pragma once

#include "tensor/dtype.h"

/* Sets to[i] to the sum, minimum or maximum of a[i] and b[i], rounded to the type. `to` may be `a` or `b`.
 * NaN propagates. For a mean this computes the sum, and reduce_divide() finishes it. */
void reduce_pair(rlshm_dtype dtype, rlshm_reduction how, void *to, const void *a, const void *b,
                 size_t count);
/* Divides each value by `by`. The type must be floating-point. */
void reduce_divide(rlshm_dtype dtype, void *values, int by, size_t count);
