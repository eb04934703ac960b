/* The server side of a queue. In this folder, a "group" is a rollout group.
 *
 * The queue's state is in the entries of its heap. The first letter of a key says what the entry is:
 *
 *   "h"                the queue's own entry
 *   "g" name           a rollout group
 *   "s" index name     a sample, with its object
 *   "f" number name    the fingerprints of a group's samples, which outlast the samples
 *   "m" number         a mark
 *
 * A group changes state in a single store. An acknowledgement or a rewind changes many groups, so it is first
 * recorded in the queue's own entry, and the next supervisor finishes it after a crash.
 */
#pragma once

#include "base/text.h"
#include "disk/journal.h"
#include "store/heap/server/heap.h"
#include "store/queue/protocol.h"

/* The words of the queue's own entry. */
enum {
    CLOCK,          /* a counter that numbers arrivals, acknowledgements and marks */
    IS_ENDED,       /* puts are refused */
    PENDING_TICKET, /* the lease that is being acknowledged, or 0 */
    PENDING_MARK,   /* the mark that is being rewound to, or 0 */
    PUTS,           /* from here on, the counters of rlshm_queue_stats */
    DUPLICATES,
    ACKNOWLEDGED,
    REDELIVERED,
    REPLAYED,
    STALE,
    FAILED,
    EXPIRED,
    QUEUE_WORDS
};

/* The words of a group's entry. A sample's words are its version and, if it has one, its cost. A mark's one
 * word is its request's token. */
enum {
    STATE,   /* a rollout_group_state */
    ARRIVED, /* the CLOCK when it was begun, became whole or was sent to the back */
    /* The CLOCK when it was acknowledged or finished. While it is leased, the queue's resource id here says
     * that it has been forwarded. A queue that is loaded from disk has another id, so that mark lapses. */
    ENDED,
    BEGUN_NS, /* the wall-clock time of its first sample, or of its last rewind */
    TICKET,   /* of its last lease */
    ATTEMPTS, /* how often it has been leased without being acknowledged or given back */
    FLAGS,    /* the bits below, plus EARLY_SIZE times the number of its samples if it was finished early */
    GROUP_WORDS
};

#define IS_REPLAY 1  /* the group was rewound or requeued, so max_lag does not apply */
#define IS_UNNAMED 2 /* its name is not a writer's choice, and it has no fingerprints */
#define EARLY_SIZE 256

#define OWN_KEY "h"
#define INDEX_DIGITS 3 /* in a sample's key */

/* The usual path is from FILLING to FINISHED, in order. A lease that ends without an acknowledgement, a
 * rewind and a requeue lead back to READY. A stale or discarded group goes straight to FINISHED. */
typedef enum {
    FILLING, /* some samples are missing */
    READY,
    LEASED,
    RETAINED, /* acknowledged, and kept while a mark could rewind to it */
    FINISHED, /* only its name is left, so that a repeat adds nothing */
    ASIDE,    /* expired, failed too often or damaged: kept until it is requeued or discarded */
    STATES
} rollout_group_state;

typedef struct rollout_group {
    const char *name; /* points into the entry's key */
    entry *entry;
    uint64_t members, oldest_version;      /* the number of its samples, and their lowest version */
    uint64_t cost;                         /* of all its samples, or UINT64_MAX if one has none */
    struct rollout_group *previous, *next; /* in the list of its state */
    /* While it is leased, it is also in the list of the groups whose tickets have the same remainder. */
    struct lease_bucket *bucket;
    struct rollout_group *previous_in_bucket, *next_in_bucket;
    struct rollout_group *next_by_name; /* in its bucket of `group_names` */
    uint32_t name_hash;
} rollout_group;

/* A hash table of all the groups. It starts zeroed. */
typedef struct {
    rollout_group **buckets;
    size_t count, room; /* of buckets; the room is a power of two */
    size_t groups;
} group_names;

#define LEASE_BUCKETS 4093

typedef struct lease_bucket {
    rollout_group *first, *last;
} lease_bucket;

