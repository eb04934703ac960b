#include "supervisor/manager.h"

#include <fcntl.h>
#include <linux/sockios.h>
#include <sys/ioctl.h>

#include "ipc/channel.h"
#include "shm/error.h"
#include "shm/wait.h"
#include "supervisor/serve.h"

#define STOPPING_BEAT_NS (5 * SECOND_NS)

static struct {
    int socket;
    long parked, capacity;
    bool stopping;
    int64_t beat_ns, next_beat_ns;
    size_t passed_count;
    char **passed; /* names by descriptor; NULL once claimed */
    char *names;
    pid_t keeper;
    size_t kept_count;
    kept_fd kept[MAX_PARKED + 1]; /* what the keeper has, by this process's descriptors */
} manager = {.socket = -1};

static long number_in(const char *variable) {
    const char *text = getenv(variable);
    return text ? strtol(text, NULL, 10) : 0;
}

bool manager_present(void) {
    return number_in("LISTEN_PID") == getpid() && number_in("LISTEN_FDS") > 0;
}

static void remember(const char *name, int fd) {
    if (manager.kept_count == COUNT_OF(manager.kept))
        return;
    kept_fd *added = &manager.kept[manager.kept_count++];
    snprintf(added->name, sizeof added->name, "%s", name);
    added->fd = fd;
}

static void forget(const char *name) {
    for (size_t i = manager.kept_count; i-- > 0;)
        if (strcmp(manager.kept[i].name, name) == 0) {
            manager.kept[i] = manager.kept[--manager.kept_count];
            return;
        }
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
        manager.parked += strcmp(name, LISTENER_NAME) != 0 && strcmp(name, KEEPER_NAME) != 0;
        fcntl(FIRST_PASSED_FD + (int)manager.passed_count, F_SETFD, FD_CLOEXEC);
        remember(name, FIRST_PASSED_FD + (int)manager.passed_count);
    }
    forget(KEEPER_NAME);
    manager.socket = manager_claim(KEEPER_NAME);
    manager.keeper = manager.socket >= 0 ? channel_peer(manager.socket).pid : 0;
}

/* Moves on to a new pair of sockets while the present one still has room for that message. */
static rlshm_result extend_channel(void) {
    int queued = 0, room = 0, ends[2];
    ioctl(manager.socket, SIOCOUTQ, &queued);
    getsockopt(manager.socket, SOL_SOCKET, SO_SNDBUF, &room, &(socklen_t){sizeof room});
    if (queued <= room / 2)
        return RLSHM_OK;
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends) < 0)
        return fail_errno("cannot reach the keeper");
    AUTO_CLOSE int own = ends[0], theirs = ends[1];
    if (!channel_send(manager.socket, NEXT_CHANNEL, strlen(NEXT_CHANNEL), theirs))
        return fail_errno("cannot reach the keeper");
    close_at(&manager.socket);
    manager.socket = take_fd(&own);
    return RLSHM_OK;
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
    rlshm_result result = manager.keeper ? extend_channel() : RLSHM_OK;
    if (result == RLSHM_OK && !channel_send(manager.socket, text, strlen(text), fd))
        result = fail_errno("cannot reach the service manager");
    bool keeper_has_died = result != RLSHM_OK && manager.keeper && (errno == EPIPE || errno == ECONNRESET);
    return keeper_has_died ? RLSHM_OK : result; /* this process is about to take its place */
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
    remember(name, fd);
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
    forget(name);
    manager.parked--;
}

rlshm_result manager_replace_listener(int fd) {
    TRY(notify("FDSTORE=1\nFDNAME=" LISTENER_NAME, fd));
    forget(LISTENER_NAME);
    remember(LISTENER_NAME, fd);
    return RLSHM_OK;
}

pid_t manager_keeper(void) {
    return manager.keeper;
}

/* To everything else, this is a death of the supervisor, which it is always ready for. */
void manager_succeed_keeper(char *const *argv) {
    AUTO_FREE char *list = NULL;
    size_t size;
    FILE *text = manager.keeper && getppid() != manager.keeper ? open_memstream(&list, &size) : NULL;
    if (!text)
        return;
    for (const kept_fd *each = manager.kept; each < manager.kept + manager.kept_count; each++) {
        fcntl(each->fd, F_SETFD, 0);
        fprintf(text, "%s=%d:", each->name, each->fd);
    }
    fclose(text);
    setenv(KEPT_VARIABLE, list, 1);
    unsetenv("LISTEN_PID");
    log_line("the keeper has died; pid %d takes its place, so signal that to stop serving", getpid());
    execv("/proc/self/exe", argv);
    log_line("cannot become the keeper: %m");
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
