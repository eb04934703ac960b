/* Wraps the file system calls of the tests' supervisor, by means of the linker's --wrap.
 *
 * Each call is a fault point named "io.<call>", whose number is the errno to fail with.
 *
 * If $RLSHM_FILE_TRACE is set, io_uring is refused and each change is appended to that file, for
 * tests/support/power.py to replay. A change is one line of words, with files and directories as inode
 * numbers. The line of a write is followed by the bytes written.
 *
 * While the file that $RLSHM_DISK_FULL names exists, the calls that allocate find the disk full. */
#include <fcntl.h>
#include <liburing.h>
#include <pthread.h>
#include <stdarg.h>
#include <sys/stat.h>

#include "base/base.h"
#include "tests/faults/points.h"

#define WRAP(type, name, ...)                                                                                \
    type __real_##name(__VA_ARGS__);                                                                         \
    type __wrap_##name(__VA_ARGS__)

static pthread_mutex_t order = PTHREAD_MUTEX_INITIALIZER;

static uintmax_t inode(int fd, const char *name) {
    struct stat status = {0};
    fstatat(fd, name, &status, AT_EMPTY_PATH);
    return status.st_ino;
}

PRINTF(3, 4) static void trace(const void *data, size_t size, const char *format, ...) {
    const char *path = getenv("RLSHM_FILE_TRACE");
    FILE *file = path ? fopen(path, "ae") : NULL;
    if (!file)
        return;
    va_list arguments;
    va_start(arguments, format);
    vfprintf(file, format, arguments);
    va_end(arguments);
    fputc('\n', file);
    fwrite(data, 1, size, file);
    fclose(file);
}

static bool finds_disk_full(void) {
    const char *path = getenv("RLSHM_DISK_FULL");
    bool is_full = path && access(path, F_OK) == 0;
    errno = ENOSPC;
    return is_full;
}

/* The mutex keeps the trace in the order in which the calls took effect. */
#define TRACED(name, call, ...)                                                                              \
    int refusal = fault_fires("io." name);                                                                   \
    pthread_mutex_lock(&order);                                                                              \
    __auto_type result = refusal ? -1 : (call);                                                              \
    int saved = refusal ? refusal : errno;                                                                   \
    if (result >= 0)                                                                                         \
        trace(__VA_ARGS__);                                                                                  \
    pthread_mutex_unlock(&order);                                                                            \
    errno = saved;                                                                                           \
    return result

WRAP(int, io_uring_queue_init, unsigned entries, struct io_uring *ring, unsigned flags) {
    return getenv("RLSHM_FILE_TRACE") ? -EPERM : __real_io_uring_queue_init(entries, ring, flags);
}

WRAP(int, openat, int at, const char *name, int flags, mode_t mode) {
    if (!(flags & O_CREAT))
        return __real_openat(at, name, flags, 0);
    if (faccessat(at, name, F_OK, 0) < 0 && finds_disk_full())
        return -1;
    TRACED("create", __real_openat(at, name, flags, mode), "", 0, "create %ju %s %ju", inode(at, ""), name,
           inode(result, ""));
}

WRAP(int, mkdirat, int at, const char *name, mode_t mode) {
    if (faccessat(at, name, F_OK, 0) < 0 && finds_disk_full())
        return -1;
    TRACED("mkdir", __real_mkdirat(at, name, mode), "", 0, "mkdir %ju %s %ju", inode(at, ""), name,
           inode(at, name));
}

WRAP(int, linkat, int from, const char *old_name, int to, const char *name, int flags) {
    TRACED("link", __real_linkat(from, old_name, to, name, flags), "", 0, "link %ju %s %ju", inode(to, ""),
           name, inode(to, name));
}

WRAP(int, renameat, int from, const char *old_name, int to, const char *name) {
    assert(from == to);
    TRACED("rename", __real_renameat(from, old_name, to, name), "", 0, "rename %ju %s %s", inode(to, ""),
           old_name, name);
}

WRAP(int, unlinkat, int at, const char *name, int flags) {
    TRACED("unlink", __real_unlinkat(at, name, flags), "", 0, "unlink %ju %s", inode(at, ""), name);
}

WRAP(int, fallocate, int fd, int mode, off_t offset, off_t size) {
    if (!(mode & FALLOC_FL_PUNCH_HOLE) && finds_disk_full())
        return -1;
    if (mode != 0)
        return __real_fallocate(fd, mode, offset, size);
    TRACED("allocate", __real_fallocate(fd, mode, offset, size), "", 0, "allocate %ju %jd", inode(fd, ""),
           (intmax_t)size);
}

WRAP(ssize_t, pwrite, int fd, const void *data, size_t size, off_t offset) {
    TRACED("write", __real_pwrite(fd, data, size, offset), data, (size_t)result, "write %ju %jd %zd",
           inode(fd, ""), (intmax_t)offset, result);
}

WRAP(int, fsync, int fd) {
    TRACED("sync", __real_fsync(fd), "", 0, "sync %ju", inode(fd, ""));
}
