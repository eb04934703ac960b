#include "shm/presence.h"

#include <fcntl.h>

#include "base/error.h"

rlshm_result presence_open(int fd, presence level, bool read_only, int *presence_fd) {
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    AUTO_CLOSE int own = open(path, (read_only ? O_RDONLY : O_RDWR) | O_CLOEXEC);
    struct flock lock = {.l_type = F_RDLCK, .l_len = level + 1};
    if (own < 0 || fcntl(own, F_OFD_SETLK, &lock) < 0)
        return fail_errno("the supervisor cannot share a segment");
    *presence_fd = take_fd(&own);
    return RLSHM_OK;
}

bool presence_held(int fd, presence level) {
    struct flock lock = {.l_type = F_WRLCK, .l_start = level, .l_len = 1};
    return fcntl(fd, F_OFD_GETLK, &lock) < 0 || lock.l_type != F_UNLCK;
}

void presence_await_none(int fd) {
    struct flock lock = {.l_type = F_WRLCK, .l_start = PRESENCE_MAPPED, .l_len = 1};
    while (fcntl(fd, F_OFD_SETLKW, &lock) < 0)
        usleep(100000); /* the kernel is out of memory; giving up would declare a live client dead */
}
