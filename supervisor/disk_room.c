/* Making room on the state directory's disk. When the disk is full, the oldest automatic checkpoint is
 * deleted, unless a job would resume from it.
 *
 * The checkpoint that a job would resume from may be all that keeps a resource's old spill files. So a thread
 * that needs room can also ask for a round: each job takes a new checkpoint, which shares the live files, and
 * the old checkpoint can then be deleted.
 */
#include <fcntl.h>
#include <search.h>
#include <sys/eventfd.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "supervisor/state.h"
#include "supervisor/state_dir.h"

static pthread_mutex_t deleting = PTHREAD_MUTEX_INITIALIZER; /* also protects `pins` */
static disk_pin *pins;

static pthread_mutex_t rounds = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t round_ended = PTHREAD_COND_INITIALIZER;
static uint64_t rounds_wanted, rounds_begun, rounds_ended;

void disk_room_pin(disk_pin *pin, const char *job) {
    pthread_mutex_lock(&deleting);
    *pin = (disk_pin){job, pins};
    pins = pin;
    pthread_mutex_unlock(&deleting);
}

void disk_room_unpin(disk_pin *pin) {
    pthread_mutex_lock(&deleting);
    for (disk_pin **link = &pins; *link; link = &(*link)->next)
        if (*link == pin) {
            *link = pin->next;
            break;
        }
    pthread_mutex_unlock(&deleting);
}

typedef struct checkpoint_visitor {
    void (*visit)(struct checkpoint_visitor *visitor, const char *job, const archive *stored,
                  const archive_item *item);
} checkpoint_visitor;

static rlshm_result visit_job(void *context, const char *entry) {
    checkpoint_visitor *visitor = context;
    char job[NAME_FIELD];
    AUTO_ARCHIVE stored = ARCHIVE_NONE;
    if (archive_job_name(state_dir_jobs(), entry, job) != RLSHM_OK ||
        state_dir_archive(job, false, &stored) != RLSHM_OK)
        return RLSHM_OK;
    for (const archive_item *item = stored.items; item < stored.items + stored.count; item++)
        if (!item->is_marker)
            visitor->visit(visitor, job, &stored, item);
    return RLSHM_OK;
}

static void each_checkpoint(checkpoint_visitor *visitor) {
    directory_each(state_dir_jobs(), visit_job, visitor);
}

static bool is_superseded(const archive *stored, const archive_item *item) {
    const archive_item *latest = archive_resume_point(stored);
    return item->head.automatic && latest && latest != item;
}

/* The search for the oldest superseded checkpoint that is no older than `from_ns`. */
typedef struct {
    checkpoint_visitor visitor;
    uint64_t from_ns, time_ns, number;
    char job[NAME_FIELD];
} oldest_search;

static void keep_if_older(checkpoint_visitor *visitor, const char *job, const archive *stored,
                          const archive_item *item) {
    oldest_search *oldest = (oldest_search *)visitor;
    for (const disk_pin *pin = pins; pin; pin = pin->next)
        if (strcmp(pin->job, job) == 0)
            return;
    if (!is_superseded(stored, item) || item->head.time_ns < oldest->from_ns ||
        item->head.time_ns >= oldest->time_ns)
        return;
    oldest->time_ns = item->head.time_ns;
    oldest->number = item->number;
    snprintf(oldest->job, sizeof oldest->job, "%s", job);
}

/* The checkpoint may be the last undamaged one, so the files that only its successor has are checked
 * first. */
static rlshm_result delete_if_spare(const oldest_search *found) {
    AUTO_ARCHIVE stored = ARCHIVE_NONE;
    AUTO_DIRECTORY inside = DIRECTORY_NONE;
    TRY(state_dir_archive(found->job, false, &stored));
    const archive_item *item = archive_at(&stored, found->number);
    if (!item || !is_superseded(&stored, item))
        return RLSHM_E_NOT_FOUND;
    TRY(archive_open_checkpoint(&stored, found->number, &inside));
    TRY(archive_check(&stored, archive_resume_point(&stored)->number, &inside));
    return archive_delete(&stored, found->number);
}

static bool delete_oldest(void) {
    oldest_search oldest = {.visitor = {keep_if_older}};
    bool is_deleted = false;
    pthread_mutex_lock(&deleting);
    for (; !is_deleted; oldest.from_ns = oldest.time_ns + 1) {
        oldest.time_ns = UINT64_MAX;
        each_checkpoint(&oldest.visitor);
        if (oldest.time_ns == UINT64_MAX)
            break;
        is_deleted = delete_if_spare(&oldest) == RLSHM_OK;
    }
    pthread_mutex_unlock(&deleting);
    return is_deleted;
}

