/* One job's directory of checkpoints.
 *
 *     name                  the job's name
 *     run                   tells the job from an earlier one of that name
 *     newest-<n>            empty: checkpoint <n> was made, so a job that has nothing as new has lost it
 *     checkpoint-<n>/       a manifest and its chunks. Checkpoints share chunks as hard links
 *     resume-<n>-<m>/       empty: at <n>, the job was restored to checkpoint <m>, or destroyed if that is 0
 *     journal-<key>         a durable queue, and with another suffix its successor in the making
 *     length-<key>          how long that journal is at least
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

typedef struct {
    uint64_t number;
    bool is_marker;
    uint64_t target;    /* of a marker */
    char *damage;       /* why the manifest's head cannot be read, or NULL */
    manifest_head head; /* with damage, only `automatic` and the name: that of the directory */
} archived;

/* What the directory held when it was opened, oldest first. */
typedef struct {
    directory directory;
    archived *items;
    size_t count, journals;
    uint64_t newest; /* the highest <n> of those files, or 0 */
} archive;

#define ARCHIVE_NONE ((archive){.directory.fd = -1})
#define AUTO_ARCHIVE AUTO(archive_close) archive

/* `jobs` has a directory for each job. One that has none is empty, unless `create` makes it. */
rlshm_result archive_open(const directory *jobs, const char *job, bool create, archive *out);
/* For one that has only its directory. */
rlshm_result archive_list(archive *archive);
void archive_close(archive *archive);
/* The name that leads to a job's directory. It comes from a checkpoint if the name file is damaged. */
rlshm_result archive_find_name(const directory *job, char name[NAME_FIELD]);
/* 0 if the file is missing or damaged. */
uint64_t archive_read_run(const archive *archive);
rlshm_result archive_write_run(const archive *archive, uint64_t run);
/* The same for a directory of `jobs`. */
rlshm_result archive_job_name(const directory *jobs, const char *entry, char name[NAME_FIELD]);

const archived *archive_at(const archive *archive, uint64_t number);
/* The newest of that name. A miss is RLSHM_E_CORRUPT if a damaged one may have had it. */
rlshm_result archive_find(const archive *archive, const char *name, const archived **out);
/* The checkpoint that the job goes on from, damaged or not; NULL if it starts empty. */
const archived *archive_resume_point(const archive *archive);
/* Whether the job has anything to come back from. */
static inline bool archive_resumes(const archive *archive) {
    return archive->journals || archive_resume_point(archive);
}
uint64_t archive_next_number(const archive *archive);
rlshm_result archive_enter(const archive *archive, uint64_t number, directory *out);

/* A checkpoint is built in a partial directory, and then committed or abandoned. Others that a failure left
 * are removed, so there is one at a time. */
rlshm_result archive_begin(const archive *archive, directory *partial);
/* Writes the manifest. The chunks' contents must be durable already; all is durable on return. */
rlshm_result archive_commit(const archive *archive, const directory *partial, manifest *manifest);
void archive_abandon(const archive *archive, const directory *partial);

rlshm_result archive_delete(const archive *archive, uint64_t number);
/* Gives a repaired chunk to every checkpoint that has the damaged one, as far as it can. */
void archive_heal(const archive *archive, const directory *from, uint64_t id);
/* Reads a whole checkpoint, but for the files that `except` has too. That may be NULL. */
rlshm_result archive_check(const archive *archive, uint64_t number, const directory *except);
rlshm_result archive_check_journals(const archive *archive);
/* Durably says that the job goes on from checkpoint `target` or, with 0, from nothing. */
rlshm_result archive_mark(const archive *archive, uint64_t target);
/* Durably deletes the journal of one resource or, with NULL, all. */
rlshm_result archive_drop_journals(const directory *jobs, const char *job, const char *name);
/* Marks the job as destroyed, and deletes all but its named checkpoints. */
rlshm_result archive_destroy(const directory *jobs, const char *job);

/* The bytes that a job's checkpoints take, with each shared chunk counted once. */
uint64_t archive_disk_bytes(const archive *archive);
/* Removes the partial directories and unfinished journals of every job. None may be in use. */
void archive_sweep(const directory *jobs);
