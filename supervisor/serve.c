#include "supervisor/serve.h"

#include <malloc.h>
#include <signal.h>
#include <stdarg.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>

#include "disk/engine.h"
#include "supervisor/fd_holder.h"
#include "supervisor/service_manager.h"
#include "supervisor/state.h"
#include "supervisor/state_dir.h"

void log_line(const char *format, ...) {
    char text[ERROR_BYTES], safe[ERROR_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    rlshm_escape(text, safe, sizeof safe);
    fprintf(stderr, "rlshm: %s\n", safe);
}

static void raise_file_limit(void) {
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
        files.rlim_cur = files.rlim_max;
        setrlimit(RLIMIT_NOFILE, &files);
    }
}

static rlshm_result choose_state_dir(serve_settings *settings, char path[PATH_MAX]) {
    char socket[SOCKET_PATH_BYTES];
    settings->state_dir_is_default &= !settings->state_dir;
    if (settings->state_dir_is_default) {
        TRY(socket_locate(settings->socket, socket, NULL));
        rlshm_result result = state_dir_default(socket, path);
        if (result != RLSHM_OK)
            return fail_within(result, "give a --state-dir");
    } else if (settings->state_dir) {
        TRY(path_expand(settings->state_dir, path));
    }
    settings->state_dir = settings->state_dir || settings->state_dir_is_default ? path : NULL;
    return RLSHM_OK;
}

rlshm_result serve(const serve_settings *given) {
    char state_path[PATH_MAX];
    serve_settings chosen = *given, *settings = &chosen;
    TRY(choose_state_dir(settings, state_path));
    bool managed = service_manager_present();
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGTERM);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, FD_HOLDER_DIED_SIGNAL);
    /* Under nohup, SIGHUP stays ignored. */
    if (signal(SIGHUP, SIG_IGN) != SIG_IGN) {
        signal(SIGHUP, SIG_DFL);
        sigaddset(&signals, SIGHUP);
    }
    if (!managed)
        sigaddset(&signals, SIGCHLD);
    signal(SIGCHLD, SIG_DFL);
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    sigprocmask(SIG_SETMASK, &signals, NULL);
    raise_file_limit();
    engine_closes_rings = true;
    /* Without these limits, each of many arenas would come to keep the largest buffers that any checkpoint
     * used. */
    mallopt(M_ARENA_MAX, 2);
    mallopt(M_MMAP_THRESHOLD, 256 * KIB);
    /* hwloc's plug-ins would load GPU drivers, and a second copy of hwloc beside a bundled one. */
    setenv("HWLOC_PLUGINS_PATH", "", 1);
    prctl(PR_SET_NAME, managed ? "rlshm" : "rlshm-keeper");
    if (managed)
        service_manager_inherit();
    AUTO_CLOSE int signal_fd = signalfd(-1, &signals, SFD_CLOEXEC);
    if (signal_fd < 0)
        return fail_errno("cannot watch signals");
    return managed ? supervisor_run(settings, signal_fd) : fd_holder_run(settings, signal_fd);
}
