/* Directories that are held open, and named in messages. */
#pragma once

#include <limits.h>

#include "base/base.h"

typedef struct {
    int fd;
    char path[PATH_MAX];
} directory;

#define DIRECTORY_NONE ((directory){.fd = -1})
#define AUTO_DIRECTORY AUTO(directory_close) directory

/* If not NULL: frees some room on a disk that is full, on any thread. False if it has none to give. */
extern bool (*disk_full_hook)(void);

/* After a failed call: true if it found the disk full, and there is more room now. It keeps errno. */
bool disk_gave_room(void);

/* The result of a system call that needs room on the disk, which is repeated while room can be made. */
#define WITH_ROOM(call)                                                                                      \
    ({                                                                                                       \
        __typeof__(call) returned;                                                                           \
        while ((returned = (call)) < 0 && disk_gave_room())                                                  \
            continue;                                                                                        \
        returned;                                                                                            \
    })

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

/* Whether the path still leads to the file that `fd` has open. `name` may be empty for the directory itself.
 */
bool file_is_in_place(const directory *directory, const char *name, int fd);
/* Writes all of it. False and errno on failure. */
bool file_write_at(int fd, const void *bytes, size_t size, uint64_t offset);
rlshm_result file_rename(const directory *directory, const char *from, const char *to);

/* Creates a small file that must not exist yet, and syncs it. */
rlshm_result file_write(const directory *directory, const char *name, const void *bytes, size_t size);
/* Reads up to `limit` bytes, and puts a NUL after them. Release them with free(). */
rlshm_result file_read(const directory *directory, const char *name, size_t limit, char **bytes,
                       size_t *size);

/* "<path>/<name> is damaged: <cause>", as RLSHM_E_CORRUPT. */
#define fail_damaged(directory, name, format, ...)                                                           \
    fail(RLSHM_E_CORRUPT, "%s/%s is damaged: " format, (directory)->path, name __VA_OPT__(, ) __VA_ARGS__)
