#include "disk/verify.h"

#include <fcntl.h>
#include <search.h>
#include <sys/stat.h>

#include "base/error.h"
#include "base/text.h"
#include "base/wait.h"
#include "disk/archive.h"
#include "disk/chunk_reader.h"

/* How many levels lie between a state directory and a checkpoint. */
#define MAX_DEPTH 3
/* Progress is reported after about this much. */
#define STEP_BYTES (512 * MIB)

rlshm_result (*verify_entry_hook)(const manifest_entry *entry);

/* Identifies a chunk's file, so that one that several checkpoints share is read only once. */
typedef struct {
    uint64_t device, inode;
    chunk chunk;
} known_file;

typedef struct {
    const rlshm_verify_hooks *hooks;
    void *whole; /* a tsearch() tree of the `known_file`s that were found whole */
    size_t found, damaged;
    char first_damage[ERROR_BYTES];
} verification;

typedef struct {
    verification *all;
    const directory *directory;
    int depth;
} search_position;

static int compare_files(const void *a, const void *b) {
    return memcmp(a, b, sizeof(known_file));
}

static known_file identify(const directory *checkpoint, const chunk *chunk) {
    struct stat status = {0};
    fstatat(checkpoint->fd, CHUNK_NAME(chunk->id), &status, 0);
    return (known_file){status.st_dev, status.st_ino, *chunk};
}

static rlshm_result read_step(verification *all, const directory *checkpoint, const chunk *chunks,
                              size_t count) {
    TRY(chunks_check(checkpoint, chunks, count));
    for (size_t i = 0; i < count; i++) {
        known_file *file = malloc(sizeof *file);
        if (file)
            *file = identify(checkpoint, &chunks[i]);
        known_file **kept = file ? tsearch(file, &all->whole, compare_files) : NULL;
        if (!kept || *kept != file)
            free(file);
    }
    return RLSHM_OK;
}

static rlshm_result read_entries(verification *all, const directory *checkpoint, manifest *manifest) {
    uint64_t done = 0;
    for (manifest_entry *entry = manifest->entries; entry < manifest->entries + manifest->head.entry_count;
         entry++) {
        if (verify_entry_hook && verify_entry_hook(entry) != RLSHM_OK)
            return fail_within(RLSHM_E_CORRUPT, "\"%s\" in %s/" MANIFEST_NAME, entry->head.name,
                               checkpoint->path);
        uint64_t unread = 0, step_bytes = 0; /* the chunks to read are moved to the front */
        for (size_t i = 0; i < entry->head.chunk_count; i++) {
            known_file file = identify(checkpoint, &entry->chunks[i]);
            done += chunk_file_bytes(&file.chunk);
            if (!tfind(&file, &all->whole, compare_files)) {
                entry->chunks[unread++] = file.chunk;
                step_bytes += chunk_file_bytes(&file.chunk);
            }
            if (step_bytes < STEP_BYTES && i + 1 < entry->head.chunk_count)
                continue;
            TRY(read_step(all, checkpoint, entry->chunks, unread));
            unread = step_bytes = 0;
            if (all->hooks->progress)
                all->hooks->progress(all->hooks->context, done, manifest->head.data_bytes);
        }
    }
    return RLSHM_OK;
}

static void report_verdict(verification *all, rlshm_result result, rlshm_verdict verdict) {
    all->found++;
    if (result != RLSHM_OK && all->damaged++ == 0)
        snprintf(all->first_damage, sizeof all->first_damage, "%s", rlshm_last_error());
    char path[PATH_MAX], job[4 * NAME_FIELD], name[4 * NAME_FIELD];
    rlshm_escape(verdict.path, path, sizeof path);
    rlshm_escape(verdict.job, job, sizeof job);
    rlshm_escape(verdict.name, name, sizeof name);
    verdict.path = path;
    verdict.job = job;
    verdict.name = name;
    verdict.damage = result == RLSHM_OK ? NULL : rlshm_last_error();
    if (all->hooks->checked)
        all->hooks->checked(all->hooks->context, &verdict);
}

static void verify_checkpoint(verification *all, const directory *checkpoint) {
    AUTO(manifest_deinit) manifest manifest = {0};
    rlshm_verdict verdict = {.path = checkpoint->path, .job = "", .name = ""};
    rlshm_result result = manifest_read(checkpoint, &manifest);
    if (result == RLSHM_OK) {
        verdict.job = manifest.head.job;
        verdict.name = manifest.head.name;
        verdict.bytes = manifest.head.data_bytes;
        result = read_entries(all, checkpoint, &manifest);
    }
    report_verdict(all, result, verdict);
}

