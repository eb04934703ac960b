/* A client's line to the supervisor, worked in steps that each wait for at most STEP_NS.
 *
 * The supervisor knows the client by its area, not by its socket. When the socket breaks, the client
 * connects again and is resumed. When the supervisor no longer knows it, or after a fork, it attaches
 * afresh and invalidates all that it had mapped.
 */
#pragma once

#include "base/error.h"
#include "ipc/address.h"
#include "ipc/protocol.h"
#include "shm/mapping.h"

#define STEP_NS (50 * MILLISECOND_NS)
/* The step ended with no answer yet. */
#define RESULT_PENDING ((rlshm_result)102)

/* An operation's struct in the caller's memory. */
typedef struct {
    void *data;
    size_t bytes;
} message_struct;
#define STRUCT_AT(pointer) ((message_struct){(pointer), sizeof *(pointer)})

/* protocol.h says which members each operation needs. */
typedef struct request {
    uint32_t op, kind;
    open_flags open_flags;
    uint64_t subject, token;
    const char *name;
    message_struct fields;       /* sent */
    message_struct reply_fields; /* filled in by a reply of RLSHM_OK */
    const void *payload;
    size_t payload_bytes;
    mapping_mode map_as;         /* for a segment that comes with the reply */
    bool is_invalidated_if_lost; /* that mapping goes when the attachment is lost */
    bool keeps_fd;               /* what comes is no segment, but a directory or GPU memory */
    bool is_query;               /* it changes nothing, so its caller may leave without the reply */
} request;

typedef struct {
    uint64_t subject, wakeup_count;
    char *payload;
    size_t payload_bytes;
    mapping *segment;
    bool has_fd; /* in place of a segment */
    int fd;
    /* The attachment under which it was answered. */
    mapping *area;
    uint32_t client_slot;
} reply;

void reply_deinit(reply *reply);

typedef enum { EXCHANGE_UNSENT, EXCHANGE_SENT, EXCHANGE_ANSWERED } exchange_state;

/* One caller's request and the place for its reply. Whichever thread works the line fills it in. */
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
    _Atomic bool is_orphaned; /* since the last greeting, nobody was found listening */
    bool was_reached;         /* a supervisor has listened there, so one that is missing may come back */
    uint64_t client_id, token, run;
    uint32_t client_slot;
    mapping *area;
    uint32_t *open_hashes; /* of the names that are open in this process, for each area that it gets */
    size_t open_count;
    _Atomic bool came_back; /* the attachment was lost, and this is a new one that nobody has been told of */
    uint64_t last_number, hello_number;
    uint64_t unanswered; /* the number of the request in the mailbox, or 0 */
    exchange *waiting;   /* for its reply; NULL if the caller has left */
    message buffer;
} connection;

void connection_init(connection *line, const address *address, const rlshm_attach_options *options);
void connection_deinit(connection *line);
/* In a forked child. */
void connection_forget(connection *line);

/* Notices a broken socket, and works towards being greeted, for up to `wait_ns`. */
rlshm_result connection_check(connection *line, int64_t wait_ns);

/* Works towards the reply. After RESULT_PENDING the exchange is unsent, unless the supervisor has claimed it.
 */
rlshm_result connection_step(connection *line, exchange *own);
/* For a caller that leaves with its exchange sent. */
void connection_abandon(connection *line, const exchange *own);

/* Inside the fork guard. Tells the supervisor that an object of that name is open, or no longer is. */
rlshm_result connection_add_name(connection *line, const char *name);
void connection_drop_name(connection *line, const char *name);
