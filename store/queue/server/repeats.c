/* Telling a repeated put from a new sample under an old name.
 *
 * Each sample of a named group leaves a fingerprint: the high half of its digest, and the low half of its
 * writer's client id. An entry has up to MAX_WORDS fingerprints, and lasts as long as the group's name is
 * remembered.
 *
 * With repeats="new", each later group of the same name gets a suffix in its key. The suffixes sort in the
 * order in which the groups were begun.
 */
#include "store/queue/server/server.h"

static_assert(MAX_GROUP_SIZE <= 0x100 * MAX_WORDS, "the number in a fingerprints' key has two digits");

static const char *fingerprints_key(entry_key *out, const char *group, uint64_t index) {
    return entry_key_of(out, 'f', index / MAX_WORDS, 2, group);
}

/* Returns 0 if the sample has no fingerprint, as in an unnamed group. */
static uint64_t fingerprint_of(const queue *queue, const char *group, uint64_t index) {
    entry_key key;
    const entry *found = index_find(queue->heap, fingerprints_key(&key, group, index));
    return found && index % MAX_WORDS < found->word_count ? entry_words(found)[index % MAX_WORDS] : 0;
}

rlshm_result repeats_record(queue *queue, const char *group, uint64_t index, uint64_t digest,
                            const client_info *writer) {
    if (!digest)
        return RLSHM_OK;
    entry_key own;
    entry *found = index_find(queue->heap, fingerprints_key(&own, group, index));
    size_t words = MIN(MAX_WORDS, queue->spec.group_size - index / MAX_WORDS * MAX_WORDS);
    if (!found)
        TRY(index_add(queue->heap, own.text, (uint64_t[MAX_WORDS]){0}, words, (slab_ref){0}, &found));
    if (index % MAX_WORDS < found->word_count)
        index_set_word(queue->heap, found, index % MAX_WORDS, digest >> 32 << 32 | (uint32_t)writer->id);
    return RLSHM_OK;
}

void repeats_forget(queue *queue, const char *group) {
    for (uint64_t index = 0; index < queue->spec.group_size; index += MAX_WORDS) {
        entry_key key;
        entry *found = index_find(queue->heap, fingerprints_key(&key, group, index));
        if (found)
            index_remove(queue->heap, found);
    }
}

size_t repeats_name_length(const queue *queue, const char *group) {
    return group_name_length(group, queue->spec.repeats == RLSHM_REPEATS_NEW);
}

/* The next group after `group` that has `name` and a suffix with this mark. If `group` is NULL, the first
 * such group. */
static rollout_group *next_with_mark(const queue *queue, const char *name, const char *mark,
                                     const rollout_group *group) {
    entry_key prefix;
    size_t length = (size_t)snprintf(prefix.text, sizeof prefix.text, "g%s%s", name, mark);
    bool is_first = !group || strncmp(group->entry->key, prefix.text, length) != 0;
    const entry *next = index_after(queue->heap, is_first ? prefix.text : group->entry->key, false);
    return next && strncmp(next->key, prefix.text, length) == 0 ? rollout_group_find(queue, next->key + 1)
                                                                : NULL;
}

static rollout_group *later_group(const queue *queue, const char *name, const rollout_group *group) {
    return next_with_mark(queue, name, REUSE_MARK, group);
}

rollout_group *repeats_next_named(const queue *queue, const char *name, const rollout_group *group) {
    rollout_group *next = group ? NULL : rollout_group_find(queue, name);
    if (!next && !(group && group->name[strlen(name)] == FORWARD_MARK[0]))
        next = later_group(queue, name, group);
    return next ? next : next_with_mark(queue, name, FORWARD_MARK, group);
}

/* True if the group can take no sample at `index`. */
static bool is_taken(const queue *queue, const rollout_group *group, uint64_t index) {
    return word_of(group, STATE) == FINISHED || group->members == whole_size(queue, group) ||
           rollout_group_sample(queue, group, index);
}

static const client_info *find_writer(const queue *queue, uint64_t fingerprint) {
    const client_info *client;
    for (size_t cursor = 0; (client = resource_next_client(queue->heap->resource, &cursor));)
        if ((uint32_t)client->id == (uint32_t)fingerprint)
            return client;
    return NULL;
}

rlshm_result repeats_classify_put(const queue *queue, const char *name, uint64_t index, uint64_t digest,
                                  entry_key *out, put_outcome *outcome) {
    bool makes_new = queue->spec.repeats == RLSHM_REPEATS_NEW;
    /* Of the groups with this name, `taken` is the last that has the index, and `open` the one after it. */
    const rollout_group *each = rollout_group_find(queue, name), *taken = NULL, *open = NULL;
    if (!each && makes_new)
        each = later_group(queue, name, NULL);
    for (; each; each = makes_new ? later_group(queue, name, each) : NULL) {
        if (is_taken(queue, each, index)) {
            taken = each;
            open = NULL;
        } else if (!open) {
            open = each;
        }
    }
    const char *stored = open ? open->name : name;
    *(char *)mempcpy(out->text, stored, strnlen(stored, MAX_ENTRY_KEY)) = '\0';
    *outcome = PUT_ADDED;
    if (!taken)
        return RLSHM_OK;
    /* A group that was dropped before it was whole has no fingerprint for its late samples. */
    uint64_t first = fingerprint_of(queue, taken->name, index);
    bool reuses_made_name = digest && word_of(taken, FLAGS) & IS_UNNAMED;
    *outcome = PUT_REPEAT;
    if (first ? first >> 32 == digest >> 32 : !reuses_made_name)
        return RLSHM_OK;
    const client_info *writer = first ? find_writer(queue, first) : NULL;
    if (first && !writer && !open)
        *outcome = PUT_AFTER_RESTART;
    if (*outcome == PUT_AFTER_RESTART || queue->spec.repeats == RLSHM_REPEATS_SKIP)
        return RLSHM_OK;
    if (!makes_new && !first)
        return fail(RLSHM_E_SCHEMA,
                    "\"%.200s\" is the name of an earlier sample that was put without one: leave group= out",
                    name);
    if (!makes_new)
        return fail(RLSHM_E_SCHEMA,
                    "pid %d has put another sample as index %" PRIu64
                    " of group \"%.200s\": give each group a "
                    "name of its own, or make the queue with repeats=\"new\" or \"skip\"",
                    writer ? writer->pid : 0, index, name);
    if (strlen(name) > MAX_KEY - SUFFIX_BYTES)
        return fail(RLSHM_E_SCHEMA, "a name that is used again has at most %d bytes", MAX_KEY - SUFFIX_BYTES);
    if (!open)
        snprintf(out->text, sizeof out->text, "%s" REUSE_MARK "%016" PRIx64, name, queue_word(queue, CLOCK));
    *outcome = PUT_ADDED;
    return RLSHM_OK;
}
