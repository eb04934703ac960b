#include "disk/archive.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/stat.h>

#include "base/error.h"
#include "base/random.h"
#include "disk/chunk_reader.h"
#include "disk/chunk_repair.h"

#define RUN_FILE "run"
#define NEWEST_PREFIX "newest-"
/* An empty file in an automatic checkpoint, which identifies it as such even if its manifest is damaged. */
#define AUTOMATIC_NAME "automatic"

#define MARKER_PREFIX "resume-"
#define ENTRY_BYTES 64

/* The name of a directory entry, or other short text, returned by value. */
typedef struct {
    char text[ENTRY_BYTES];
} entry;

/* A job's directory is named by a hash, so that no user's text becomes a path. */
static entry job_entry(const char *job) {
    entry out;
    snprintf(out.text, sizeof out.text, "%016" PRIx64 "%016" PRIx64, checksum(job, strlen(job), 0),
             checksum(job, strlen(job), 1));
    return out;
}

static entry item_entry(uint64_t number, bool is_marker, uint64_t target) {
    entry out;
    if (is_marker)
        snprintf(out.text, sizeof out.text, MARKER_PREFIX "%08" PRIu64 "-%08" PRIu64, number, target);
    else
        snprintf(out.text, sizeof out.text, CHECKPOINT_PREFIX "%08" PRIu64, number);
    return out;
}

static entry newest_entry(uint64_t number) {
    entry out;
    snprintf(out.text, sizeof out.text, NEWEST_PREFIX "%08" PRIu64, number);
    return out;
}

/* The contents of the run file: the id and its checksum. */
static entry run_text(uint64_t run) {
    entry out;
    snprintf(out.text, sizeof out.text, "%016" PRIx64 " %016" PRIx64, run, checksum(&run, sizeof run, 0));
    return out;
}

static entry partial_entry(void) {
    entry out;
    snprintf(out.text, sizeof out.text, PARTIAL_PREFIX "%016" PRIx64, random_entropy());
    return out;
}

rlshm_result archive_open_checkpoint(const archive *archive, uint64_t number, directory *out) {
    return directory_open(&archive->directory, item_entry(number, false, 0).text, out);
}

static rlshm_result append_item(archive *found, archive_item item) {
    archive_item *items = realloc(found->items, round_up(found->count + 1, 64) * sizeof *items);
    if (!items) {
        free(item.damage);
        return fail_memory();
    }
    found->items = items;
    items[found->count++] = item;
    return RLSHM_OK;
}

/* Appends a damaged checkpoint. The thread's current error message says what is wrong with it. */
static rlshm_result append_damaged(archive *found, uint64_t number, bool is_automatic) {
    archive_item item = {
        .number = number, .damage = strdup(rlshm_last_error()), .head.automatic = is_automatic};
    snprintf(item.head.name, sizeof item.head.name, "%s", item_entry(number, false, 0).text);
    return item.damage ? append_item(found, item) : fail_memory();
}

