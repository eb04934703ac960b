/* Reading a lease's groups and samples. */
#include "store/queue/queue.h"

int64_t rlshm_lease_count(const rlshm_lease *lease) {
    return (lease->count - lease->first + lease->step - 1) / lease->step;
}

int64_t rlshm_lease_total(const rlshm_lease *lease) {
    return lease->count;
}

int64_t rlshm_lease_group_size(const rlshm_lease *lease) {
    return lease->group_size;
}

static const held_group *own_group(const rlshm_lease *lease, int64_t group) {
    return group >= 0 && group < rlshm_lease_count(lease) ? &lease->groups[lease->first + group * lease->step]
                                                          : NULL;
}

const rlshm_rollouts *rlshm_lease_group(const rlshm_lease *lease, int64_t group) {
    const held_group *found = own_group(lease, group);
    return found ? &found->shown : NULL;
}

static rlshm_result fetch(const rlshm_lease *lease, const char *key, int64_t index, bool as_view,
                          waiter *wait, rlshm_view **out) {
    queue_get_request wanted = {.ticket = lease->ticket, .index = (uint64_t)index};
    heap_request ask = queue_request(&lease->queue, OP_GET, key, STRUCT_AT(&wanted));
    return heap_fetch(&ask, (read_style){.as_view = as_view}, wait, out);
}

rlshm_result rlshm_lease_sample(rlshm_lease *lease, int64_t group, int64_t index, rlshm_view **sample,
                                double timeout_s) {
    waiter wait = waiter_start(timeout_s);
    const held_group *of = own_group(lease, group);
    if (!of || index < 0 || index >= of->shown.size)
        return fail(RLSHM_E_SCHEMA, "the lease has no sample %" PRId64 " in a group %" PRId64, index, group);
    return fetch(lease, of->key, of->shown.indexes[index], false, &wait, sample);
}

size_t lease_count_samples(const rlshm_lease *lease, int64_t first, int64_t step) {
    size_t count = 0;
    for (int64_t group = first; group < lease->count; group += step)
        count += (size_t)lease->groups[group].shown.size;
    return count;
}

static rlshm_result fetch_one(const wanted_objects *wanted, size_t which, waiter *wait, rlshm_view **out) {
    return fetch(wanted->context, wanted->keys[which], wanted->numbers[which], wanted->as_views, wait, out);
}

rlshm_result lease_fetch(const rlshm_lease *lease, int64_t first, int64_t step, bool as_views, waiter *wait,
                         rlshm_view **samples) {
    size_t most = lease_count_samples(lease, first, step) + 1;
    AUTO_FREE const char **keys = (const char **)malloc(most * sizeof(char *));
    AUTO_FREE int64_t *indexes = malloc(most * sizeof *indexes);
    if (!keys || !indexes)
        return fail_memory();
    wanted_objects wanted = {
        .keys = keys, .numbers = indexes, .fetch_one = fetch_one, .as_views = as_views, .context = lease};
    for (int64_t group = first; group < lease->count; group += step)
        for (int64_t i = 0; i < lease->groups[group].shown.size; i++) {
            keys[wanted.count] = lease->groups[group].key;
            indexes[wanted.count++] = lease->groups[group].shown.indexes[i];
        }
    queue_get_request own = {.ticket = lease->ticket};
    heap_request ask = queue_request(&lease->queue, OP_GET_MANY, NULL, STRUCT_AT(&own));
    return heap_fetch_many(&ask, &wanted, wait, samples);
}

rlshm_result rlshm_lease_samples(rlshm_lease *lease, bool as_views, rlshm_view **samples, double timeout_s) {
    return lease_fetch(lease, lease->first, lease->step, as_views, (waiter[]){waiter_start(timeout_s)},
                       samples);
}
