#include "base/checksum.h"

#include <xxhash.h>
#ifdef RLSHM_XXHASH_DISPATCH
#include <xxh_x86dispatch.h>
#endif

uint64_t checksum(const void *bytes, size_t size, uint64_t seed) {
    return XXH3_64bits_withSeed(bytes, size, seed);
}

__uint128_t wide_hash(const void *bytes, size_t size, uint64_t seed) {
    XXH128_hash_t hash = XXH3_128bits_withSeed(bytes, size, seed);
    return (__uint128_t)hash.high64 << 64 | hash.low64;
}
