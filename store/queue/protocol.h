/* The messages about a queue, beyond those of every heap. A key is the name of a rollout group. */
#pragma once

#include "store/heap/protocol.h"

#define KIND_QUEUE 5
#define MAX_GROUP_SIZE 4096

/* A lease's hazard slot has this where others have a resource's id. The slot's value is the lease's
 * ticket. */
#define LEASE_HAZARD (UINT64_MAX - 1)

/* A ticket says where it is kept, so that nobody has to search for it. The rest of it is random. */
static inline uint64_t ticket_for(uint32_t client_slot, size_t hazard_index, uint64_t random) {
    return ((random | 1) * MAX_CLIENTS + client_slot) * HAZARD_SLOTS + hazard_index;
}

static inline size_t ticket_client(uint64_t ticket) {
    return ticket / HAZARD_SLOTS % MAX_CLIENTS;
}

static inline bool holds_lease(const hazard_table *hazards, uint64_t ticket) {
    const hazard_slot *slot = &hazards->slots[ticket % HAZARD_SLOTS];
    return ticket && atomic_load(&slot->resource_id) == LEASE_HAZARD && atomic_load(&slot->value) == ticket;
}

/* A queue's options, as it stores them. Zero is an option that was not given. */
typedef struct {
    uint64_t group_size, capacity, max_attempts;
    uint64_t lag_limit; /* one more than max_lag */
    uint64_t expire_ns, durable;
    char weights[RLSHM_MAX_NAME + 4];
    uint32_t repeats; /* an rlshm_repeats */
} queue_spec;
static_assert(sizeof(queue_spec) == 256, "queue_spec is part of the format");

/* Of a heap's operations, OP_KEYS lists the groups that were set aside, and OP_DELETE discards one. Each
 * operation that changes the queue is answered with a queue_change_reply, unless another struct is named. */
enum {
    /* queue_take_request -> queue_take_reply. After an empty key, the payload has the groups' names, if any,
     * each as a key. */
    OP_TAKE = OP_HEAP_KIND,
    /* Lists a lease's next groups. queue_leased_request, and the key of the group before or an empty one.
     * Reply payload: a leased_group for as many as fit. */
    OP_LEASED,
    OP_SETTLE,  /* queue_settle_request, and the key of one of the lease's groups */
    OP_MARK,    /* queue_mark_request */
    OP_REWIND,  /* queue_mark_choice */
    OP_RELEASE, /* queue_mark_choice */
    OP_END,     /* queue_end_request */
    OP_REQUEUE, /* the key of a group that was set aside */
    OP_STATS,   /* -> rlshm_queue_stats */
    OP_FLUSH,   /* queue_flush_request */
    OP_FINISH,  /* the key of an incomplete group */
    OP_FORWARD, /* queue_forward_request, to the queue that gets the groups */
};

static inline bool queue_op_is_query(uint32_t op) {
    return op == OP_GET || op == OP_GET_MANY || op == OP_KEYS || op == OP_LEASED || op == OP_STATS ||
           op == OP_FLUSH || op == OP_RESERVE;
}

/* PUT_AFTER_RESTART is a repeat with other contents whose first writer has gone. The first sample is kept. */
typedef enum { PUT_REPEAT, PUT_ADDED, PUT_AFTER_RESTART } put_outcome;
/* LEASE_FAILED counts towards max_attempts, and LEASE_RETURNED does not. */
typedef enum { LEASE_FAILED, LEASE_ACKNOWLEDGED, LEASE_RETURNED } lease_outcome;

typedef struct {
    queue_spec spec;
    uint64_t absent; /* rlshm_queue_option bits: an existing queue must not have those options */
} queue_open_request;

#define NO_COST UINT32_MAX

/* What comes with a sample. In a batch, this is the item's words. */
typedef struct {
    uint64_t index;
    uint64_t version;    /* UINT64_MAX for none */
    uint64_t cost;       /* NO_COST for none */
    uint64_t group_size; /* in a forward: how many samples its group has */
} sample_labels;
static_assert(sizeof(sample_labels) == ITEM_WORDS * sizeof(uint64_t), "");

typedef struct {
    heap_put_request put; /* it has no digest if the sample's group has no name */
    sample_labels labels;
} queue_put_request;

/* A group's key is its name and, if other groups may have that name, a suffix: a mark and 16 hexadecimal
 * digits. The digits count up for a name that is used again, and identify the source of a forwarded group. */
#define SUFFIX_BYTES 17
#define REUSE_MARK "\x1f"
#define FORWARD_MARK "\x1e"

static inline size_t group_name_length(const char *key, bool names_are_reused) {
    size_t length = strlen(key);
    const char *mark = length > SUFFIX_BYTES ? key + length - SUFFIX_BYTES : "";
    bool has_suffix = *mark == FORWARD_MARK[0] || (*mark == REUSE_MARK[0] && names_are_reused);
    return has_suffix ? length - SUFFIX_BYTES : length;
}

typedef struct {
    heap_batch_request batch;
    uint64_t ticket, group_count; /* of the lease */
    char source[RLSHM_MAX_NAME + 8];
} queue_forward_request;

typedef struct {
    uint64_t flush_until_ns; /* for OP_FLUSH; 0 unless the queue is durable */
    uint64_t outcome;        /* of OP_PUT: a put_outcome */
    union {
        uint64_t mark;       /* of OP_MARK */
        uint64_t held_bytes; /* of OP_PUT: the size of the samples that the queue had before it */
    };
} queue_change_reply;

typedef struct {
    uint64_t ticket, index;
} queue_get_request;

typedef struct {
    uint64_t ticket;
    uint64_t least, most; /* groups */
    uint64_t max_cost;    /* 0 for no limit */
} queue_take_request;

typedef struct {
    uint64_t group_count; /* fewer than the least only if the queue is closed */
    uint64_t group_size;
} queue_take_reply;

typedef struct {
    uint64_t ticket;
} queue_leased_request;

/* It is followed by the group's key, and then by its samples' versions (8 bytes each), costs (4) and indexes
 * (2), padded to 8 bytes. */
typedef struct {
    uint64_t name_length; /* how much of the key is the name that the group's writers gave */
    uint64_t begun_ns;    /* with the key, identifies the group until it is rewound */
    uint64_t samples;
} leased_group;

static inline size_t leased_group_bytes(const char *key, uint64_t samples) {
    return sizeof(leased_group) + key_field(key) + round_up(samples * 14, 8);
}
static_assert(sizeof(leased_group) + MAX_KEY + 8 + (size_t)MAX_GROUP_SIZE * 14 <= MAX_PAYLOAD,
              "a group fits");

typedef struct {
    uint64_t ticket;
    uint64_t outcome; /* a lease_outcome */
} queue_settle_request;

typedef struct {
    uint64_t token; /* random, so that a repeat finds the same mark */
} queue_mark_request;

typedef struct {
    uint64_t mark;
} queue_mark_choice;

typedef struct {
    uint64_t is_ended; /* no more puts come */
} queue_end_request;

/* The reply comes once all changes made before `until_ns` are durable or, if that is 0, once the journal can
 * accept changes. */
typedef struct {
    uint64_t until_ns;
} queue_flush_request;
