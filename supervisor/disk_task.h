/* A disk task is a job's work on the disk: a checkpoint, a restore or a deletion. A job has one at a time.
 *
 * It is a list of steps, each on the loop or on a thread. Those on the loop may touch the catalogue; the
 * others have only the disk task. The client repeats its request until the disk task has an outcome.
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
    const char *what;
    bool replaces_contents;                 /* so requests for them wait */
    const disk_task_step *steps;            /* until one fails, or one has no function */
    void (*clean_up)(disk_task *disk_task); /* then on a thread; may be NULL */
    void (*ended)(disk_task *disk_task);    /* and last on the loop, with the error set if it failed */
} disk_task_kind;

/* A kind extends this by making it the first member of a block from calloc(). */
struct disk_task {
    task task;
    const disk_task_kind *kind;
    job_record *job;
    char job_name[NAME_FIELD], name[NAME_FIELD]; /* the name is also the answer */
    uint64_t token;
    uint64_t client_id; /* whose ticket it must claim before it takes effect; 0 for none */
    archive archive;
    _Atomic uint64_t done_bytes, total_bytes;

    const disk_task_step *step;
    bool cleaned;
    uint64_t checkpoint_bytes, checkpoint_time_ns;
    bool checkpoint_is_automatic;
    char *answer; /* from malloc(), to give in place of the name; or NULL */
    rlshm_result result;
    char error[ERROR_BYTES];
};

/* A step gives this to end the disk task well, there and then. */
#define RESULT_DONE ((rlshm_result)103)

/* A step on the loop, after which its caller can no longer give up. It fails if the caller has. */
rlshm_result disk_task_claim_ticket(disk_task *disk_task);

/* Returns the answer to give now. The disk task is freed at its end, which may come before that. */
rlshm_result disk_task_start(disk_task *disk_task, const disk_task_kind *kind, job_record *job,
                             const char *name, uint64_t token);

/* True if the token's disk task has ended or is under way; `*result` is then the answer to give. `reply` may
 * be NULL. */
bool disk_task_answer(const job_record *job, uint64_t token, server_reply *reply, rlshm_result *result);
/* So that the token can be used again. */
void disk_task_forget(uint64_t token);
/* RESULT_AGAIN while the job has a disk task. */
rlshm_result disk_task_await_none(const job_record *job);

/* ---- checkpoint.c ---- */

rlshm_result checkpoint_serve(job_record *job, const server_call *call);
/* With `is_last`, the job's memory is about to be given up. */
void checkpoint_automatically(job_record *job, bool unchanged, bool is_last);

/* ---- restore.c ---- */

rlshm_result restore_serve(job_record *job, const server_call *call);
/* RESULT_AGAIN until the job's contents are in memory, and are not being replaced. */
rlshm_result job_require_loaded(job_record *job, const client_info *client);

/* ---- deletion.c ---- */

rlshm_result deletion_find(job_record *job, const server_call *call);
rlshm_result deletion_serve_checkpoint(job_record *job, const server_call *call);
rlshm_result deletion_serve_job(job_record *job, const server_call *call);
