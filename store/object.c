#include "store/object.h"

#include "shm/codec.h"
#include "shm/error.h"

#define MAX_OBJECT_BYTES ((uint64_t)1 << 50)

rlshm_result object_plan_init(object_plan *plan, const rlshm_tree *source, rlshm_dtype floats) {
    TRY(tree_check(source));
    if (floats && !dtype_is_float(floats))
        return fail(RLSHM_E_SCHEMA, "dtype= must be a floating-point type");
    rlshm_node *nodes = malloc(source->count * sizeof *nodes);
    *plan = (object_plan){source,
                          {nodes, source->count},
                          malloc(source->count * sizeof *plan->first_tied),
                          calloc(source->count, sizeof *plan->offsets),
                          tree_encoded_size(source),
                          0};
    if (!nodes || !plan->first_tied || !plan->offsets)
        return fail_memory();
    TRY(tree_find_ties(source, plan->first_tied));
    plan->bytes = sizeof plan->tree_bytes + plan->tree_bytes;
    for (size_t i = 0; i < source->count; i++) {
        nodes[i] = source->nodes[i];
        rlshm_array *array = &nodes[i].array;
        if (nodes[i].kind != RLSHM_ARRAY)
            continue;
        if (!array->data && array_elements(array) > 0)
            return fail(RLSHM_E_SCHEMA, "%s has no data", PATH_TEXT(source, i));
        array->strides = NULL;
        array->dtype = floats && dtype_is_float(array->dtype) ? floats : array->dtype;
        if (plan->first_tied[i] != i) {
            plan->offsets[i] = plan->offsets[plan->first_tied[i]];
            continue;
        }
        plan->offsets[i] = round_up(plan->bytes, CACHE_LINE);
        plan->bytes = plan->offsets[i] + array_bytes(array);
        if (plan->bytes > MAX_OBJECT_BYTES)
            return fail(RLSHM_E_NO_SPACE, "it is larger than any memory");
    }
    return RLSHM_OK;
}

void object_plan_deinit(object_plan *plan) {
    free((void *)plan->stored.nodes);
    free(plan->first_tied);
    free(plan->offsets);
}

rlshm_result object_write(const object_plan *plan, char *extent) {
    AUTO_FREE array_pair *pairs = malloc(plan->stored.count * sizeof *pairs);
    if (!pairs)
        return fail_memory();
    memcpy(extent, &plan->tree_bytes, sizeof plan->tree_bytes);
    tree_encode(&plan->stored, plan->offsets, extent + sizeof plan->tree_bytes);
    size_t count = 0;
    for (size_t i = 0; i < plan->stored.count; i++)
        if (plan->stored.nodes[i].kind == RLSHM_ARRAY && plan->first_tied[i] == i) {
            pairs[count] = (array_pair){plan->stored.nodes[i].array, plan->source->nodes[i].array};
            pairs[count++].to.data = extent + plan->offsets[i];
        }
    fault_point("object.writing");
    return array_copy_all(pairs, count);
}

rlshm_result object_read(char *extent, uint64_t bytes, rlshm_tree **out) {
    uint64_t tree_bytes;
    memcpy(&tree_bytes, extent, sizeof tree_bytes);
    if (tree_bytes > bytes - sizeof tree_bytes)
        return fail(RLSHM_E_CORRUPT, "its header is damaged");
    return tree_decode(extent + sizeof tree_bytes, tree_bytes, extent, bytes, out);
}

static bool same_values(const rlshm_array *a, const rlshm_array *b) {
    return a->dtype == b->dtype && (a->data == b->data || memcmp(a->data, b->data, array_bytes(a)) == 0);
}

rlshm_result object_load(const rlshm_tree *model, const rlshm_tree *stored, const uint8_t *copied,
                         uint32_t *partner) {
    AUTO_FREE uint32_t *first_tied = malloc(model->count * sizeof *first_tied);
    AUTO_FREE array_pair *pairs = malloc(model->count * sizeof *pairs);
    if (!first_tied || !pairs)
        return fail_memory();
    TRY(tree_match(model, stored, "this model", partner));
    TRY(tree_find_ties(model, first_tied));
    size_t count = 0;
    for (size_t i = 0; i < model->count; i++) {
        const rlshm_array *to = &model->nodes[i].array, *from = &stored->nodes[partner[i]].array;
        if (model->nodes[i].kind != RLSHM_ARRAY)
            continue;
        bool copies = !copied || copied[i], casts = dtype_is_float(to->dtype) && dtype_is_float(from->dtype);
        if (to->dtype != from->dtype && !(copies && casts))
            return fail(RLSHM_E_SCHEMA, "field %s is %s, but this model has %s%s", PATH_TEXT(model, i),
                        ARRAY_TEXT(from), ARRAY_TEXT(to),
                        casts ? ": convert the model, or pull instead" : "");
        if (copies && !to->data && array_elements(to) > 0)
            return fail(RLSHM_E_SCHEMA, "%s has no memory to copy into", PATH_TEXT(model, i));
        if (copies && first_tied[i] == i)
            pairs[count++] = (array_pair){*to, *from};
        if (!same_values(from, &stored->nodes[partner[first_tied[i]]].array))
            return fail(RLSHM_E_SCHEMA, "%s and %s are tied in this model, but have different values",
                        PATH_TEXT(model, first_tied[i]), PATH_TEXT(model, i));
    }
    return array_copy_all(pairs, count);
}
