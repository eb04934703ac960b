#include "supervisor/state_dir.h"

#include <fcntl.h>
#include <sys/file.h>

#include "supervisor/state.h"

#define LOCK_NAME "lock"
#define NOTICE_NS (300 * MILLISECOND_NS)
#define PROBE_NAME "lock.link"

static directory top = {.fd = -1}, jobs = {.fd = -1}, spill = {.fd = -1};
static int lock_fd = -1;

/* Makes the directories that are missing durably, one level at a time. */
static rlshm_result make_path(const char *path, directory *out) {
    AUTO_FREE char *copy = strdup(path);
    if (!copy)
        return fail_memory();
    rlshm_result result = directory_open(NULL, path, out);
    if (result != RLSHM_E_NOT_FOUND || !*path)
        return result;
    for (size_t end = strlen(copy); end > 1 && copy[end - 1] == '/';)
        copy[--end] = '\0';
    char *slash = strrchr(copy, '/');
    if (slash)
        *slash = '\0';
    AUTO_DIRECTORY parent = DIRECTORY_NONE;
    TRY(slash ? make_path(*copy ? copy : "/", &parent) : directory_open(NULL, ".", &parent));
    return directory_make(&parent, slash ? slash + 1 : copy, out);
}

/* The lock file is empty unless its holder is stopping. A holder whose starter was killed this instant gets a
 * moment to notice. */
static rlshm_result take_lock(void) {
    for (int64_t since_ns = clock_ns(); flock(lock_fd, LOCK_EX | LOCK_NB) < 0; usleep(10000))
        if (lseek(lock_fd, 0, SEEK_END) <= 0 && clock_ns() - since_ns > NOTICE_NS)
            return fail(RLSHM_E_DENIED, "another supervisor is using it");
    return ftruncate(lock_fd, 0) < 0 ? fail_errno("cannot write to it") : RLSHM_OK;
}

void state_dir_announce_stop(void) {
    if (lock_fd >= 0 && ftruncate(lock_fd, 1) < 0)
        log_line("cannot mark %s/" LOCK_NAME ": %m", top.path);
}

static rlshm_result take(const char *path) {
    TRY(make_path(path, &top));
    /* Clients and messages name its files, from other working directories. */
    if (!realpath(path, top.path))
        return fail_errno("cannot resolve it");
    lock_fd = openat(top.fd, LOCK_NAME, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (lock_fd < 0)
        return fail_errno("cannot write to it");
    TRY(take_lock());
    unlinkat(top.fd, PROBE_NAME, 0);
    if (linkat(top.fd, LOCK_NAME, top.fd, PROBE_NAME, 0) < 0 && (errno == EPERM || errno == EOPNOTSUPP))
        return fail(RLSHM_E_SCHEMA, "its file system has no hard links, which checkpoints need");
    unlinkat(top.fd, PROBE_NAME, 0);
    TRY(directory_make(&top, "jobs", &jobs));
    return directory_make(&top, "spill", &spill);
}

rlshm_result state_dir_open(const char *path) {
    rlshm_result result = take(path);
    return result == RLSHM_OK ? RLSHM_OK : fail_within(result, "state directory %s", path);
}

rlshm_result state_dir_check(const char *path) {
    rlshm_result result = state_dir_open(path);
    close_at(&lock_fd);
    directory_close(&spill);
    directory_close(&jobs);
    directory_close(&top);
    return result;
}

static rlshm_result sweep_spill(void *unused, const char *name) {
    uint64_t thing_id = strtoull(name, NULL, 16);
    (void)unused;
    if (strcmp(name, SPILL_NAME(thing_id)) == 0 && !thing_by_id(NULL, thing_id))
        directory_remove(&spill, name);
    return RLSHM_OK;
}

void state_dir_sweep_jobs(void) {
    if (top.fd >= 0)
        archive_sweep(&jobs);
}

void state_dir_sweep_spill(void) {
    if (top.fd >= 0)
        directory_each(&spill, sweep_spill, NULL);
}

static rlshm_result require_one(void) {
    if (top.fd >= 0)
        return RLSHM_OK;
    return fail(
        RLSHM_E_SCHEMA,
        "the supervisor has no state directory: start it with --state-dir, or with state_dir= in Python");
}

const directory *state_dir_jobs(void) {
    return top.fd < 0 ? NULL : &jobs;
}

rlshm_result state_dir_archive(const char *job, bool create, archive *out) {
    TRY(require_one());
    return archive_open(&jobs, job, create, out);
}

rlshm_result owned_job_directory(const owned_thing *thing, directory *out) {
    AUTO_ARCHIVE stored = ARCHIVE_NONE;
    TRY(state_dir_archive(catalogue_job(thing->record->job_id)->name, true, &stored));
    *out = stored.directory;
    stored.directory.fd = -1;
    return RLSHM_OK;
}

void state_dir_drop_journals(const char *job, const char *name) {
    if (top.fd >= 0 && archive_drop_journals(&jobs, job, name) != RLSHM_OK)
        log_line("job \"%s\": %s", job, rlshm_last_error());
}

rlshm_result owned_spill_root(const directory **out) {
    *out = &spill;
    return require_one();
}

const char *state_dir_for_files(void) {
    return top.fd < 0 ? "/var/tmp" : top.path;
}
