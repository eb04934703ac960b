/* Variable and mutable fields, cursors and a resize, through the C interface. */
#include "tests/support/support.h"

TestSuite(fields, .init = supervisor_up, .fini = supervisor_down, .timeout = 100);

static rlshm_table *chats(void) {
    rlshm_node nodes[] = {{.kind = RLSHM_DICT, .children = 3},
                          {.key = "text", .kind = RLSHM_TEXT},
                          {.key = "pairs", .array = {NULL, RLSHM_INT16, 2, (int64_t[]){7, 2}}},
                          {.key = "score", .array = {NULL, RLSHM_FLOAT32}}};
    rlshm_table *table;
    OK(rlshm_table_open(job, "chats",
                        &RLSHM_OPTIONS(rlshm_table_options, .capacity = 4, .like = &(rlshm_tree){nodes, 4},
                                       .ragged_fields = (const char *[]){"pairs", NULL},
                                       .mutable_fields = (const char *[]){"score", NULL}),
                        &table, 10));
    return table;
}

static rlshm_result append(rlshm_table *table, rlshm_value text, rlshm_value pairs) {
    rlshm_array row[] = {{&text, RLSHM_INT64, 1, (int64_t[]){2}},
                         {&pairs, RLSHM_INT64, 1, (int64_t[]){2}},
                         {&(float){0}, RLSHM_FLOAT32}};
    return rlshm_table_append(table, row, NULL, NULL, 10);
}

Test(fields, values_come_back_through_a_cursor_after_an_update_and_a_resize) {
    rlshm_table *table = chats();
    OK(append(table, (rlshm_value){"hello", 5}, (rlshm_value){0}));
    OK(append(table, (rlshm_value){0}, (rlshm_value){(int16_t[]){1, 2, 3, 4}, 2}));
    rlshm_node change[] = {{.kind = RLSHM_DICT, .children = 1},
                           {.key = "score", .array = {(double[]){0.5, 9}, RLSHM_FLOAT64, 1, (int64_t[]){2}}}};
    int64_t updated, ids[2];
    OK(rlshm_table_update(table, &(rlshm_array){(int64_t[]){1, 99}, RLSHM_INT64, 1, (int64_t[]){2}},
                          &(rlshm_tree){change, 2}, &updated, 10));
    OK(rlshm_table_resize(table, 100, 10));

    rlshm_value texts[2], pairs[2];
    float scores[2];
    const int64_t shape[] = {1, 2, 2};
    rlshm_array outputs[] = {
        {texts, RLSHM_INT64, 3, shape}, {pairs, RLSHM_INT64, 3, shape}, {scores, RLSHM_FLOAT32, 2, shape}};
    rlshm_batch batch = {.fields = outputs, .ids = ids};
    rlshm_cursor_options one = RLSHM_OPTIONS(rlshm_cursor_options, .count = 1, .slice_len = 2);
    OK(rlshm_cursor_take(table, "learner", &one, &batch, 10));
    cr_assert(updated == 1 && batch.count == 1 && scores[1] == 0.5 && rlshm_table_capacity(table) == 100);
    cr_assert(texts[0].length == 5 && memcmp(texts[0].data, "hello", 5) == 0 && texts[1].length == 0);
    cr_assert(pairs[0].length == 0 && pairs[1].length == 2 && ((const int16_t *)pairs[1].data)[3] == 4);
    rlshm_values_release();
    OK(rlshm_cursor_take(table, "learner", &one, &batch, 10));
    cr_assert_eq(batch.count, 0);
    rlshm_table_close(table);
}

Test(fields, a_value_that_cannot_be_read_is_refused) {
    rlshm_table *table = chats();
    const rlshm_value wrong[] = {{NULL, 1}, {"", -1}, {"", RLSHM_MAX_VALUE_BYTES / 4 + 1}};
    for (size_t i = 0; i < COUNT_OF(wrong); i++)
        FAILS(append(table, (rlshm_value){0}, wrong[i]), RLSHM_E_SCHEMA, "field pairs has a value of length");
    rlshm_table_close(table);
}
