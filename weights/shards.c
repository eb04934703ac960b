/* Publishing one version from several ranks. Rank 0 is granted the buffer and writes the tree into it. The
 * other ranks pin that buffer, so it is not reused until each has released it or died. Every rank writes its
 * shards straight to their final offsets, and rank 0 commits. */
#include "collective/group.h"
#include "gpu/transfer.h"
#include "weights/weights.h"

/* Every rank's shard of every array. A box is a shard's offset along each axis, followed by its shape. */
typedef struct {
    int ranks;
    size_t each; /* how many of `numbers` each rank has */
    int64_t *numbers;
} boxes;

static void boxes_deinit(boxes *all) {
    free(all->numbers);
}

static const int64_t *box_of(const boxes *all, int rank, size_t at) {
    return all->numbers + (size_t)rank * all->each + at;
}

static rlshm_result list_boxes(const object_plan *plan, const rlshm_publish_options *options, boxes *all) {
    const rlshm_tree *tree = plan->source;
    for (size_t i = 0; i < tree->count; i++)
        all->each += tree->nodes[i].kind == RLSHM_ARRAY ? 2 * (size_t)tree->nodes[i].array.ndim : 0;
    all->numbers = calloc((size_t)all->ranks * all->each + 1, sizeof *all->numbers);
    if (!all->numbers)
        return fail_memory();
    int64_t *box = (int64_t *)box_of(all, options->group->rank, 0);
    for (size_t i = 0; i < tree->count; i++) {
        int ndim = tree->nodes[i].kind == RLSHM_ARRAY ? tree->nodes[i].array.ndim : 0;
        for (int axis = 0; axis < ndim; axis++) {
            box[axis] =
                options->shards && options->shards[i].whole_shape ? options->shards[i].offset[axis] : 0;
            box[ndim + axis] = tree->nodes[i].array.shape[axis];
        }
        box += (size_t)2 * (size_t)ndim;
    }
    return RLSHM_OK;
}

static rlshm_result exchange_boxes(rlshm_group *group, boxes *all, waiter *wait) {
    char *targets[MAX_RANKS];
    uint64_t sizes[MAX_RANKS];
    for (int rank = 0; rank < all->ranks; rank++) {
        targets[rank] = (char *)box_of(all, rank, 0);
        sizes[rank] = all->each * sizeof *all->numbers;
    }
    return group_gather_bytes(group, targets, sizes, wait);
}

static bool overlap(const int64_t *a, const int64_t *b, int ndim) {
    for (int axis = 0; axis < ndim; axis++)
        if (MAX(a[axis], b[axis]) >= MIN(a[axis] + a[ndim + axis], b[axis] + b[ndim + axis]))
            return false;
    return true;
}

/* The rank that writes `rank`'s shard: the lowest that has the same box. */
static int writer_of(const boxes *all, int rank, size_t at, int ndim) {
    int first = 0;
    while (memcmp(box_of(all, first, at), box_of(all, rank, at), 2 * (size_t)ndim * sizeof(int64_t)) != 0)
        first++;
    return first;
}

/* Checks that the shards tile each array exactly. A gap would keep whatever the buffer held before. */
static rlshm_result check_cover(const rlshm_tree *whole, const boxes *all) {
    for (size_t i = 0, at = 0; i < whole->count; i++) {
        const rlshm_array *array = &whole->nodes[i].array;
        uint64_t covered = 0;
        if (whole->nodes[i].kind != RLSHM_ARRAY)
            continue;
        for (int rank = 0; rank < all->ranks; rank++) {
            const int64_t *box = box_of(all, rank, at);
            if (writer_of(all, rank, at, array->ndim) != rank)
                continue;
            covered += array_elements(&(rlshm_array){.ndim = array->ndim, .shape = box + array->ndim});
            for (int other = 0; other < rank; other++)
                if (overlap(box, box_of(all, other, at), array->ndim))
                    return fail(RLSHM_E_SCHEMA, "the shards of %s on ranks %d and %d overlap",
                                PATH_TEXT(whole, i), other, rank);
        }
        if (covered != array_elements(array))
            return fail(RLSHM_E_SCHEMA,
                        "the ranks have %" PRIu64 " of the %" PRIu64
                        " elements of %s: the group must have every shard",
                        covered, array_elements(array), PATH_TEXT(whole, i));
        at += 2 * (size_t)array->ndim;
    }
    return RLSHM_OK;
}

/* What the ranks tell one another in the steps of a publish. */
typedef struct {
    uint64_t hidden_signature;
} plan_summary;

