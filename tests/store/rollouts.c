/* The store, queues, shared trees and groups, through the public header alone. */
#include <pthread.h>

#include "tests/support/support.h"

TestSuite(rollouts, .init = supervisor_up, .fini = supervisor_down, .timeout = 60);

static float first_number(rlshm_view *view) {
    float found = *(float *)rlshm_view_tree(view)->nodes[1].array.data;
    rlshm_view_close(view);
    return found;
}

#define NUMBERS(data, count)                                                                                 \
    (&(rlshm_tree){(rlshm_node[]){{.kind = RLSHM_DICT, .children = 1},                                       \
                                  {.key = "x", .array = {data, RLSHM_FLOAT32, 1, SHAPE(count)}}},            \
                   2})

Test(rollouts, objects_come_back) {
    static float large[10000] = {7}, into[10000];
    rlshm_view *view;
    rlshm_names keys;
    bool added;
    OK(rlshm_job_put(job, "a", NUMBERS(large, 10000), 10));
    OK(rlshm_job_add(job, "a", NUMBERS(into, 1), &added, 10));
    OK(rlshm_job_view(job, "a", &view, 0));
    cr_assert(!added && first_number(view) == 7);
    OK(rlshm_job_get(job, "a", NUMBERS(into, 10000), &view, 0));
    rlshm_view_close(view);
    OK(rlshm_job_keys(job, NULL, &keys, 10));
    cr_assert(into[0] == 7 && keys.count == 1 && strcmp(keys.text, "a") == 0);
    free(keys.text);
    OK(rlshm_job_delete(job, "a", 10));
    FAILS(rlshm_job_get(job, "a", NULL, &view, 0), RLSHM_E_NOT_FOUND, "key \"a\"");
}

Test(rollouts, a_lease_that_is_not_finished_comes_again) {
    rlshm_queue *queue;
    rlshm_lease *lease;
    rlshm_view *view;
    rlshm_queue_stats stats;
    OK(rlshm_queue_open(job, "rollouts", &(rlshm_queue_options){2}, &queue, 10));
    for (int index = 0; index < 2; index++)
        OK(rlshm_queue_put(queue, NUMBERS(&(float){(float)index}, 1), "prompt", index, 5, NULL, 10));
    OK(rlshm_queue_take(queue, 1, NULL, &lease, 10));
    rlshm_lease_close(lease);
    OK(rlshm_queue_take(queue, 1, NULL, &lease, 10));
    OK(rlshm_lease_sample(lease, 0, 1, &view, 10));
    cr_assert(first_number(view) == 1 && rlshm_lease_group(lease, 0)->versions[1] == 5);
    OK(rlshm_lease_finish(lease, NULL, 10));
    rlshm_lease_close(lease);
    OK(rlshm_queue_read_stats(queue, &stats, 10));
    cr_assert(stats.redelivered == 1 && stats.acknowledged == 1);
    rlshm_queue_close(queue);
}

Test(rollouts, a_shared_tree_is_written_in_place) {
    rlshm_shared *shared;
    rlshm_view *one, *other;
    OK(rlshm_shared_open(job, "tree", &(rlshm_shared_options){NUMBERS(&(float){3}, 1), 2}, &shared, 10));
    OK(rlshm_shared_map(shared, &one, 10));
    OK(rlshm_shared_map(shared, &other, 10));
    rlshm_shared_close(shared);
    *(float *)rlshm_view_tree(one)->nodes[1].array.data += 1;
    cr_assert(first_number(one) == 4 && first_number(other) == 4);
}

static void *sum_gradients(void *group) {
    int rank = rlshm_group_rank(group);
    float both = 1, one = rank ? 5 : 0, none = 0;
    rlshm_array gradients[] = {{&both, RLSHM_FLOAT32}, {&one, RLSHM_FLOAT32}, {&none, RLSHM_FLOAT32}};
    bool present[] = {true, rank, false};
    rlshm_result result = rlshm_group_sum_gradients(group, gradients, present, 3, 10);
    return result == RLSHM_OK && both == 2 && one == 5 && present[1] && !present[2] ? group : NULL;
}

Test(rollouts, ranks_sum_the_gradients_that_any_has) {
    rlshm_group *first, *second;
    pthread_t thread;
    void *agreed;
    OK(rlshm_group_join(job, "ranks", 0, 2, &first, 10));
    OK(rlshm_group_join(job, "ranks", 1, 2, &second, 10));
    pthread_create(&thread, NULL, sum_gradients, second);
    cr_assert(sum_gradients(first) && pthread_join(thread, &agreed) == 0 && agreed);
    cr_assert(rlshm_group_shard(first, 5) == 3 && rlshm_group_shard(second, 5) == 2);
    rlshm_group_close(second);
    FAILS(rlshm_group_barrier(first, 10), RLSHM_E_PEER_DIED, "has left");
    rlshm_group_close(first);
}
