#include "base/random.h"
#include "tensor/codec.h"
#include "tests/support/support.h"

TestSuite(tree, .timeout = 60);

static const int64_t matrix[] = {2, 3};
static const rlshm_node sample[] = {
    {.kind = RLSHM_DICT, .children = 3},
    {.kind = RLSHM_TUPLE, .key = "betas", .children = 2},
    {.kind = RLSHM_REAL, .real = 0.9},
    {.kind = RLSHM_TEXT, .bytes = {"ünï", 5}},
    {.kind = RLSHM_DICT, .index = -7, .children = 1},
    {.key = "weight", .array = {NULL, RLSHM_BFLOAT16, 2, matrix}},
    {.kind = RLSHM_LIST, .key = ""},
};

Test(tree, survives_encoding) {
    AUTO_FREE rlshm_tree *copy = NULL;
    OK(tree_clone(TREE(sample), &copy));
    cr_assert_eq(copy->count, COUNT_OF(sample));
    cr_assert(copy->nodes[2].real == 0.9 && memcmp(copy->nodes[3].bytes.data, "ünï", 5) == 0);
    cr_assert_str_eq(PATH_TEXT(copy, 3), "betas[1]");
    cr_assert_str_eq(PATH_TEXT(copy, 5), "[-7].weight");
    cr_assert_str_eq(ARRAY_TEXT(&copy->nodes[5].array), "bfloat16[2, 3]");
}

Test(tree, damaged_bytes_are_refused_or_stay_inside_the_data) {
    char whole[512], data[12];
    size_t size = tree_encoded_size(TREE(sample)), refused = 0;
    tree_encode(TREE(sample), NULL, whole);
    rng random = {1};
    for (int round = 0; round < 50000; round++) {
        char damaged[sizeof whole];
        memcpy(damaged, whole, size);
        damaged[random_below(&random, size)] = (char)random_next(&random);
        AUTO_FREE rlshm_tree *tree = NULL;
        if (tree_decode(damaged, size - (round % 9 ? 0 : random_below(&random, size)), data, sizeof data,
                        &tree)) {
            refused++;
            continue;
        }
        for (const rlshm_node *node = tree->nodes; node < tree->nodes + tree->count; node++)
            if (node->kind == RLSHM_ARRAY &&
                (char *)node->array.data + array_bytes(&node->array) > data + sizeof data)
                cr_assert_fail("an array reaches past the data");
    }
    cr_assert_gt(refused, 10000);
}

Test(tree, malformed_trees_are_named) {
    rlshm_node twice[] = {
        {.kind = RLSHM_DICT, .children = 2}, {RLSHM_NONE, .key = "a"}, {RLSHM_NONE, .key = "a"}};
    FAILS(tree_check(TREE(twice)), RLSHM_E_SCHEMA, "a is given twice");
    FAILS(tree_check(&(rlshm_tree){twice, 2}), RLSHM_E_SCHEMA, "fewer nodes");
    FAILS(tree_check(&(rlshm_tree){twice + 1, 2}), RLSHM_E_SCHEMA, "no parent");
    rlshm_node deep[RLSHM_MAX_DEPTH + 2] = {0};
    for (size_t i = 0; i < COUNT_OF(deep); i++)
        deep[i] = (rlshm_node){.kind = RLSHM_LIST, .children = i + 1 < COUNT_OF(deep)};
    FAILS(tree_check(TREE(deep)), RLSHM_E_SCHEMA, "deeper than 32");
    OK(tree_check(&(rlshm_tree){deep + 1, COUNT_OF(deep) - 1}));
    rlshm_node huge[] = {{.array = {NULL, RLSHM_INT64, 2, SHAPE(1LL << 40, 1LL << 40)}}};
    FAILS(tree_check(TREE(huge)), RLSHM_E_SCHEMA, "is not a shape");
}
