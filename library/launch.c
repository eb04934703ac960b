/* Starting and stopping a private supervisor: `rlshm serve --private`, in a directory of its own. */
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "base/error.h"
#include "base/options.h"
#include "base/wait.h"
#include "ipc/address.h"

struct rlshm_supervisor {
    pid_t starter;
    pid_t process_group; /* of the fd holder, and of any supervisor that replaces it */
    int pidfd;
    char directory[32];
    char socket[SOCKET_PATH_BYTES];
};

const char *rlshm_supervisor_socket(const rlshm_supervisor *supervisor) {
    return supervisor->socket;
}

/* Stops the process that replaced a killed fd holder. That process is not the caller's child, so this waits
 * for its last act, the removal of the socket. While it lives, the process group's id cannot be reused. */
static void stop_successor(const rlshm_supervisor *supervisor) {
    char *status = NULL;
    if (rlshm_status(supervisor->socket, &status, 1) != RLSHM_OK)
        return;
    free(status);
    kill(-supervisor->process_group, SIGTERM);
    while (access(supervisor->socket, F_OK) == 0 && kill(-supervisor->process_group, 0) == 0)
        usleep(10000);
}

rlshm_result rlshm_supervisor_stop(rlshm_supervisor *supervisor) {
    siginfo_t exit_info = {0};
    if (!supervisor)
        return RLSHM_OK;
    if (supervisor->starter == getpid()) {
        will_block();
        if (supervisor->pidfd >= 0) {
            syscall(SYS_pidfd_send_signal, supervisor->pidfd, SIGTERM, NULL, 0);
            TEMP_FAILURE_RETRY(waitid(P_PIDFD, (id_t)supervisor->pidfd, &exit_info, WEXITED));
        }
        if (exit_info.si_code == CLD_KILLED)
            stop_successor(supervisor);
        unlink(supervisor->socket);
        rmdir(supervisor->directory);
    }
    close_at(&supervisor->pidfd);
    free(supervisor);
    if (exit_info.si_code == CLD_EXITED && exit_info.si_status != 0)
        return fail(RLSHM_E_SYSTEM,
                    "the supervisor stopped without saving every job: see its standard error");
    return RLSHM_OK;
}

static void supervisor_stop_at(rlshm_supervisor **supervisor) {
    rlshm_supervisor_stop(*supervisor);
}

/* Starts the command in a session of its own, so that Ctrl-C reaches only the caller, which may still need
 * the supervisor. */
static rlshm_result spawn(const char *const *arguments, int report_fd, pid_t *pid) {
    posix_spawnattr_t attributes;
    posix_spawn_file_actions_t actions;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, report_fd, STDOUT_FILENO);
    posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_addclosefrom_np(&actions, STDERR_FILENO + 1);
    int spawn_error =
        posix_spawnp(pid, arguments[0], &actions, &attributes, (char *const *)arguments, environ);
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
    errno = spawn_error;
    return spawn_error ? fail_errno("cannot run %s", arguments[0]) : RLSHM_OK;
}

/* Reads the fd holder's report of its start. The report is one write: a result code as a digit, then the
 * error's text. */
static rlshm_result await_report(int fd) {
    waiter wait = waiter_start(RLSHM_FOREVER);
    will_block();
    while (poll(&(struct pollfd){fd, POLLIN, 0}, 1, 100) <= 0)
        TRY(waiter_tick(&wait, "the supervisor to start"));
    char report[ERROR_BYTES + 1] = "";
    if (read(fd, report, sizeof report - 1) <= 0 || report[0] < '0' || report[0] > '0' + RLSHM_E_SYSTEM)
        return fail(RLSHM_E_GONE, "the supervisor ended while starting: see its standard error");
    return report[0] == '0' ? RLSHM_OK : fail(report[0] - '0', "%s", report + 1);
}

/* Formats seconds for the command line, or returns NULL to use the default. "%f" will not do, because its
 * decimal mark follows the caller's locale. */
static const char *format_duration(double seconds, char text[32]) {
    if (!(seconds > 0))
        return NULL;
    if (seconds > 1e9)
        return "never";
    uint64_t milliseconds = (uint64_t)(seconds * 1000 + 0.999);
    snprintf(text, 32, "%" PRIu64 ".%03" PRIu64, milliseconds / 1000, milliseconds % 1000);
    return text;
}

rlshm_result rlshm_serve(const rlshm_serve_options *options, rlshm_supervisor **supervisor) {
    rlshm_serve_options chosen;
    TRY(OPTIONS_READ(&chosen, options));
    AUTO(supervisor_stop_at) rlshm_supervisor *made = malloc(sizeof *made);
    if (!made)
        return fail_memory();
    /* $TMPDIR is not used, because batch systems make it too long for a socket's path. */
    *made = (rlshm_supervisor){.pidfd = -1, .directory = "/tmp/rlshm.XXXXXX"};
    if (!mkdtemp(made->directory))
        return fail_errno("cannot create a directory in /tmp");
    made->starter = getpid();
    snprintf(made->socket, sizeof made->socket, "%s/socket", made->directory);

    char starter[16], memory[24], gpu_memory[24], every[32], after[32];
    snprintf(starter, sizeof starter, "%d", made->starter);
    snprintf(memory, sizeof memory, "%" PRIu64, chosen.memory_bytes);
    snprintf(gpu_memory, sizeof gpu_memory, "%" PRIu64, chosen.gpu_memory_bytes);
    const char *flags[][2] = {{"--socket", made->socket},
                              {"--private", starter},
                              {"--state-dir", chosen.state_dir},
                              {"--memory", chosen.memory_bytes ? memory : NULL},
                              {"--gpu-memory", chosen.gpu_memory_bytes ? gpu_memory : NULL},
                              {"--checkpoint-every", format_duration(chosen.checkpoint_every_s, every)},
                              {"--unload-after", format_duration(chosen.unload_after_s, after)}};
    const char *arguments[2 * COUNT_OF(flags) + 3] = {chosen.executable ? chosen.executable : "rlshm",
                                                      "serve"};
    for (size_t i = 0, used = 2; i < COUNT_OF(flags); i++)
        if (flags[i][1]) {
            arguments[used++] = flags[i][0];
            arguments[used++] = flags[i][1];
        }

    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0)
        return fail_errno("cannot create a pipe");
    AUTO_CLOSE int read_end = ends[0], write_end = ends[1];
    pid_t pid;
    TRY(spawn(arguments, write_end, &pid));
    close_at(&write_end);
    made->process_group = pid;
    made->pidfd = (int)syscall(SYS_pidfd_open, pid, 0); /* glibc's wrapper would rule out Ubuntu 22.04 */
    if (made->pidfd < 0) {
        rlshm_result result = fail_errno("cannot watch the supervisor");
        kill(pid, SIGTERM);
        waitpid(pid, NULL, 0);
        return result;
    }
    TRY(await_report(read_end));
    *supervisor = TAKE(made);
    return RLSHM_OK;
}
