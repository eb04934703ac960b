/* The scenarios that seed the fuzzers, and the code that reads back a job whose contents are arbitrary. */
#include <jansson.h>

#include "tests/fuzz/harness.h"

#define T PATIENCE_S

static float numbers[5000];
static bool done[2] = {false, true};

#define NUMBERS(count) ((rlshm_array){numbers, RLSHM_FLOAT32, 1, (int64_t[]){count}})
#define TREE_OF(count)                                                                                       \
    (&(rlshm_tree){(rlshm_node[]){{.kind = RLSHM_DICT, .children = 2},                                       \
                                  {.key = "x", .array = NUMBERS(count)},                                     \
                                  {.key = "done", .array = {done, RLSHM_BOOL}}},                             \
                   3})

static void use_queue(rlshm_job *job) {
    rlshm_queue *queue;
    rlshm_lease *lease;
    rlshm_view *view;
    rlshm_names aside;
    int64_t mark;
    OK(rlshm_queue_open(job, QUEUE_NAME,
                        &(rlshm_queue_options){.group_size = 2, .durable = true, .max_attempts = 1}, &queue,
                        T));
    for (int i = 0; i < 5; i++)
        OK(rlshm_queue_put(queue, TREE_OF(2), (char[]){(char)('a' + i / 2), 0}, i % 2, 1, NULL, T));
    OK(rlshm_queue_mark(queue, &mark, T));
    for (int fails = 0; fails < 2; fails++) {
        OK(rlshm_queue_take(queue, 1, NULL, &lease, T));
        OK(rlshm_lease_sample(lease, 0, 1, &view, T));
        rlshm_view_close(view);
        OK(rlshm_lease_finish(lease, fails ? "it failed" : NULL, T));
        rlshm_lease_close(lease);
    }
    OK(rlshm_queue_aside(queue, &aside, T));
    OK(rlshm_queue_requeue(queue, aside.text, T));
    free(aside.text);
    OK(rlshm_queue_rewind(queue, mark, T));
    OK(rlshm_queue_set_ended(queue, true, T));
    rlshm_queue_close(queue);
}

static void use_store(rlshm_job *job) {
    rlshm_view *view;
    rlshm_names keys;
    OK(rlshm_job_put(job, "small", TREE_OF(2), T));
    OK(rlshm_job_put(job, "large", TREE_OF(5000), T));
    OK(rlshm_job_view(job, "large", &view, T));
    rlshm_view_close(view);
    OK(rlshm_job_keys(job, "", &keys, T));
    free(keys.text);
    OK(rlshm_job_delete(job, "large", T));
}

static void use_table_with(rlshm_job *job, rlshm_table_options options) {
    rlshm_table *table;
    options.like = TREE_OF(4);
    OK(rlshm_table_open(job, "replay", &options, &table, T));
    for (int i = 0; i < 6; i++)
        OK(rlshm_table_append(table, (rlshm_array[]){NUMBERS(4), {done + i % 2, RLSHM_BOOL}}, NULL, NULL, T));
    OK(rlshm_table_set_limits(table, &(rlshm_limits){.min_size = 2}, T));
    rlshm_table_close(table);
}

static void use_table(rlshm_job *job) {
    use_table_with(job, (rlshm_table_options){.capacity = 4});
}

static void use_tuned_table(rlshm_job *job) {
    use_table_with(job, (rlshm_table_options){.capacity = 9,
                                              .prioritized = true,
                                              .alpha = 0.5,
                                              .frame_stacks = (rlshm_frame_stack[]){{"x", 2}, {0}}});
}

static void use_spilling_table(rlshm_job *job) {
    use_table_with(job, (rlshm_table_options){.capacity = 20000, .memory_bytes = 256 * KIB});
}

static void use_weights(rlshm_job *job) {
    rlshm_weights *weights;
    OK(rlshm_weights_open(job, "policy", NULL, &weights, T));
    for (int i = 0; i < 2; i++)
        OK(rlshm_weights_publish(weights, TREE_OF(4), 0, NULL, T));
    OK(rlshm_weights_pull_with(weights, TREE_OF(4), &(rlshm_pull_options){.check = true}, &(uint64_t){0},
                               NULL, T));
    rlshm_weights_close(weights);
}

static void use_shared_tree(rlshm_job *job) {
    rlshm_shared *shared;
    OK(rlshm_shared_open(job, "tree", &(rlshm_shared_options){.like = TREE_OF(4), .count = 2}, &shared, T));
    rlshm_shared_close(shared);
}

static void use_group(rlshm_job *job) {
    rlshm_group *group;
    OK(rlshm_group_join(job, "ranks", 0, 1, &group, T));
    OK(rlshm_group_barrier(group, T));
    rlshm_group_close(group);
}