uint64_t supervisor_disk_free(void) {
    struct statfs disk = {0};
    fstatfs(state_dir_jobs()->fd, &disk);
    return disk.f_bavail * (uint64_t)disk.f_bsize;
}

/* True if any checkpoint was deleted. */
static bool delete_until_free(uint64_t wanted_bytes) {
    bool any = false;
    while (supervisor_disk_free() < wanted_bytes && delete_oldest())
        any = true;
    return any;
}

bool supervisor_make_disk_room(uint64_t wanted_bytes) {
    bool any = delete_until_free(wanted_bytes);
    if (supervisor_disk_free() >= wanted_bytes)
        return any;
    uint64_t free_before = supervisor_disk_free();
    pthread_mutex_lock(&rounds);
    uint64_t own = rounds_begun + 1;
    rounds_wanted = own;
    disk_room_wake_loop();
    while (rounds_ended < own)
        pthread_cond_wait(&round_ended, &rounds);
    pthread_mutex_unlock(&rounds);
    return delete_until_free(wanted_bytes) || any || supervisor_disk_free() > free_before;
}

bool disk_room_begin_round(void) {
    pthread_mutex_lock(&rounds);
    bool begins = rounds_begun == rounds_ended && rounds_wanted > rounds_begun;
    rounds_begun += begins;
    pthread_mutex_unlock(&rounds);
    return begins;
}

void disk_room_end_round(void) {
    pthread_mutex_lock(&rounds);
    rounds_ended = rounds_begun;
    if (rounds_wanted > rounds_begun)
        disk_room_wake_loop();
    pthread_cond_broadcast(&round_ended);
    pthread_mutex_unlock(&rounds);
}

/* The state of supervisor_disk_room()'s walk over the files of all checkpoints. */
typedef struct {
    checkpoint_visitor visitor;
    const directory *checkpoint, *spill_root;
    const char *file;
    bool is_named;
    int64_t bytes;
    void *counted; /* a search tree of inode numbers */
} room_count;

static int compare_inodes(const void *a, const void *b) {
    return COMPARE((uintptr_t)a, (uintptr_t)b);
}

static bool is_new_inode(room_count *count, ino_t inode) {
    void *key = (void *)(uintptr_t)inode; /* NOLINT(performance-no-int-to-ptr): never followed */
    return !tfind(key, &count->counted, compare_inodes) && tsearch(key, &count->counted, compare_inodes);
}

static rlshm_result stop_if_spilled(void *context, const char *resource) {
    const room_count *count = context;
    char path[2 * NAME_MAX + 2];
    snprintf(path, sizeof path, "%s/%s", resource, count->file);
    return faccessat(count->spill_root->fd, path, F_OK, 0) == 0 ? RESULT_AGAIN : RLSHM_OK;
}

static rlshm_result count_file(void *context, const char *file) {
    room_count *count = context;
    struct stat status;
    count->file = file;
    if (fstatat(count->checkpoint->fd, file, &status, 0) < 0)
        return RLSHM_OK;
    if (!count->is_named && status.st_nlink == 1)
        count->bytes += status.st_size;
    if (count->is_named && status.st_nlink > 1 &&
        directory_each(count->spill_root, stop_if_spilled, count) == RESULT_AGAIN &&
        is_new_inode(count, status.st_ino))
        count->bytes -= status.st_size;
    return RLSHM_OK;
}

static void count_checkpoint(checkpoint_visitor *visitor, const char *job, const archive *stored,
                             const archive_item *item) {
    room_count *count = (room_count *)visitor;
    AUTO_DIRECTORY inside = DIRECTORY_NONE;
    (void)job;
    count->checkpoint = &inside;
    count->is_named = !item->head.automatic;
    if ((count->is_named || is_superseded(stored, item)) &&
        archive_open_checkpoint(stored, item->number, &inside) == RLSHM_OK)
        directory_each(&inside, count_file, count);
    count->checkpoint = NULL;
}

static void free_nothing(void *inode) {
    (void)inode;
}

uint64_t supervisor_disk_room(void) {
    room_count count = {.visitor = {count_checkpoint}, .bytes = (int64_t)supervisor_disk_free()};
    supervisor_spill_root(&count.spill_root);
    each_checkpoint(&count.visitor);
    tdestroy(count.counted, free_nothing);
    return (uint64_t)MAX(count.bytes, 0);
}

static void drain_wakeups(watch *wake) {
    eventfd_read(wake->fd, &(eventfd_t){0});
    jobs_changed();
}

static watch wake = {.fd = -1, .ready = drain_wakeups};

void disk_room_wake_loop(void) {
    eventfd_write(wake.fd, 1);
}

rlshm_result disk_room_init(void) {
    disk_full_hook = delete_oldest;
    wake.fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    return loop_watch(&wake);
}
