/* The state directory: `jobs/` has each job's checkpoints, `spill/` each resource's spill files, and a lock
 * on `lock` keeps a second supervisor out. */
#pragma once

#include "disk/archive.h"

/* The one for a supervisor at this socket that was given none. */
rlshm_result state_dir_default(const char *socket, char path[PATH_MAX]);
/* Creates it, for this user alone, and says whether a supervisor could use it now. */
rlshm_result state_dir_check(const char *path);
/* The same, and keeps it. */
rlshm_result state_dir_open(const char *path);
/* For any thread: if the directory or a part of it has been deleted or replaced, takes what is at its path
 * now.
 */
void state_dir_refresh(void);
/* True once after each time that it was. */
bool state_dir_take_replacement(void);
/* When that last happened, in ns since 1970, or 0. */
uint64_t state_dir_replaced_ns(void);
/* The next supervisor then waits for the directory, where it would be refused. */
void state_dir_announce_stop(void);
/* Removes what an earlier supervisor left unfinished, and the spill files of resources that are gone. */
void state_dir_sweep_jobs(void);
void state_dir_sweep_spill(void);

/* NULL without a state directory. */
const directory *state_dir_jobs(void);
/* An error without one. */
rlshm_result state_dir_archive(const char *job, bool create, archive *out);
/* Where segments that are files go. */
const char *state_dir_for_files(void);

/* That of one resource or, with NULL, all. */
void state_dir_drop_journals(const char *job, const char *name);