/* Accounts for one entry of the archive's directory. Entries that are not rlshm's are ignored. */
static rlshm_result add_item(void *context, const char *name) {
    archive *found = context;
    const char *first_dash = strchr(name, '-');
    found->journals += journal_is_listed(&found->directory, name, &(journal_name){0});
    if (!first_dash || strncmp(name, JOURNAL_PREFIX, strlen(JOURNAL_PREFIX)) == 0)
        return RLSHM_OK;
    archive_item item = {.number = strtoull(first_dash + 1, NULL, 10),
                         .is_marker = first_dash != strrchr(name, '-')};
    item.target = item.is_marker ? strtoull(strrchr(name, '-') + 1, NULL, 10) : 0;
    if (strcmp(name, newest_entry(item.number).text) == 0)
        found->newest = MAX(found->newest, item.number);
    entry proper = item_entry(item.number, item.is_marker, item.target);
    if (item.number == 0 || strcmp(name, proper.text) != 0) {
        bool is_numbered = item.number && strncmp(name, CHECKPOINT_PREFIX, strlen(CHECKPOINT_PREFIX)) == 0 &&
                           !first_dash[1 + strspn(first_dash + 1, "0123456789")];
        return is_numbered
                   ? fail(RLSHM_E_CORRUPT, "%s/%s must be named %s", found->directory.path, name, proper.text)
                   : RLSHM_OK;
    }
    AUTO_DIRECTORY inside = DIRECTORY_NONE;
    rlshm_result result = item.is_marker ? RLSHM_OK : archive_open_checkpoint(found, item.number, &inside);
    if (result == RLSHM_OK && !item.is_marker)
        result = manifest_read_head(&inside, &item.head);
    if (result == RLSHM_E_NO_SPACE)
        return result;
    if (result != RLSHM_OK && faccessat(found->directory.fd, name, F_OK, AT_SYMLINK_NOFOLLOW) < 0)
        return RLSHM_OK; /* deleted meanwhile */
    return result == RLSHM_OK
               ? append_item(found, item)
               : append_damaged(found, item.number, faccessat(inside.fd, AUTOMATIC_NAME, F_OK, 0) == 0);
}

static int compare_items(const void *a, const void *b) {
    return COMPARE(((const archive_item *)a)->number, ((const archive_item *)b)->number);
}

static rlshm_result read_text_file(const directory *job, const char *file, char **out) {
    return file_read(job, file, RLSHM_MAX_NAME, out, &(size_t){0});
}

static bool is_name_of(const directory *job, const char *name) {
    return strcmp(job_entry(name).text, basename(job->path)) == 0;
}

rlshm_result archive_find_name(const directory *job, char name[NAME_FIELD]) {
    AUTO_FREE char *text = NULL;
    AUTO_ARCHIVE listed = {.directory = *job};
    const char *found =
        read_text_file(job, NAME_FILE, &text) == RLSHM_OK && is_name_of(job, text) ? text : NULL;
    if (!found && archive_list(&listed) == RLSHM_OK)
        for (const archive_item *item = listed.items; item < listed.items + listed.count; item++)
            found = is_name_of(job, item->head.job) ? item->head.job : found;
    listed.directory.fd = -1;
    if (!found)
        return fail_damaged(job, NAME_FILE, "it is not the name of this directory's job");
    snprintf(name, NAME_FIELD, "%s", found);
    return RLSHM_OK;
}

rlshm_result archive_job_name(const directory *jobs, const char *entry, char name[NAME_FIELD]) {
    AUTO_DIRECTORY inside = DIRECTORY_NONE;
    TRY(directory_open(jobs, entry, &inside));
    return archive_find_name(&inside, name);
}

/* Makes the file hold `text`. The mutex is needed because a job's first checkpoint and its first journal may
 * create the archive at the same time. */
static rlshm_result write_text_file(const directory *inside, const char *file, const char *text) {
    static pthread_mutex_t writing = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&writing);
    AUTO_FREE char *written = NULL;
    rlshm_result result = read_text_file(inside, file, &written);
    if (result != RLSHM_OK || strcmp(written, text) != 0) {
        directory_remove(inside, file);
        result = file_write(inside, file, text, strlen(text));
    }
    pthread_mutex_unlock(&writing);
    return result;
}

uint64_t archive_read_run(const archive *archive) {
    AUTO_FREE char *text = NULL;
    uint64_t run =
        read_text_file(&archive->directory, RUN_FILE, &text) == RLSHM_OK ? strtoull(text, NULL, 16) : 0;
    return run && strcmp(text, run_text(run).text) == 0 ? run : 0;
}

rlshm_result archive_write_run(const archive *archive, uint64_t run) {
    return write_text_file(&archive->directory, RUN_FILE, run_text(run).text);
}

static bool has_entry(const archive *archive, entry name) {
    return faccessat(archive->directory.fd, name.text, F_OK, AT_SYMLINK_NOFOLLOW) == 0;
}

