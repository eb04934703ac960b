/* A client's connection to the supervisor. Callers advance it in steps, each of which waits for about STEP_NS
 * at most, so that job.c can check for timeouts and interrupts in between. The caller holds the job's
 * `connection_lock` for each step.
 *
 * The supervisor knows a client by its area (client_area in protocol.h), not by its socket. When the socket
 * breaks, the client connects again and resumes its attachment. When the supervisor no longer knows the
 * client, or after a fork, the attachment is lost: the client attaches afresh and invalidates its mappings.
 */
#pragma once

#include "base/error.h"
#include "ipc/address.h"
#include "ipc/protocol.h"
#include "shm/mapping.h"

#define STEP_NS (50 * MILLISECOND_NS)

/* An operation's struct in the caller's memory. */
typedef struct {
    void *data;
    size_t bytes;
} message_struct;
#define STRUCT_AT(pointer) ((message_struct){(pointer), sizeof *(pointer)})

/* A request, as its caller describes it. protocol.h says which members each operation needs. */
typedef struct request {
    uint32_t op, kind;
    open_flags open_flags;
    uint64_t subject, token;
    const char *name;
    message_struct fields;       /* the operation's request struct */
    message_struct reply_fields; /* its reply struct, filled in by a reply of RLSHM_OK */
    const void *payload;
    size_t payload_bytes;
    mapping_mode map_as;         /* how to map a segment that comes with the reply */
    bool is_invalidated_if_lost; /* invalidate that mapping if the attachment is lost */
    bool keeps_fd;               /* the reply's descriptor is a directory or GPU memory: do not map it */
    bool is_query;               /* the request changes nothing, so its caller may leave without the reply */
} request;

/* A reply. It owns all that it points to, until reply_deinit(). */
typedef struct {
    uint64_t subject, wakeup_count;
    char *payload;
    size_t payload_bytes;
    mapping *segment;
    bool has_fd; /* with `keeps_fd`, the reply has `fd` in place of `segment` */
    int fd;
    /* The attachment under which the request was answered. */
    mapping *area;
    uint32_t client_slot;
} reply;

void reply_deinit(reply *reply);

/* The legal changes of an exchange's state:
 *
 *   unsent -> sent       the request is in the mailbox
 *   sent   -> unsent     the request was withdrawn, or is to be sent again after a hello or a fork
 *   sent   -> answered   the reply has been delivered
 */
typedef enum { EXCHANGE_UNSENT, EXCHANGE_SENT, EXCHANGE_ANSWERED } exchange_state;

/* One caller's request and its outcome. Whichever thread holds the connection's lock delivers the reply, so
 * the error's text is copied here. */
typedef struct {
    const request *request;
    reply *reply;
    _Atomic exchange_state state;
    rlshm_result result;
    char error[ERROR_BYTES];
} exchange;

static inline void exchange_init(exchange *call, const request *request, reply *out) {
    call->request = request;
    call->reply = out;
    atomic_init(&call->state, EXCHANGE_UNSENT);
}

typedef struct {
    address address;
    rlshm_mode mode;
    bool read_only, defer_load;
    bool job_existed;

    int fd;                   /* -1 while not connected */
    bool greeted;             /* the hello on `fd` has been answered */
    _Atomic bool is_orphaned; /* no supervisor was listening at some time since the last hello */
    bool was_reached;         /* a supervisor has listened at this address, so a missing one may come back */
    uint64_t client_id, token, run;
    uint32_t client_slot;
    mapping *area;
    uint32_t *open_hashes; /* of the names open in this process; copied into each new area */
    size_t open_count;
    _Atomic bool was_reattached; /* a new attachment has replaced a lost one, and that is not logged yet */
    uint64_t last_number, hello_number;
    uint64_t unanswered; /* the number of the request in the mailbox, or 0 */
    exchange *waiting;   /* the exchange that waits for that request's reply; NULL if its caller has left */
    message buffer;
} connection;

void connection_init(connection *self, const address *address, const rlshm_attach_options *options);
void connection_deinit(connection *self);
/* For a forked child: drops the parent's socket and identity, so that the next call attaches afresh. */
void connection_forget(connection *self);

/* Checks that the socket still works, and otherwise tries to connect again for up to `wait_ns`. Gives
 * RESULT_PENDING while the hello is unanswered. */
rlshm_result connection_check(connection *self, int64_t wait_ns);

/* Takes one step: connects if need be, sends the request, and waits for the reply. After RESULT_PENDING the
 * exchange is unsent, unless the supervisor has claimed the request. */
rlshm_result connection_step(connection *self, exchange *own);
/* For a caller that leaves while its exchange is sent. The reply will be dropped. */
void connection_abandon(connection *self, const exchange *own);

/* Tells the supervisor that this process has a resource of that name open, or no longer has. Call these
 * inside the fork guard. */
rlshm_result connection_add_name(connection *self, const char *name);
void connection_drop_name(connection *self, const char *name);
