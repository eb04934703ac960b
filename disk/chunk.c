#include "disk/chunk.h"

#include <fcntl.h>
#include <sys/stat.h>

#include "base/error.h"

const char *chunk_name(uint64_t id, char name[CHUNK_NAME_BYTES]) {
    snprintf(name, CHUNK_NAME_BYTES, "%016" PRIx64 ".chunk", id);
    return name;
}

int chunk_open(const directory *directory, uint64_t id, int flags) {
    int fd = WITH_ROOM(openat(directory->fd, CHUNK_NAME(id), flags | O_CLOEXEC, 0600));
    if (fd >= 0)
        fcntl(fd, F_SETFL, O_DIRECT);
    return fd;
}

rlshm_result chunk_check_file(const directory *directory, const chunk *chunk) {
    struct stat status;
    const char *name = CHUNK_NAME(chunk->id);
    if (fstatat(directory->fd, name, &status, 0) < 0)
        return errno == ENOENT ? fail(RLSHM_E_CORRUPT, "%s/%s is missing", directory->path, name)
                               : fail_errno("cannot read %s/%s", directory->path, name);
    if ((uint64_t)status.st_size != chunk_file_bytes(chunk))
        return fail_damaged(directory, name, "it is %s, with %jd bytes of %" PRIu64,
                            (uint64_t)status.st_size < chunk_file_bytes(chunk) ? "truncated" : "too long",
                            (intmax_t)status.st_size, chunk_file_bytes(chunk));
    return RLSHM_OK;
}

rlshm_result chunk_link(const directory *from, const directory *to, uint64_t id) {
    const char *name = CHUNK_NAME(id);
    if (WITH_ROOM(linkat(from->fd, name, to->fd, name, 0)) < 0)
        return fail_errno("cannot link %s/%s into %s", from->path, name, to->path);
    return RLSHM_OK;
}
