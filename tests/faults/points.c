/* fault_point() for the test build. The armed point's number is the signal to raise. */
#include "tests/faults/points.h"

#include <fcntl.h>
#include <limits.h>
#include <signal.h>

#include "base/wait.h"

int fault_fires(const char *name) {
    static _Atomic long passes;
    const char *directory = getenv("RLSHM_FAULTS");
    if (!directory)
        return 0;
    char path[PATH_MAX], order[32] = "", *rest;
    int saved = errno, fired = 0;
    snprintf(path, sizeof path, "%s/%s", directory, name);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd >= 0 && read(fd, order, sizeof order - 1) > 0) {
        int number = (int)strtol(order, &rest, 10);
        if (passes++ >= strtol(rest, NULL, 10) && unlink(path) == 0) {
            passes = 0;
            fired = number;
        }
    }
    close_at(&fd);
    errno = saved;
    return fired;
}

/* SIGCONT is not raised. It pauses only this thread, until the test removes the file "held". */
void fault_point(const char *name) {
    int signal = fault_fires(name);
    if (signal && signal != SIGCONT)
        kill(getpid(), signal);
    if (signal != SIGCONT)
        return;
    will_block(); /* so that other Python threads run */
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/held", getenv("RLSHM_FAULTS"));
    close(open(path, O_CREAT | O_WRONLY | O_CLOEXEC, 0600));
    while (access(path, F_OK) == 0)
        usleep(1000);
}
