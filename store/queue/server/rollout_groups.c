/* The states of a queue's groups. */
#include <search.h>

#include "store/queue/server/server.h"
#include "weights/server/server.h"

/* How many names of finished groups are remembered. */
#define KEPT_NAMES 65536
/* A group whose leases have failed this often goes behind the others. */
#define FAILURES_AT_FRONT 2
static_assert(MAX_GROUP_SIZE <= 1 << 4 * INDEX_DIGITS, "");

static key sample_key(const char *name, uint64_t index) {
    key made;
    snprintf(made.text, sizeof made.text, "s%0*" PRIx64 "%s", INDEX_DIGITS, index, name);
    return made;
}

static key mark_key(uint64_t mark) {
    key made;
    snprintf(made.text, sizeof made.text, "m%016" PRIx64, mark);
    return made;
}

uint64_t queue_count(queue *queue, size_t word, uint64_t more) {
    index_set_word(queue->heap, queue->own, word, queue_word(queue, word) + more);
    return queue_word(queue, word);
}

static void set(queue *queue, const rollout_group *group, size_t word, uint64_t value) {
    index_set_word(queue->heap, group->entry, word, value);
}

static int compare_names(const void *a, const void *b) {
    return strcmp(((const rollout_group *)a)->name, ((const rollout_group *)b)->name);
}

rollout_group *rollout_group_find(const queue *queue, const char *name) {
    rollout_group **found = tfind(&(rollout_group){name}, &queue->by_name, compare_names);
    return found ? *found : NULL;
}

entry *rollout_group_sample(const queue *queue, const rollout_group *group, uint64_t index) {
    entry *found = index_find(queue->heap, sample_key(group->name, index).text);
    return found && found->word_count == 1 ? found : NULL;
}

/* Each list is in this order, but for that of leased groups, which is as they were taken. */
static uint64_t rank_of(const rollout_group *group) {
    uint64_t state = word_of(group, STATE);
    return word_of(group, state == RETAINED || state == FINISHED ? ENDED : ARRIVED);
}

static void enlist(queue *queue, rollout_group *group) {
    typeof(&queue->lists[0]) list = &queue->lists[word_of(group, STATE)];
    bool is_last = !list->last || word_of(group, STATE) == LEASED || rank_of(list->last) <= rank_of(group);
    group->after = is_last ? NULL : list->first;
    while (group->after && rank_of(group->after) <= rank_of(group))
        group->after = group->after->after;
    group->before = group->after ? group->after->before : list->last;
    *(group->before ? &group->before->after : &list->first) = group;
    *(group->after ? &group->after->before : &list->last) = group;
    list->count++;
}

static void delist(queue *queue, const rollout_group *group) {
    typeof(&queue->lists[0]) list = &queue->lists[word_of(group, STATE)];
    *(group->before ? &group->before->after : &list->first) = group->after;
    *(group->after ? &group->after->before : &list->last) = group->before;
    list->count--;
}

void rollout_group_move(queue *queue, rollout_group *group, rollout_group_state state) {
    delist(queue, group);
    set(queue, group, STATE, state);
    enlist(queue, group);
    heap_wake(queue->heap);
}

static void drop_samples(queue *queue, rollout_group *group) {
    for (uint64_t index = 0; group->members && index < queue->spec.group_size; index++) {
        entry *sample = rollout_group_sample(queue, group, index);
        if (sample)
            index_remove(queue->heap, sample);
    }
    group->members = 0;
}

static void forget_oldest_names(queue *queue) {
    for (rollout_group *oldest; queue->lists[FINISHED].count > KEPT_NAMES; free(oldest)) {
        delist(queue, oldest = queue->lists[FINISHED].first);
        tdelete(oldest, &queue->by_name, compare_names);
        repeats_forget(queue, oldest->name);
        index_remove(queue->heap, oldest->entry);
    }
}

void rollout_group_finish(queue *queue, rollout_group *group) {
    uint64_t now = queue_count(queue, CLOCK, 1);
    delist(queue, group);
    set(queue, group, STATE, FINISHED);
    set(queue, group, ENDED, now);
    enlist(queue, group);
    drop_samples(queue, group);
    forget_oldest_names(queue);
    heap_wake(queue->heap);
}

