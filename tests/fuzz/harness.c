#include "tests/fuzz/harness.h"

#include <signal.h>
#include <sys/eventfd.h>
#include <sys/resource.h>

#include "supervisor/listener.h"
#include "supervisor/service_manager.h"
#include "supervisor/state.h"
#include "supervisor/state_dir.h"
#include "tools/cli/kinds.h"

static char state_path[PATH_MAX], socket_path[SOCKET_PATH_BYTES];
static int listener_fd = -1;

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
uint64_t __wrap_checksum(void) {
    return 0;
}

int __wrap_service_manager_claim(const char *name) {
    return strcmp(name, LISTENER_NAME) == 0 ? listener_fd : -1;
}

rlshm_result __wrap_service_manager_store_fd(void) {
    return RLSHM_OK;
}

rlshm_result __wrap_service_manager_store_data_fd(void) {
    return RLSHM_OK;
}

/* The GPU helper process would be another copy of the fuzzer, so it must not start. */
rlshm_result __wrap_gpu_allocate(void) {
    return fail(RLSHM_E_SYSTEM, "there is no GPU");
}

void __wrap_log_line(void) {
}
/* NOLINTEND(bugprone-reserved-identifier) */

FILE *seed_open(int argc, char **argv, const char *name) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", argv[argc - 1], name);
    FILE *seed = fopen(path, "we");
    return seed ? seed : fopen("/dev/null", "we"); /* the argument is a single input to rerun */
}

static void *supervise(void *unused) {
    serve_settings settings = {.state_dir = state_path,
                               .memory_bytes = 24 * MIB,
                               .checkpoint_every_s = RLSHM_FOREVER,
                               .unload_after_s = RLSHM_FOREVER};
    OK(supervisor_run(&settings, eventfd(0, 0)));
    return unused;
}

static void remove_state(void) {
    AUTO_DIRECTORY parent = DIRECTORY_NONE;
    if (directory_open(NULL, "/dev/shm", &parent) == RLSHM_OK)
        directory_remove(&parent, basename(state_path));
}

void supervisor_start(void) {
    char named[PATH_MAX + 8];
    snprintf(state_path, sizeof state_path, "/dev/shm/rlshm-fuzz.XXXXXX");
    REQUIRE(mkdtemp(state_path));
    atexit(remove_state);
    register_kinds();
    snprintf(named, sizeof named, "%s/socket", state_path);
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    OK(listener_open(named, socket_path, &listener_fd));
    OK(thread_start(supervise, NULL));
    job_wipe(job_attach_now(false));
    /* The memory budget does not cover files, so limit their size. */
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){32 * MIB, 32 * MIB});
}

rlshm_job *job_attach_now(bool defer_load) {
    rlshm_job *job = NULL;
    rlshm_result result = rlshm_attach(
        JOB_NAME, &(rlshm_attach_options){.socket = socket_path, .defer_load = defer_load}, &job, PATIENCE_S);
    REQUIRE(result != RLSHM_E_TIMEOUT && result != RLSHM_E_GONE);
    return job;
}

void job_archive(archive *out) {
    OK(state_dir_archive(JOB_NAME, true, out));
}

static rlshm_result remove_job(void *unused, const char *name) {
    (void)unused;
    directory_remove(state_dir_jobs(), name);
    return RLSHM_OK;
}

void job_wipe(rlshm_job *job) {
    job = job ? job : job_attach_now(true);
    if (job)
        OK(rlshm_job_force_destroy(job, PATIENCE_S));
    rlshm_job_close(job);
    directory_each(state_dir_jobs(), remove_job, NULL);
}
