/* Copy kernels. Vector code is chosen at run time on x86-64; elsewhere they are plain C. */
#pragma once

#include "base/base.h"

/* A job that writes this much would only push other data out of the cache. */
#define STREAM_WORTH_BYTES (4 * MIB)

/* A copy of this much takes long enough to tell the will_block hook. */
#define LONG_COPY_BYTES (256 * KIB)

/* Copies around the cache. Ends with a store fence, so a commit may follow. */
void copy_stream(void *to, const void *from, size_t bytes);

/* column[i] = rows[i][offset], for `count` fields of `width` bytes. */
void copy_gather(char *column, char *const *rows, size_t offset, size_t width, size_t count);
/* rows[i][offset] = column[picks[i] * stride]. With no `picks`, they are 0, 1, 2 and so on. */
void copy_scatter(char *const *rows, size_t offset, const char *column, int64_t stride, const int64_t *picks,
                  size_t width, size_t count);

/* to[j][i] = from[i][j], where `from` is [rows, columns] of `width` bytes each. */
void copy_transposed(char *to, const char *from, size_t rows, size_t columns, size_t width);
