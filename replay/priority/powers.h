/* Raising many numbers to one power. The C library's powf() takes one at a time, and is ten times as slow. */
#pragma once

#include "base/base.h"

/* out[i] = (values[i] + addend) ^ exponent, where the base is a positive, normal double. The error is
 * below that of rounding to a float. Any other base gives some number. */
void powers_of(const double *values, double addend, double exponent, size_t count, float *out);
