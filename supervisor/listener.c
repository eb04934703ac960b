#include "supervisor/listener.h"

#include <libgen.h>
#include <sys/stat.h>

#include "base/error.h"
#include "ipc/channel.h"

/* The directory has a predictable name in /tmp, where another user could have created it first. */
static rlshm_result make_own_directory(const char *path) {
    char copy[SOCKET_PATH_BYTES];
    struct stat status;
    snprintf(copy, sizeof copy, "%s", path);
    const char *directory = dirname(copy);
    if ((mkdir(directory, 0700) < 0 && errno != EEXIST) || lstat(directory, &status) < 0)
        return fail_errno("cannot create %s", directory);
    if (!S_ISDIR(status.st_mode) || status.st_uid != geteuid() || status.st_mode & 077)
        return fail(RLSHM_E_DENIED, "%s is not a directory of this user's alone: remove it, or pass --socket",
                    directory);
    return RLSHM_OK;
}

rlshm_result listener_remove_stale(const char *path) {
    struct stat status;
    struct sockaddr_un address;
    socklen_t length;
    TRY(channel_address(path, &address, &length));
    if (lstat(path, &status) < 0)
        return RLSHM_OK;
    if (!S_ISSOCK(status.st_mode))
        return fail(RLSHM_E_SCHEMA, "%s exists and is not a socket: pass another --socket", path);
    AUTO_CLOSE int probe = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (connect(probe, (const struct sockaddr *)&address, length) == 0 || errno != ECONNREFUSED)
        return fail(RLSHM_E_SCHEMA, "something already listens at %s: use it, or pass another --socket",
                    path);
    unlink(path);
    return RLSHM_OK;
}

rlshm_result listener_open(const char *named, char path[SOCKET_PATH_BYTES], int *fd) {
    bool own_directory;
    struct sockaddr_un address;
    socklen_t length;
    TRY(socket_locate(named, path, &own_directory));
    TRY(channel_address(path, &address, &length));
    if (own_directory)
        TRY(make_own_directory(path));
    TRY(listener_remove_stale(path));
    AUTO_CLOSE int made = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    /* The file gets the socket's own mode, so there is no moment at which it is open to others. */
    if (made < 0 || fchmod(made, 0600) < 0 || bind(made, (struct sockaddr *)&address, length) < 0 ||
        listen(made, SOMAXCONN) < 0)
        return fail_errno("cannot listen at %s", path);
    *fd = take_fd(&made);
    return RLSHM_OK;
}
