#include "supervisor/manager.h"

#include <fcntl.h>

#include "ipc/channel.h"
#include "shm/error.h"
#include "shm/wait.h"

#define STOPPING_BEAT_NS (5 * SECOND_NS)

static struct {
    int socket;
    long parked, capacity;
    bool stopping;
    int64_t beat_ns, next_beat_ns;
    size_t passed_count;
    char **passed; /* names by descriptor; NULL once claimed */
    char *names;
} manager = {.socket = -1};

static long number_in(const char *variable) {
    const char *text = getenv(variable);
    return text ? strtol(text, NULL, 10) : 0;
}

bool manager_present(void) {
    return number_in("LISTEN_PID") == getpid() && number_in("LISTEN_FDS") > 0;
}

void manager_inherit(void) {
    const char *names = getenv("LISTEN_FDNAMES");
    size_t count = (size_t)number_in("LISTEN_FDS");
    char *rest = manager.names = strdup(names ? names : "");
    manager.capacity = MIN(number_in("FDSTORE"), MAX_PARKED);
    manager.beat_ns = number_in("WATCHDOG_USEC") * MICROSECOND_NS / 3;
    manager.passed = calloc(count + 1, sizeof *manager.passed);
    for (; manager.passed && rest && manager.passed_count < count; manager.passed_count++) {
        char *name = manager.passed[manager.passed_count] = strsep(&rest, ":");
        manager.parked += strcmp(name, LISTENER_NAME) != 0;
        fcntl(FIRST_PASSED_FD + (int)manager.passed_count, F_SETFD, FD_CLOEXEC);
    }
}

static rlshm_result notify(const char *text, int fd) {
    if (manager.socket < 0) {
        const char *path = getenv("NOTIFY_SOCKET");
        struct sockaddr_un address;
        socklen_t length;
        TRY(channel_address(path ? path : "", &address, &length));
        AUTO_CLOSE int line = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
        if (line < 0 || connect(line, (struct sockaddr *)&address, length) < 0)
            return fail_errno("cannot reach the service manager");
        manager.socket = take_fd(&line);
    }
    return channel_send(manager.socket, text, strlen(text), fd)
               ? RLSHM_OK
               : fail_errno("cannot reach the service manager");
}

int manager_claim(const char *name) {
    for (size_t i = 0; i < manager.passed_count; i++)
        if (manager.passed[i] && strcmp(manager.passed[i], name) == 0) {
            manager.passed[i] = NULL;
            return FIRST_PASSED_FD + (int)i;
        }
    return -1;
}

void manager_drop_unclaimed(void) {
    for (size_t i = 0; i < manager.passed_count; i++)
        if (manager.passed[i]) {
            manager_unpark(manager.passed[i]);
            close(FIRST_PASSED_FD + (int)i);
        }
    manager.passed_count = 0;
    free(TAKE(manager.passed));
    free(TAKE(manager.names));
}

static rlshm_result park(const char *name, int fd, long keep_free) {
    char text[64];
    if (manager.parked + keep_free >= manager.capacity)
        return fail(RLSHM_E_NO_SPACE,
                    "the supervisor has %ld clients and segments, and can keep no more across a restart: "
                    "remove something, or raise its limit of open files",
                    manager.parked);
    snprintf(text, sizeof text, "FDSTORE=1\nFDPOLL=0\nFDNAME=%s", name);
    TRY(notify(text, fd));
    manager.parked++;
    fault_point("supervisor.parked");
    return RLSHM_OK;
}

rlshm_result manager_park(const char *name, int fd) {
    return park(name, fd, 0);
}

rlshm_result manager_park_data(const char *name, int fd) {
    return park(name, fd, manager.capacity / 8);
}

void manager_unpark(const char *name) {
    char text[320];
    snprintf(text, sizeof text, "FDSTOREREMOVE=1\nFDNAME=%s", name);
    notify(text, -1);
    manager.parked--;
}

long manager_parked(void) {
    return manager.parked;
}

long manager_capacity(void) {
    return manager.capacity;
}

void manager_ready(void) {
    notify("READY=1", -1);
}

void manager_stopping(void) {
    notify("STOPPING=1", -1);
    manager.stopping = true;
    manager.beat_ns = manager.beat_ns > 0 ? MIN(manager.beat_ns, STOPPING_BEAT_NS) : STOPPING_BEAT_NS;
    manager.next_beat_ns = 0;
}

int64_t manager_attend(void) {
    if (manager.beat_ns <= 0)
        return INT64_MAX;
    if (clock_ns() >= manager.next_beat_ns) {
        notify(manager.stopping ? "WATCHDOG=1\nEXTEND_TIMEOUT_USEC=60000000" : "WATCHDOG=1", -1);
        manager.next_beat_ns = clock_ns() + manager.beat_ns;
    }
    return manager.next_beat_ns;
}
