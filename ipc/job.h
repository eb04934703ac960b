/* An attachment to a job, and calls to the supervisor through it. */
#pragma once

#include "ipc/connection.h"
#include "shm/turn.h"

#define KEPT_MAPPINGS 64

struct rlshm_job {
    _Atomic unsigned references;
    rlshm_job *next; /* among this process's attachments, inside the fork guard */
    char handle[HANDLE_BYTES];

    turn things_turn;
    struct thing *things;

    /* Slabs stay mapped from one call to the next, which saves their page faults. */
    turn kept_turn;
    size_t next_victim;
    struct {
        uint64_t segment_id;
        mapping *mapping;
    } kept[KEPT_MAPPINGS];

    /* What job_memory_is_kept() last found, and when. */
    _Atomic int64_t kept_checked_ns;

    turn line_turn;
    connection line;
};

/* An empty job name attaches to the supervisor alone. The socket in `options` is not used. */
rlshm_result job_attach(const address *address, const rlshm_attach_options *options, waiter *wait,
                        rlshm_job **out);
/* A working attachment that this process already has, or NULL. */
rlshm_job *job_share(const address *address, bool read_only);
rlshm_job *job_ref(rlshm_job *job);
void job_close_at(rlshm_job **job);

/* Keeps the once-only rule of protocol.h, and repeats the request while the answer is RESULT_AGAIN. `out` may
 * be NULL; else it starts zeroed, and the caller releases it whatever the result. */
rlshm_result job_call(rlshm_job *job, const request *request, reply *out, waiter *wait);

/* The same for work on the disk. The request's first value is its token. */
rlshm_result job_call_with_ticket(rlshm_job *job, const request *request, reply *out, waiter *wait);

/* A note in the attachment's ledger that belongs to no thing. */
typedef struct {
    mapping *area;
    note *note;
} job_note;

/* `out` starts zeroed, and is released whatever the result. */
rlshm_result job_take_note(rlshm_job *job, uint64_t under, waiter *wait, job_note *out);
void job_note_release(job_note *held);

/* While a name is added, other processes cannot remove the thing unless they force it. */
rlshm_result job_add_name(rlshm_job *job, const char *name);
void job_drop_name(rlshm_job *job, const char *name);
/* A read-only client waits for a name to be created only if it gives a time limit. */
open_flags job_open_flags(const rlshm_job *job, open_flags flags, const waiter *wait);

/* For when the supervisor has died: false if no other will take over its memory. It does not block for long,
 * and enters the kernel only now and then. */
bool job_memory_is_kept(rlshm_job *job);

/* For a request that is answered with JSON. Release the text with free(). */
rlshm_result job_fetch_json(rlshm_job *job, operation op, char **json, waiter *wait);

/* For waits that only a living supervisor can end: reconnects if need be, or gives RLSHM_E_GONE. */
rlshm_result job_require_supervisor(rlshm_job *job, waiter *wait);

rlshm_result job_require_writable(const rlshm_job *job);
