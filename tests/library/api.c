/* The public C API against a real supervisor. */
#include <pthread.h>

#include "tests/support/support.h"

TestSuite(api, .init = supervisor_up, .fini = supervisor_down, .timeout = 60);

static const rlshm_node pair[] = {
    {.kind = RLSHM_DICT, .children = 2},
    {.key = "a", .array = {NULL, RLSHM_INT32}},
    {.key = "b", .array = {NULL, RLSHM_INT32}},
};

static rlshm_table *open_table(const rlshm_tree *like, uint64_t capacity) {
    rlshm_table *table;
    rlshm_table_options options = {.capacity = capacity, .like = like, .episode_end = (const char *[]){NULL}};
    OK(rlshm_table_open(job, "replay", &options, &table, 10));
    return table;
}

static rlshm_result append(rlshm_table *table, int32_t first, int32_t second) {
    return rlshm_table_append(table, (rlshm_array[]){{&first, RLSHM_INT32}, {&second, RLSHM_INT32}}, NULL,
                              NULL, 10);
}

Test(api, each_client_keeps_its_own_order_of_fields) {
    rlshm_node swapped[] = {pair[0], pair[2], pair[1]};
    rlshm_table *ab = open_table(TREE(pair), 10), *ba = open_table(TREE(swapped), 10);
    OK(append(ba, 2, 1));
    int32_t a, b;
    OK(rlshm_table_read(ab, SHAPE(0), 1,
                        (rlshm_array[]){{&a, RLSHM_INT32, 1, SHAPE(1)}, {&b, RLSHM_INT32, 1, SHAPE(1)}}, 10));
    cr_assert(a == 1 && b == 2);
    rlshm_table_close(ab);
    rlshm_table_close(ba);
}

Test(api, a_selection_serves_draws_and_reads_of_its_own_table_object) {
    rlshm_table *table = open_table(TREE(pair), 10), *other = open_table(NULL, 10);
    rlshm_selection *only_b, *with_goal;
    const char *b[] = {"b", NULL};
    OK(append(table, 1, 2));
    OK(rlshm_table_select(table, &(rlshm_selection_options){b}, &only_b, 10));
    OK(rlshm_table_select(table, &(rlshm_selection_options){b, (rlshm_future_field[]){{"goal", "a"}, {0}}},
                          &with_goal, 10));
    cr_assert_str_eq(rlshm_selection_schema(with_goal)->nodes[2].key, "goal");
    int32_t own[2], goal[2];
    int64_t ids[2];
    rlshm_batch batch = {(rlshm_array[]){{own, RLSHM_INT32, 1, SHAPE(2)}, {goal, RLSHM_INT32, 1, SHAPE(2)}},
                         ids};
    rlshm_sample_options options = {.count = 2, .selection = with_goal};
    OK(rlshm_table_draw(table, &options, &batch, 10));
    cr_assert(own[1] == 2 && goal[1] == 1);
    FAILS(rlshm_table_draw(other, &options, &batch, 10), RLSHM_E_SCHEMA, "another table object");
    FAILS(rlshm_table_read_with(table, SHAPE(0, 0), 2, &(rlshm_row_options){with_goal}, &batch, 10),
          RLSHM_E_SCHEMA, "only samples");
    own[0] = 0;
    OK(rlshm_table_read_with(table, SHAPE(7, 0), 2, &(rlshm_row_options){only_b, true}, &batch, 10));
    cr_assert(batch.count == 1 && ids[0] == 0 && own[0] == 2);
    rlshm_selection_close(only_b);
    rlshm_selection_close(with_goal);
    rlshm_table_close(other);
    rlshm_table_close(table);
}

Test(api, wrong_arrays_are_refused_and_nothing_is_written) {
    rlshm_table *table = open_table(NULL, 10);
    FAILS(append(table, 1, 2), RLSHM_E_SCHEMA, "rlshm_table_define");
    OK(rlshm_table_define(table, TREE(pair), 10));
    int64_t wide = 1LL << 40, size;
    rlshm_array fine = {&(int32_t){0}, RLSHM_INT32};
    FAILS(rlshm_table_append(table, (rlshm_array[]){fine, {&wide, RLSHM_INT64}}, NULL, NULL, 10),
          RLSHM_E_SCHEMA, "does not fit");
    FAILS(rlshm_table_append(table, (rlshm_array[]){fine, {&wide, RLSHM_FLOAT64}}, NULL, NULL, 10),
          RLSHM_E_SCHEMA, "field b is int32");
    FAILS(rlshm_table_append(table, (rlshm_array[]){fine, {&wide, 99}}, NULL, NULL, 10), RLSHM_E_SCHEMA,
          "unknown type");
    FAILS(rlshm_table_extend(table, (rlshm_array[]){fine, fine}, -1, NULL, NULL, 10), RLSHM_E_SCHEMA, "rows");
    FAILS(rlshm_table_sample(table, 4, (rlshm_array[]){fine, fine}, NULL, 10), RLSHM_E_SCHEMA, "int32[4]");
    OK(rlshm_table_size(table, &size, 10));
    cr_assert_eq(size, 0);
    rlshm_table_close(table);
}