rlshm_result archive_list(archive *archive) {
    TRY(directory_each(&archive->directory, add_item, archive));
    if (archive->count > 1)
        qsort(archive->items, archive->count, sizeof *archive->items, compare_items);
    /* The newest-<n> file is created after its checkpoint and deleted before it. Testing for the checkpoint
     * first therefore raises no false alarm while one is being committed or deleted. */
    entry newest = item_entry(archive->newest, false, 0);
    if (archive->newest < archive_next_number(archive) || has_entry(archive, newest) ||
        !has_entry(archive, newest_entry(archive->newest)))
        return RLSHM_OK;
    (void)fail(RLSHM_E_CORRUPT, "%s/%s is missing", archive->directory.path, newest.text);
    return append_damaged(archive, archive->newest, true);
}

rlshm_result archive_open(const directory *jobs, const char *job, bool create, archive *out) {
    entry own = job_entry(job);
    *out = ARCHIVE_NONE;
    rlshm_result result = (create ? directory_make : directory_open)(jobs, own.text, &out->directory);
    if (result != RLSHM_OK)
        return result == RLSHM_E_NOT_FOUND && !create ? RLSHM_OK : result;
    if (create)
        TRY(write_text_file(&out->directory, NAME_FILE, job));
    return archive_list(out);
}

void archive_close(archive *archive) {
    directory_close(&archive->directory);
    while (archive->count > 0)
        free(archive->items[--archive->count].damage);
    free(TAKE(archive->items));
}

const archive_item *archive_at(const archive *archive, uint64_t number) {
    for (size_t i = 0; i < archive->count; i++)
        if (archive->items[i].number == number && !archive->items[i].is_marker)
            return &archive->items[i];
    return NULL;
}

rlshm_result archive_find(const archive *archive, const char *name, const archive_item **out) {
    const char *damage = NULL;
    for (size_t i = archive->count; i-- > 0;) {
        *out = &archive->items[i];
        if (!(*out)->is_marker && strcmp((*out)->head.name, name) == 0)
            return RLSHM_OK;
        damage = damage ? damage : (*out)->damage;
    }
    if (damage)
        return fail(RLSHM_E_CORRUPT, "no readable checkpoint is named \"%s\", and %s", name, damage);
    return fail(RLSHM_E_NOT_FOUND, "there is no checkpoint \"%s\"", name);
}

const archive_item *archive_resume_point(const archive *archive) {
    for (size_t i = archive->count; i-- > 0;) {
        const archive_item *item = &archive->items[i];
        if (!item->is_marker)
            return item;
        /* A marker whose checkpoint has since been deleted is ignored. */
        if (item->target == 0 || archive_at(archive, item->target))
            return archive_at(archive, item->target);
    }
    return NULL;
}

uint64_t archive_next_number(const archive *archive) {
    return archive->count ? archive->items[archive->count - 1].number + 1 : 1;
}

static rlshm_result sweep_partial(void *parent, const char *name) {
    if (strncmp(name, PARTIAL_PREFIX, strlen(PARTIAL_PREFIX)) == 0 && directory_sync(parent) == RLSHM_OK)
        directory_remove(parent, name);
    return RLSHM_OK;
}

rlshm_result archive_begin(const archive *archive, directory *partial) {
    entry name = partial_entry();
    TRY(directory_each(&archive->directory, sweep_partial, (void *)&archive->directory));
    if (WITH_ROOM(mkdirat(archive->directory.fd, name.text, 0700)) < 0)
        return fail_errno("cannot create %s/%s", archive->directory.path, name.text);
    return directory_open(&archive->directory, name.text, partial);
}