static rlshm_result adopt(queue *queue, entry *entry, rollout_group **out) {
    AUTO_FREE rollout_group *made = malloc(sizeof *made);
    if (made)
        *made = (rollout_group){entry->key + 1, entry, .oldest_version = UINT64_MAX};
    if (!made || !tsearch(made, &queue->by_name, compare_names))
        return fail_memory();
    *out = TAKE(made);
    return RLSHM_OK;
}

static void count_sample(rollout_group *group, const entry *sample) {
    group->members++;
    group->oldest_version = MIN(group->oldest_version, entry_words(sample)[0]);
}

static bool is_stale(const queue *queue, const rollout_group *group) {
    return queue->spec.lag_limit && !word_of(group, IS_REPLAY) && queue->judged_at >= queue->spec.lag_limit &&
           group->oldest_version <= queue->judged_at - queue->spec.lag_limit;
}

static void drop_stale(queue *queue, rollout_group *group) {
    rollout_group_finish(queue, group);
    queue_count(queue, STALE, 1);
}

static void complete(queue *queue, rollout_group *group) {
    if (word_of(group, STATE) != FILLING)
        return;
    if (is_stale(queue, group)) {
        drop_stale(queue, group);
    } else if (group->members == queue->spec.group_size) {
        set(queue, group, ARRIVED, queue_count(queue, CLOCK, 1));
        rollout_group_move(queue, group, READY);
    }
}

rlshm_result rollout_group_add_sample(queue *queue, const char *name, uint64_t index, uint64_t version,
                                      slab_ref object) {
    rollout_group *group = rollout_group_find(queue, name);
    entry *added;
    if (!group) {
        key own;
        snprintf(own.text, sizeof own.text, "g%s", name);
        uint64_t words[GROUP_WORDS] = {FILLING, queue_count(queue, CLOCK, 1), [BEGUN_NS] = wall_clock_ns()};
        TRY(index_add(queue->heap, own.text, words, GROUP_WORDS, (slab_ref){0}, &added));
        if (adopt(queue, added, &group) != RLSHM_OK) {
            index_remove(queue->heap, added);
            return RLSHM_E_NO_SPACE;
        }
        enlist(queue, group);
    }
    TRY(index_add(queue->heap, sample_key(name, index).text, &version, 1, object, &added));
    count_sample(group, added);
    queue_count(queue, PUTS, 1);
    complete(queue, group);
    return RLSHM_OK;
}

/* The live client whose hazard table has the ticket, or NULL. */
static const client_info *leaseholder_of(const queue *queue, uint64_t ticket) {
    const client_info *client;
    for (size_t cursor = 0; (client = resource_next_client(queue->heap->resource, &cursor));)
        if (hazard_table_has(client->hazards, LEASE_HAZARD, ticket))
            return client;
    return NULL;
}

static const server_resource *weights_of(const queue *queue) {
    return queue->spec.lag_limit ? resource_sibling(queue->heap->resource, KIND_WEIGHTS, queue->spec.weights)
                                 : NULL;
}

uint64_t queue_weights_version(const queue *queue) {
    const server_resource *weights = weights_of(queue);
    return weights ? newest_version(newest_recorded(weights)) : 0;
}

static bool has_version_above(const queue *queue, const rollout_group *group, uint64_t version) {
    for (uint64_t index = 0; index < queue->spec.group_size; index++) {
        const entry *sample = rollout_group_sample(queue, group, index);
        if (sample && entry_words(sample)[0] > version)
            return true;
    }
    return false;
}

/* After a power cut a durable queue may be newer than its weights, whose lost numbers will be used again. The
 * lag of such a group cannot be measured, but it was acknowledged, so it is kept. */
static void set_aside_lost_versions(queue *queue, uint64_t version) {
    uint64_t count = 0;
    for (rollout_group_state state = FILLING; state <= LEASED; state++)
        for (rollout_group *each = queue->lists[state].first, *next; each; each = next) {
            next = each->after;
            bool is_in_use = state == LEASED && leaseholder_of(queue, word_of(each, TICKET));
            if (is_in_use || word_of(each, IS_REPLAY) || !has_version_above(queue, each, version))
                continue;
            rollout_group_move(queue, each, ASIDE);
            count++;
        }
    if (count)
        log_line("queue \"%s\": %" PRIu64 " groups are set aside, since weights \"%s\" are back at version "
                 "%" PRIu64 " and later ones made them",
                 queue->heap->resource->record->name, count, queue->spec.weights, version);
}

