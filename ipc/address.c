#include "ipc/address.h"

#include <limits.h>
#include <pwd.h>

#include "base/error.h"
#include "base/text.h"

#define SCHEME "rlshm:"

/* Finds this user's socket: that of a systemd service if there is one, else a path in /tmp. No path depends
 * on the environment, so a login shell, a cron job and a batch job agree. Returns true for the path in
 * /tmp. */
static bool default_socket(char path[SOCKET_PATH_BYTES]) {
    struct passwd entry, *user = NULL;
    char strings[4 * KIB];
    getpwuid_r(geteuid(), &entry, strings, sizeof strings, &user);
    if (user && snprintf(path, SOCKET_PATH_BYTES, "/run/rlshm/%s.socket", user->pw_name) > 0 &&
        access(path, F_OK) == 0)
        return false;
    snprintf(path, SOCKET_PATH_BYTES, "/run/user/%u/rlshm.socket", geteuid());
    if (access(path, F_OK) == 0)
        return false;
    snprintf(path, SOCKET_PATH_BYTES, "/tmp/rlshm-%u/socket", geteuid());
    return true;
}

rlshm_result socket_locate(const char *named, char path[SOCKET_PATH_BYTES], bool *own_directory) {
    const char *setting = getenv("RLSHM_SOCKET");
    if (!named && setting && *setting)
        named = setting;
    bool is_own = !named && default_socket(path);
    if (own_directory)
        *own_directory = is_own;
    if (!named)
        return RLSHM_OK;
    if (!*named)
        return fail(RLSHM_E_SCHEMA, "the socket's path is empty");
    char directory[PATH_MAX] = "", expanded[PATH_MAX];
    TRY(path_expand(named, expanded));
    named = expanded;
    if (named[0] != '/' && !getcwd(directory, sizeof directory))
        return fail_errno("cannot find the working directory");
    const char *separator = *directory ? "/" : "";
    if (snprintf(path, SOCKET_PATH_BYTES, "%s%s%s", directory, separator, named) >= SOCKET_PATH_BYTES)
        return fail(RLSHM_E_SCHEMA, "a socket's path has at most %d bytes: choose a shorter one than %s%s%s",
                    SOCKET_PATH_BYTES - 1, directory, separator, named);
    return RLSHM_OK;
}

rlshm_result job_name_check(const char *name) {
    return name_check("job", name, "#/");
}

rlshm_result resource_name_check(const char *what, const char *name) {
    return name_check(what, name, "#");
}

void handle_format(const char *socket, const char *job, const char *name, char handle[HANDLE_BYTES]) {
    snprintf(handle, HANDLE_BYTES, SCHEME "%s#%s%s%s", socket, job, name ? "/" : "", name ? name : "");
}

rlshm_result handle_parse(const char *handle, address *out) {
    /* A handle that went through a file or a shell often ends in a newline. */
    AUTO_FREE char *text = strndup(handle + strspn(handle, " \t\r\n"), 2 * HANDLE_BYTES);
    if (!text)
        return fail_memory();
    for (size_t end = strlen(text); end > 0 && strchr(" \t\r\n", text[end - 1]);)
        text[--end] = '\0';
    char *job = strrchr(text, '#');
    if (strncmp(text, SCHEME, strlen(SCHEME)) != 0 || !job)
        return fail(RLSHM_E_SCHEMA,
                    "\"%s\" is not a handle, which looks like " SCHEME "<socket>#<job>/<name>", text);
    *job++ = '\0';
    char *name = strchr(job, '/');
    if (name) {
        *name++ = '\0';
        TRY(resource_name_check("handle's", name));
    }
    TRY(job_name_check(job));
    snprintf(out->job, sizeof out->job, "%s", job);
    snprintf(out->name, sizeof out->name, "%s", name ? name : "");
    return socket_locate(text + strlen(SCHEME), out->socket, NULL);
}
