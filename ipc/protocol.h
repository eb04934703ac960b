/* The messages between a client and the supervisor, and the memory that they share.
 *
 * The socket carries the hello, doorbells, and the replies that come with a descriptor. All other messages go
 * through the two mailboxes of the client's area. A client has one request under way at a time.
 *
 * THE ONCE-ONLY RULE. Either a request takes effect once and its caller learns the outcome, or the request
 * has no effect:
 *
 * - The supervisor claims a request before it acts on it. A caller gives up only by withdrawing the request,
 *   which fails once it is claimed; the caller then waits for the reply (job.c, shm/mailbox.h).
 * - The supervisor records whose request it is serving. If it dies, the next supervisor serves that request
 *   again before any other, and posts the reply (supervisor/peers.c). So a handler must be right when it runs
 *   twice in a row; `call->intent` tells the second run how far the first got.
 * - No request makes the supervisor wait. The supervisor answers RESULT_AGAIN, which means that nothing has
 *   changed yet, and the client repeats the request after the next wake-up.
 * - A disk task runs between such repeats. Its request carries a random token, by which a repeat finds the
 *   outcome, and its caller holds a ticket in its hazard table. The supervisor claims the ticket before the
 *   task takes effect, and the caller gives up only by withdrawing the ticket (hazard_table.h).
 */
#pragma once

#include <linux/futex.h>
#include <stddef.h>

#include "base/checksum.h"
#include "base/wait.h"
#include "ipc/hazard_table.h"
#include "shm/mailbox.h"

/* The version of the messages and of every shared layout. Client and supervisor must have the same. */
#define LAYOUT_VERSION 14
#define SEGMENT_MAGIC 0x6d68736cU

#define MAX_CLIENTS 1024

/* Results that never reach a user. */
#define RESULT_AGAIN ((rlshm_result)100)   /* the text says what the request waits for */
#define RESULT_STALE ((rlshm_result)101)   /* the subject is gone: open it again by name */
#define RESULT_PENDING ((rlshm_result)102) /* a step of waiting ended with no answer yet */
#define RESULT_DONE ((rlshm_result)103)    /* a disk task skips its remaining steps, and succeeds */
#define RESULT_ABSENT ((rlshm_result)104)  /* some key has no value */

/* Each kind of resource has a number below this, and a name. The kind's own header declares both. Manifests
 * store the number, and docs/format.md lists those in use. */
#define MAX_KINDS 32

/* A message is a head, a name, the operation's own struct, and a payload of any size. Each part but the head
 * may be missing. The structs have only 8-byte members, so that any bytes are a valid struct and the payload
 * is aligned.
 *
 * Each operation's comment lists the parts of its request, and "a -> b" means that the reply has the struct
 * b.
 */
typedef enum {
    /* name: the job, if any. subject: the client to resume, or 0. hello_request -> hello_reply, with the
     * client as the subject. The client's area comes with the reply, unless the client was resumed. */
    OP_HELLO = 1,
    OP_STATUS, /* Reply: a segment with JSON for the client's job or, if the client has none, for all jobs */
    /* name, kind, open_flags; the structs and payloads are the kind's. The reply's subject is the resource,
     * and the resource's first segment comes with it, if there is one. */
    OP_OPEN,
    OP_FIND,    /* name -> find_reply, with the resource as the subject */
    OP_REMOVE,  /* subject, remove_request */
    OP_DESTROY, /* token, remove_request: destroys the client's job */
    OP_MAP,     /* subject, map_request. Reply: the segment, and as payload its gpu_handle if it has one */
    OP_MAP_GPU, /* subject, map_request. Reply: the descriptor of the segment's GPU memory, unless legacy */
    /* Loads the job from disk, as any request for its contents also does. The reply's payload may be a line
     * for the log, which tells a job's first writer what data it resumes. */
    OP_LOAD,
    OP_CHECKPOINT,        /* name if any, token, checkpoint_request. Reply payload: the checkpoint's name */
    OP_CHECKPOINTS,       /* Reply: a segment with JSON */
    OP_FIND_CHECKPOINT,   /* name -> checkpoint_number */
    OP_DELETE_CHECKPOINT, /* name, token, checkpoint_number: the highest that the checkpoint may have */
    OP_RESTORE,           /* name if any, token, restore_request. Reply payload: JSON of what was lost */
    /* Each kind numbers its own operations from here. Such a request goes to its subject or, with no subject,
     * to the resource that has its kind and name. */
    OP_KIND,
} operation;

typedef struct {
    uint64_t mode; /* an rlshm_mode */
    uint64_t read_only, defer_load;
    uint64_t was_attached, run; /* the job's run at that earlier attachment */
} hello_request;

typedef struct {
    uint64_t client_slot, job_existed, run;
} hello_reply;

typedef struct {
    uint64_t kind;
} find_reply;

typedef struct {
    uint64_t force; /* remove it even if another process uses it */
} remove_request;

typedef struct {
    uint64_t segment_id;
    uint64_t as_view; /* the mapping itself pins the segment: PRESENCE_VIEWED in shm/presence.h */
} map_request;

typedef enum {
    CHECKPOINT_BEGIN,  /* answer once later changes cannot get into the checkpoint */
    CHECKPOINT_WHOLE,  /* answer once the checkpoint is on disk */
    CHECKPOINT_RESULT, /* the same, but only look the token up: never begin a checkpoint */
} checkpoint_phase;

