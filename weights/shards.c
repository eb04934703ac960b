/* Publishing one version from several ranks. Rank 0 is granted the buffer and writes the tree into it. The
 * other ranks pin that buffer, so it is not reused until each has released it or died. Every rank writes its
 * shards straight to their final offsets, and rank 0 commits. */
#include "gpu/transfer.h"
#include "weights/blocks.h"
#include "weights/weights.h"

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

static rlshm_result lead_shared_draft(rlshm_weights *weights, const object_plan *plan, draft_needs needs,
                                      draft *draft, group_call *call, waiter *wait) {
    needs.may_use_gpu = true;
    TRY(draft_begin(weights, plan, needs, wait, draft));
    object_write_head(plan, draft->buffer->base + OBJECT_OFFSET);
    memset(draft->buffer->base + draft->buffer->bytes - needs.scratch_bytes, 0, needs.scratch_bytes);
    GROUP_CALL_SET(call, granted_buffer, .resource_id = draft->binding->resource_id, .slot = draft->slot,
                   .segment_id = draft->segment_id, .ticket = draft->ticket);
    return RLSHM_OK;
}

static rlshm_result join_shared_draft(rlshm_weights *weights, granted_buffer granted, draft *draft,
                                      waiter *wait) {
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
    return draft_map(weights, draft, wait);
}

rlshm_result shared_draft_begin(rlshm_weights *weights, rlshm_group *group, const object_plan *plan,
                                rlshm_result planned, draft_needs needs, waiter *wait, draft *out,
                                rlshm_result *joined) {
    group_call call = group_call_of("the grant of a version's buffer");
    bool leads = group->rank == 0;
    if (leads && planned == RLSHM_OK)
        planned = lead_shared_draft(weights, plan, needs, out, &call, wait);
    TRY(group_meet(group, &call, planned, wait));
    *joined =
        leads ? planned : join_shared_draft(weights, GROUP_CALL_GET(group, 0, granted_buffer), out, wait);
    return RLSHM_OK;
}

rlshm_result shared_draft_commit(rlshm_weights *weights, draft *draft, const rlshm_tree *stored,
                                 const rlshm_publish_options *options, uint64_t *version, waiter *wait) {
    rlshm_group *group = options->group;
    group_call call = group_call_of("the commit of a version");
    uint64_t own_digest = 0, digest = 0;
    bool leads = group->rank == 0, digests = wants_digest(options->digest, draft);
    rlshm_result result = RLSHM_OK;
    if (digests)
        result = digest_object(draft->buffer->base + OBJECT_OFFSET, draft->buffer->bytes - OBJECT_OFFSET,
                               stored, group->rank, group->size, &own_digest);
    GROUP_CALL_SET(&call, digest_share, .digest = own_digest);
    if (!leads)
        draft_deinit(draft);
    TRY(group_meet(group, &call, result, wait));
    for (int rank = 0; rank < group->size; rank++)
        digest += GROUP_CALL_GET(group, rank, digest_share).digest;
    uint64_t committed = *version;
    result = leads ? draft_commit(weights, draft, digests ? &digest : NULL, &committed, wait) : RLSHM_OK;
    GROUP_CALL_SET(&call, weights_commit_reply, .version = committed);
    TRY(group_meet(group, &call, result, wait));
    *version = GROUP_CALL_GET(group, 0, weights_commit_reply).version;
    version_raise(own_published(draft->binding), *version);
    return RLSHM_OK;
}

static rlshm_result list_shards(const rlshm_tree *tree, const rlshm_shard *shards, block_list *out) {
    for (uint32_t i = 0; i < tree->count; i++) {
        const rlshm_array *array = &tree->nodes[i].array;
        if (tree->nodes[i].kind == RLSHM_ARRAY)
            TRY(block_list_add(out, &(block){.node = i, .named = i, .ndim = (uint16_t)array->ndim},
                               shards && shards[i].whole_shape ? shards[i].offset : NULL, array->shape));
    }
    return RLSHM_OK;
}

/* Writes this rank's shards, but for those that a lower rank has. Their destinations come from the tree in
 * the buffer, not from this rank's plan, since only rank 0's ties decide the layout. */
static rlshm_result write_shards(const object_plan *plan, const block_list *shards, const draft *draft,
                                 rlshm_tree **stored) {
    const rlshm_tree *own = plan->source;
    TRY(draft_read(draft, stored));
    AUTO_FREE array_pair *pairs = malloc(own->count * sizeof *pairs);
    AUTO_FREE uint32_t *first_tied = malloc((*stored)->count * sizeof *first_tied);
    AUTO_FREE int64_t *strides = malloc(shards->bytes + 1);
    if (!pairs || !first_tied || !strides)
        return fail_memory();
    TRY(tree_find_ties(*stored, first_tied));
    size_t count = 0;
    for (size_t at = 0; at < shards->bytes;) {
        const block *each = (const block *)(shards->data + at);
        const rlshm_array *planned = &plan->stored.nodes[each->node].array;
        const rlshm_node *target = (*stored)->count == own->count ? &(*stored)->nodes[each->node] : NULL;
        if (!target || target->kind != RLSHM_ARRAY || !array_has_shape(&target->array, 0, planned) ||
            target->array.dtype != planned->dtype)
            return fail(RLSHM_E_CORRUPT, "the tree in its buffer is damaged");
        if (first_tied[each->node] == each->node && !each->is_repeat)
            pairs[count++] =
                (array_pair){.to = array_narrow(&target->array, each->box, each->box + each->ndim,
                                                strides + at / sizeof *strides),
                             .from = own->nodes[each->node].array};
        at = (size_t)((char *)block_after(each) - shards->data);
    }
    fault_point("object.writing");
    return transfer_all(pairs, count);
}

static rlshm_result try_publish(rlshm_weights *weights, const object_plan *plan, const block_list *shards,
                                const rlshm_publish_options *options, uint64_t *version, waiter *wait) {
    AUTO(draft_deinit) draft draft = {0};
    AUTO_FREE rlshm_tree *stored = NULL;
    rlshm_result result;
    TRY(shared_draft_begin(weights, options->group, plan, RLSHM_OK, (draft_needs){.version = *version}, wait,
                           &draft, &result));
    if (result == RLSHM_OK)
        result = draft_reach(weights, &draft, tree_first_gpu(plan->source), wait);
    if (result == RLSHM_OK)
        result = resource_add_context(&weights->resource, write_shards(plan, shards, &draft, &stored));
    TRY(group_agree(options->group, "the rest of publish()", result, wait));
    TRY(result);
    return shared_draft_commit(weights, &draft, stored, options, version, wait);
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
    AUTO(block_list_deinit) block_list shards = {0};
    rlshm_result listed = list_shards(plan->source, options->shards, &shards);
    TRY(resource_add_context(&weights->resource,
                             blocks_check(&shards, listed, &plan->stored, NULL, options->group, wait)));
    rlshm_result result;
    while ((result = try_publish(weights, plan, &shards, options, version, wait)) == RESULT_STALE)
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
        result = version_plan_init(&smaller, &shown, options, false);
    if (result != RLSHM_OK)
        return group_give_up(options->group, result);
    return publish_agreed(weights, &smaller, options, version, wait);
}
