#include "supervisor/fd_holder.h"

#include <fcntl.h>
#include <libgen.h>
#include <poll.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "base/error.h"
#include "base/wait.h"
#include "ipc/channel.h"
#include "supervisor/listener.h"
#include "supervisor/service_manager.h"
#include "supervisor/state_dir.h"

typedef struct {
    const serve_settings *settings;
    char socket[SOCKET_PATH_BYTES];
    int channel_fd; /* from the child; see service_manager.h */
    pid_t child;
    bool child_ready, ever_ready, stopping, stop_failed;
    int failed_starts;
    size_t count, capacity;
    /* The listener, then the stored fds, and in the child its end of the channel. */
    stored_fd fds[MAX_STORED_FDS + 2];
} fd_holder;

static void set_number(const char *variable, long value) {
    char text[24];
    snprintf(text, sizeof text, "%ld", value);
    setenv(variable, text, 1);
}

/* In the child: moves the descriptors to 3, 4 and so on, as systemd passes them, and executes the supervisor.
 * They go by way of higher numbers, so that none is overwritten. Returns only on failure. */
static void become_supervisor(fd_holder *self, int channel_fd) {
    static char names[COUNT_OF(self->fds) * FD_NAME_BYTES];
    char *end = names;
    if (prctl(PR_SET_PDEATHSIG, FD_HOLDER_DIED_SIGNAL) < 0)
        return;
    self->fds[self->count++] = (stored_fd){FD_HOLDER_NAME, channel_fd};
    for (size_t i = 0; i < self->count; i++) {
        int moved = fcntl(self->fds[i].fd, F_DUPFD_CLOEXEC, FIRST_PASSED_FD + (int)self->count);
        close(self->fds[i].fd);
        self->fds[i].fd = moved;
        end += sprintf(end, "%s%s", i ? ":" : "", self->fds[i].name);
    }
    for (size_t i = 0; i < self->count; i++)
        if (dup2(self->fds[i].fd, FIRST_PASSED_FD + (int)i) < 0)
            return;
    setenv("LISTEN_FDNAMES", names, 1);
    set_number("LISTEN_FDS", (long)self->count);
    set_number("LISTEN_PID", getpid());
    unsetenv("WATCHDOG_USEC"); /* any watchdog is meant for the fd holder */
    set_number("FDSTORE", (long)self->capacity);
    dup2(STDERR_FILENO, STDOUT_FILENO);
    /* /proc/self/exe is this very program, even if its file has been replaced since. */
    execv("/proc/self/exe", self->settings->argv);
}

static void start_child(fd_holder *self) {
    int ends[2] = {-1, -1};
    bool has_channel = socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends) == 0;
    AUTO_CLOSE int childs_end = ends[1];
    close_at(&self->channel_fd);
    self->channel_fd = ends[0];
    self->child_ready = false;
    self->child = has_channel ? fork() : -1;
    if (self->child == 0)
        become_supervisor(self, childs_end);
    if (self->child <= 0)
        log_line("cannot start the supervisor: %m");
    if (self->child == 0)
        _exit(1);
}

static void report_start(const fd_holder *self, rlshm_result result) {
    if (self->settings->starter) {
        dprintf(STDOUT_FILENO, "%d%s", result, result == RLSHM_OK ? "" : rlshm_last_error());
        dup2(STDERR_FILENO, STDOUT_FILENO);
    } else if (result == RLSHM_OK) {
        log_line("serving at %s, with %s%s", self->socket,
                 self->settings->state_dir ? "its state in " : "no state directory: a stop ends its jobs",
                 self->settings->state_dir ? self->settings->state_dir : "");
    }
}

static void handle_notification(fd_holder *self, const char *text, int *fd) {
    const char *field = strstr(text, "FDNAME="), *name = field ? field + strlen("FDNAME=") : "";
    if (strcmp(text, "READY=1") == 0) {
        if (!self->ever_ready)
            report_start(self, RLSHM_OK);
        self->child_ready = self->ever_ready = true;
    } else if (strcmp(text, NEXT_CHANNEL) == 0 && *fd >= 0) {
        close(self->channel_fd);
        self->channel_fd = take_fd(fd);
    } else if (strcmp(name, LISTENER_NAME) == 0 && *fd >= 0) {
        close(self->fds[0].fd);
        self->fds[0].fd = take_fd(fd);
    } else if (strstr(text, "FDSTORE=1") && *fd >= 0 && self->count <= self->capacity) {
        snprintf(self->fds[self->count].name, FD_NAME_BYTES, "%s", name);
        self->fds[self->count++].fd = take_fd(fd);
    } else if (strstr(text, "FDSTOREREMOVE=1")) {
        for (size_t i = self->count - 1; i > 0; i--)
            if (strcmp(self->fds[i].name, name) == 0) {
                close(self->fds[i].fd);
                self->fds[i] = self->fds[--self->count];
            }
    }
}

static void read_notifications(fd_holder *self) {
    while (self->channel_fd >= 0) {
        char text[512] = "";
        AUTO_CLOSE int fd = -1;
        ssize_t size = channel_receive(self->channel_fd, text, sizeof text - 1, &fd);
        if (size < 0 && errno != EMSGSIZE && errno != EMFILE)
            return;
        if (size == 0)
            close_at(&self->channel_fd);
        if (size > 0)
            handle_notification(self, text, &fd);
    }
}

