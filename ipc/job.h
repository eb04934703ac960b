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

/* Repeats the request across restarts and while the answer is RESULT_AGAIN. `out` may be NULL; else it
 * starts zeroed, and the caller releases it whatever the result. */
rlshm_result job_call(rlshm_job *job, const request *request, reply *out, waiter *wait);

/* For a request that is answered with JSON. Release the text with free(). */
rlshm_result job_fetch_json(rlshm_job *job, operation op, char **json, waiter *wait);

/* For waits that only a living supervisor can end: reconnects if need be, or gives RLSHM_E_GONE. */
rlshm_result job_require_supervisor(rlshm_job *job, waiter *wait);

rlshm_result job_require_writable(const rlshm_job *job);