typedef struct queue {
    heap *heap;
    queue_spec spec;
    entry *own_entry;
    group_names names;
    struct {
        rollout_group *first, *last;
        uint64_t count;
    } lists[STATES];
    lease_bucket buckets[LEASE_BUCKETS];
    int64_t sweep_after_ns; /* until then, a take that has groups does not look for leases that were let go */
    uint64_t weights_version; /* the weights' newest version at the last queue_enforce_limits() */
    uint64_t weights_id;      /* their resource id then, or 1 if there were none; 0 before the first call */
    int64_t forwarded_ns;     /* no lease was forwarded after this time */
    bool told_of_restart;     /* a PUT_AFTER_RESTART has been logged */
} queue;

typedef struct {
    char text[MAX_ENTRY_KEY + 1];
} entry_key;

/* Writes a key of a letter, a number with that many digits, and a name. Returns its text. */
static inline const char *entry_key_of(entry_key *out, char letter, uint64_t number, int digits,
                                       const char *name) {
    out->text[0] = letter;
    size_t length = strnlen(name, MAX_ENTRY_KEY - 1 - (size_t)digits);
    *(char *)mempcpy(hex_write(out->text + 1, number, digits), name, length) = '\0';
    return out->text;
}

static inline uint64_t word_of(const rollout_group *group, size_t word) {
    return entry_words(group->entry)[word];
}

/* The number of samples with which the group is whole. */
static inline uint64_t whole_size(const queue *queue, const rollout_group *group) {
    return word_of(group, FLAGS) / EARLY_SIZE ? word_of(group, FLAGS) / EARLY_SIZE : queue->spec.group_size;
}

static inline uint64_t sample_cost(const entry *sample) {
    return sample->word_count > 1 ? MIN(entry_words(sample)[1], NO_COST) : NO_COST;
}

static inline uint64_t queue_word(const queue *queue, size_t word) {
    return entry_words(queue->own_entry)[word];
}

/* Adds to a word of the queue's own entry, and returns the new value. */
uint64_t queue_add_to_word(queue *queue, size_t word, uint64_t more);

/* Builds the groups and their lists from the heap's entries, and finishes any change that a crash cut
 * short. */
rlshm_result queue_rebuild(queue *queue);

/* The entry of a group's sample, or NULL. */
entry *rollout_group_sample(const queue *queue, const rollout_group *group, uint64_t index);
/* Adds a sample, and its group with `flags` if that is new. Call index_prepare() first. */
rlshm_result rollout_group_add_sample(queue *queue, const char *name, uint64_t flags, sample_labels labels,
                                      slab_ref object);
/* Makes an incomplete group ready with the samples that it has. */
void rollout_group_finish_early(queue *queue, rollout_group *group);
void rollout_group_mark_replay(queue *queue, const rollout_group *group);
/* The newest version of the weights that the queue measures lag by, or 0 if there is none. */
uint64_t queue_weights_version(const queue *queue);
void rollout_group_move(queue *queue, rollout_group *group, rollout_group_state state);
/* Moves a group to FINISHED, and drops its samples. */
void rollout_group_finish(queue *queue, rollout_group *group);

/* The lease's next group after `group`, or its first if `group` is NULL. */
rollout_group *leased_after(const queue *queue, const rollout_group *group, uint64_t ticket);

/* Drops the groups that exceed max_lag, and sets aside those that have expired. */
void queue_enforce_limits(queue *queue);
/* Takes back the groups of the lease with `ticket` or, if that is 0, of every lease whose ticket is in no
 * live hazard table. Returns the number of groups. */
uint64_t queue_return_leases(queue *queue, uint64_t ticket, bool is_failure);
/* True if any client in the same process as `client` has a lease. */
bool queue_is_leased_to(const queue *queue, const client_info *client);
void queue_acknowledge(queue *queue, uint64_t ticket);

/* ---- group_names.c ---- */

