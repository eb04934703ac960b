/* Kernels that copy bytes. On x86-64 the vector code is chosen at run time; elsewhere they are plain C. */
#pragma once

#include "base/base.h"

/* A copy of this much should bypass the cache, where it would only push other data out. */
#define NONTEMPORAL_COPY_BYTES (4 * MIB)
/* The same for a batch of rows, which the caller reads next, and whose memory the next batch uses again. */
#define NONTEMPORAL_BATCH_BYTES (32 * MIB)

/* A copy of this much takes so long that the will_block hook should run first. */
#define LONG_COPY_BYTES (256 * KIB)

/* Like memcpy(), with stores that bypass the cache. They are fenced before it returns, so a commit may
 * follow. */
void copy_nontemporal(void *to, const void *from, size_t bytes);

static inline void copy_either_way(void *to, const void *from, size_t bytes, bool bypasses_cache) {
    if (bypasses_cache)
        copy_nontemporal(to, from, bytes);
    else
        memcpy(to, from, bytes);
}

/* column[i] = rows[i][offset], for `count` fields of `width` bytes. */
void copy_gather(char *column, char *const *rows, size_t offset, size_t width, size_t count);
/* rows[i][offset] = column[picks[i] * stride]. If `picks` is NULL, picks[i] is taken to be i. */
void copy_scatter(char *const *rows, size_t offset, const char *column, int64_t stride, const int64_t *picks,
                  size_t width, size_t count);

/* to[j][i] = from[i][j], where `from` has [rows, columns] elements of `width` bytes each. */
void copy_transposed(char *to, const char *from, size_t rows, size_t columns, size_t width);
