/* What a client and the supervisor say to each other.
 *
 * The socket carries the greeting, doorbells, and the replies that come with a descriptor. All other
 * messages go through the two mailboxes of the client's area. A client has one request under way at a time.
 *
 * No request makes the supervisor wait. It answers RESULT_AGAIN instead, and the client repeats the
 * request when there is news. A client also repeats a request that a restart left unanswered. Every
 * request is therefore safe to repeat, and takes effect by one store to the catalogue or one rename. Those
 * that work on the disk carry a random token, by which a repeat finds its outcome.
 */
#pragma once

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
    KIND_COUNT
} thing_kind;

/* A part has the name of the thing that it belongs to, whose owner makes it, and is removed with it. */
static inline bool kind_is_part(uint64_t kind) {
    return kind == KIND_FRAMES;
}

/* A job's one store has this name, which other things may have too. It is made when it is first asked for. */
#define STORE_NAME "objects"

static inline const char *thing_kind_name(thing_kind kind) {
    static const char *const names[] = {"thing", "table", "weights",     "frames of table",
                                        "store", "queue", "shared tree", "group"};
    return names[kind];
}

typedef enum {
    /* subject: the client to resume, or 0. values: LAYOUT_VERSION, a token, rlshm_mode, hello_flags.
     * name: the job, if any. Reply: subject is the client; values are its slot and whether the job
     * existed. The area comes with it unless the client was resumed. */
    OP_HELLO = 1,
    /* Reply: a segment with JSON for the client's job or, if it has none, for all. */
    OP_STATUS,
    /* name; values: thing_kind, open_flags; payload: the kind's options.
     * Reply: subject is the thing; the payload is the kind's; the thing's first segment, if it has one. */
    OP_OPEN,
    OP_FIND,    /* name. Reply: subject is the thing; values: its thing_kind */
    OP_REMOVE,  /* subject */
    OP_RENEW,   /* subject: replaces it with an empty thing of the same spec */
    OP_DESTROY, /* the client's job; values: a token */
    OP_MAP, /* subject; values: a segment's id, presence. Reply: that segment, and its gpu_handle if any */
    OP_MAP_GPU, /* subject; values: a segment's id. Reply: its GPU memory's descriptor, unless that is legacy
                 */
    OP_LOAD,    /* brings the job back from disk, as any request for its contents also does */
    /* name, if any; values: a token, checkpoint_phase, whether to write it in full. Reply: its name. */
    OP_CHECKPOINT,
    OP_CHECKPOINTS,       /* Reply: a segment with JSON */
    OP_FIND_CHECKPOINT,   /* name. Reply: subject is its number */
    OP_DELETE_CHECKPOINT, /* name; subject: the highest number that it may have; values: a token */
    OP_RESTORE,           /* name, if any; values: a token */
    OP_KIND, /* this and above: for the subject's kind. With no subject: for the thing of that name, whose
                kind is the last value */
} operation;

typedef enum { HELLO_READ_ONLY = 1, HELLO_DEFER_LOAD = 2 } hello_flags;
/* Answer after the cut; answer at the end; answer at the end, but never begin one. */
typedef enum { CHECKPOINT_BEGIN, CHECKPOINT_WHOLE, CHECKPOINT_RESULT } checkpoint_phase;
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

/* One client's segment. It is retired when the client's job is destroyed. */
typedef struct {
    segment_header header;
    /* Whoever sends a message that the other side will not look for sends a byte on the socket too. */
    _Alignas(CACHE_LINE) _Atomic uint32_t client_sleeps;
    _Alignas(CACHE_LINE) _Atomic uint32_t supervisor_listens;
    _Atomic uint64_t sent_by_socket; /* the number of the last such reply, which ends the client's spin */
    _Atomic uint64_t news_count;     /* grows when a request that got RESULT_AGAIN may now succeed */
    event news;
    mailbox requests, replies;
    ledger ledger;
} client_area;