rollout_group *rollout_group_find(const queue *queue, const char *name);
rlshm_result group_names_add(group_names *names, rollout_group *group);
void group_names_remove(group_names *names, const rollout_group *group);
void queue_free_groups(queue *queue);

/* ---- repeats.c: a put whose group and index have been used before ---- */

/* Decides whether a put is a repeat. If the sample is to be added, `*out` gets its group's stored name. */
rlshm_result repeats_classify_put(const queue *queue, const char *name, uint64_t index, uint64_t digest,
                                  entry_key *out, put_outcome *outcome);
/* Records a sample's fingerprint. Call it after index_prepare(), and before the sample is added. */
rlshm_result repeats_record(queue *queue, const char *group, uint64_t index, uint64_t digest,
                            const client_info *writer);
/* The groups that have a name, whatever their suffixes: the one after `group`, or the first if that is NULL.
 */
rollout_group *repeats_next_named(const queue *queue, const char *name, const rollout_group *group);
void repeats_forget(queue *queue, const char *group);
/* The length of a group's stored name without its suffix, which is the name that the writers gave. */
size_t repeats_name_length(const queue *queue, const char *group);

/* ---- replay_journal.c ---- */

/* The kind's `replay_journal`. */
rlshm_result queue_replay_journal(journal_reader *reader, const manifest_entry *base,
                                  const directory *base_directory, const directory *into,
                                  manifest_entry *out);

/* ---- requests.c ---- */

/* The resource's queue, which queue_begin_request() has built before any handler runs. */
static inline queue *queue_in(const server_resource *resource) {
    return ((heap *)resource->running)->kind_state;
}

/* Returns RESULT_AGAIN for a request that waits for `what`. */
rlshm_result queue_await(queue *queue, const char *what);
/* Asks the journal to admit a change. A request that an earlier supervisor may have half served is always
 * admitted, since it must be finished whatever the disk does. */
rlshm_result queue_admit(const queue *queue, uint64_t object_bytes, const server_call *call);

extern const request_handler queue_handlers[];
rlshm_result queue_begin_request(server_resource *resource, const server_call *call);
void queue_finish_request(server_resource *resource, const server_call *call);

/* ---- puts.c and leases.c: the handlers of the operations with these names ---- */

rlshm_result queue_serve_put(server_resource *resource, const server_call *call);
rlshm_result queue_serve_put_many(server_resource *resource, const server_call *call);
rlshm_result queue_serve_forward(server_resource *resource, const server_call *call);
rlshm_result queue_serve_take(server_resource *resource, const server_call *call);
rlshm_result queue_serve_leased(server_resource *resource, const server_call *call);
rlshm_result queue_serve_get(server_resource *resource, const server_call *call);
rlshm_result queue_serve_get_many(server_resource *resource, const server_call *call);
rlshm_result queue_serve_settle(server_resource *resource, const server_call *call);

static inline rlshm_result fail_lease(void) {
    return fail(RLSHM_E_NOT_FOUND,
                "the lease has ended, as by a restore, and its groups are handed out again");
}

/* ---- kind.c ---- */

/* The resource's queue, which is built on first use. */
rlshm_result queue_of(server_resource *resource, queue **out);
/* Starts the journal of a durable queue, unless it has one. */
rlshm_result queue_ensure_journal(queue *queue);
rlshm_result queue_serve_open(server_resource *resource, const server_call *call);
rlshm_queue_stats queue_stats(const queue *queue);

/* ---- rollout_groups.c: marks ---- */

entry *mark_find(const queue *queue, uint64_t mark);
/* The mark after `mark`, or the first if `mark` is NULL. Returns NULL at the end. */
entry *mark_after(const queue *queue, const entry *mark);
uint64_t mark_number(const entry *mark);
/* Call index_prepare() first. */
rlshm_result mark_add(queue *queue, uint64_t token, entry **out);
/* Removes a mark, and finishes the groups that only it retained. */
void mark_release(queue *queue, entry *mark);
/* Makes the groups that were acknowledged since `mark` ready again, and removes all later marks. */
void queue_rewind(queue *queue, uint64_t mark);
