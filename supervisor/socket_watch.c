/* A cleaner of /tmp may delete the socket's file, after which no client could reach the supervisor. So a
 * supervisor under an fd holder watches that file, and listens anew once the path is free. systemd looks
 * after its own sockets. */
#include <libgen.h>
#include <sys/inotify.h>
#include <sys/stat.h>

#include "supervisor/listener.h"
#include "supervisor/service_manager.h"
#include "supervisor/state.h"

/* The delay lets a process that is removing the whole directory finish. */
#define DELAY_NS (500 * MILLISECOND_NS)

static const char *named_socket;
static char path[SOCKET_PATH_BYTES];
static int64_t due_ns = INT64_MAX;

static void file_changed(watch *changes) {
    _Alignas(struct inotify_event) char events[4 * KIB];
    if (read(changes->fd, events, sizeof events) > 0)
        due_ns = MIN(due_ns, clock_ns() + DELAY_NS);
}

static watch changes = {.fd = -1, .ready = file_changed};

/* False if the file does not exist. If the user's limit of inotify watches is reached, the file goes
 * unwatched. */
static bool watch_file(void) {
    inotify_add_watch(changes.fd, path, IN_ATTRIB | IN_DELETE_SELF | IN_MOVE_SELF | IN_DONT_FOLLOW);
    return access(path, F_OK) == 0;
}

static rlshm_result listen_again(void) {
    char parent[SOCKET_PATH_BYTES];
    AUTO_CLOSE int fd = -1;
    memcpy(parent, path, sizeof parent);
    mkdir(dirname(parent), 0700);
    TRY(listener_open(named_socket, path, &fd));
    TRY(service_manager_replace_listener(fd));
    log_line("%s was deleted; listening there again", path);
    return peers_listen(take_fd(&fd));
}

void socket_watch_start(const serve_settings *settings) {
    if (!service_manager_fd_holder_pid() || socket_locate(settings->socket, path, NULL) != RLSHM_OK)
        return;
    named_socket = settings->socket;
    changes.fd = inotify_init1(IN_CLOEXEC | IN_NONBLOCK);
    if (changes.fd >= 0)
        loop_watch(&changes);
    due_ns = 0;
}

int64_t socket_watch_tick(void) {
    if (due_ns == INT64_MAX || clock_ns() < due_ns)
        return due_ns;
    bool is_there = jobs_are_stopping() || watch_file() || (listen_again() == RLSHM_OK && watch_file());
    due_ns = is_there ? INT64_MAX : clock_ns() + 10 * DELAY_NS;
    return due_ns;
}
