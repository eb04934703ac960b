/* Forwarding a lease to another queue.
 *
 * One request adds the groups there and marks them here, and a marked group is never handed out again. It is
 * acknowledged once the other queue's journal has it. After a power cut in between, the group is in both
 * queues, but its key there names its source, so forwarding it again adds nothing. */
#include "base/checksum.h"
#include "collective/group.h"
#include "store/queue/queue.h"

/* The samples to put. Each list has an element for each sample, but for `keys`, which has one for each group.
 */
typedef struct {
    size_t count;
    rlshm_view **stored;
    rlshm_tree *merged;
    heap_item *items;
    char (*keys)[MAX_KEY + 1];
    rlshm_tree *added;               /* of all ranks */
    rlshm_view *gathered[MAX_RANKS]; /* what `added` points into */
} forwarding;

static void forwarding_deinit(forwarding *self) {
    for (size_t i = 0; self->stored && self->merged && i < self->count; i++) {
        rlshm_view_close(self->stored[i]);
        tree_free_nodes(&self->merged[i]);
    }
    for (int rank = 0; rank < MAX_RANKS; rank++)
        rlshm_view_close(self->gathered[rank]);
    free((void *)self->stored);
    free(self->merged);
    free(self->items);
    free(self->keys);
    free(self->added);
}

static void append_nodes(rlshm_tree *to, const rlshm_tree *from, size_t first, size_t end) {
    memcpy((rlshm_node *)to->nodes + to->count, from->nodes + first, (end - first) * sizeof(rlshm_node));
    to->count += end - first;
}

/* The child of the dict at `parent` that has the key of `like`, or 0. */
static size_t find_entry(const rlshm_tree *tree, size_t parent, const rlshm_node *like) {
    for (size_t i = 0, child = parent + 1; i < tree->nodes[parent].children;
         i++, child = tree_skip(tree, child))
        if (node_compare_keys(&tree->nodes[child], like) == 0)
            return child;
    return 0;
}

/* A sample of a registered type has its fields one level down, and can get no others. */
static rlshm_result merge(const rlshm_tree *sample, const rlshm_tree *added, rlshm_tree *out) {
    size_t root = node_names_type(sample->nodes);
    TRY(tree_check(added));
    if (sample->nodes[root].kind != RLSHM_DICT || added->nodes[0].kind != RLSHM_DICT ||
        node_names_type(added->nodes))
        return fail(RLSHM_E_SCHEMA, "add= has a dict for each sample, and only for samples that are dicts");
    rlshm_node *nodes = malloc((sample->count + added->count) * sizeof *nodes);
    *out = (rlshm_tree){nodes, 0};
    if (!nodes)
        return fail_memory();
    append_nodes(out, sample, 0, root + 1);
    for (size_t child = root + 1; child < sample->count; child = tree_skip(sample, child)) {
        size_t other = find_entry(added, 0, &sample->nodes[child]);
        const rlshm_tree *from = other ? added : sample;
        append_nodes(out, from, other ? other : child, tree_skip(from, other ? other : child));
    }
    for (size_t child = 1; child < added->count; child = tree_skip(added, child)) {
        if (find_entry(sample, root, &added->nodes[child]))
            continue;
        if (root)
            return fail(RLSHM_E_SCHEMA, "add= has %s, and a %s has no such field", PATH_TEXT(added, child),
                        sample->nodes[1].key);
        append_nodes(out, added, child, tree_skip(added, child));
        nodes[0].children++;
    }
    return RLSHM_OK;
}

/* Gives every rank the additions of all, in the lease's order. */
static rlshm_result gather_added(const rlshm_lease *lease, const rlshm_tree *own, forwarding *self,
                                 waiter *wait) {
    size_t count = own ? lease_count_samples(lease, lease->first, lease->step) : 0, node_count = 1;
    for (size_t i = 0; i < count; i++)
        node_count += own[i].count;
    AUTO(tree_free_nodes) rlshm_tree list = {malloc(node_count * sizeof(rlshm_node)), 1};
    self->added = calloc(self->count + 1, sizeof *self->added);
    if (!list.nodes || !self->added)
        return group_give_up(lease->ranks, fail_memory());
    *(rlshm_node *)list.nodes = (rlshm_node){.kind = RLSHM_LIST, .children = (uint32_t)count};
    for (size_t i = 0; i < count; i++)
        append_nodes(&list, &own[i], 0, own[i].count);
    TRY(rlshm_group_all_gather(lease->ranks, &list, self->gathered, waiter_left_s(wait)));
    size_t passed[MAX_RANKS] = {0}, sample = 0;
    for (int64_t group = 0; group < lease->count; group++) {
        const rlshm_tree *theirs = self->gathered[group % lease->step]->stored;
        size_t *last = &passed[group % lease->step];
        for (int64_t i = 0; i < lease->groups[group].shown.size; i++, sample++) {
            size_t first = *last + 1, end = tree_skip(theirs, first);
            self->added[sample] = (rlshm_tree){theirs->nodes + MIN(first, theirs->count), end - first};
            *last = end - 1;
        }
    }
    return RLSHM_OK;
}

