/* What a client and the supervisor say to each other.
 *
 * The socket carries the greeting, doorbells, and the replies that come with a descriptor. All other
 * messages go through the two mailboxes of the client's area. A client has one request under way at a time.
 *
 * THE ONCE-ONLY RULE. A request takes effect once and its caller learns the outcome, or it takes none:
 *
 * - The supervisor claims a request before it acts on it. A caller gives up only by withdrawing the request,
 *   which fails once it is claimed; the caller then waits for the reply (job.c, shm/mailbox.h).
 * - The supervisor notes whose request it is serving. If it dies, the next supervisor serves that request
 *   again before any other, and posts the reply (supervisor/peers.c). So a handler must be right when it runs
 *   twice in a row; `*call->intent` tells it how far it got the first time.
 * - No request makes the supervisor wait. It answers RESULT_AGAIN, which means that nothing has changed yet,
 *   and the client repeats the request when there is news.
 * - Work on the disk goes on between those repeats. Such a request carries a random token, by which a repeat
 *   finds the outcome, and its caller has a ticket for it in its ledger. The supervisor claims the ticket
 *   before the work takes effect, and the caller gives up only by withdrawing it (ledger.h).
 */
#pragma once

#include <linux/futex.h>

#include "disk/chunk.h"
#include "ipc/ledger.h"
#include "shm/mailbox.h"
#include "shm/wait.h"

/* Covers the messages and every shared layout. Both sides must have the same. */
#define LAYOUT_VERSION 7
#define SEGMENT_MAGIC 0x6d68736cU

#define MAX_CLIENTS 1024

/* Results that never reach a user. */
#define RESULT_AGAIN ((rlshm_result)100) /* the text says what the request waits for */
#define RESULT_STALE ((rlshm_result)101) /* the subject is gone: open it again by name */

/* Manifests store these numbers. */
typedef enum {
    KIND_ANY,
    KIND_TABLE,
    KIND_WEIGHTS,
    KIND_FRAMES,
    KIND_STORE,
    KIND_QUEUE,
    KIND_SHARED,
    KIND_GROUP,
    KIND_CONFIG,
    KIND_COUNT
} thing_kind;

/* A part has the name of the thing that it belongs to, whose owner makes it, and is removed with it. */
static inline bool kind_is_part(uint64_t kind) {
    return kind == KIND_FRAMES;
}

/* A job has at most one thing of such a kind. Other things may have its name too. */
static inline bool kind_is_single(uint64_t kind) {
    return kind == KIND_STORE || kind == KIND_CONFIG;
}

/* The store is made when it is first asked for. */
#define STORE_NAME "objects"

static inline const char *thing_kind_name(thing_kind kind) {
    static const char *const names[] = {"thing", "table",       "weights", "frames of table", "store",
                                        "queue", "shared tree", "group",   "config"};
    return names[kind];
}

typedef enum {
    /* subject: the client to resume, or 0. values: LAYOUT_VERSION, a token, rlshm_mode, hello_flags.
     * name: the job, if any. Reply: subject is the client; values are its slot, whether the job
     * existed, and its run. The area comes with it unless the client was resumed. A client that was attached
     * before has that run as its payload. */
    OP_HELLO = 1,
    /* Reply: a segment with JSON for the client's job or, if it has none, for all. */
    OP_STATUS,
    /* name; values: thing_kind, open_flags; payload: the kind's options.
     * Reply: subject is the thing; the payload is the kind's; the thing's first segment, if it has one. */
    OP_OPEN,
    OP_FIND,    /* name. Reply: subject is the thing; values: its thing_kind */
    OP_REMOVE,  /* subject; values: whether to force it */
    OP_RENEW,   /* subject: replaces it with an empty thing of the same spec */
    OP_DESTROY, /* the client's job; values: a token, whether to force it */
    OP_MAP, /* subject; values: a segment's id, presence. Reply: that segment, and its gpu_handle if any */
    OP_MAP_GPU, /* subject; values: a segment's id. Reply: its GPU memory's descriptor, unless that is legacy
                 */
    /* Brings the job back from disk, as any request for its contents also does. values: whether to describe
     * it. Reply: for the first client of a job that has data, a line that says what it resumes. */
    OP_LOAD,
    OP_CONFIG, /* values: config_action; payload: an object. Reply: the object that the job has, if any */
    /* name, if any; values: a token, checkpoint_phase, whether to write it in full. Reply: its name. */
    OP_CHECKPOINT,
    OP_CHECKPOINTS,       /* Reply: a segment with JSON */
    OP_FIND_CHECKPOINT,   /* name. Reply: subject is its number */
    OP_DELETE_CHECKPOINT, /* name; subject: the highest number that it may have; values: a token */
    OP_RESTORE, /* name, if any; values: a token, whether to salvage. Reply: JSON of what was lost */
    OP_KIND,    /* this and above: for the subject's kind. With no subject: for the thing of that name, whose
                   kind is the last value */
} operation;

