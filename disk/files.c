#include "disk/files.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>

#include "base/error.h"

bool (*disk_full_hook)(void);

bool disk_try_to_free_space(void) {
    int saved = errno;
    bool has_room = (saved == ENOSPC || saved == EDQUOT) && disk_full_hook && disk_full_hook();
    errno = saved;
    return has_room;
}

rlshm_result directory_open(const directory *parent, const char *name, directory *out) {
    out->fd = -1;
    if (snprintf(out->path, sizeof out->path, "%s%s%s", parent ? parent->path : "", parent ? "/" : "",
                 name) >= PATH_MAX)
        return fail(RLSHM_E_SCHEMA, "the path %.100s... is too long", out->path);
    out->fd = openat(parent ? parent->fd : AT_FDCWD, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (out->fd < 0 && errno == ENOENT)
        return fail(RLSHM_E_NOT_FOUND, "there is no directory %s", out->path);
    return out->fd < 0 ? fail_errno("cannot open %s", out->path) : RLSHM_OK;
}

rlshm_result directory_make(const directory *parent, const char *name, directory *out) {
    out->fd = -1;
    if (WITH_ROOM(mkdirat(parent->fd, name, 0700)) < 0 && errno != EEXIST)
        return fail_errno("cannot create %s/%s", parent->path, name);
    /* Sync even if the directory existed: the process that made it may have died before its own sync. */
    TRY(directory_sync(parent));
    return directory_open(parent, name, out);
}

void directory_close(directory *directory) {
    close_at(&directory->fd);
}

rlshm_result directory_sync(const directory *directory) {
    return fsync(directory->fd) < 0 ? fail_errno("cannot sync %s", directory->path) : RLSHM_OK;
}

rlshm_result directory_each(const directory *directory,
                            rlshm_result (*visit)(void *context, const char *name), void *context) {
    /* The directory is opened again, since threads share `directory->fd` and a listing has a position. */
    AUTO_CLOSE int fd = openat(directory->fd, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *listing = fd < 0 ? NULL : fdopendir(fd);
    if (!listing)
        return fail_errno("cannot list %s", directory->path);
    take_fd(&fd);
    rlshm_result result = RLSHM_OK;
    for (struct dirent *entry; result == RLSHM_OK;) {
        errno = 0;
        entry = readdir(listing);
        if (!entry) {
            result = errno ? fail_errno("cannot list %s", directory->path) : RLSHM_OK;
            break;
        }
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
            result = visit(context, entry->d_name);
    }
    closedir(listing);
    return result;
}

static rlshm_result remove_entry(void *parent, const char *name) {
    directory_remove(parent, name);
    return RLSHM_OK;
}

void directory_remove(const directory *parent, const char *name) {
    if (unlinkat(parent->fd, name, 0) == 0 || errno != EISDIR)
        return;
    AUTO_DIRECTORY inside = DIRECTORY_NONE;
    if (directory_open(parent, name, &inside) == RLSHM_OK)
        directory_each(&inside, remove_entry, &inside);
    unlinkat(parent->fd, name, AT_REMOVEDIR);
}

bool file_is_in_place(const directory *directory, const char *name, int fd) {
    char path[2 * PATH_MAX];
    struct stat named, held;
    snprintf(path, sizeof path, "%s/%s", directory->path, name);
    return stat(path, &named) == 0 && fstat(fd, &held) == 0 && named.st_dev == held.st_dev &&
           named.st_ino == held.st_ino;
}

bool file_write_at(int fd, const void *bytes, size_t size, uint64_t offset) {
    ssize_t written = 0;
    for (size_t done = 0; written >= 0 && done < size; done += (size_t)written)
        written = WITH_ROOM(pwrite(fd, (const char *)bytes + done, size - done, (off_t)(offset + done)));
    return written >= 0;
}

rlshm_result file_rename(const directory *directory, const char *from, const char *to) {
    if (renameat(directory->fd, from, directory->fd, to) < 0)
        return fail_errno("cannot rename %s/%s", directory->path, from);
    return RLSHM_OK;
}

rlshm_result file_write(const directory *directory, const char *name, const void *bytes, size_t size) {
    AUTO_CLOSE int fd = WITH_ROOM(openat(directory->fd, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
    if (fd < 0 || !file_write_at(fd, bytes, size, 0))
        return fail_errno("cannot write %s/%s", directory->path, name);
    return fsync(fd) < 0 ? fail_errno("cannot sync %s/%s", directory->path, name) : RLSHM_OK;
}

rlshm_result file_read(const directory *directory, const char *name, size_t limit, char **bytes,
                       size_t *size) {
    struct stat status;
    AUTO_CLOSE int fd = openat(directory->fd, name, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0 && errno == ENOENT)
        return fail(RLSHM_E_CORRUPT, "%s/%s is missing", directory->path, name);
    if (fd < 0 || fstat(fd, &status) < 0)
        return fail_errno("cannot read %s/%s", directory->path, name);
    size_t wanted = MIN((size_t)status.st_size, limit);
    AUTO_FREE char *data = malloc(wanted + 1);
    if (!data)
        return fail_memory();
    ssize_t got = 1;
    for (*size = 0; *size < wanted && (got = read(fd, data + *size, wanted - *size)) > 0;)
        *size += (size_t)got;
    if (got < 0)
        return fail_errno("cannot read %s/%s", directory->path, name);
    data[*size] = '\0';
    *bytes = TAKE(data);
    return RLSHM_OK;
}
