/* A C client: writes an episode, samples a slice of it, and passes weights through the supervisor.
 * Start `rlshm serve` first. */
#include <rlshm.h>
#include <stdio.h>
#include <stdlib.h>

static void check(rlshm_result result) {
    if (result != RLSHM_OK) {
        fprintf(stderr, "%s\n", rlshm_last_error());
        exit(1);
    }
}

static void replay(rlshm_job *job) {
    float observation[2] = {0};
    bool done = false;
    /* A tree is its nodes in depth-first order: here a dict, and then its two arrays. */
    rlshm_node row[] = {
        {.kind = RLSHM_DICT, .children = 2},
        {.key = "observation",
         .array = {.data = observation, .dtype = RLSHM_FLOAT32, .ndim = 1, .shape = (int64_t[]){2}}},
        {.key = "done", .array = {.data = &done, .dtype = RLSHM_BOOL}},
    };
    rlshm_table *table;
    rlshm_table_options options = {.capacity = 1000, .like = &(rlshm_tree){.nodes = row, .count = 3}};
    check(rlshm_table_open(job, "replay", &options, &table, RLSHM_FOREVER));
    for (int step = 0; step < 4; step++) {
        observation[0] = (float)step;
        done = step == 3;
        check(rlshm_table_append(table, (rlshm_array[]){row[1].array, row[2].array}, NULL, NULL,
                                 RLSHM_FOREVER));
    }

    float observations[1][4][2];
    bool dones[1][4];
    rlshm_array slice[] = {
        {.data = observations, .dtype = RLSHM_FLOAT32, .ndim = 3, .shape = (int64_t[]){1, 4, 2}},
        {.data = dones, .dtype = RLSHM_BOOL, .ndim = 2, .shape = (int64_t[]){1, 4}},
    };
    check(rlshm_table_sample_slices(table, 1, 4, slice, NULL, 10));
    printf("sampled steps %g to %g\n", observations[0][0][0], observations[0][3][0]);
    rlshm_table_close(table);
}

static void weights(rlshm_job *job) {
    float bias[3] = {1, 2, 3};
    rlshm_node nodes[] = {
        {.kind = RLSHM_DICT, .children = 1},
        {.key = "bias", .array = {.data = bias, .dtype = RLSHM_FLOAT32, .ndim = 1, .shape = (int64_t[]){3}}},
    };
    rlshm_tree model = {.nodes = nodes, .count = 2};
    rlshm_weights *policy;
    uint64_t version;
    check(rlshm_weights_open(job, "policy", NULL, &policy, RLSHM_FOREVER));
    check(rlshm_weights_publish(policy, &model, 0, &version, RLSHM_FOREVER));
    bias[2] = 0;
    check(rlshm_weights_pull(policy, &model, &version, NULL, RLSHM_FOREVER));
    printf("pulled version %llu: %g %g %g\n", (unsigned long long)version, bias[0], bias[1], bias[2]);
    rlshm_weights_close(policy);
}

int main(void) {
    rlshm_job *job;
    check(rlshm_attach("from-c", NULL, &job, RLSHM_FOREVER));
    replay(job);
    weights(job);
    rlshm_job_close(job);
    return 0;
}
