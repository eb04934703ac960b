/* Fuzzes objects, which are an encoded tree and the arrays that it points at. An input that decodes is
 * written and read again. */
#include "ipc/object.h"
#include "tensor/codec.h"
#include "tests/fuzz/harness.h"

/* Returns NULL if the object cannot be written or would be large. */
static char *write_object(const rlshm_tree *tree, uint64_t *size) {
    AUTO(object_plan_deinit) object_plan plan = {0};
    if (object_plan_init(&plan, tree, (object_style){.is_packed = true}) != RLSHM_OK || plan.bytes > MIB)
        return NULL;
    *size = plan.bytes;
    char *extent = calloc(1, plan.bytes);
    OK(object_write(&plan, extent, (object_data){extent, plan.bytes}, NULL));
    return extent;
}

int LLVMFuzzerInitialize(int *argc, char ***argv) {
    rlshm_node nodes[] = {{.kind = RLSHM_DICT,
                           .children = 3,
                           .array = {.ndim = 1, .shape = (int64_t[]){2}},
                           .form = RLSHM_FORM_BATCH},
                          {.key = "x", .array = {(int16_t[6]){1}, RLSHM_INT16, 2, (int64_t[]){2, 3}}},
                          {.kind = RLSHM_TUPLE, .children = 2, .index = 7},
                          {.kind = RLSHM_TEXT, .bytes = {"text", 4}},
                          {.kind = RLSHM_REAL, .real = 0.5},
                          {.kind = RLSHM_NONE, .key = "none"}};
    uint64_t size = 0;
    AUTO_FREE char *extent = write_object(&(rlshm_tree){nodes, COUNT_OF(nodes)}, &size);
    REQUIRE(extent);
    FILE *seed = seed_open(*argc, *argv, "tree");
    fwrite(extent, 1, size, seed);
    return fclose(seed);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    AUTO_FREE rlshm_tree *tree = NULL, *again = NULL;
    if (object_read((const char *)data, size, (object_data){(char *)data, size}, &tree) != RLSHM_OK)
        return 0;
    char path[100];
    rlshm_tree_path(tree, tree->count - 1, path, sizeof path);
    uint64_t bytes;
    AUTO_FREE char *extent = write_object(tree, &bytes);
    if (!extent)
        return 0;
    OK(object_read(extent, bytes, (object_data){extent, bytes}, &again));
    REQUIRE(again->count == tree->count);
    for (const rlshm_node *a = tree->nodes, *b = again->nodes; a < tree->nodes + tree->count; a++, b++)
        REQUIRE(a->kind == b->kind && a->form == b->form &&
                (a->kind != RLSHM_ARRAY || !memcmp(a->array.data, b->array.data, array_bytes(&a->array))));
    return 0;
}
