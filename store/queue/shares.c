/* Dividing a lease's groups among ranks by cost. Each rank gets as many groups as it would if they were dealt
 * out in turn, since ranks that train together need the same number of steps. */
#include "collective/group.h"
#include "store/queue/queue.h"

typedef struct {
    held_group group;
    int64_t position, cost, rank;
} dealt_group;

static int compare_positions(const void *a, const void *b) {
    return COMPARE(((const dealt_group *)a)->position, ((const dealt_group *)b)->position);
}

static int compare_costliest_first(const void *left, const void *right) {
    const dealt_group *a = left, *b = right;
    return a->cost != b->cost ? COMPARE(b->cost, a->cost) : compare_positions(a, b);
}

/* Gives each group, from the costliest down, to the rank with the least cost that has room for it. */
static void choose_ranks(dealt_group *groups, int64_t count, int64_t ranks) {
    int64_t costs[MAX_RANKS] = {0}, counts[MAX_RANKS] = {0};
    qsort(groups, (size_t)count, sizeof *groups, compare_costliest_first);
    for (dealt_group *each = groups; each < groups + count; each++) {
        for (int64_t rank = 0, least = INT64_MAX; rank < ranks; rank++)
            if (rank + counts[rank] * ranks < count && costs[rank] < least) {
                least = costs[rank];
                each->rank = rank;
            }
        costs[each->rank] += each->cost;
        counts[each->rank]++;
    }
    qsort(groups, (size_t)count, sizeof *groups, compare_positions);
}

rlshm_result lease_balance_shares(rlshm_lease *lease) {
    AUTO_FREE dealt_group *dealt = calloc((size_t)lease->count + 1, sizeof *dealt);
    if (!dealt)
        return fail_memory();
    for (int64_t i = 0; i < lease->count; i++) {
        const rlshm_rollouts *shown = &lease->groups[i].shown;
        dealt[i] = (dealt_group){.group = lease->groups[i], .position = i};
        for (int64_t sample = 0; sample < shown->size; sample++) {
            if (shown->costs[sample] < 0)
                return RLSHM_OK;
            dealt[i].cost += shown->costs[sample];
        }
    }
    choose_ranks(dealt, lease->count, lease->step);
    int64_t counts[MAX_RANKS] = {0};
    for (const dealt_group *each = dealt; each < dealt + lease->count; each++)
        lease->groups[each->rank + counts[each->rank]++ * lease->step] = each->group;
    return RLSHM_OK;
}
