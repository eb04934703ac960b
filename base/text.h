/* Text that users type or read: names, paths, sizes and durations. rlshm.h declares the public functions. */
#pragma once

#include <limits.h>

#include "base/base.h"

/* Checks that a name is printable UTF-8 of a valid length, with no space at either end and none of the
 * characters in `forbidden`. `what` is the noun for error messages, such as "job". */
rlshm_result name_check(const char *what, const char *name, const char *forbidden);

/* Copies a path, and replaces a leading ~ or ~user by that home directory as a shell would. */
rlshm_result path_expand(const char *path, char out[PATH_MAX]);

/* Formats a size, such as "1.5 GiB". The text is valid until the end of the enclosing block. */
#define SIZE_TEXT(bytes) rlshm_format_size(bytes, (char[RLSHM_SIZE_TEXT]){0})

/* Writes the lowest `digits` hexadecimal digits of a number, with no NUL, and returns their end. It is for
 * keys that are made for each sample, where snprintf() shows in a profile of small puts. */
static inline char *hex_write(char *to, uint64_t number, int digits) {
    while (digits-- > 0)
        *to++ = "0123456789abcdef"[number >> 4 * digits & 15];
    return to;
}
