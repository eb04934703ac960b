/* A queue's rollout groups and marks: their state changes, and rebuilding them from the heap's entries. */
#include "store/queue/server/server.h"
#include "weights/server/server.h"

/* How many names of finished groups are remembered. */
#define KEPT_NAMES 65536
/* A group whose leases have failed this often goes behind the others. */
#define FAILURES_AT_FRONT 2
static_assert(MAX_GROUP_SIZE <= 1 << 4 * INDEX_DIGITS, "");

static const char *sample_key(entry_key *out, const char *name, uint64_t index) {
    return entry_key_of(out, 's', index, INDEX_DIGITS, name);
}

static const char *mark_key(entry_key *out, uint64_t mark) {
    return entry_key_of(out, 'm', mark, 16, "");
}

uint64_t queue_add_to_word(queue *queue, size_t word, uint64_t more) {
    index_set_word(queue->heap, queue->own_entry, word, queue_word(queue, word) + more);
    return queue_word(queue, word);
}

static void set_word(queue *queue, const rollout_group *group, size_t word, uint64_t value) {
    index_set_word(queue->heap, group->entry, word, value);
}

static bool has_sample_words(const entry *sample) {
    return sample->word_count == 1 || sample->word_count == 2;
}

entry *rollout_group_sample(const queue *queue, const rollout_group *group, uint64_t index) {
    entry_key key;
    entry *found = index_find(queue->heap, sample_key(&key, group->name, index));
    return found && has_sample_words(found) ? found : NULL;
}

/* Each state's list is sorted by this key, except that leased groups are in the order they were taken. */
static uint64_t sort_key_of(const rollout_group *group) {
    uint64_t state = word_of(group, STATE);
    return word_of(group, state == RETAINED || state == FINISHED ? ENDED : ARRIVED);
}

static void bucket_insert(queue *queue, rollout_group *group) {
    lease_bucket *bucket = group->bucket = &queue->buckets[word_of(group, TICKET) % LEASE_BUCKETS];
    group->previous_in_bucket = bucket->last;
    group->next_in_bucket = NULL;
    *(bucket->last ? &bucket->last->next_in_bucket : &bucket->first) = group;
    bucket->last = group;
}

static void bucket_remove(rollout_group *group) {
    lease_bucket *bucket = TAKE(group->bucket);
    rollout_group *previous = group->previous_in_bucket, *next = group->next_in_bucket;
    *(previous ? &previous->next_in_bucket : &bucket->first) = next;
    *(next ? &next->previous_in_bucket : &bucket->last) = previous;
}

rollout_group *leased_after(const queue *queue, const rollout_group *group, uint64_t ticket) {
    rollout_group *next = group ? group->next_in_bucket : queue->buckets[ticket % LEASE_BUCKETS].first;
    while (next && word_of(next, TICKET) != ticket)
        next = next->next_in_bucket;
    return next;
}

static void list_insert(queue *queue, rollout_group *group) {
    if (word_of(group, STATE) == LEASED)
        bucket_insert(queue, group);
    typeof(&queue->lists[0]) list = &queue->lists[word_of(group, STATE)];
    bool is_last =
        !list->last || word_of(group, STATE) == LEASED || sort_key_of(list->last) <= sort_key_of(group);
    group->next = is_last ? NULL : list->first;
    while (group->next && sort_key_of(group->next) <= sort_key_of(group))
        group->next = group->next->next;
    group->previous = group->next ? group->next->previous : list->last;
    *(group->previous ? &group->previous->next : &list->first) = group;
    *(group->next ? &group->next->previous : &list->last) = group;
    list->count++;
}

static void list_remove(queue *queue, rollout_group *group) {
    if (group->bucket)
        bucket_remove(group);
    typeof(&queue->lists[0]) list = &queue->lists[word_of(group, STATE)];
    ASSERT(list->count > 0);
    *(group->previous ? &group->previous->next : &list->first) = group->next;
    *(group->next ? &group->next->previous : &list->last) = group->previous;
    list->count--;
}

void rollout_group_move(queue *queue, rollout_group *group, rollout_group_state state) {
    list_remove(queue, group);
    set_word(queue, group, STATE, state);
    list_insert(queue, group);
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
    while (queue->lists[FINISHED].count > KEPT_NAMES) {
        rollout_group *oldest = queue->lists[FINISHED].first;
        list_remove(queue, oldest);
        group_names_remove(&queue->names, oldest);
        repeats_forget(queue, oldest->name);
        index_remove(queue->heap, oldest->entry);
        free(oldest);
    }
}

