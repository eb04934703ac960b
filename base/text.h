/* Text that users type or read: names, sizes and durations. */
#pragma once

#include <limits.h>

#include "base/base.h"

/* A name is printable UTF-8 with none of the characters in `forbidden`. `what` is "job" or the like. */
rlshm_result name_check(const char *what, const char *name, const char *forbidden);

/* Copies a path, with a leading ~ or ~user replaced by that home as a shell would. */
rlshm_result path_expand(const char *path, char out[PATH_MAX]);

/* Valid until the end of the enclosing block. */
#define SIZE_TEXT(bytes) rlshm_format_size(bytes, (char[RLSHM_SIZE_TEXT]){0})