static void collect_child(fd_holder *self) {
    int status;
    pid_t ended; /* an fd holder that was a supervisor also has GPU helpers to collect */
    while ((ended = waitpid(-1, &status, WNOHANG)) != self->child)
        if (ended <= 0)
            return;
    read_notifications(self); /* takes every fd that the child stored before it ended */
    self->child = -1;
    self->stop_failed = self->stopping && status != 0;
    self->failed_starts = self->child_ready ? 0 : self->failed_starts + 1;
    if (self->ever_ready && !self->stopping)
        log_line("the supervisor ended with %s %d; starting it again",
                 WIFSIGNALED(status) ? "signal" : "status",
                 WIFSIGNALED(status) ? WTERMSIG(status) : WEXITSTATUS(status));
}

static void begin_stopping(fd_holder *self) {
    self->stopping = true;
    if (self->child > 0) {
        kill(self->child, SIGTERM);
        kill(self->child, SIGCONT);
    }
}

/* The fd holder's main loop. It restarts the child until told to stop, unless the child never became
 * ready. */
static rlshm_result supervise_child(fd_holder *self, int signal_fd, int starter_fd) {
    struct pollfd watched[] = {{-1, POLLIN, 0}, {signal_fd, POLLIN, 0}, {starter_fd, POLLIN, 0}};
    for (start_child(self); self->child > 0 || (self->ever_ready && !self->stopping);) {
        int pause_ms = self->child > 0 ? -1 : MIN(self->failed_starts * 100, 1000);
        watched[0].fd = self->channel_fd;
        int ready = poll(watched, COUNT_OF(watched), pause_ms);
        struct signalfd_siginfo signal;
        read_notifications(self);
        if (ready > 0 && watched[1].revents && read(signal_fd, &signal, sizeof signal) > 0 &&
            signal.ssi_signo != SIGCHLD && signal.ssi_signo != FD_HOLDER_DIED_SIGNAL)
            begin_stopping(self);
        if (ready > 0 && watched[2].revents) {
            watched[2].fd = -1;
            begin_stopping(self);
        }
        if (self->child > 0) {
            collect_child(self);
        } else if (!self->stopping) {
            start_child(self);
            self->failed_starts += self->child < 0;
        }
    }
    if (!self->ever_ready && !self->stopping)
        return fail(RLSHM_E_GONE, "the supervisor could not start");
    return self->stop_failed ? fail(RLSHM_E_SYSTEM, "the supervisor did not stop cleanly") : RLSHM_OK;
}

/* Two supervisors at one socket get the same default directory. So if that directory is in use, an error
 * about the socket takes precedence. */
static rlshm_result check_state_dir(const serve_settings *settings) {
    char socket[SOCKET_PATH_BYTES];
    rlshm_result result = settings->state_dir ? state_dir_check(settings->state_dir) : RLSHM_OK;
    if (result == RLSHM_OK || !settings->state_dir_is_default)
        return result;
    error_set("%s. Choose another with --state-dir DIR, or keep nothing on disk with --state-dir none",
              rlshm_last_error());
    TRY(socket_locate(settings->socket, socket, NULL));
    TRY(listener_remove_stale(socket));
    return result;
}

/* For a supervisor that has become the fd holder: reads the list of stored fds. */
static void take_over(fd_holder *self, char *list) {
    self->ever_ready = true;
    for (char *name; (name = strsep(&list, "=")) && list && self->count <= MAX_STORED_FDS;) {
        stored_fd *added = &self->fds[strcmp(name, LISTENER_NAME) == 0 ? 0 : self->count++];
        snprintf(added->name, sizeof added->name, "%s", name);
        added->fd = (int)strtol(strsep(&list, ":"), NULL, 10);
        fcntl(added->fd, F_SETFD, FD_CLOEXEC);
    }
    unsetenv(STORED_FDS_VARIABLE);
}

static rlshm_result prepare_and_supervise(fd_holder *self, int signal_fd) {
    const serve_settings *settings = self->settings;
    AUTO_CLOSE int starter_fd = settings->starter ? (int)syscall(SYS_pidfd_open, settings->starter, 0) : -1;
    if (settings->starter && starter_fd < 0)
        return fail_errno("cannot watch process %d", settings->starter);
    self->fds[self->count++] = (stored_fd){LISTENER_NAME, -1};
    if (getenv(STORED_FDS_VARIABLE)) {
        take_over(self, getenv(STORED_FDS_VARIABLE));
        TRY(socket_locate(settings->socket, self->socket, NULL));
    } else {
        TRY(check_state_dir(settings));
        TRY(listener_open(settings->socket, self->socket, &self->fds[0].fd));
    }

    /* The store gets half the limit: the supervisor also has a socket for each client, and
     * become_supervisor() needs spare numbers. */
    struct rlimit files = {0};
    getrlimit(RLIMIT_NOFILE, &files);
    self->capacity = MIN(files.rlim_cur > 64 ? (files.rlim_cur - 64) / 2 : 1, MAX_STORED_FDS);
    rlshm_result result = supervise_child(self, signal_fd, starter_fd);
    close_at(&self->fds[0].fd);
    listener_remove_stale(self->socket);
    if (settings->starter)
        rmdir(dirname(self->socket));
    return result;
}

rlshm_result fd_holder_run(const serve_settings *settings, int signal_fd) {
    static fd_holder self;
    self.settings = settings;
    self.channel_fd = -1;
    rlshm_result result = prepare_and_supervise(&self, signal_fd);
    if (result == RLSHM_OK || self.ever_ready || !settings->starter)
        return result;
    report_start(&self, result);
    return RLSHM_OK; /* the starter has been told */
}
