/* A reference is how a row names a frame: by the id of a row of the frames table. A packed frame (packed.h)
 * needs earlier rows too, and the high bits of its reference say how far back those go. */
#pragma once

#include "base/base.h"

#define REFERENCE_ID_BITS 48
/* The distance is a small floating-point number, rounded up, with this many bits of mantissa and 5 of
 * exponent. */
#define REFERENCE_MANTISSA_BITS 10

static inline uint64_t reference_id(uint64_t reference) {
    return reference & (((uint64_t)1 << REFERENCE_ID_BITS) - 1);
}

/* No row of the frames table that the frame needs has a lower id than this. */
static inline uint64_t reference_oldest(uint64_t reference) {
    uint64_t high = reference >> REFERENCE_ID_BITS, id = reference_id(reference);
    uint64_t distance = high % (1 << REFERENCE_MANTISSA_BITS) << (high >> REFERENCE_MANTISSA_BITS) % 32;
    return id - MIN(distance, id);
}

static inline uint64_t reference_of(uint64_t id, uint64_t oldest) {
    uint64_t mantissa = id - oldest, exponent = 0;
    for (; mantissa >> REFERENCE_MANTISSA_BITS; exponent++)
        mantissa = (mantissa + 1) / 2;
    return (exponent << REFERENCE_MANTISSA_BITS | mantissa) << REFERENCE_ID_BITS | id;
}
