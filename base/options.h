/* Reading a public struct of options, which may be from a program that was compiled with another release. */
#pragma once

#include "base/base.h"

/* For a struct whose size is not this release's. `first_bytes` is the size that the struct has in 0.2. */
rlshm_result options_read_resized(void *own, size_t own_bytes, const void *given, size_t given_bytes,
                                  size_t first_bytes);

ALWAYS_INLINE rlshm_result options_read(void *own, size_t own_bytes, const void *given, size_t size_offset) {
    size_t given_bytes, first_bytes = size_offset + sizeof given_bytes;
    if (!given) {
        memset(own, 0, own_bytes);
        return RLSHM_OK;
    }
    memcpy(&given_bytes, (const char *)given + size_offset, sizeof given_bytes);
    if (given_bytes == 0)
        given_bytes = first_bytes;
    if (UNLIKELY(given_bytes != own_bytes))
        return options_read_resized(own, own_bytes, given, given_bytes, first_bytes);
    memcpy(own, given, own_bytes);
    return RLSHM_OK;
}

/* Copies `*given` to `*own`. Members that the caller's struct lacks are zero, and all are if `given` is NULL.
 */
#define OPTIONS_READ(own, given)                                                                             \
    options_read(own, sizeof *(own), given, offsetof(typeof(*(own)), struct_bytes))