static rlshm_result list_items(const rlshm_lease *lease, const rlshm_tree *added, forwarding *self) {
    size_t sample = 0;
    for (int64_t number = 0; number < lease->count; number++) {
        const held_group *group = &lease->groups[number];
        const rlshm_rollouts *shown = &group->shown;
        uint64_t source = checksum(lease->queue.name, strlen(lease->queue.name), group->begun_ns);
        if (snprintf(self->keys[number], sizeof *self->keys, "%s" FORWARD_MARK "%016" PRIx64, shown->name,
                     checksum(group->key, strlen(group->key), source)) > MAX_KEY)
            return fail(RLSHM_E_SCHEMA, "the name of a group that is forwarded has at most %d bytes",
                        MAX_KEY - SUFFIX_BYTES);
        for (int64_t i = 0; i < shown->size; i++, sample++) {
            heap_item *item = &self->items[sample];
            *item = (heap_item){.key = self->keys[number], .value = self->stored[sample]->stored};
            if (added && added[sample].count) {
                TRY(merge(item->value, &added[sample], &self->merged[sample]));
                item->value = &self->merged[sample];
            }
            sample_labels labels = labels_of(shown->indexes[i], shown->versions[i], shown->costs[i]);
            labels.group_size = (uint64_t)shown->size;
            item_set_labels(item, labels);
        }
    }
    return RLSHM_OK;
}

static rlshm_result put_groups(const rlshm_lease *lease, const rlshm_queue *to, const rlshm_tree *added,
                               forwarding *self, waiter *wait) {
    if (strcmp(to->job->handle, lease->queue.job->handle) != 0)
        return fail(RLSHM_E_SCHEMA, "a lease is forwarded only to a queue of its own job");
    TRY(batch_check_count(self->count));
    if (self->count == 0)
        return RLSHM_OK;
    self->stored = (rlshm_view **)calloc(self->count, sizeof(rlshm_view *));
    self->merged = calloc(self->count, sizeof *self->merged);
    self->items = calloc(self->count, sizeof *self->items);
    self->keys = calloc((size_t)lease->count, sizeof *self->keys);
    if (!self->stored || !self->merged || !self->items || !self->keys)
        return fail_memory();
    TRY(lease_fetch(lease, 0, 1, true, wait, self->stored));
    TRY(list_items(lease, added, self));
    queue_forward_request forward = {.ticket = lease->ticket, .group_count = (uint64_t)lease->count};
    memcpy(forward.source, lease->queue.name, sizeof lease->queue.name);
    return queue_change(to, queue_request(to, OP_FORWARD, NULL, STRUCT_AT(&forward)),
                        (queue_samples){self->items, self->count}, NULL, wait);
}

rlshm_result rlshm_lease_forward(rlshm_lease *lease, rlshm_queue *to, const rlshm_tree *added,
                                 double timeout_s) {
    waiter wait = waiter_start(timeout_s);
    AUTO(forwarding_deinit) forwarding self = {.count = lease_count_samples(lease, 0, 1)};
    TRY(lease_require_open(lease));
    if (lease->step > 1) {
        TRY(gather_added(lease, added, &self, &wait));
        added = self.added;
    }
    rlshm_result result =
        !lease->ranks || lease->ranks->rank == 0 ? put_groups(lease, to, added, &self, &wait) : RLSHM_OK;
    if (lease->ranks) {
        group_call call = group_call_of("forward() to queue \"%s\"", to->name);
        waiter patient = waiter_start(MAX(waiter_left_s(&wait), 0) + RANKS_GRACE_S);
        result = group_meet(lease->ranks, &call, result, &patient);
    }
    TRY(result);
    fault_point("lease.forwarded");
    /* The groups are forwarded now, and the supervisor acknowledges them by itself if this fails. */
    rlshm_lease_finish(lease, NULL, RLSHM_FOREVER);
    return RLSHM_OK;
}
