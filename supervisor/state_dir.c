#include "supervisor/state_dir.h"

#include "disk/chunk_repair.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include "supervisor/state.h"

#define LOCK_NAME "lock"
#define NOTICE_NS (300 * MILLISECOND_NS)
#define PROBE_NAME "lock.link"

typedef struct {
    directory top, jobs, spill;
    int lock_fd;
} state_dir;

#define STATE_DIR_NONE                                                                                       \
    { {.fd = -1}, {.fd = -1}, {.fd = -1}, -1 }

static state_dir own = STATE_DIR_NONE;
static _Atomic uint64_t replaced_ns;
static _Atomic bool replacement_is_unreported;

/* Gives the same checksum for all spellings of a path. The path's last parts need not exist. */
static uint64_t path_checksum(const char *path, uint64_t seed) {
    char whole[2 * PATH_MAX], real[PATH_MAX] = "";
    size_t length = (size_t)snprintf(whole, sizeof whole, "%s", path);
    while (length > 0 && !realpath(whole, real)) {
        char *slash = strrchr(whole, '/');
        length = slash ? (size_t)(slash - whole) : 0;
        whole[length] = '\0';
    }
    snprintf(whole, sizeof whole, "%s%s", length ? real : "", path + length);
    return checksum(whole, strlen(whole), seed);
}