typedef struct {
    uint64_t phase; /* a checkpoint_phase */
    uint64_t full;  /* share no file with an earlier checkpoint */
} checkpoint_request;

typedef struct {
    uint64_t number;
} checkpoint_number;

typedef struct {
    uint64_t salvages; /* load what is undamaged, rather than fail */
} restore_request;

/* What to do if no resource has the name: create one, or wait for another client to. */
typedef enum { OPEN_CREATE = 1, OPEN_AWAIT = 2 } open_flags;

/* Every release has this size of head, with `number`, `op`, `result`, `layout_version` and the two sizes at
 * these offsets, so that a client of another release is refused with a message that it can read. */
typedef struct {
    uint64_t number; /* a reply has its request's number, or 0 if the connection itself is refused */
    uint32_t op;
    uint32_t result;  /* in a reply. Unless RLSHM_OK, the body is the error's text */
    uint64_t subject; /* the id of a resource or, in a hello, of a client */
    uint64_t layout_version;
    uint64_t token;        /* random; the same in each repeat of a hello or of a request for a disk task */
    uint64_t wakeup_count; /* in a reply of RESULT_AGAIN: the count in the client's area at the time */
    uint32_t kind, open_flags;
    uint32_t name_bytes; /* the name with its NUL, padded to 8 bytes */
    uint32_t data_bytes; /* the struct and the payload */
} message_head;
static_assert(sizeof(message_head) == 64 && offsetof(message_head, layout_version) == 24,
              "other releases read a message_head");

#define MAX_NAME_FIELD (RLSHM_MAX_NAME + 8)
#define MAX_MESSAGE_STRUCT 512
#define MAX_PAYLOAD (60 * KIB)

typedef struct {
    message_head head;
    char body[MAX_MESSAGE - sizeof(message_head)];
} message;
static_assert(MAX_NAME_FIELD + MAX_MESSAGE_STRUCT + MAX_PAYLOAD <= sizeof((message){0}).body, "");

static inline size_t message_size(const message *message) {
    return sizeof message->head + message->head.name_bytes + message->head.data_bytes;
}

static inline bool message_well_formed(const message *message, ssize_t size) {
    const message_head *head = &message->head;
    return size >= (ssize_t)sizeof *head && head->name_bytes <= MAX_NAME_FIELD && head->name_bytes % 8 == 0 &&
           head->data_bytes <= MAX_MESSAGE_STRUCT + MAX_PAYLOAD && message_size(message) == (size_t)size &&
           (head->name_bytes == 0 || message->body[head->name_bytes - 1] == '\0');
}

/* Clients use a segment only while it is live, and otherwise open its resource again by name. An invalidated
 * mapping reads as zeros, which is not live either. Only the supervisor changes the state:
 *
 *   live   -> paused    the supervisor was told to stop, so later writes might be lost
 *   paused -> live      a supervisor is back, with the same segments
 *   any    -> retired   the resource was removed
 */
typedef enum { SEGMENT_RETIRED, SEGMENT_LIVE, SEGMENT_PAUSED } segment_state;

/* The start of every segment that a client maps. The supervisor writes it and never reads it. */
typedef struct {
    _Alignas(CACHE_LINE) uint32_t magic;
    uint32_t layout_version;
    _Atomic uint32_t state;
} segment_header;

static inline bool segment_is_live(const void *base) {
    return atomic_load(&((const segment_header *)base)->state) == SEGMENT_LIVE;
}

/* The names that a client has open, as name_hash() gives them. The first `count` hashes are in use. */
#define MAX_OPEN_NAMES 4096
typedef struct {
    _Atomic uint32_t count; /* above the limit, every name counts as open */
    _Atomic uint32_t hashes[MAX_OPEN_NAMES];
} open_names;

static inline uint32_t name_hash(const char *name) {
    return (uint32_t)checksum(name, strlen(name), 0) | 1;
}

/* The segment that one client shares with the supervisor. It is retired when the client's job is
 * destroyed. */
typedef struct {
    segment_header header;
    /* A robust futex: the id of a thread of the supervisor, which the kernel clears when that thread dies. */
    _Atomic uint32_t supervisor_thread;
    /* These two flags tell a sender whether the other side is polling its mailbox. If it is not, the sender
     * also rings a doorbell on the socket. */
    _Alignas(CACHE_LINE) _Atomic uint32_t client_sleeps;
    _Atomic uint32_t client_cpu; /* where the client ran when it last rang */
    _Alignas(CACHE_LINE) _Atomic uint32_t supervisor_listens;
    /* The last doorbell woke the supervisor on that same CPU, where polling would only keep the other side
     * out. */
    _Atomic uint32_t shares_cpu;
    _Atomic uint64_t sent_by_socket; /* the number of the last reply on the socket; ends the client's spin */
    _Atomic uint64_t wakeup_count;   /* grows when a request that got RESULT_AGAIN may now succeed */
    event wakeup;
    mailbox requests, replies;
    hazard_table hazards;
    open_names open_names;
} client_area;

static inline bool area_lost_supervisor(const client_area *area) {
    return atomic_load(&area->supervisor_thread) & FUTEX_OWNER_DIED;
}

static inline bool area_has_supervisor(const client_area *area) {
    return atomic_load_explicit(&area->supervisor_thread, memory_order_relaxed) & FUTEX_TID_MASK;
}