typedef struct {
    uint64_t resource_id, slot, segment_id, ticket;
} granted_buffer;

typedef struct {
    uint64_t digest;
} digest_share;

static rlshm_result begin_shared_draft(rlshm_weights *weights, const object_plan *plan, uint64_t version,
                                       draft *draft, group_call *call, waiter *wait) {
    TRY(draft_begin(weights, plan, version, true, wait, draft));
    object_write_head(plan, draft->buffer->base + OBJECT_OFFSET);
    GROUP_CALL_SET(call, granted_buffer, .resource_id = draft->binding->resource_id, .slot = draft->slot,
                   .segment_id = draft->segment_id, .ticket = draft->ticket);
    return RLSHM_OK;
}

static rlshm_result join_shared_draft(rlshm_weights *weights, const object_plan *plan, granted_buffer granted,
                                      draft *draft, waiter *wait) {
    TRY(weights_acquire(weights, wait, &draft->binding));
    if (draft->binding->resource_id != granted.resource_id)
        return fail(RLSHM_E_SCHEMA, "its weights are not those of rank 0: all must be of one job");
    draft->slot = granted.slot % MAX_SLOTS;
    draft->segment_id = granted.segment_id;
    TRY(binding_take_hazard(draft->binding, &draft->hazard));
    atomic_store(&draft->hazard->value, newest_of(0, (uint32_t)draft->slot));
    weights_join_request join = {.ticket = granted.ticket, .segment_id = granted.segment_id};
    request ask = {.op = OP_JOIN, .subject = granted.resource_id, .fields = STRUCT_AT(&join)};
    TRY(job_call(weights->resource.job, &ask, NULL, wait));
    return draft_map(weights, draft, plan, wait);
}

/* Writes this rank's shards. Their destinations come from the tree in the buffer, not from this rank's plan,
 * since only rank 0's ties decide the layout. */
static rlshm_result write_shards(const object_plan *plan, const boxes *all, int rank, const draft *draft,
                                 rlshm_tree **stored) {
    const rlshm_tree *own = plan->source;
    TRY(object_read(draft->buffer->base + OBJECT_OFFSET, draft->buffer->bytes - OBJECT_OFFSET, draft->data,
                    stored));
    AUTO_FREE array_pair *pairs = malloc(own->count * sizeof *pairs);
    AUTO_FREE uint32_t *first_tied = malloc((*stored)->count * sizeof *first_tied);
    AUTO_FREE int64_t *strides = malloc((all->each + 1) * sizeof *strides);
    if (!pairs || !first_tied || !strides)
        return fail_memory();
    TRY(tree_find_ties(*stored, first_tied));
    size_t count = 0;
    for (size_t i = 0, at = 0; i < own->count; i++) {
        const rlshm_array *shard = &own->nodes[i].array;
        if (own->nodes[i].kind != RLSHM_ARRAY)
            continue;
        const rlshm_node *target = (*stored)->count == own->count ? &(*stored)->nodes[i] : NULL;
        if (!target || target->kind != RLSHM_ARRAY ||
            !array_has_shape(&target->array, 0, &plan->stored.nodes[i].array) ||
            target->array.dtype != plan->stored.nodes[i].array.dtype)
            return fail(RLSHM_E_CORRUPT, "the tree in its buffer is damaged");
        if (first_tied[i] == i && writer_of(all, rank, at, shard->ndim) == rank)
            pairs[count++] = (array_pair){
                .to = array_narrow(&target->array, box_of(all, rank, at), shard->shape, strides + at),
                .from = *shard};
        at += 2 * (size_t)shard->ndim;
    }
    fault_point("object.writing");
    return transfer_all(pairs, count);
}