rlshm_result archive_commit(const archive *archive, const directory *partial, manifest *manifest) {
    const char *from = basename(partial->path);
    entry to = item_entry(archive_next_number(archive), false, 0);
    TRY(manifest_write(partial, manifest));
    if (manifest->head.automatic)
        TRY(file_write(partial, AUTOMATIC_NAME, "", 0));
    TRY(directory_sync(partial));
    fault_point("checkpoint.written");
    TRY(file_rename(&archive->directory, from, to.text));
    rlshm_result result = directory_sync(&archive->directory);
    if (result != RLSHM_OK)
        renameat(archive->directory.fd, to.text, archive->directory.fd, from);
    fault_point("checkpoint.committed");
    /* A missing newest-<n> file can only hide later damage, so a failure here does not fail the commit. */
    entry newest = newest_entry(archive_next_number(archive));
    if (result == RLSHM_OK && renameat(archive->directory.fd, newest_entry(archive->newest).text,
                                       archive->directory.fd, newest.text) < 0)
        file_write(&archive->directory, newest.text, "", 0);
    return result;
}

void archive_abandon(const archive *archive, const directory *partial) {
    /* If a failed commit undid its rename, that must be durable before the files are deleted. */
    if (partial->fd >= 0 && fsync(archive->directory.fd) == 0)
        directory_remove(&archive->directory, basename(partial->path));
}

/* Deletes a directory. It is durably renamed first, so that no power cut leaves half a checkpoint under its
 * proper name. */
static rlshm_result discard(const directory *parent, const char *name) {
    entry partial_name = partial_entry();
    TRY(file_rename(parent, name, partial_name.text));
    TRY(directory_sync(parent));
    directory_remove(parent, partial_name.text);
    return RLSHM_OK;
}

rlshm_result archive_delete(const archive *archive, uint64_t number) {
    entry name = item_entry(number, false, 0);
    if (unlinkat(archive->directory.fd, newest_entry(number).text, 0) == 0)
        TRY(directory_sync(&archive->directory));
    return has_entry(archive, name) ? discard(&archive->directory, name.text) : RLSHM_OK;
}

void archive_replace_chunk(const archive *archive, const directory *from, uint64_t id) {
    for (const archive_item *item = archive->items; item < archive->items + archive->count; item++) {
        AUTO_DIRECTORY inside = DIRECTORY_NONE;
        if (!item->is_marker && archive_open_checkpoint(archive, item->number, &inside) == RLSHM_OK &&
            faccessat(inside.fd, CHUNK_NAME(id), F_OK, 0) == 0 &&
            chunk_replace(from, &inside, id) == RLSHM_OK)
            directory_sync(&inside);
    }
}

rlshm_result archive_check(const archive *archive, uint64_t number, const directory *except) {
    AUTO_DIRECTORY inside = DIRECTORY_NONE;
    AUTO(manifest_deinit) manifest listed = {0};
    TRY(archive_open_checkpoint(archive, number, &inside));
    TRY(manifest_read(&inside, &listed));
    for (manifest_entry *entry = listed.entries; entry < listed.entries + listed.head.entry_count; entry++) {
        size_t unread = 0; /* the chunks to read are moved to the front */
        for (size_t i = 0; i < entry->head.chunk_count; i++) {
            TRY(chunk_check_file(&inside, &entry->chunks[i]));
            if (!except || faccessat(except->fd, CHUNK_NAME(entry->chunks[i].id), F_OK, 0) < 0)
                entry->chunks[unread++] = entry->chunks[i];
        }
        TRY(chunks_check(&inside, entry->chunks, unread));
    }
    return RLSHM_OK;
}

static rlshm_result check_journal(void *job, const char *entry) {
    AUTO(journal_reader_close) journal_reader reader = JOURNAL_READER_NONE;
    journal_name file;
    return journal_is_listed(job, entry, &file) ? journal_reader_open(job, file.text, &reader) : RLSHM_OK;
}

rlshm_result archive_check_journals(const archive *archive) {
    return archive->journals ? directory_each(&archive->directory, check_journal, (void *)&archive->directory)
                             : RLSHM_OK;
}

rlshm_result archive_mark_resume_point(const archive *archive, uint64_t target) {
    AUTO_DIRECTORY marker = DIRECTORY_NONE;
    return directory_make(&archive->directory, item_entry(archive_next_number(archive), true, target).text,
                          &marker);
}