typedef enum { HELLO_READ_ONLY = 1, HELLO_DEFER_LOAD = 2 } hello_flags;
/* Answer after the cut; answer at the end; answer at the end, but never begin one. */
typedef enum { CHECKPOINT_BEGIN, CHECKPOINT_WHOLE, CHECKPOINT_RESULT } checkpoint_phase;
typedef enum { CONFIG_GET, CONFIG_SET_IF_NONE, CONFIG_SET } config_action;
typedef enum { OPEN_CREATE = 1, OPEN_AWAIT = 2 } open_flags;

typedef struct {
    uint64_t number; /* a reply has its request's, or 0 to turn a connection away unheard */
    uint32_t op;
    uint32_t result; /* in a reply. Unless RLSHM_OK, the payload is the error's text */
    uint64_t subject;
    uint64_t values[4];
    uint32_t name_bytes; /* the body is a name with its NUL, padded to 8 bytes, and then the payload */
    uint32_t payload_bytes;
} message_head;

#define MAX_NAME_FIELD (RLSHM_MAX_NAME + 8)
#define MAX_PAYLOAD (60 * KIB)

typedef struct {
    message_head head;
    char body[MAX_MESSAGE - sizeof(message_head)];
} message;

static inline size_t message_size(const message *message) {
    return sizeof message->head + message->head.name_bytes + message->head.payload_bytes;
}

static inline bool message_well_formed(const message *message, ssize_t size) {
    const message_head *head = &message->head;
    return size >= (ssize_t)sizeof *head && head->name_bytes <= MAX_NAME_FIELD && head->name_bytes % 8 == 0 &&
           head->payload_bytes <= MAX_PAYLOAD && message_size(message) == (size_t)size &&
           (head->name_bytes == 0 || message->body[head->name_bytes - 1] == '\0');
}

/* Clients use a segment only while it is live, and otherwise open its thing again by name. Zero is not
 * live, so a severed mapping takes the same way. Only the supervisor changes the state:
 *
 *   live   -> paused    it was told to stop, and what is written from now on might be lost
 *   paused -> live      it is back, with the same segments
 *   any    -> retired   the thing was removed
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

/* The names that a client has open, as name_hash() gives them; 0 in an unused place. */
#define MAX_OPEN_NAMES 4096
typedef struct {
    _Atomic uint32_t count; /* above the limit, every name counts as open */
    _Atomic uint32_t hashes[MAX_OPEN_NAMES];
} open_names;

static inline uint32_t name_hash(const char *name) {
    return (uint32_t)checksum(name, strlen(name), 0) | 1;
}

/* One client's segment. It is retired when the client's job is destroyed. */
typedef struct {
    segment_header header;
    /* A robust futex: the id of a thread of the supervisor, which the kernel clears when that thread dies. */
    _Atomic uint32_t supervisor_thread;
    /* Whoever sends a message that the other side will not look for sends a byte on the socket too. */
    _Alignas(CACHE_LINE) _Atomic uint32_t client_sleeps;
    _Alignas(CACHE_LINE) _Atomic uint32_t supervisor_listens;
    _Atomic uint64_t sent_by_socket; /* the number of the last such reply, which ends the client's spin */
    _Atomic uint64_t news_count;     /* grows when a request that got RESULT_AGAIN may now succeed */
    event news;
    mailbox requests, replies;
    ledger ledger;
    open_names open_names;
} client_area;

static inline bool area_lost_supervisor(const client_area *area) {
    return atomic_load(&area->supervisor_thread) & FUTEX_OWNER_DIED;
}

static inline bool area_has_supervisor(const client_area *area) {
    return atomic_load_explicit(&area->supervisor_thread, memory_order_relaxed) & FUTEX_TID_MASK;
}