/* The ranks meet four times: after the grant, the writes, the digest and the commit. */
static rlshm_result try_publish(rlshm_weights *weights, const object_plan *plan, const boxes *all,
                                const rlshm_publish_options *options, uint64_t *version, waiter *wait) {
    rlshm_group *group = options->group;
    AUTO(draft_deinit) draft draft = {0};
    AUTO_FREE rlshm_tree *stored = NULL;
    group_call call = group_call_of("the rest of publish()");
    bool leads = group->rank == 0;
    TRY(group_meet(group, &call,
                   leads ? begin_shared_draft(weights, plan, *version, &draft, &call, wait) : RLSHM_OK,
                   wait));
    rlshm_result result =
        leads ? RLSHM_OK
              : join_shared_draft(weights, plan, GROUP_CALL_GET(group, 0, granted_buffer), &draft, wait);
    if (result == RLSHM_OK)
        result =
            resource_add_context(&weights->resource, write_shards(plan, all, group->rank, &draft, &stored));
    TRY(group_meet(group, &call, result, wait));
    TRY(result);

    uint64_t own_digest = 0, digest = 0;
    bool digests = wants_digest(options->digest, &draft);
    if (digests)
        result = digest_object(draft.buffer->base + OBJECT_OFFSET, draft.buffer->bytes - OBJECT_OFFSET,
                               stored, group->rank, group->size, &own_digest);
    GROUP_CALL_SET(&call, digest_share, .digest = own_digest);
    if (!leads)
        draft_deinit(&draft);
    TRY(group_meet(group, &call, result, wait));
    for (int rank = 0; rank < group->size; rank++)
        digest += GROUP_CALL_GET(group, rank, digest_share).digest;
    uint64_t committed = *version;
    result = leads ? draft_commit(weights, &draft, digests ? &digest : NULL, &committed, wait) : RLSHM_OK;
    GROUP_CALL_SET(&call, weights_commit_reply, .version = committed);
    TRY(group_meet(group, &call, result, wait));
    *version = GROUP_CALL_GET(group, 0, weights_commit_reply).version;
    version_raise(own_published(draft.binding), *version);
    return RLSHM_OK;
}

/* The ranks must agree on what views show. `*agree_on_hidden` says whether their hidden arrays match too. */
static rlshm_result compare_plans(rlshm_weights *weights, const object_plan *plan, rlshm_result planned,
                                  const rlshm_publish_options *options, bool *agree_on_hidden, waiter *wait) {
    rlshm_group *group = options->group;
    group_call call = group_call_of("publish(version=%" PRIu64 ", digest=%d) to \"%s\"", options->version,
                                    (int)options->digest, weights->resource.name);
    AUTO(tree_free_nodes) rlshm_tree shown = {0};
    if (planned == RLSHM_OK)
        planned = tree_without_hidden(&plan->stored, &shown);
    group_call hidden = {0};
    if (planned == RLSHM_OK) {
        group_call_add_tree(
            &hidden, &(rlshm_tree){plan->stored.nodes + shown.count, plan->stored.count - shown.count});
        GROUP_CALL_SET(&call, plan_summary, .hidden_signature = hidden.signature);
        group_call_add_tree(&call, &shown);
    }
    TRY(group_meet_with_tree(group, &call, &shown, planned, wait));
    *agree_on_hidden = true;
    for (int rank = 0; rank < group->size; rank++)
        *agree_on_hidden &= GROUP_CALL_GET(group, rank, plan_summary).hidden_signature == hidden.signature;
    return planned;
}

static rlshm_result publish_agreed(rlshm_weights *weights, const object_plan *plan,
                                   const rlshm_publish_options *options, uint64_t *version, waiter *wait) {
    AUTO(boxes_deinit) boxes all = {.ranks = options->group->size};
    if (list_boxes(plan, options, &all) != RLSHM_OK)
        return group_give_up(options->group, RLSHM_E_NO_SPACE);
    TRY(exchange_boxes(options->group, &all, wait));
    TRY(resource_add_context(&weights->resource, check_cover(&plan->stored, &all)));
    rlshm_result result;
    while ((result = try_publish(weights, plan, &all, options, version, wait)) == RESULT_STALE)
        if ((result = weights_refresh(weights, wait)) != RLSHM_OK)
            return group_give_up(options->group, result);
    return result;
}

rlshm_result publish_shards(rlshm_weights *weights, const object_plan *plan, rlshm_result planned,
                            const rlshm_publish_options *options, uint64_t *version, waiter *wait) {
    bool agree_on_hidden;
    TRY(compare_plans(weights, plan, planned, options, &agree_on_hidden, wait));
    if (agree_on_hidden)
        return publish_agreed(weights, plan, options, version, wait);

    /* Hidden arrays that differ between ranks, such as caches, are left out. */
    AUTO(tree_free_nodes) rlshm_tree shown = {0};
    AUTO(object_plan_deinit) object_plan smaller = {0};
    rlshm_result result = tree_without_hidden(plan->source, &shown);
    if (result == RLSHM_OK)
        result = object_plan_init(&smaller, &shown, style_of(options));
    if (result != RLSHM_OK)
        return group_give_up(options->group, result);
    return publish_agreed(weights, &smaller, options, version, wait);
}
