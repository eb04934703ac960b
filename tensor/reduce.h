/* Element-wise reductions. */
#pragma once

#include "tensor/dtype.h"

/* to[i] = a[i] with b[i], rounded to the type. `to` may be either. A mean is a sum here, and NaN spreads. */
void reduce_pair(rlshm_dtype dtype, rlshm_reduction how, void *to, const void *a, const void *b,
                 size_t count);
/* For floating-point types. */
void reduce_divide(rlshm_dtype dtype, void *values, int by, size_t count);
