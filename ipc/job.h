/* An attachment to a job, and calls to the supervisor through it. */
#pragma once

#include "base/lock.h"
#include "ipc/connection.h"

#define KEPT_MAPPINGS 64

struct rlshm_job {
    _Atomic unsigned references;
    rlshm_job *next; /* among this process's attachments, inside the fork guard */
    char handle[HANDLE_BYTES];

    lock resources_lock;
    struct resource *resources;

    /* Slabs stay mapped from one call to the next, which saves their page faults. */
    lock kept_lock;
    size_t next_victim;
    struct {
        uint64_t segment_id;
        mapping *mapping;
    } kept[KEPT_MAPPINGS];

    /* What job_memory_is_kept() last found, and when. */
    _Atomic int64_t kept_checked_ns;

    lock line_lock;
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

/* The same for work on the disk. The request must have a token. */
rlshm_result job_call_with_ticket(rlshm_job *job, const request *request, reply *out, waiter *wait);

/* A note in the attachment's hazard table that belongs to no resource. */
typedef struct {
    mapping *area;
    hazard_slot *hazard;
} job_hazard;

/* `out` starts zeroed, and is released whatever the result. */
rlshm_result job_take_hazard(rlshm_job *job, uint64_t under, waiter *wait, job_hazard *out);
void job_hazard_release(job_hazard *held);

/* While a name is added, other processes cannot remove the resource unless they force it. */
rlshm_result job_add_name(rlshm_job *job, const char *name);
void job_drop_name(rlshm_job *job, const char *name);
/* A read-only client waits for a name to be created only if it gives a time limit. */
open_flags job_open_flags(const rlshm_job *job, open_flags flags, const waiter *wait);

/* For when the supervisor has died: false if no other will take over its memory. It does not block for long,
 * and enters the kernel only now and then. */
bool job_memory_is_kept(rlshm_job *job);

typedef struct {
    uint64_t id, kind;
} found_resource;

/* Looks up a name in the job. RLSHM_E_NOT_FOUND if no resource has it. */
rlshm_result job_find(rlshm_job *job, const char *name, found_resource *out, waiter *wait);

/* For a request that is answered with JSON. Release the text with free(). */
rlshm_result job_fetch_json(rlshm_job *job, operation op, char **json, waiter *wait);

/* For waits that only a living supervisor can end: reconnects if need be, or gives RLSHM_E_GONE. */
rlshm_result job_require_supervisor(rlshm_job *job, waiter *wait);

rlshm_result job_require_writable(const rlshm_job *job);