void rollout_group_finish(queue *queue, rollout_group *group) {
    uint64_t now = queue_add_to_word(queue, CLOCK, 1);
    list_remove(queue, group);
    set_word(queue, group, STATE, FINISHED);
    set_word(queue, group, ENDED, now);
    list_insert(queue, group);
    drop_samples(queue, group);
    forget_oldest_names(queue);
    heap_wake(queue->heap);
}

/* Makes the rollout_group for an entry. The caller puts it in a list. */
static rlshm_result rollout_group_new(queue *queue, entry *entry, rollout_group **out) {
    AUTO_FREE rollout_group *made = malloc(sizeof *made);
    if (!made)
        return fail_memory();
    *made = (rollout_group){.name = entry->key + 1, .entry = entry, .oldest_version = UINT64_MAX};
    TRY(group_names_add(&queue->names, made));
    *out = TAKE(made);
    return RLSHM_OK;
}

static void count_sample(rollout_group *group, const entry *sample) {
    bool has_cost = group->cost != UINT64_MAX && sample_cost(sample) != NO_COST;
    group->cost = has_cost ? group->cost + sample_cost(sample) : UINT64_MAX;
    group->members++;
    group->oldest_version = MIN(group->oldest_version, entry_words(sample)[0]);
}

static bool is_stale(const queue *queue, const rollout_group *group) {
    return queue->spec.lag_limit && !(word_of(group, FLAGS) & IS_REPLAY) &&
           queue->weights_version >= queue->spec.lag_limit &&
           group->oldest_version <= queue->weights_version - queue->spec.lag_limit;
}

static void drop_stale(queue *queue, rollout_group *group) {
    rollout_group_finish(queue, group);
    queue_add_to_word(queue, STALE, 1);
}

/* Drops a filling group if it is stale, or makes it ready if it is whole. */
static void check_filling_group(queue *queue, rollout_group *group) {
    if (word_of(group, STATE) != FILLING)
        return;
    if (is_stale(queue, group)) {
        drop_stale(queue, group);
    } else if (group->members == whole_size(queue, group)) {
        set_word(queue, group, ARRIVED, queue_add_to_word(queue, CLOCK, 1));
        rollout_group_move(queue, group, READY);
    }
}

void rollout_group_mark_replay(queue *queue, const rollout_group *group) {
    set_word(queue, group, FLAGS, word_of(group, FLAGS) | IS_REPLAY);
}

void rollout_group_finish_early(queue *queue, rollout_group *group) {
    set_word(queue, group, FLAGS, word_of(group, FLAGS) % EARLY_SIZE + group->members * EARLY_SIZE);
    if (word_of(group, STATE) == ASIDE)
        rollout_group_move(queue, group, FILLING);
    check_filling_group(queue, group);
}

rlshm_result rollout_group_add_sample(queue *queue, const char *name, uint64_t flags, sample_labels labels,
                                      slab_ref object) {
    rollout_group *group = rollout_group_find(queue, name);
    entry *added;
    entry_key key;
    if (!group) {
        uint64_t words[GROUP_WORDS] = {[STATE] = FILLING,
                                       [ARRIVED] = queue_add_to_word(queue, CLOCK, 1),
                                       [BEGUN_NS] = wall_clock_ns(),
                                       [FLAGS] = flags};
        if (labels.group_size < queue->spec.group_size)
            words[FLAGS] += labels.group_size * EARLY_SIZE;
        TRY(index_add(queue->heap, entry_key_of(&key, 'g', 0, 0, name), words, GROUP_WORDS, (slab_ref){0},
                      &added));
        if (rollout_group_new(queue, added, &group) != RLSHM_OK) {
            index_remove(queue->heap, added);
            return RLSHM_E_NO_SPACE;
        }
        list_insert(queue, group);
    }
    TRY(index_add(queue->heap, sample_key(&key, name, labels.index),
                  (uint64_t[]){labels.version, labels.cost}, labels.cost < NO_COST ? 2 : 1, object, &added));
    count_sample(group, added);
    queue_add_to_word(queue, PUTS, 1);
    check_filling_group(queue, group);
    return RLSHM_OK;
}