/* Cluster nodes share a home directory, so the name depends on the host as well as the socket. */
rlshm_result state_dir_default(const char *socket, char path[PATH_MAX]) {
    char home[PATH_MAX], host[HOST_NAME_MAX + 1] = "";
    const char *setting = getenv("XDG_STATE_HOME");
    TRY(path_expand(setting && (*setting == '/' || *setting == '~') ? setting : "~/.local/state", home));
    gethostname(host, sizeof host - 1);
    uint64_t key = path_checksum(socket, checksum(host, strlen(host), 0));
    host[strspn(host, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-")] = '\0';
    if (snprintf(path, PATH_MAX, "%s/rlshm-serve/%s-%016" PRIx64, home, host, key) >= PATH_MAX)
        return fail(RLSHM_E_SCHEMA, "the path %.100s... is too long", home);
    return RLSHM_OK;
}

/* Creates the missing directories of a path durably, one level at a time. */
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

/* Waits for a supervisor that is stopping, which shows by a lock file that is not empty. Any other supervisor
 * gets NOTICE_NS to begin stopping, since its starter may have been killed just now. */
static rlshm_result take_lock(int lock_fd) {
    for (int64_t since_ns = clock_ns(); flock(lock_fd, LOCK_EX | LOCK_NB) < 0; usleep(10000))
        if (lseek(lock_fd, 0, SEEK_END) <= 0 && clock_ns() - since_ns > NOTICE_NS)
            return fail(RLSHM_E_DENIED, "another supervisor is using it");
    return ftruncate(lock_fd, 0) < 0 ? fail_errno("cannot write to it") : RLSHM_OK;
}

void state_dir_announce_stop(void) {
    if (own.lock_fd >= 0 && ftruncate(own.lock_fd, 1) < 0)
        log_line("cannot mark %s/" LOCK_NAME ": %m", own.top.path);
}

static void state_dir_close(state_dir *held) {
    close_at(&held->lock_fd);
    directory_close(&held->spill);
    directory_close(&held->jobs);
    directory_close(&held->top);
}

static rlshm_result acquire(const char *path, state_dir *out) {
    directory *top = &out->top;
    TRY(make_path(path, top));
    /* The path must be absolute, since clients with other working directories use it. */
    if (!realpath(path, top->path))
        return fail_errno("cannot resolve it");
    bool has_lock = own.lock_fd >= 0 && file_is_in_place(top, LOCK_NAME, own.lock_fd);
    out->lock_fd = has_lock ? fcntl(own.lock_fd, F_DUPFD_CLOEXEC, 0)
                            : openat(top->fd, LOCK_NAME, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (out->lock_fd < 0)
        return fail_errno("cannot write to it");
    TRY(take_lock(out->lock_fd));
    unlinkat(top->fd, PROBE_NAME, 0);
    if (linkat(top->fd, LOCK_NAME, top->fd, PROBE_NAME, 0) < 0 && (errno == EPERM || errno == EOPNOTSUPP))
        return fail(RLSHM_E_SCHEMA, "its file system has no hard links, which checkpoints need");
    unlinkat(top->fd, PROBE_NAME, 0);
    TRY(directory_make(top, "jobs", &out->jobs));
    return directory_make(top, "spill", &out->spill);
}

rlshm_result state_dir_open(const char *path) {
    state_dir taken = STATE_DIR_NONE;
    rlshm_result result = acquire(path, &taken);
    own = taken;
    return result == RLSHM_OK ? RLSHM_OK : fail_within(result, "state directory %s", path);
}

rlshm_result state_dir_check(const char *path) {
    rlshm_result result = state_dir_open(path);
    state_dir_close(&own);
    return result;
}

static bool is_in_place(void) {
    return file_is_in_place(&own.jobs, "", own.jobs.fd) && file_is_in_place(&own.spill, "", own.spill.fd) &&
           file_is_in_place(&own.top, LOCK_NAME, own.lock_fd);
}

/* Opens the directory again. The descriptors keep their numbers, since other threads use them. */
static void reacquire(void) {
    static bool has_failed;
    AUTO(state_dir_close) state_dir fresh = STATE_DIR_NONE;
    replaced_ns = wall_clock_ns();
    if (acquire(own.top.path, &fresh) != RLSHM_OK) {
        if (!has_failed)
            log_line("the state directory %s is gone, and cannot be made again: %s", own.top.path,
                     rlshm_last_error());
        has_failed = true;
        return;
    }
    has_failed = false;
    dup3(fresh.top.fd, own.top.fd, O_CLOEXEC);
    dup3(fresh.jobs.fd, own.jobs.fd, O_CLOEXEC);
    dup3(fresh.spill.fd, own.spill.fd, O_CLOEXEC);
    dup3(fresh.lock_fd, own.lock_fd, O_CLOEXEC);
    log_line("the state directory %s was deleted or replaced: saving the jobs in memory again", own.top.path);
    replacement_is_unreported = true;
    disk_room_wake_loop();
}

void state_dir_refresh(void) {
    static pthread_mutex_t refreshing = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&refreshing);
    if (own.top.fd >= 0 && !is_in_place())
        reacquire();
    pthread_mutex_unlock(&refreshing);
}

bool state_dir_take_replacement(void) {
    return atomic_exchange(&replacement_is_unreported, false);
}

uint64_t state_dir_replaced_ns(void) {
    return replaced_ns;
}

rlshm_result supervisor_recreate_spill_directory(uint64_t resource_id, directory *spilled) {
    struct stat status;
    AUTO_DIRECTORY fresh = DIRECTORY_NONE;
    if (fstat(spilled->fd, &status) == 0 && status.st_nlink > 0)
        return RLSHM_OK;
    state_dir_refresh();
    TRY(directory_make(&own.spill, SPILL_NAME(resource_id), &fresh));
    dup3(fresh.fd, spilled->fd, O_CLOEXEC);
    return RLSHM_OK;
}

static rlshm_result sweep_spill(void *unused, const char *name) {
    uint64_t resource_id = strtoull(name, NULL, 16);
    (void)unused;
    if (strcmp(name, SPILL_NAME(resource_id)) == 0 && !resource_by_id(NULL, resource_id))
        directory_remove(&own.spill, name);
    return RLSHM_OK;
}

void state_dir_sweep_jobs(void) {
    if (own.top.fd >= 0)
        archive_sweep(&own.jobs);
}

void state_dir_sweep_spill(void) {
    if (own.top.fd >= 0)
        directory_each(&own.spill, sweep_spill, NULL);
}

static rlshm_result require_state_dir(void) {
    if (own.top.fd >= 0)
        return RLSHM_OK;
    return fail(
        RLSHM_E_SCHEMA,
        "the supervisor has no state directory: start it with --state-dir, or with state_dir= in Python");
}

const directory *state_dir_jobs(void) {
    return own.top.fd < 0 ? NULL : &own.jobs;
}

rlshm_result state_dir_archive(const char *job, bool create, archive *out) {
    TRY(require_state_dir());
    return archive_open(&own.jobs, job, create, out);
}

rlshm_result resource_job_directory(const server_resource *resource, directory *out) {
    AUTO_ARCHIVE stored = ARCHIVE_NONE;
    state_dir_refresh();
    const job_record *job = catalogue_job(resource->record->job_id);
    TRY(state_dir_archive(job->name, true, &stored));
    TRY(archive_write_run(&stored, job->run));
    *out = stored.directory;
    stored.directory.fd = -1;
    return RLSHM_OK;
}

void state_dir_drop_journals(const char *job, const char *name) {
    if (own.top.fd >= 0 && archive_drop_journals(&own.jobs, job, name) != RLSHM_OK)
        log_line("job \"%s\": %s", job, rlshm_last_error());
}

bool supervisor_recover_chunk(const chunk *wanted, const directory *into) {
    return own.top.fd >= 0 && chunk_recover(&own.jobs, wanted, into);
}

rlshm_result supervisor_spill_root(const directory **out) {
    *out = &own.spill;
    return require_state_dir();
}

bool spill_is_possible(void) {
    return own.top.fd >= 0;
}

const char *state_dir_for_files(void) {
    return own.top.fd < 0 ? "/var/tmp" : own.top.path;
}