const scenario scenarios[SCENARIOS] = {{"queue", use_queue},           {"store", use_store},
                                       {"table", use_table},           {"tuned", use_tuned_table},
                                       {"weights", use_weights},       {"shared", use_shared_tree},
                                       {"spills", use_spilling_table}, {"group", use_group}};

/* A job that was loaded from fuzzed files may hold anything, so the calls below may fail. They must not crash
 * or hang. */
static void close_view(rlshm_result result, rlshm_view **view) {
    if (result == RLSHM_OK)
        rlshm_view_close(*view);
}

static void read_queue(rlshm_queue *queue) {
    rlshm_lease *lease;
    rlshm_view *view;
    rlshm_queue_rewind(queue, 1, T);
    if (rlshm_queue_take(queue, 1, NULL, &lease, 0) != RLSHM_OK)
        return;
    if (rlshm_lease_count(lease) > 0)
        close_view(rlshm_lease_sample(lease, 0, 0, &view, T), &view);
    rlshm_lease_finish(lease, NULL, T);
    rlshm_lease_close(lease);
}

static void read_selected(rlshm_table *table) {
    rlshm_mix *mix;
    rlshm_selection_options chosen = {.fields = (const char *[]){"x", NULL},
                                      .future = (rlshm_future_field[]){{"goal", "x"}, {0}}};
    if (rlshm_mix_open(&(rlshm_mix_part){table, 1}, 1, &chosen, &mix, 0) != RLSHM_OK)
        return;
    rlshm_array outputs[] = {{numbers, RLSHM_FLOAT32, 3, (int64_t[]){1, 3, 4}},
                             {numbers + 12, RLSHM_FLOAT32, 3, (int64_t[]){1, 3, 4}}};
    if (rlshm_mix_schema(mix)->count == 3)
        rlshm_mix_draw(
            mix, &RLSHM_OPTIONS(rlshm_sample_options, .count = 1, .slice_len = 3, .cross_episodes = true),
            &(rlshm_batch){outputs}, NULL, 0);
    rlshm_mix_close(mix);
}

static void read_table(rlshm_table *table) {
    int64_t *ids = NULL, *episodes = NULL, count;
    rlshm_array one[] = {{numbers, RLSHM_FLOAT32, 2, (int64_t[]){1, 4}},
                         {&(bool){0}, RLSHM_BOOL, 1, (int64_t[]){1}}};
    const rlshm_tree *schema;
    if (rlshm_table_schema(table, &schema, 0) == RLSHM_OK && schema->count == 3)
        rlshm_table_sample(table, 1, one, NULL, 0);
    AUTO_FREE rlshm_table_options *options = NULL;
    rlshm_table_stored_options(table, &options, 0);
    if (rlshm_table_capacity(table) >= MIB)
        return;
    AUTO_FREE int64_t *newest = NULL;
    rlshm_table_end_ids(table, true, 3, &newest, &count, 0);
    read_selected(table);
    if (rlshm_table_episodes(table, &ids, &episodes, &count, 0) == RLSHM_OK) {
        free(ids);
        free(episodes);
    }
}

static void read_resource(const rlshm_job *job, const char *name) {
    AUTO_FREE char *handle = NULL;
    rlshm_opened found = {0};
    rlshm_view *view;
    REQUIRE(asprintf(&handle, "%s/%s", rlshm_job_handle(job), name) > 0);
    if (rlshm_open(handle, false, &found, 0) != RLSHM_OK)
        return;
    if (found.table)
        read_table(found.table);
    if (found.weights)
        close_view(rlshm_weights_view(found.weights, RLSHM_HOST, &view, 0), &view);
    if (found.shared)
        close_view(rlshm_shared_map(found.shared, &view, 0), &view);
    if (found.queue)
        read_queue(found.queue);
    rlshm_table_close(found.table);
    rlshm_weights_close(found.weights);
    rlshm_shared_close(found.shared);
    rlshm_queue_close(found.queue);
    rlshm_job_close(found.job);
}

void job_exercise(void) {
    rlshm_job *job = job_attach_now(false);
    AUTO_FREE char *text = NULL;
    rlshm_view *view;
    if (job) {
        OK(rlshm_job_status(job, &text, T));
        json_auto_t *status = json_loads(text, 0, NULL);
        const json_t *resources = json_object_get(status, "things");
        REQUIRE(json_is_array(resources));
        for (size_t i = 0; i < json_array_size(resources); i++)
            read_resource(job, json_string_value(json_object_get(json_array_get(resources, i), "name")));
        close_view(rlshm_job_get(job, "small", NULL, &view, 0), &view);
        REQUIRE(rlshm_job_checkpoint(job, NULL, NULL, T) != RLSHM_E_TIMEOUT);
    }
    job_wipe(job);
}
