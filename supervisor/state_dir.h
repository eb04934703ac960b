/* The state directory: `jobs/` has each job's checkpoints, `spill/` each resource's spill files, and a lock
 * on the file `lock` keeps a second supervisor out. */
#pragma once

#include "disk/archive.h"

/* The default state directory for a supervisor at this socket. */
rlshm_result state_dir_default(const char *socket, char path[PATH_MAX]);
/* Creates the directory, for this user alone, and checks that a supervisor could use it now. */
rlshm_result state_dir_check(const char *path);
/* The same, and keeps the directory open and locked. */
rlshm_result state_dir_open(const char *path);
/* For any thread: if the directory or a part of it has been deleted or replaced, opens or creates it again at
 * the same path. */
void state_dir_refresh(void);
/* True once after each such replacement. */
bool state_dir_take_replacement(void);
/* The time of the last replacement, in ns since 1970, or 0. */
uint64_t state_dir_replaced_ns(void);
/* Makes the next supervisor wait for the directory's lock, rather than be refused. */
void state_dir_announce_stop(void);
/* These remove the files that an earlier supervisor left unfinished, and the spill files of resources that
 * are gone. */
void state_dir_sweep_jobs(void);
void state_dir_sweep_spill(void);

/* NULL without a state directory. */
const directory *state_dir_jobs(void);
/* Opens a job's directory of checkpoints. Fails without a state directory. */
rlshm_result state_dir_archive(const char *job, bool create, archive *out);
/* The directory for file-backed segments. */
const char *state_dir_for_files(void);

/* Deletes the journal of one resource or, if `name` is NULL, all of the job's. */
void state_dir_drop_journals(const char *job, const char *name);