static void verify_journal(verification *all, const directory *job, const char *file) {
    AUTO(journal_reader_close) journal_reader reader = JOURNAL_READER_NONE;
    char path[2 * PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", job->path, file);
    char job_name[NAME_FIELD] = "";
    archive_find_name(job, job_name);
    rlshm_result result = journal_reader_open(job, file, &reader);
    rlshm_verdict verdict = {
        .path = path, .job = job_name, .name = reader.start.name, .bytes = reader.end, .is_journal = true};
    report_verdict(all, result, verdict);
}

static bool is_in_jobs(const directory *directory) {
    const char *own = basename(directory->path),
               *parent = own - MIN(strlen("jobs/"), (size_t)(own - directory->path));
    return strncmp(parent, "jobs/", strlen("jobs/")) == 0 && (parent == directory->path || parent[-1] == '/');
}

/* Reports what would stop a job from loading even if each checkpoint is whole: its directory or an entry is
 * misnamed, or its newest checkpoint is missing. A copy outside a state directory may have any name. */
static void verify_job_directory(verification *all, const directory *job) {
    AUTO_ARCHIVE listed = {.directory = *job};
    rlshm_result result = archive_list(&listed);
    const archive_item *newest = result == RLSHM_OK ? archive_resume_point(&listed) : NULL;
    if (newest && newest->damage && faccessat(job->fd, newest->head.name, F_OK, AT_SYMLINK_NOFOLLOW) < 0)
        result = fail(RLSHM_E_CORRUPT, "%s", newest->damage);
    listed.directory.fd = -1;
    if (result == RLSHM_OK && archive_resumes(&listed) && is_in_jobs(job))
        result = archive_find_name(job, (char[NAME_FIELD]){0});
    if (result != RLSHM_OK)
        report_verdict(all, result, (rlshm_verdict){.path = job->path, .job = "", .name = ""});
}

static rlshm_result search(verification *all, const directory *directory, int depth);

static rlshm_result search_entry(void *context, const char *name) {
    const search_position *from = context;
    struct stat status;
    bool skipped =
        strncmp(name, PARTIAL_PREFIX, strlen(PARTIAL_PREFIX)) == 0 || strcmp(name, "lost+found") == 0;
    journal_name journal;
    if (journal_is_listed(from->directory, name, &journal))
        verify_journal(from->all, from->directory, journal.text);
    bool is_directory = fstatat(from->directory->fd, name, &status, 0) == 0 && S_ISDIR(status.st_mode);
    bool is_checkpoint =
        strncmp(name, CHECKPOINT_PREFIX, strlen(CHECKPOINT_PREFIX)) == 0 && !strchr(name, '.');
    if (skipped || (!is_directory && !is_checkpoint))
        return RLSHM_OK;
    AUTO_DIRECTORY inside = DIRECTORY_NONE;
    rlshm_result result = directory_open(from->directory, name, &inside);
    if (result != RLSHM_OK && is_checkpoint) {
        report_verdict(from->all, result, (rlshm_verdict){.path = inside.path, .job = "", .name = ""});
        return RLSHM_OK;
    }
    TRY(result);
    return search(from->all, &inside, from->depth + 1);
}

static rlshm_result search(verification *all, const directory *directory, int depth) {
    if (is_in_jobs(directory) || faccessat(directory->fd, NAME_FILE, F_OK, 0) == 0)
        verify_job_directory(all, directory);
    if (strncmp(basename(directory->path), CHECKPOINT_PREFIX, strlen(CHECKPOINT_PREFIX)) == 0 ||
        faccessat(directory->fd, MANIFEST_NAME, F_OK, 0) == 0)
        verify_checkpoint(all, directory);
    else if (depth < MAX_DEPTH)
        return directory_each(directory, search_entry, &(search_position){all, directory, depth});
    return RLSHM_OK;
}

rlshm_result rlshm_verify(const char *path, const rlshm_verify_hooks *hooks) {
    verification all = {.hooks = hooks ? hooks : &(const rlshm_verify_hooks){0}};
    AUTO_DIRECTORY top = DIRECTORY_NONE;
    TRY(directory_open(NULL, path, &top));
    for (size_t end = strlen(top.path); end > 1 && top.path[end - 1] == '/';)
        top.path[--end] = '\0';
    will_block();
    rlshm_result result = search(&all, &top, 0);
    tdestroy(all.whole, free);
    TRY(result);
    if (all.damaged)
        return fail(RLSHM_E_CORRUPT,
                    "%zu of %zu checkpoints and journals are damaged. Attaching a job mends what has a whole "
                    "copy, and `rlshm restore JOB --salvage` keeps the rest: %s",
                    all.damaged, all.found, all.first_damage);
    return all.found ? RLSHM_OK : fail(RLSHM_E_NOT_FOUND, "there is no checkpoint in %s", path);
}
