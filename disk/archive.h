/* An archive is one job's directory of checkpoints and journals.
 *
 * disk/ holds the stored format, which docs/format.md specifies. Bulk data is kept in chunks (chunk.h), which
 * are files of checksummed records, read and written through io_uring (engine.h). A checkpoint is a directory
 * with a manifest (manifest.h) and the chunks that it lists. A journal (journal.h) makes single changes
 * durable. This layer stores specs and payloads without interpreting them. An archive contains:
 *
 *     name                  the job's name
 *     run                   a random id that tells the job from an earlier job of the same name
 *     newest-<n>            empty. Checkpoint <n> was made, so it is missing if no item has <n> or more
 *     checkpoint-<n>/       a manifest and its chunks. Checkpoints share chunks as hard links
 *     resume-<n>-<m>/       a marker: at <n> the job was restored to checkpoint <m>, or destroyed if <m> is 0
 *     journal-<key>         a durable queue. With a further suffix, an unfinished replacement of it
 *     length-<key>          a lower bound on that journal's length
 *     partial-<random>/     a checkpoint being written or deleted
 *
 * The numbers <n> count up. A checkpoint appears and disappears by one rename, and the file system frees a
 * chunk when its last link goes, so there is no garbage to trace.
 */
#pragma once

#include "disk/journal.h"
#include "disk/manifest.h"

#define CHECKPOINT_PREFIX "checkpoint-"
#define PARTIAL_PREFIX "partial-"
#define NAME_FILE "name"

/* One numbered item of an archive: a checkpoint, or a resume marker. */
typedef struct {
    uint64_t number;
    bool is_marker;
    uint64_t target;    /* a marker's <m> */
    char *damage;       /* why the manifest's head cannot be read, or NULL */
    manifest_head head; /* if damaged, only `automatic` is set, and `name` is the directory's */
} archive_item;

/* What the directory held when it was opened. The items are oldest first. */
typedef struct {
    directory directory;
    archive_item *items;
    size_t count, journals;
    uint64_t newest; /* the highest <n> of a newest-<n> file, or 0 */
} archive;

#define ARCHIVE_NONE ((archive){.directory.fd = -1})
#define AUTO_ARCHIVE AUTO(archive_close) archive

/* Opens and lists a job's archive. `jobs` is the directory that holds all archives. If the job has no
 * directory there, `create` makes one; otherwise the archive is empty and its descriptor is -1. */
rlshm_result archive_open(const directory *jobs, const char *job, bool create, archive *out);
/* Fills in an archive of which only `directory` is set. */
rlshm_result archive_list(archive *archive);
void archive_close(archive *archive);
/* Finds the name of the job that a directory belongs to. If the name file is damaged, the name is taken from
 * a checkpoint. */
rlshm_result archive_find_name(const directory *job, char name[NAME_FIELD]);
/* Like archive_find_name(), for the directory named `entry` in `jobs`. */
rlshm_result archive_job_name(const directory *jobs, const char *entry, char name[NAME_FIELD]);
/* Returns the id in the run file, or 0 if that file is missing or damaged. */
uint64_t archive_read_run(const archive *archive);
rlshm_result archive_write_run(const archive *archive, uint64_t run);

/* Returns the checkpoint with that number, or NULL. */
const archive_item *archive_at(const archive *archive, uint64_t number);
/* Finds the newest checkpoint with that name. If there is none but some checkpoint is damaged, and so may
 * have had the name, the result is RLSHM_E_CORRUPT. */
rlshm_result archive_find(const archive *archive, const char *name, const archive_item **out);
/* Returns the checkpoint that the job resumes from, even if it is damaged, or NULL if the job starts
 * empty. */
const archive_item *archive_resume_point(const archive *archive);
/* Whether the job has a checkpoint or a journal to resume from. */
static inline bool archive_resumes(const archive *archive) {
    return archive->journals || archive_resume_point(archive);
}
uint64_t archive_next_number(const archive *archive);
/* Opens the directory of a checkpoint. */
rlshm_result archive_open_checkpoint(const archive *archive, uint64_t number, directory *out);

/* Creates the partial directory in which a checkpoint is built, to be committed or abandoned later. This
 * removes all other partial directories of the job, so only one checkpoint can be under way. */
rlshm_result archive_begin(const archive *archive, directory *partial);
/* Writes the manifest, and renames the partial directory to the next checkpoint. The contents of the chunks
 * must be durable already. The whole checkpoint is durable on return. */
rlshm_result archive_commit(const archive *archive, const directory *partial, manifest *manifest);
void archive_abandon(const archive *archive, const directory *partial);

rlshm_result archive_delete(const archive *archive, uint64_t number);
/* Links the repaired chunk `id` in `from` into every checkpoint that has a chunk with that id. Failures are
 * ignored. */
void archive_replace_chunk(const archive *archive, const directory *from, uint64_t id);
/* Reads a whole checkpoint and checks it. Chunks that are also in `except`, which may be NULL, are not
 * read. */
rlshm_result archive_check(const archive *archive, uint64_t number, const directory *except);
rlshm_result archive_check_journals(const archive *archive);
/* Durably records that the job resumes from checkpoint `target`, or starts empty if `target` is 0. */
rlshm_result archive_mark_resume_point(const archive *archive, uint64_t target);
/* Durably deletes the journal of the resource `name`, or all of the job's journals if `name` is NULL. */
rlshm_result archive_drop_journals(const directory *jobs, const char *job, const char *name);
/* Marks the job as destroyed, and deletes everything in its archive except the named checkpoints. */
rlshm_result archive_destroy(const directory *jobs, const char *job);

/* The bytes that a job's checkpoints and journals take. A file with several hard links counts in equal parts
 * for each link. */
uint64_t archive_disk_bytes(const archive *archive);
/* Removes the partial directories and unfinished journals of every job. None of them may be in use. */
void archive_sweep(const directory *jobs);
