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
    pid_t group; /* of the fd holder, and of any that takes its place */
    int pidfd;
    char directory[32];
    char socket[SOCKET_PATH_BYTES];
};

const char *rlshm_supervisor_socket(const rlshm_supervisor *supervisor) {
    return supervisor->socket;
}

/* The fd holder was killed, and the supervisor has taken its place. That one removes the socket last, and
 * while it lives the group's number is nobody else's. */
static void stop_successor(const rlshm_supervisor *supervisor) {
    char *status = NULL;
    if (rlshm_status(supervisor->socket, &status, 1) != RLSHM_OK)
        return;
    free(status);
    kill(-supervisor->group, SIGTERM);
    while (access(supervisor->socket, F_OK) == 0 && kill(-supervisor->group, 0) == 0)
        usleep(10000);
}

rlshm_result rlshm_supervisor_stop(rlshm_supervisor *supervisor) {
    siginfo_t ending = {0};
    if (!supervisor)
        return RLSHM_OK;
    if (supervisor->starter == getpid()) {
        will_block();
        if (supervisor->pidfd >= 0) {
            syscall(SYS_pidfd_send_signal, supervisor->pidfd, SIGTERM, NULL, 0);
            TEMP_FAILURE_RETRY(waitid(P_PIDFD, (id_t)supervisor->pidfd, &ending, WEXITED));
        }
        if (ending.si_code == CLD_KILLED)
            stop_successor(supervisor);
        unlink(supervisor->socket);
        rmdir(supervisor->directory);
    }
    close_at(&supervisor->pidfd);
    free(supervisor);
    if (ending.si_code == CLD_EXITED && ending.si_status != 0)
        return fail(RLSHM_E_SYSTEM,
                    "the supervisor stopped without saving every job: see its standard error");
    return RLSHM_OK;
}

static void supervisor_stop_at(rlshm_supervisor **supervisor) {
    rlshm_supervisor_stop(*supervisor);
}

/* In a session of its own, so that Ctrl-C reaches only the caller, who may still want it. */
static rlshm_result spawn(const char *const *arguments, int report_fd, pid_t *pid) {
    posix_spawnattr_t attributes;
    posix_spawn_file_actions_t actions;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, report_fd, STDOUT_FILENO);
    posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_addclosefrom_np(&actions, STDERR_FILENO + 1);
    int refused = posix_spawnp(pid, arguments[0], &actions, &attributes, (char *const *)arguments, environ);
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
    errno = refused;
    return refused ? fail_errno("cannot run %s", arguments[0]) : RLSHM_OK;
}

/* The report is one write: a result code as a digit, then the error's text. */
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

/* NULL for the default. Not "%f", whose decimal mark follows the caller's locale. */
static const char *spell_duration(double seconds, char text[32]) {
    if (!(seconds > 0) || seconds > 1e9)
        return seconds > 0 ? "never" : NULL;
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
    /* Not $TMPDIR, which batch systems make too long for a socket. */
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
                              {"--checkpoint-every", spell_duration(chosen.checkpoint_every_s, every)},
                              {"--unload-after", spell_duration(chosen.unload_after_s, after)}};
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
    made->group = pid;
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
