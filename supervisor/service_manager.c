#include "supervisor/service_manager.h"

#include <fcntl.h>
#include <linux/sockios.h>
#include <sys/ioctl.h>

#include "base/error.h"
#include "base/wait.h"
#include "ipc/channel.h"
#include "supervisor/serve.h"

#define STOPPING_HEARTBEAT_NS (5 * SECOND_NS)

static struct {
    int socket;
    long stored_count, capacity;
    bool stopping;
    int64_t heartbeat_ns, next_heartbeat_ns;
    size_t passed_count;
    char **passed; /* names by descriptor; NULL once claimed */
    char *names;
    pid_t fd_holder;
    size_t remembered_count;
    /* A copy of the store's list, for when this process becomes the fd holder. */
    stored_fd remembered[MAX_STORED_FDS + 1];
} service_manager = {.socket = -1};

static long number_in(const char *variable) {
    const char *text = getenv(variable);
    return text ? strtol(text, NULL, 10) : 0;
}

bool service_manager_present(void) {
    return number_in("LISTEN_PID") == getpid() && number_in("LISTEN_FDS") > 0;
}

static void remember(const char *name, int fd) {
    if (service_manager.remembered_count == COUNT_OF(service_manager.remembered))
        return;
    stored_fd *added = &service_manager.remembered[service_manager.remembered_count++];
    snprintf(added->name, sizeof added->name, "%s", name);
    added->fd = fd;
}

static void forget(const char *name) {
    for (size_t i = service_manager.remembered_count; i-- > 0;)
        if (strcmp(service_manager.remembered[i].name, name) == 0) {
            service_manager.remembered[i] = service_manager.remembered[--service_manager.remembered_count];
            return;
        }
}

void service_manager_inherit(void) {
    const char *names = getenv("LISTEN_FDNAMES");
    size_t count = (size_t)number_in("LISTEN_FDS");
    service_manager.names = strdup(names ? names : "");
    char *rest = service_manager.names;
    service_manager.capacity = MIN(number_in("FDSTORE"), MAX_STORED_FDS);
    service_manager.heartbeat_ns = number_in("WATCHDOG_USEC") * MICROSECOND_NS / 3;
    service_manager.passed = calloc(count + 1, sizeof *service_manager.passed);
    for (; service_manager.passed && rest && service_manager.passed_count < count;
         service_manager.passed_count++) {
        char *name = strsep(&rest, ":");
        service_manager.passed[service_manager.passed_count] = name;
        service_manager.stored_count += strcmp(name, LISTENER_NAME) != 0 && strcmp(name, FD_HOLDER_NAME) != 0;
        fcntl(FIRST_PASSED_FD + (int)service_manager.passed_count, F_SETFD, FD_CLOEXEC);
        remember(name, FIRST_PASSED_FD + (int)service_manager.passed_count);
    }
    forget(FD_HOLDER_NAME);
    service_manager.socket = service_manager_claim(FD_HOLDER_NAME);
    service_manager.fd_holder = service_manager.socket >= 0 ? channel_peer(service_manager.socket).pid : 0;
}

/* If the channel is over half full, moves on to a new pair of sockets, while the old pair still has room to
 * say so. */
static rlshm_result extend_channel(void) {
    int queued = 0, room = 0, ends[2];
    ioctl(service_manager.socket, SIOCOUTQ, &queued);
    getsockopt(service_manager.socket, SOL_SOCKET, SO_SNDBUF, &room, &(socklen_t){sizeof room});
    if (queued <= room / 2)
        return RLSHM_OK;
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends) < 0)
        return fail_errno("cannot reach the fd holder");
    AUTO_CLOSE int own = ends[0], theirs = ends[1];
    if (!channel_send(service_manager.socket, NEXT_CHANNEL, strlen(NEXT_CHANNEL), theirs))
        return fail_errno("cannot reach the fd holder");
    close_at(&service_manager.socket);
    service_manager.socket = take_fd(&own);
    return RLSHM_OK;
}

static rlshm_result notify(const char *text, int fd) {
    if (service_manager.socket < 0) {
        const char *path = getenv("NOTIFY_SOCKET");
        struct sockaddr_un address;
        socklen_t length;
        TRY(channel_address(path ? path : "", &address, &length));
        AUTO_CLOSE int notify_fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
        if (notify_fd < 0 || connect(notify_fd, (struct sockaddr *)&address, length) < 0)
            return fail_errno("cannot reach the service manager");
        service_manager.socket = take_fd(&notify_fd);
    }
    rlshm_result result = service_manager.fd_holder ? extend_channel() : RLSHM_OK;
    if (result == RLSHM_OK && !channel_send(service_manager.socket, text, strlen(text), fd))
        result = fail_errno("cannot reach the service manager");
    bool fd_holder_has_died =
        result != RLSHM_OK && service_manager.fd_holder && (errno == EPIPE || errno == ECONNRESET);
    return fd_holder_has_died ? RLSHM_OK : result; /* this process is about to replace the fd holder */
}

