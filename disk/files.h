/* Directories that are held open, and named in messages. */
#pragma once

#include <limits.h>

#include "shm/base.h"

typedef struct {
    int fd;
    char path[PATH_MAX];
} directory;

#define DIRECTORY_NONE ((directory){.fd = -1})
#define AUTO_DIRECTORY AUTO(directory_close) directory

/* `parent` may be NULL. A directory that is not there is RLSHM_E_NOT_FOUND. */
rlshm_result directory_open(const directory *parent, const char *name, directory *out);
/* Opens it, and first creates it, durably and for this user alone, if it is not there. */
rlshm_result directory_make(const directory *parent, const char *name, directory *out);
void directory_close(directory *directory);
rlshm_result directory_sync(const directory *directory);

/* Calls visit() with each name but "." and "..", until it fails. */
rlshm_result directory_each(const directory *directory,
                            rlshm_result (*visit)(void *context, const char *name), void *context);
/* Removes a file, or a directory and all in it, as far as it can. */
void directory_remove(const directory *parent, const char *name);

/* Creates a small file that must not exist yet, and syncs it. */
rlshm_result file_write(const directory *directory, const char *name, const void *bytes, size_t size);
/* Reads up to `limit` bytes, and puts a NUL after them. Release them with free(). */
rlshm_result file_read(const directory *directory, const char *name, size_t limit, char **bytes,
                       size_t *size);

/* "<path>/<name> is damaged: <cause>", as RLSHM_E_CORRUPT. */
#define fail_damaged(directory, name, format, ...)                                                           \
    fail(RLSHM_E_CORRUPT, "%s/%s is damaged: " format, (directory)->path, name __VA_OPT__(, ) __VA_ARGS__)
