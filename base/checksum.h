/* The one checksum that rlshm uses. */
#pragma once

#include "base/base.h"

/* The 64-bit XXH3 hash. It is part of the format on disk, so it must never change. */
uint64_t checksum(const void *bytes, size_t size, uint64_t seed);
