/* Helpers for files and directories. A `directory` is an open descriptor, through which its files are
 * reached, and its path, for error messages. */
#pragma once

#include <limits.h>

#include "base/base.h"

typedef struct {
    int fd;
    char path[PATH_MAX];
} directory;

#define DIRECTORY_NONE ((directory){.fd = -1})
#define AUTO_DIRECTORY AUTO(directory_close) directory

/* If not NULL, this is called when the disk is full, on any thread, to free some space. It returns false if
 * there is nothing to free. */
extern bool (*disk_full_hook)(void);

/* Call this after a system call has failed. Returns true if the disk was full and disk_full_hook has freed
 * some space. Preserves errno. */
bool disk_try_to_free_space(void);

/* Makes a system call that needs disk space, and repeats it for as long as it finds the disk full and space
 * can be freed. Evaluates to the call's last result. */
#define WITH_ROOM(call)                                                                                      \
    ({                                                                                                       \
        __typeof__(call) returned;                                                                           \
        while ((returned = (call)) < 0 && disk_try_to_free_space())                                          \
            continue;                                                                                        \
        returned;                                                                                            \
    })

/* Opens `name` within `parent`, which may be NULL. A missing directory is RLSHM_E_NOT_FOUND. */
rlshm_result directory_open(const directory *parent, const char *name, directory *out);
/* Like directory_open(), but first creates a missing directory, durably and for this user alone. */
rlshm_result directory_make(const directory *parent, const char *name, directory *out);
void directory_close(directory *directory);
rlshm_result directory_sync(const directory *directory);

/* Calls visit() for each entry except "." and "..", and stops at the first failure. */
rlshm_result directory_each(const directory *directory,
                            rlshm_result (*visit)(void *context, const char *name), void *context);
/* Removes a file, or a directory with all its contents. Failures are ignored. */
void directory_remove(const directory *parent, const char *name);

/* Whether the path still leads to the file that `fd` has open. An empty `name` means the directory itself. */
bool file_is_in_place(const directory *directory, const char *name, int fd);
/* Writes all `size` bytes. If the disk is full, frees space through `disk_full_hook` and tries again. On
 * failure, returns false and sets errno. */
bool file_write_at(int fd, const void *bytes, size_t size, uint64_t offset);
rlshm_result file_rename(const directory *directory, const char *from, const char *to);

/* Creates a small file that must not exist yet, and syncs it. Frees space as file_write_at() does. */
rlshm_result file_write(const directory *directory, const char *name, const void *bytes, size_t size);
/* Reads up to `limit` bytes into new memory, and adds a NUL. Release `*bytes` with free(). A missing file is
 * RLSHM_E_CORRUPT. */
rlshm_result file_read(const directory *directory, const char *name, size_t limit, char **bytes,
                       size_t *size);

/* Fails with RLSHM_E_CORRUPT and the message "<path>/<name> is damaged: <cause>". */
#define fail_damaged(directory, name, format, ...)                                                           \
    fail(RLSHM_E_CORRUPT, "%s/%s is damaged: " format, (directory)->path, name __VA_OPT__(, ) __VA_ARGS__)