/* The live client whose hazard table has the ticket, or NULL. */
static const client_info *leaseholder_of(const queue *queue, uint64_t ticket) {
    const client_info *client = resource_next_client(queue->heap->resource, &(size_t){ticket_client(ticket)});
    return client && holds_lease(client->hazards, ticket) ? client : NULL;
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

/* After a power cut, a durable queue may have samples of versions that its weights have lost, and whose
 * numbers will be used again. Their lag cannot be measured. But their puts were confirmed to the writers, so
 * their groups are set aside rather than dropped. */
static void set_aside_lost_versions(queue *queue, uint64_t version) {
    uint64_t count = 0;
    for (rollout_group_state state = FILLING; state <= LEASED; state++)
        for (rollout_group *each = queue->lists[state].first, *next; each; each = next) {
            next = each->next;
            bool is_in_use = state == LEASED && leaseholder_of(queue, word_of(each, TICKET));
            if (is_in_use || word_of(each, FLAGS) & IS_REPLAY || !has_version_above(queue, each, version))
                continue;
            rollout_group_move(queue, each, ASIDE);
            count++;
        }
    if (count)
        log_line("queue \"%s\": %" PRIu64 " groups are set aside, since weights \"%s\" are back at version "
                 "%" PRIu64 " and later ones made them",
                 queue->heap->resource->record->name, count, queue->spec.weights, version);
}

void queue_enforce_limits(queue *queue) {
    const server_resource *weights = weights_of(queue);
    uint64_t version = queue_weights_version(queue), weights_id = weights ? weights->record->id : 1;
    if (UNLIKELY(queue->spec.lag_limit && weights_id != queue->weights_id))
        set_aside_lost_versions(queue, version);
    queue->weights_id = weights_id;
    bool is_newer = version > queue->weights_version;
    queue->weights_version = version;
    for (rollout_group_state state = FILLING; is_newer && state <= READY; state++)
        for (rollout_group *each = queue->lists[state].first, *next; each; each = next) {
            next = each->next;
            if (is_stale(queue, each))
                drop_stale(queue, each);
        }
    for (rollout_group *oldest; queue->spec.expire_ns && (oldest = queue->lists[FILLING].first) &&
                                word_of(oldest, BEGUN_NS) + queue->spec.expire_ns <= wall_clock_ns();) {
        rollout_group_move(queue, oldest, ASIDE);
        queue_add_to_word(queue, EXPIRED, 1);
    }
}

bool queue_is_leased_to(const queue *queue, const client_info *client) {
    for (const rollout_group *each = queue->lists[LEASED].first; each; each = each->next) {
        const client_info *taker = leaseholder_of(queue, word_of(each, TICKET));
        if (taker && clients_share_process(taker, client))
            return true;
    }
    return false;
}

/* Takes back the attempt of a lease that ends with no failure. The ticket is cleared first, because a group
 * with a ticket and no attempts looks acknowledged to queue_serve_settle(). */
static void refund_attempt(queue *queue, const rollout_group *group) {
    set_word(queue, group, TICKET, 0);
    set_word(queue, group, ATTEMPTS, word_of(group, ATTEMPTS) - (word_of(group, ATTEMPTS) > 0));
}

static bool is_forwarded(const queue *queue, const rollout_group *group) {
    return word_of(group, ENDED) == queue->heap->resource_id;
}

/* The first group of a lease or, if `ticket` is 0, of any. */
static const rollout_group *first_leased(const queue *queue, uint64_t ticket) {
    return ticket ? leased_after(queue, NULL, ticket) : queue->lists[LEASED].first;
}

/* Acknowledges the leases that were forwarded and then let go, once the groups are safe in their next queue.
 */
static void acknowledge_forwarded(queue *queue, uint64_t ticket) {
    for (const rollout_group *each = first_leased(queue, ticket); each;) {
        uint64_t own = word_of(each, TICKET);
        if (!is_forwarded(queue, each) || (!ticket && leaseholder_of(queue, own))) {
            each = ticket ? leased_after(queue, each, ticket) : each->next;
        } else if (journals_are_durable(queue->forwarded_ns)) {
            queue_acknowledge(queue, own);
            each = first_leased(queue, ticket);
        } else {
            return;
        }
    }
}

uint64_t queue_return_leases(queue *queue, uint64_t ticket, bool is_failure) {
    uint64_t count = 0, behind = 0;
    acknowledge_forwarded(queue, ticket);
    rollout_group *last = ticket ? queue->buckets[ticket % LEASE_BUCKETS].last : queue->lists[LEASED].last;
    for (rollout_group *each = last, *next; each; each = next) {
        next = ticket ? each->previous_in_bucket : each->previous;
        uint64_t own = word_of(each, TICKET);
        if ((ticket ? own != ticket : own && leaseholder_of(queue, own)) || is_forwarded(queue, each))
            continue;
        if (!is_failure)
            refund_attempt(queue, each);
        bool has_failed =
            is_failure && queue->spec.max_attempts && word_of(each, ATTEMPTS) >= queue->spec.max_attempts;
        if (is_failure && word_of(each, ATTEMPTS) >= FAILURES_AT_FRONT) {
            /* The groups are visited newest first, so their new arrival numbers count down. */
            behind = behind ? behind - 1 : queue_add_to_word(queue, CLOCK, queue->lists[LEASED].count);
            set_word(queue, each, ARRIVED, behind);
        }
        if (!has_failed && is_stale(queue, each)) {
            drop_stale(queue, each);
        } else {
            rollout_group_move(queue, each, has_failed ? ASIDE : READY);
            queue_add_to_word(queue, has_failed ? FAILED : REDELIVERED, 1);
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
    entry_key key;
    return index_find(queue->heap, mark_key(&key, mark));
}

uint64_t mark_number(const entry *mark) {
    return strtoull(mark->key + 1, NULL, 16);
}

rlshm_result mark_add(queue *queue, uint64_t token, entry **out) {
    entry_key key;
    return index_add(queue->heap, mark_key(&key, queue_add_to_word(queue, CLOCK, 1)), &token, 1,
                     (slab_ref){0}, out);
}

/* Finishes the retained groups that no mark can rewind to. */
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
    index_set_word(queue->heap, queue->own_entry, PENDING_TICKET, ticket);
    for (rollout_group *each; (each = leased_after(queue, NULL, ticket));) {
        set_word(queue, each, ENDED, queue_add_to_word(queue, CLOCK, 1));
        set_word(queue, each, ATTEMPTS, 0);
        rollout_group_move(queue, each, RETAINED);
        queue_add_to_word(queue, ACKNOWLEDGED, 1);
    }
    index_set_word(queue->heap, queue->own_entry, PENDING_TICKET, 0);
    drop_unmarked(queue);
}

/* The newest group goes first, so that each is inserted at the front of the ready list. Later marks belong to
 * the run that is being done over. Each group begins anew, or a queue that it was forwarded to would take the
 * next forward for a repeat. */
void queue_rewind(queue *queue, uint64_t mark) {
    index_set_word(queue->heap, queue->own_entry, PENDING_MARK, mark);
    for (rollout_group *each; (each = queue->lists[RETAINED].last) && word_of(each, ENDED) > mark;) {
        uint64_t now_ns = wall_clock_ns();
        set_word(queue, each, BEGUN_NS, MAX(now_ns, word_of(each, BEGUN_NS) + 1));
        rollout_group_mark_replay(queue, each);
        rollout_group_move(queue, each, READY);
        queue_add_to_word(queue, REPLAYED, 1);
    }
    for (entry *each = mark_after(queue, NULL), *next; each; each = next) {
        next = mark_after(queue, each);
        if (mark_number(each) > mark)
            index_remove(queue->heap, each);
    }
    index_set_word(queue->heap, queue->own_entry, PENDING_MARK, 0);
}

static int compare_sort_keys(const void *a, const void *b) {
    return COMPARE(sort_key_of(*(rollout_group *const *)a), sort_key_of(*(rollout_group *const *)b));
}

/* Counts a sample towards its group, or removes it if the group is missing or finished. */
static void recount(void *context, entry *sample) {
    queue *queue = context;
    if (sample->key[0] != 's')
        return;
    rollout_group *group = strlen(sample->key) > INDEX_DIGITS && has_sample_words(sample)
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
        TRY(rollout_group_new(queue, each, &all[count++]));
    }
    index_each(queue->heap, recount, queue);
    qsort((void *)all, count, sizeof(rollout_group *), compare_sort_keys);
    for (size_t i = 0; i < count; i++)
        list_insert(queue, all[i]);
    for (size_t i = 0; i < count; i++) { /* only a salvage leaves a once-whole group short of samples */
        uint64_t state = word_of(all[i], STATE);
        if (state >= READY && state <= RETAINED && all[i]->members < whole_size(queue, all[i]))
            rollout_group_move(queue, all[i], ASIDE);
    }
    for (rollout_group *each = queue->lists[FILLING].first, *next; each; each = next) {
        next = each->next;
        check_filling_group(queue, each);
    }
    if (queue_word(queue, PENDING_TICKET))
        queue_acknowledge(queue, queue_word(queue, PENDING_TICKET));
    if (queue_word(queue, PENDING_MARK))
        queue_rewind(queue, queue_word(queue, PENDING_MARK));
    drop_unmarked(queue);
    return RLSHM_OK;
}
