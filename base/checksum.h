#pragma once

#include "base/base.h"

/* The 64-bit XXH3 hash. Stored files depend on it. */
uint64_t checksum(const void *bytes, size_t size, uint64_t seed);
