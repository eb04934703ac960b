/* A disk task is a job's work on the disk: a checkpoint, a restore or a deletion. A job has one at a time.
 *
 * A disk task is a list of steps, each of which runs on the event loop or on a thread. Only steps on the loop
 * may change the catalogue. A request starts the task with disk_task_start() and gets RESULT_AGAIN. The
 * client repeats the request after each wake-up, until disk_task_answer() finds the outcome by the request's
 * token.
 */
#pragma once

#include "disk/archive.h"
#include "supervisor/state.h"

typedef struct disk_task disk_task;

typedef struct {
    rlshm_result (*run)(disk_task *disk_task);
    bool on_thread;
} disk_task_step;

typedef struct {
    const char *what;                       /* for messages and the status */
    bool replaces_contents;                 /* requests for the job's resources wait meanwhile */
    const disk_task_step *steps;            /* run in order until one fails. The last has no function */
    void (*clean_up)(disk_task *disk_task); /* runs after the steps, on a thread if possible. May be NULL */
    void (*ended)(disk_task *disk_task);    /* runs last, on the loop, with the error set after a failure */
} disk_task_kind;

/* Each kind of disk task extends this by making it the first member of a zeroed block from the heap. */
struct disk_task {
    task task;
    const disk_task_kind *kind;
    job_record *job;
    char job_name[NAME_FIELD], name[NAME_FIELD]; /* `name` is the checkpoint's, and the reply's payload */
    uint64_t token;
    uint64_t client_id; /* the client whose ticket the task has yet to claim, or 0 */
    archive archive;
    _Atomic uint64_t done_bytes, total_bytes;

    const disk_task_step *step;
    bool cleaned;
    uint64_t checkpoint_bytes, checkpoint_time_ns;
    bool checkpoint_is_automatic;
    char *answer; /* from malloc(); if not NULL, the reply's payload in place of `name` */
    rlshm_result result;
    char error[ERROR_BYTES];
};

/* A step for the loop. Claims the caller's ticket, after which the caller cannot give up. Fails if the caller
 * has given up already. */
rlshm_result disk_task_claim_ticket(disk_task *disk_task);

/* Starts a task for a job that has none, and returns the result for the request, usually RESULT_AGAIN. The
 * task is freed when it ends, which may be before this returns. */
rlshm_result disk_task_start(disk_task *disk_task, const disk_task_kind *kind, job_record *job,
                             const char *name, uint64_t token);

/* True if the task with this token is under way or has ended. `*result` is then the result for the request.
 * `reply` may be NULL. */
bool disk_task_answer(const job_record *job, uint64_t token, server_reply *reply, rlshm_result *result);
/* Drops the token's outcome, so that the token can start another task. */
void disk_task_forget(uint64_t token);
/* RESULT_AGAIN while the job has a disk task. */
rlshm_result disk_task_await_none(const job_record *job);

/* ---- checkpoint.c ---- */

/* Answers OP_CHECKPOINT. */
rlshm_result checkpoint_serve(job_record *job, const server_call *call);
/* Starts an automatic checkpoint. With `unchanged`, nothing is written unless the last checkpoint is damaged.
 * With `is_last`, the job's memory is about to be freed. */
void checkpoint_automatically(job_record *job, bool unchanged, bool is_last);

/* ---- restore.c ---- */

/* Answers OP_RESTORE. */
rlshm_result restore_serve(job_record *job, const server_call *call);
/* Starts to load a job that is only on disk. Gives RESULT_AGAIN until the job's resources are in memory and
 * are not being replaced. */
rlshm_result job_require_loaded(job_record *job, const client_info *client);

/* ---- deletion.c ---- */

/* These answer OP_FIND_CHECKPOINT, OP_DELETE_CHECKPOINT and OP_DESTROY. */
rlshm_result deletion_find(job_record *job, const server_call *call);
rlshm_result deletion_serve_checkpoint(job_record *job, const server_call *call);
rlshm_result deletion_serve_job(job_record *job, const server_call *call);
