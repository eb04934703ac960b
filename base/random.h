/* Random numbers. The generator is for sampling, and is small and fast: a counter mixed by one wide
 * multiplication. */
#pragma once

#include <sys/random.h>

#include "base/base.h"

typedef struct {
    uint64_t counter;
} rng;

static inline uint64_t random_next(rng *random) {
    random->counter += 0xa0761d6478bd642fULL;
    __uint128_t product = (__uint128_t)random->counter * (random->counter ^ 0xe7037ed1a0b428dbULL);
    return (uint64_t)(product >> 64) ^ (uint64_t)product;
}

/* Returns a number in [0, bound). The bias is below bound / 2^64. */
static inline uint64_t random_below(rng *random, uint64_t bound) {
    return (uint64_t)((__uint128_t)random_next(random) * bound >> 64);
}

/* Returns the generator for the call numbered `call`. Neighbouring seeds and calls give unrelated streams. */
static inline rng rng_for_call(uint64_t seed, uint64_t call) {
    rng of_seed = {seed};
    rng of_call = {random_next(&of_seed) + call * 0x9e3779b97f4a7c15ULL};
    return (rng){random_next(&of_call)};
}

/* Returns 64 random bits from the kernel. */
static inline uint64_t random_entropy(void) {
    uint64_t value = 0;
    while (getrandom(&value, sizeof value, 0) < 0 && errno == EINTR)
        continue;
    return value;
}
