/* An attachment to a job, and calls to the supervisor through it.
 *
 * ipc/ is the client's side of the protocol in protocol.h. A request goes this way:
 *
 * 1. The caller fills in a `request` (connection.h) and passes it to job_call().
 * 2. job_call() runs connection_step() until there is a reply. That connects if need be, and puts the request
 *    in the mailbox of the client's area.
 * 3. In the supervisor, serve_next() in peers.c claims the request. request_serve() in requests.c checks it,
 *    and calls its own handler or that of the resource's kind (supervisor/kind.h).
 * 4. The reply comes through the other mailbox or, if it has a descriptor, through the socket.
 * 5. If the reply is RESULT_AGAIN, job_call() sleeps until the supervisor's next wake-up, and starts over.
 *
 * Threads may share an attachment. Their requests go one at a time. resource.h builds on this file for
 * anything that has a name and a segment.
 */
#pragma once

#include "base/lock.h"
#include "ipc/connection.h"

struct rlshm_job {
    _Atomic unsigned references;
    rlshm_job *next; /* in the list of this process's attachments, which the fork guard protects */
    char handle[HANDLE_BYTES];

    lock resources_lock;
    struct resource *resources;

    /* What the store and queues keep from one call to the next (store/heap/cache.h), or NULL. */
    struct heap_cache *_Atomic heap_cache;
    void (*_Atomic free_heap_cache)(struct heap_cache *cache);

    /* When job_memory_is_kept() last found the supervisor down but expected back, or 0. */
    _Atomic int64_t orphan_checked_ns;

    lock connection_lock;
    connection connection;
};

/* Connects, and loads the job unless `options` defers that. An empty job name attaches to the supervisor
 * alone. The socket in `options` is not used. */
rlshm_result job_attach(const address *address, const rlshm_attach_options *options, waiter *wait,
                        rlshm_job **out);
/* A new reference to a working attachment that this process already has, or NULL. */
rlshm_job *job_share(const address *address, bool read_only);
rlshm_job *job_ref(rlshm_job *job);
void job_close_at(rlshm_job **job);

/* Sends a request and waits for its reply, under the once-only rule of protocol.h. Repeats the request while
 * the answer is RESULT_AGAIN. `out` may be NULL. Otherwise it starts zeroed, and the caller releases it with
 * reply_deinit() whatever the result. */
rlshm_result job_call(rlshm_job *job, const request *request, reply *out, waiter *wait);

/* job_call() for a request that starts a disk task. The request must have a token. */
rlshm_result job_call_with_ticket(rlshm_job *job, const request *request, reply *out, waiter *wait);

/* A slot in the attachment's hazard table, for a caller that has no binding. */
typedef struct {
    mapping *area;
    hazard_slot *hazard;
    uint32_t client_slot;
} job_hazard;

/* `resource_id` may be a reserved id, such as TICKET_HAZARD. `out` starts zeroed, and the caller releases it
 * whatever the result. */
rlshm_result job_take_hazard(rlshm_job *job, uint64_t resource_id, waiter *wait, job_hazard *out);
void job_hazard_release(job_hazard *held);

/* Announces that a resource is open. Until the name is dropped, other processes can remove the resource only
 * by force. */
rlshm_result job_add_name(rlshm_job *job, const char *name);
void job_drop_name(rlshm_job *job, const char *name);
/* Returns `flags`, without OPEN_AWAIT if the client is read-only and has no timeout: such a client must not
 * wait for ever for a name that may be mistyped. */
open_flags job_open_flags(const rlshm_job *job, open_flags flags, const waiter *wait);

/* Call this when the supervisor has died. False if no successor will take over its memory. The check never
 * blocks for long, and makes system calls only now and then. */
bool job_memory_is_kept(rlshm_job *job);

typedef struct {
    uint64_t id, kind;
} found_resource;

/* Looks up a name in the job. RLSHM_E_NOT_FOUND if no resource has it. */
rlshm_result job_find(rlshm_job *job, const char *name, found_resource *out, waiter *wait);

/* Sends a request that is answered with JSON. Release the text with free(). */
rlshm_result job_fetch_json(rlshm_job *job, operation op, char **json, waiter *wait);

/* Checks that a supervisor is there, for waits that only a supervisor can end. Reconnects if need be, or
 * gives RLSHM_E_GONE. */
rlshm_result job_require_supervisor(rlshm_job *job, waiter *wait);

rlshm_result job_require_writable(const rlshm_job *job);