typedef struct {
    directory inside;
    const char *only;
    bool any;
} journal_deletion;

static rlshm_result drop_journal(void *context, const char *name) {
    journal_deletion *deletion = context;
    journal_name file;
    if (!journal_is_listed(&deletion->inside, name, &file) ||
        (deletion->only && strcmp(file.text, deletion->only) != 0))
        return RLSHM_OK;
    deletion->any = true;
    return journal_delete(&deletion->inside, file.text);
}

rlshm_result archive_drop_journals(const directory *jobs, const char *job, const char *name) {
    journal_name only = journal_name_of(name ? name : "");
    journal_deletion found = {.only = name ? only.text : NULL};
    rlshm_result result = directory_open(jobs, job_entry(job).text, &found.inside);
    if (result != RLSHM_OK)
        return result == RLSHM_E_NOT_FOUND ? RLSHM_OK : result;
    result = directory_each(&found.inside, drop_journal, &found);
    if (result == RLSHM_OK && found.any)
        result = directory_sync(&found.inside);
    directory_close(&found.inside);
    return result;
}

rlshm_result archive_destroy(const directory *jobs, const char *job) {
    AUTO_ARCHIVE found = ARCHIVE_NONE;
    TRY(archive_open(jobs, job, false, &found));
    size_t named = 0;
    for (size_t i = 0; i < found.count; i++)
        named += !found.items[i].is_marker && !found.items[i].head.automatic;
    if (named == 0)
        return found.directory.fd < 0 ? RLSHM_OK : discard(jobs, job_entry(job).text);
    TRY(archive_mark_resume_point(&found, 0));
    TRY(archive_drop_journals(jobs, job, NULL));
    for (const archive_item *item = found.items; item < found.items + found.count; item++)
        if (item->is_marker)
            TRY(discard(&found.directory, item_entry(item->number, true, item->target).text));
        else if (item->head.automatic)
            TRY(archive_delete(&found, item->number));
    return RLSHM_OK;
}

typedef struct {
    const directory *directory;
    double bytes;
} size_total;

static rlshm_result add_file_size(void *context, const char *name) {
    size_total *total = context;
    struct stat status;
    if (fstatat(total->directory->fd, name, &status, AT_SYMLINK_NOFOLLOW) == 0)
        total->bytes += (double)status.st_size / (double)MAX(status.st_nlink, 1);
    return RLSHM_OK;
}

static rlshm_result add_journal_size(void *context, const char *name) {
    return journal_is_named(name) ? add_file_size(context, name) : RLSHM_OK;
}

uint64_t archive_disk_bytes(const archive *archive) {
    size_total journals = {&archive->directory, 0};
    if (archive->journals)
        directory_each(&archive->directory, add_journal_size, &journals);
    double bytes = journals.bytes;
    for (const archive_item *item = archive->items; item < archive->items + archive->count; item++) {
        AUTO_DIRECTORY inside = DIRECTORY_NONE;
        size_total total = {&inside, 0};
        if (!item->is_marker && archive_open_checkpoint(archive, item->number, &inside) == RLSHM_OK)
            directory_each(&inside, add_file_size, &total);
        bytes += total.bytes;
    }
    return (uint64_t)(bytes + 0.5);
}

static rlshm_result sweep_unfinished(void *parent, const char *name) {
    if (strncmp(name, JOURNAL_PREFIX, strlen(JOURNAL_PREFIX)) == 0 && !journal_is_named(name))
        directory_remove(parent, name);
    return sweep_partial(parent, name);
}

static rlshm_result sweep_job(void *jobs, const char *name) {
    AUTO_DIRECTORY inside = DIRECTORY_NONE;
    sweep_partial(jobs, name);
    if (directory_open(jobs, name, &inside) == RLSHM_OK)
        directory_each(&inside, sweep_unfinished, &inside);
    return RLSHM_OK;
}

void archive_sweep(const directory *jobs) {
    directory_each(jobs, sweep_job, (void *)jobs);
}
