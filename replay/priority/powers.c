#include "replay/priority/powers.h"

typedef union {
    double real;
    uint64_t bits;
} word;

/* Adding this to a small double rounds it to an integer, which is then in the low bits. */
#define ROUNDER 0x1.8p52
#define MANTISSA_BITS 52

/* Splits x into a power of two and a factor near 1, whose logarithm is a short series. */
ALWAYS_INLINE double log_of(double x) {
    uint64_t bits = (word){x}.bits,
             biased = (bits + (word){1}.bits - (word){M_SQRT1_2}.bits) >> MANTISSA_BITS;
    double factor = (word){.bits = bits - (biased << MANTISSA_BITS) + (word){1}.bits}.real;
    double twos = (word){.bits = (word){ROUNDER}.bits + biased}.real - (ROUNDER + 1023);
    double ratio = (factor - 1) / (factor + 1), square = ratio * ratio, series = 0;
    for (int term = 13; term > 0; term -= 2)
        series = series * square + 2.0 / term;
    return twos * M_LN2 + ratio * series;
}

/* Past the range of floats, the result is only too large or too small for one. */
ALWAYS_INLINE double exp_of(double x) {
    x = x < 200 ? x : 200;
    x = x > -200 ? x : -200;
    double rounded = x * M_LOG2E + ROUNDER, rest = x - (rounded - ROUNDER) * M_LN2, series = 1;
    for (int term = 9; term > 0; term--)
        series = 1 + series * (rest * (1.0 / term));
    return (word){.bits = (word){series}.bits + ((word){rounded}.bits << MANTISSA_BITS)}.real;
}

VECTORISED static void raise_all(const double *values, double addend, double exponent, size_t count,
                                 float *out) {
    for (size_t i = 0; i < count; i++)
        out[i] = (float)exp_of(exponent * log_of(values[i] + addend));
}

void powers_of(const double *values, double addend, double exponent, size_t count, float *out) {
    raise_all(values, addend, exponent, count, out);
}
