/* Reading a public options struct. The caller may have been compiled against another release, and so may have
 * a shorter or a longer struct. */
#pragma once

#include "base/base.h"

/* The slow path of OPTIONS_READ, for a struct whose size differs from this release's. `first_bytes` is the
 * smallest valid size: that of the members up to and including `struct_bytes`. */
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

/* Copies `*given` to `*own`. Members that the caller's struct lacks become zero, as do all members if `given`
 * is NULL. Fails if the caller has set a member that this release does not know. */
#define OPTIONS_READ(own, given)                                                                             \
    options_read(own, sizeof *(own), given, offsetof(typeof(*(own)), struct_bytes))