enum { THREADS = 4, ROUNDS = 20000 };

/* Returns its argument if it saw only whole rows. */
static void *append_and_sample(void *table) {
    int32_t a[8], b[8];
    rlshm_array out[] = {{a, RLSHM_INT32, 1, SHAPE(8)}, {b, RLSHM_INT32, 1, SHAPE(8)}};
    for (int32_t i = 0; i < ROUNDS; i++) {
        if (append(table, i, ~i) != RLSHM_OK || rlshm_table_sample(table, 8, out, NULL, 10) != RLSHM_OK)
            return NULL;
        for (int k = 0; k < 8; k++)
            if (a[k] != ~b[k])
                return NULL;
    }
    return table;
}

Test(api, threads_share_one_table_object) {
    rlshm_table *table = open_table(TREE(pair), 50);
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++)
        pthread_create(&threads[i], NULL, append_and_sample, table);
    for (int i = 0; i < THREADS; i++) {
        void *result;
        pthread_join(threads[i], &result);
        cr_assert_eq(result, table);
    }
    AUTO_FREE int64_t *ids = NULL;
    int64_t count;
    OK(rlshm_table_ids(table, &ids, &count, 10));
    cr_assert(count == 50 && ids[49] == THREADS * ROUNDS - 1);
    int64_t oldest[4] = {-1, -1, -1, -1};
    OK(rlshm_table_ids_into(table, NULL, &count, 10));
    cr_assert_eq(count, 50);
    count = 3;
    OK(rlshm_table_ids_into(table, oldest, &count, 10));
    cr_assert(count == 3 && oldest[0] == ids[0] && oldest[2] == ids[2] && oldest[3] == -1);
    rlshm_table_close(table);
}

Test(api, objects_close_in_any_order) {
    rlshm_table *table = open_table(TREE(pair), 10);
    rlshm_writer *writer;
    OK(rlshm_table_writer(table, 2, &writer));
    rlshm_job_close(TAKE(job));
    rlshm_table_close(table);
    int64_t ids[2];
    rlshm_array column = {(int32_t[]){1, 2}, RLSHM_INT32, 1, SHAPE(2)};
    OK(rlshm_writer_append(writer, (rlshm_array[]){column, column}, (uint8_t[]){0, 1}, NULL, ids, 10));
    cr_assert(ids[0] == -1 && ids[1] == 0);
    rlshm_writer_close(writer);
}

Test(api, a_bound_view_has_the_models_order_and_outlives_later_versions) {
    int32_t a = 1, b = 2, copied = 0;
    rlshm_node state[] = {
        pair[0], {.key = "a", .array = {&a, RLSHM_INT32}}, {.key = "b", .array = {&b, RLSHM_INT32}}};
    rlshm_node model[] = {pair[0], {.key = "b", .array = {&copied, RLSHM_INT32}}, pair[1]};
    rlshm_weights *weights;
    rlshm_opened opened;
    rlshm_view *view;
    OK(rlshm_weights_open(job, "policy", NULL, &weights, 10));
    OK(rlshm_open(rlshm_weights_handle(weights), true, &opened, 10));
    FAILS(rlshm_weights_view(opened.weights, RLSHM_HOST, &view, 0), RLSHM_E_TIMEOUT, "version 1 of weights");
    OK(rlshm_weights_publish(weights, TREE(state), 0, NULL, 10));
    OK(rlshm_weights_bind(opened.weights, TREE(model), (uint8_t[]){0, 1, 0}, &view, 10));
    FAILS(rlshm_weights_wait_adopted(weights, 1, 1, 0), RLSHM_E_TIMEOUT, "(0 have)");
    rlshm_weights_adopt(opened.weights, rlshm_view_version(view));
    OK(rlshm_weights_wait_adopted(weights, 1, 1, 0));
    rlshm_weights_close(opened.weights);
    rlshm_job_close(opened.job);
    for (a = 10; a < 20; a++)
        OK(rlshm_weights_publish(weights, TREE(state), 0, NULL, 10));
    cr_assert(copied == 2 && *(int32_t *)rlshm_view_tree(view)->nodes[2].array.data == 1);
    rlshm_view_close(view);
    rlshm_weights_close(weights);
}

static int questions;

static bool give_up_soon(void) {
    return ++questions == 3;
}

Test(api, the_interrupted_hook_ends_a_wait) {
    rlshm_table *table;
    rlshm_set_hooks(&(rlshm_hooks){.interrupted = give_up_soon});
    FAILS(rlshm_table_open(job, "absent", NULL, &table, RLSHM_FOREVER), RLSHM_E_INTERRUPTED, "interrupted");
    cr_assert_eq(questions, 3);
}
