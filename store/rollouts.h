/* The supervisor's state of a queue. Its heap has an entry for itself ("h"), for each group ("g" and the
 * name), for each sample ("s", the index and the group's name) and for each mark ("m" and its number).
 *
 * A group changes its state by one store. An acknowledgement and a rewind change many, so each is first noted
 * in the queue's own entry, and is finished after a restart.
 */
#pragma once

#include "store/heap.h"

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

typedef enum {
    FILLING,
    READY,
    LEASED,
    RETAINED, /* acknowledged since a mark */
    FINISHED, /* only its name is left, so that a repeat adds nothing */
    ASIDE,
    STATES
} group_state;

typedef struct rollouts {
    const char *name; /* in its entry */
    entry *entry;
    uint64_t members, oldest_version;
    struct rollouts *before, *after;
} rollouts;

typedef struct {
    heap *heap;
    queue_spec spec;
    entry *own;
    void *by_name; /* a search tree of the groups */
    struct {
        rollouts *first, *last;
        uint64_t count;
    } lists[STATES];
    uint64_t judged_at; /* the version of the weights at the last look for stale groups */
} queue;

static inline uint64_t word_of(const rollouts *group, size_t word) {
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

rollouts *group_find(const queue *queue, const char *name);
entry *group_sample(const queue *queue, const rollouts *group, uint64_t index);
/* After index_prepare(). The group is made if there is none. */
rlshm_result group_add_sample(queue *queue, const char *name, uint64_t index, uint64_t version, place object);
void group_move(queue *queue, rollouts *group, group_state state);
/* Drops its samples. */
void group_finish(queue *queue, rollouts *group);

/* Drops stale groups, and sets aside those that have expired. */
void queue_judge(queue *queue);
/* Hands out again the groups of one lease or, with 0, of all that are in no live ledger. Returns how many. */
uint64_t queue_return(queue *queue, uint64_t ticket);
void queue_acknowledge(queue *queue, uint64_t ticket);

entry *mark_find(const queue *queue, uint64_t mark);
/* The first mark, or the one after another. */
entry *mark_after(const queue *queue, const entry *mark);
uint64_t mark_number(const entry *mark);
rlshm_result mark_add(queue *queue, uint64_t token, entry **out);
void mark_release(queue *queue, entry *mark);
void queue_rewind(queue *queue, uint64_t mark);
