/* The one checksum that rlshm uses, and its wide form. */
#pragma once

#include "base/base.h"

/* The 64-bit XXH3 hash. It is part of the format on disk, so it must never change. */
uint64_t checksum(const void *bytes, size_t size, uint64_t seed);
/* The 128-bit XXH3 hash, for where a hash has to stand for the bytes themselves. */
__uint128_t wide_hash(const void *bytes, size_t size, uint64_t seed);
