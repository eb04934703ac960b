/* The supervisor's state of a queue. Its heap has an entry for itself ("h"), for each group ("g" and the
 * name), for each sample ("s", the index and the group's name) for each mark ("m" and its number), and for
 * the fingerprints of a group's samples ("f"), which outlast the samples.
 *
 * A group changes its state by one store. An acknowledgement and a rewind change many, so each is first noted
 * in the queue's own entry, and is finished after a restart.
 */
#pragma once

#include "disk/journal.h"
#include "store/heap/server/heap.h"
#include "store/queue/protocol.h"

/* The words of the queue's entry. The clock numbers arrivals, acknowledgements and marks. */
enum {
    CLOCK,
    IS_ENDED,
    PENDING_TICKET,
    PENDING_MARK,
    PUTS,
    DUPLICATES,
    ACKNOWLEDGED,
    REDELIVERED,
    REPLAYED,
    STALE,
    FAILED,
    EXPIRED,
    QUEUE_WORDS
};
/* Those of a group. A sample has its version, and a mark the token that asked for it. */
enum { STATE, ARRIVED, ENDED, BEGUN_NS, TICKET, ATTEMPTS, IS_REPLAY, GROUP_WORDS };

#define INDEX_DIGITS 3 /* in a sample's key */

typedef enum {
    FILLING,
    READY,
    LEASED,
    RETAINED, /* acknowledged since a mark */
    FINISHED, /* only its name is left, so that a repeat adds nothing */
    ASIDE,
    STATES
} rollout_group_state;

typedef struct rollout_group {
    const char *name; /* in its entry */
    entry *entry;
    uint64_t members, oldest_version;
    struct rollout_group *before, *after;
} rollout_group;

typedef struct {
    heap *heap;
    queue_spec spec;
    entry *own;
    void *by_name; /* a search tree of the groups */
    struct {
        rollout_group *first, *last;
        uint64_t count;
    } lists[STATES];
    uint64_t judged_at;  /* the version of the weights at the last look for stale groups */
    uint64_t weights_id; /* of those weights, or 1 if there were none; 0 before the first look */
    bool told_of_restart;
} queue;

static inline uint64_t word_of(const rollout_group *group, size_t word) {
    return entry_words(group->entry)[word];
}

static inline uint64_t queue_word(const queue *queue, size_t word) {
    return entry_words(queue->own)[word];
}

/* Returns the sum. */
uint64_t queue_count(queue *queue, size_t word, uint64_t more);

/* Builds the rest from the heap's entries, and finishes what a death left undone. */
rlshm_result queue_rebuild(queue *queue);
void queue_forget(queue *queue);

rollout_group *rollout_group_find(const queue *queue, const char *name);
entry *rollout_group_sample(const queue *queue, const rollout_group *group, uint64_t index);
/* After index_prepare(). The group is made if there is none. */
rlshm_result rollout_group_add_sample(queue *queue, const char *name, uint64_t index, uint64_t version,
                                      slab_ref object);
/* The newest version of the weights that it measures lag by; 0 if there is none. */
uint64_t queue_weights_version(const queue *queue);
void rollout_group_move(queue *queue, rollout_group *group, rollout_group_state state);
/* Drops its samples. */
void rollout_group_finish(queue *queue, rollout_group *group);

/* Drops stale groups, and sets aside those that have expired. */
void queue_judge(queue *queue);
/* Hands out again the groups of one lease or, with 0, of all that are in no live hazard table. Returns how
 * many. */
uint64_t queue_return(queue *queue, uint64_t ticket, bool is_failure);
/* Whether a client of that one's process has a lease. */
bool queue_is_leased_to(const queue *queue, const client_info *client);
void queue_acknowledge(queue *queue, uint64_t ticket);

/* ---- repeats.c: a put whose group and index have been used before ---- */

typedef struct {
    char text[MAX_ENTRY_KEY + 1];
} key;

/* Decides about a put. If it is to be added, `*out` is the key of its group. */
rlshm_result repeats_judge(const queue *queue, const char *name, uint64_t index, uint64_t digest, key *out,
                           put_outcome *outcome);
/* After index_prepare(), and before the sample is added. */
rlshm_result repeats_record(queue *queue, const char *group, uint64_t index, uint64_t digest,
                            const client_info *writer);
void repeats_forget(queue *queue, const char *group);
/* How much of a group's key is the name that its writers gave. */
size_t repeats_name_length(const queue *queue, const char *group);

/* ---- replay_journal.c ---- */

/* The kind's `replay_journal`. */
rlshm_result queue_replay_journal(journal_reader *reader, const manifest_entry *base,
                                  const directory *base_directory, const directory *into,
                                  manifest_entry *out);

/* ---- requests.c ---- */

extern const request_handler queue_handlers[];
rlshm_result queue_begin_request(server_resource *resource, const server_call *call);
void queue_finish_request(server_resource *resource, const server_call *call);

/* ---- kind.c ---- */

/* The resource's queue, which is built on first use. */
rlshm_result queue_of(server_resource *resource, queue **out);
/* Starts the journal of a durable queue, unless it has one. */
rlshm_result queue_keep_journal(queue *queue);
rlshm_result queue_serve_open(server_resource *resource, const server_call *call);
rlshm_queue_stats queue_stats(const queue *queue);

/* ---- marks ---- */

entry *mark_find(const queue *queue, uint64_t mark);
/* The first mark, or the one after another. */
entry *mark_after(const queue *queue, const entry *mark);
uint64_t mark_number(const entry *mark);
rlshm_result mark_add(queue *queue, uint64_t token, entry **out);
void mark_release(queue *queue, entry *mark);
void queue_rewind(queue *queue, uint64_t mark);