int service_manager_claim(const char *name) {
    for (size_t i = 0; i < service_manager.passed_count; i++)
        if (service_manager.passed[i] && strcmp(service_manager.passed[i], name) == 0) {
            service_manager.passed[i] = NULL;
            return FIRST_PASSED_FD + (int)i;
        }
    return -1;
}

void service_manager_drop_unclaimed(void) {
    for (size_t i = 0; i < service_manager.passed_count; i++)
        if (service_manager.passed[i]) {
            service_manager_remove_fd(service_manager.passed[i]);
            close(FIRST_PASSED_FD + (int)i);
        }
    service_manager.passed_count = 0;
    free(TAKE(service_manager.passed));
    free(TAKE(service_manager.names));
}

static rlshm_result store_fd(const char *name, int fd, long keep_free) {
    char text[64];
    if (service_manager.stored_count + keep_free >= service_manager.capacity)
        return fail(RLSHM_E_NO_SPACE,
                    "the supervisor has %ld clients and segments, and can keep no more across a restart: "
                    "remove something, or raise its limit of open files",
                    service_manager.stored_count);
    snprintf(text, sizeof text, "FDSTORE=1\nFDPOLL=0\nFDNAME=%s", name);
    TRY(notify(text, fd));
    remember(name, fd);
    service_manager.stored_count++;
    fault_point("supervisor.fd_stored");
    return RLSHM_OK;
}

rlshm_result service_manager_store_fd(const char *name, int fd) {
    return store_fd(name, fd, 0);
}

rlshm_result service_manager_store_data_fd(const char *name, int fd) {
    return store_fd(name, fd, service_manager.capacity / 8);
}

void service_manager_remove_fd(const char *name) {
    char text[320];
    snprintf(text, sizeof text, "FDSTOREREMOVE=1\nFDNAME=%s", name);
    notify(text, -1);
    forget(name);
    service_manager.stored_count--;
}

rlshm_result service_manager_replace_listener(int fd) {
    TRY(notify("FDSTORE=1\nFDNAME=" LISTENER_NAME, fd));
    forget(LISTENER_NAME);
    remember(LISTENER_NAME, fd);
    return RLSHM_OK;
}

pid_t service_manager_fd_holder_pid(void) {
    return service_manager.fd_holder;
}

/* The exec looks like a death of the supervisor, which clients and the catalogue are always ready for. */
void service_manager_replace_fd_holder(char *const *argv) {
    AUTO_FREE char *list = NULL;
    size_t size;
    if (!service_manager.fd_holder || getppid() == service_manager.fd_holder)
        return;
    FILE *text = open_memstream(&list, &size);
    if (!text)
        return;
    for (const stored_fd *each = service_manager.remembered;
         each < service_manager.remembered + service_manager.remembered_count; each++) {
        fcntl(each->fd, F_SETFD, 0);
        fprintf(text, "%s=%d:", each->name, each->fd);
    }
    fclose(text);
    setenv(STORED_FDS_VARIABLE, list, 1);
    unsetenv("LISTEN_PID");
    log_line("the fd holder has died; pid %d takes its place, so signal that to stop serving", getpid());
    execv("/proc/self/exe", argv);
    log_line("cannot become the fd holder: %m");
}

long service_manager_stored_count(void) {
    return service_manager.stored_count;
}

long service_manager_capacity(void) {
    return service_manager.capacity;
}

void service_manager_ready(void) {
    notify("READY=1", -1);
}

void service_manager_stopping(void) {
    notify("STOPPING=1", -1);
    service_manager.stopping = true;
    service_manager.heartbeat_ns = service_manager.heartbeat_ns > 0
                                       ? MIN(service_manager.heartbeat_ns, STOPPING_HEARTBEAT_NS)
                                       : STOPPING_HEARTBEAT_NS;
    service_manager.next_heartbeat_ns = 0;
}

int64_t service_manager_tick(void) {
    if (service_manager.heartbeat_ns <= 0)
        return INT64_MAX;
    if (clock_ns() >= service_manager.next_heartbeat_ns) {
        notify(service_manager.stopping ? "WATCHDOG=1\nEXTEND_TIMEOUT_USEC=60000000" : "WATCHDOG=1", -1);
        service_manager.next_heartbeat_ns = clock_ns() + service_manager.heartbeat_ns;
    }
    return service_manager.next_heartbeat_ns;
}
