/* fault_point() for the tests' build.
 *
 * A test arms a point by creating a file of that name in $RLSHM_FAULTS, holding a signal and how many
 * passes to let go by. The process removes the file and then raises the signal, so it happens once.
 */
#include <fcntl.h>
#include <limits.h>
#include <signal.h>

#include "shm/base.h"

void fault_point(const char *name) {
    static _Atomic long passes;
    const char *directory = getenv("RLSHM_FAULTS");
    if (!directory)
        return;
    char path[PATH_MAX], order[32] = "", *rest;
    int saved = errno;
    snprintf(path, sizeof path, "%s/%s", directory, name);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd >= 0 && read(fd, order, sizeof order - 1) > 0) {
        int signal = (int)strtol(order, &rest, 10);
        if (passes++ >= strtol(rest, NULL, 10) && unlink(path) == 0) {
            passes = 0;
            kill(getpid(), signal);
        }
    }
    close_at(&fd);
    errno = saved;
}
