/* Naming the key at which the ranks' trees differ. Ranks compare only a checksum of their trees, and exchange
 * the trees themselves once that check has failed. */
#include "collective/group.h"
#include "tensor/codec.h"

/* Every rank reads the same calls, so either all exchange their trees or none does. */
static bool all_have_trees(const rlshm_group *group) {
    for (int rank = 0; rank < group->size; rank++)
        if (group_call_by(group, rank)->result != RLSHM_OK || !group_call_by(group, rank)->has_tree)
            return false;
    return true;
}

/* Gives every rank the trees of rank 0 and of `other_rank`. Release them with free(). */
static rlshm_result exchange_trees(rlshm_group *group, const rlshm_tree *own, int other_rank,
                                   rlshm_tree **first, rlshm_tree **other, waiter *wait) {
    group_call call = group_call_of("the comparison of trees");
    AUTO(rank_bytes_deinit) rank_bytes all = {0};
    if (group->rank == 0 || group->rank == other_rank) {
        all.bytes[group->rank] = tree_encoded_size(own);
        all.data[group->rank] = malloc(all.bytes[group->rank]);
        if (!all.data[group->rank])
            return failure(group_give_up(group, fail_memory()));
        tree_encode(own, NULL, all.data[group->rank]);
    }
    TRY(group_exchange(group, &call, RLSHM_OK, &all, wait));
    TRY(tree_decode(all.data[0], all.bytes[0], NULL, 0, first));
    return tree_decode(all.data[other_rank], all.bytes[other_rank], NULL, 0, other);
}

static rlshm_result compare_trees(const rlshm_tree *first, const rlshm_tree *other, int other_rank) {
    char name[24];
    snprintf(name, sizeof name, "rank %d", other_rank);
    AUTO_FREE uint32_t *partner = malloc(other->count * sizeof *partner);
    if (!partner)
        return fail_memory();
    TRY(tree_match(other, first, name, partner));
    for (size_t i = 0; i < other->count; i++) {
        const rlshm_node *theirs = &other->nodes[i], *ours = &first->nodes[partner[i]];
        if (partner[i] != i)
            return fail(RLSHM_E_SCHEMA, "field %s comes earlier on %s", PATH_TEXT(other, i), name);
        if (theirs->kind == RLSHM_ARRAY && theirs->array.dtype != ours->array.dtype)
            return fail(RLSHM_E_SCHEMA, "field %s is %s, but %s has %s", PATH_TEXT(other, i),
                        ARRAY_TEXT(&ours->array), name, ARRAY_TEXT(&theirs->array));
    }
    return RLSHM_OK;
}

rlshm_result group_meet_with_tree(rlshm_group *group, group_call *call, const rlshm_tree *tree,
                                  rlshm_result own, waiter *wait) {
    call->has_tree = true;
    rlshm_result result = group_meet(group, call, own, wait);
    if (LIKELY(result != RLSHM_E_SCHEMA) || !group_has_met(group) || !all_have_trees(group))
        return result;
    char disagreement[ERROR_BYTES];
    snprintf(disagreement, sizeof disagreement, "%s", rlshm_last_error());
    int other_rank = group_first_mismatch(group);
    AUTO_FREE rlshm_tree *first = NULL;
    AUTO_FREE rlshm_tree *other = NULL;
    TRY(exchange_trees(group, tree, other_rank, &first, &other, wait));
    if (compare_trees(first, other, other_rank) == RLSHM_E_SCHEMA)
        return fail_within(RLSHM_E_SCHEMA, "%s", disagreement);
    return fail(RLSHM_E_SCHEMA, "%s", disagreement);
}