void queue_judge(queue *queue) {
    const server_resource *weights = weights_of(queue);
    uint64_t version = queue_weights_version(queue), weights_id = weights ? weights->record->id : 1;
    if (UNLIKELY(queue->spec.lag_limit && weights_id != queue->weights_id))
        set_aside_lost_versions(queue, version);
    queue->weights_id = weights_id;
    bool is_newer = version > queue->judged_at;
    queue->judged_at = version;
    for (rollout_group_state state = FILLING; is_newer && state <= READY; state++)
        for (rollout_group *each = queue->lists[state].first, *next; each; each = next) {
            next = each->after;
            if (is_stale(queue, each))
                drop_stale(queue, each);
        }
    for (rollout_group *oldest; queue->spec.expire_ns && (oldest = queue->lists[FILLING].first) &&
                                word_of(oldest, BEGUN_NS) + queue->spec.expire_ns <= wall_clock_ns();) {
        rollout_group_move(queue, oldest, ASIDE);
        queue_count(queue, EXPIRED, 1);
    }
}

bool queue_is_leased_to(const queue *queue, const client_info *client) {
    for (const rollout_group *each = queue->lists[LEASED].first; each; each = each->after) {
        const client_info *taker = leaseholder_of(queue, word_of(each, TICKET));
        if (taker && clients_share_process(taker, client))
            return true;
    }
    return false;
}

/* For a lease that ends with no failure. The ticket is cleared first, so that the group never looks
 * acknowledged under it. */
static void forgive(queue *queue, const rollout_group *group) {
    set(queue, group, TICKET, 0);
    set(queue, group, ATTEMPTS, word_of(group, ATTEMPTS) - (word_of(group, ATTEMPTS) > 0));
}

uint64_t queue_return(queue *queue, uint64_t ticket, bool is_failure) {
    uint64_t count = 0, held = 0, behind = 0;
    for (rollout_group *each = queue->lists[LEASED].last, *next; each; each = next) {
        next = each->before;
        uint64_t own = word_of(each, TICKET);
        if (ticket ? own != ticket : own && (own == held || leaseholder_of(queue, own))) {
            held = own;
            continue;
        }
        if (!is_failure)
            forgive(queue, each);
        bool has_failed =
            is_failure && queue->spec.max_attempts && word_of(each, ATTEMPTS) >= queue->spec.max_attempts;
        if (is_failure && word_of(each, ATTEMPTS) >= FAILURES_AT_FRONT) {
            /* They are visited newest first, so their places are counted down. */
            behind = behind ? behind - 1 : queue_count(queue, CLOCK, queue->lists[LEASED].count);
            set(queue, each, ARRIVED, behind);
        }
        if (!has_failed && is_stale(queue, each)) {
            drop_stale(queue, each);
        } else {
            rollout_group_move(queue, each, has_failed ? ASIDE : READY);
            queue_count(queue, has_failed ? FAILED : REDELIVERED, 1);
        }
        count++;
    }
    return count;
}

entry *mark_after(const queue *queue, const entry *mark) {
    entry *next = index_after(queue->heap, mark ? mark->key : "m", false);
    return next && next->key[0] == 'm' && next->word_count == 1 ? next : NULL;
}

entry *mark_find(const queue *queue, uint64_t mark) {
    return index_find(queue->heap, mark_key(mark).text);
}

uint64_t mark_number(const entry *mark) {
    return strtoull(mark->key + 1, NULL, 16);
}

rlshm_result mark_add(queue *queue, uint64_t token, entry **out) {
    return index_add(queue->heap, mark_key(queue_count(queue, CLOCK, 1)).text, &token, 1, (slab_ref){0}, out);
}

static void drop_unmarked(queue *queue) {
    const entry *oldest = mark_after(queue, NULL);
    for (rollout_group *each;
         (each = queue->lists[RETAINED].first) && (!oldest || word_of(each, ENDED) < mark_number(oldest));)
        rollout_group_finish(queue, each);
}

void mark_release(queue *queue, entry *mark) {
    index_remove(queue->heap, mark);
    drop_unmarked(queue);
}

void queue_acknowledge(queue *queue, uint64_t ticket) {
    index_set_word(queue->heap, queue->own, PENDING_TICKET, ticket);
    for (rollout_group *each = queue->lists[LEASED].first, *next; each; each = next) {
        next = each->after;
        if (word_of(each, TICKET) != ticket)
            continue;
        set(queue, each, ENDED, queue_count(queue, CLOCK, 1));
        set(queue, each, ATTEMPTS, 0);
        rollout_group_move(queue, each, RETAINED);
        queue_count(queue, ACKNOWLEDGED, 1);
    }
    index_set_word(queue->heap, queue->own, PENDING_TICKET, 0);
    drop_unmarked(queue);
}

/* Newest first, so that each goes in at the front. Later marks are of a run that is being done over. */
void queue_rewind(queue *queue, uint64_t mark) {
    index_set_word(queue->heap, queue->own, PENDING_MARK, mark);
    for (rollout_group *each; (each = queue->lists[RETAINED].last) && word_of(each, ENDED) > mark;) {
        set(queue, each, IS_REPLAY, true);
        rollout_group_move(queue, each, READY);
        queue_count(queue, REPLAYED, 1);
    }
    for (entry *each = mark_after(queue, NULL), *next; each; each = next) {
        next = mark_after(queue, each);
        if (mark_number(each) > mark)
            index_remove(queue->heap, each);
    }
    index_set_word(queue->heap, queue->own, PENDING_MARK, 0);
}

static int compare_ranks(const void *a, const void *b) {
    return COMPARE(rank_of(*(rollout_group *const *)a), rank_of(*(rollout_group *const *)b));
}

static void recount(void *context, entry *sample) {
    queue *queue = context;
    if (sample->key[0] != 's')
        return;
    rollout_group *group = strlen(sample->key) > INDEX_DIGITS && sample->word_count == 1
                               ? rollout_group_find(queue, sample->key + 1 + INDEX_DIGITS)
                               : NULL;
    if (group && word_of(group, STATE) != FINISHED)
        count_sample(group, sample);
    else
        index_remove(queue->heap, sample);
}

rlshm_result queue_rebuild(queue *queue) {
    AUTO_FREE rollout_group **all =
        (rollout_group **)calloc(queue->heap->entries + 1, sizeof(rollout_group *));
    size_t count = 0;
    if (!all)
        return fail_memory();
    for (entry *each = index_after(queue->heap, "g", true); each && each->key[0] == 'g';
         each = index_after(queue->heap, each->key, false)) {
        if (each->word_count != GROUP_WORDS || entry_words(each)[STATE] >= STATES ||
            strlen(each->key) > MAX_KEY + 1)
            return fail(RLSHM_E_CORRUPT, "a group's entry is damaged");
        TRY(adopt(queue, each, &all[count++]));
    }
    index_each(queue->heap, recount, queue);
    qsort((void *)all, count, sizeof(rollout_group *), compare_ranks);
    for (size_t i = 0; i < count; i++)
        enlist(queue, all[i]);
    for (size_t i = 0; i < count; i++) { /* only a salvage leaves such a group without a sample */
        uint64_t state = word_of(all[i], STATE);
        if (state >= READY && state <= RETAINED && all[i]->members < queue->spec.group_size)
            rollout_group_move(queue, all[i], ASIDE);
    }
    for (rollout_group *each = queue->lists[FILLING].first, *next; each; each = next) {
        next = each->after;
        complete(queue, each);
    }
    if (queue_word(queue, PENDING_TICKET))
        queue_acknowledge(queue, queue_word(queue, PENDING_TICKET));
    if (queue_word(queue, PENDING_MARK))
        queue_rewind(queue, queue_word(queue, PENDING_MARK));
    drop_unmarked(queue);
    return RLSHM_OK;
}

void queue_forget(queue *queue) {
    tdestroy(TAKE(queue->by_name), free);
}
