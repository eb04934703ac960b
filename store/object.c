#include "store/object.h"

#include "gpu/import.h"
#include "gpu/transfer.h"
#include "shm/codec.h"
#include "shm/error.h"

#define ARRAY_ALIGNMENT 256 /* what cudaMalloc gives, and cuBLAS is fastest with */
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
    plan->bytes = object_head_bytes(plan);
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
        plan->offsets[i] = round_up(plan->bytes, ARRAY_ALIGNMENT);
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

rlshm_result object_write(const object_plan *plan, char *extent, object_data data) {
    AUTO_FREE array_pair *pairs = malloc(plan->stored.count * sizeof *pairs);
    if (!pairs)
        return fail_memory();
    memcpy(extent, &plan->tree_bytes, sizeof plan->tree_bytes);
    tree_encode(&plan->stored, plan->offsets, extent + sizeof plan->tree_bytes);
    size_t count = 0;
    for (size_t i = 0; i < plan->stored.count; i++)
        if (plan->stored.nodes[i].kind == RLSHM_ARRAY && plan->first_tied[i] == i) {
            pairs[count] = (array_pair){plan->stored.nodes[i].array, plan->source->nodes[i].array};
            pairs[count].to.device = data.device;
            pairs[count++].to.data = data.base + plan->offsets[i];
        }
    fault_point("object.writing");
    return transfer_all(pairs, count);
}

rlshm_result object_read(const char *extent, uint64_t bytes, object_data data, rlshm_tree **out) {
    uint64_t tree_bytes;
    memcpy(&tree_bytes, extent, sizeof tree_bytes);
    if (tree_bytes > bytes - sizeof tree_bytes)
        return fail(RLSHM_E_CORRUPT, "its header is damaged");
    TRY(tree_decode(extent + sizeof tree_bytes, tree_bytes, data.base, data.bytes, out));
    for (rlshm_node *node = (rlshm_node *)(*out)->nodes; node < (*out)->nodes + (*out)->count; node++)
        if (node->kind == RLSHM_ARRAY)
            node->array.device = data.device;
    return RLSHM_OK;
}

static rlshm_result check_tie(const rlshm_tree *model, size_t first, size_t second, const rlshm_array *a,
                              const rlshm_array *b) {
    if (a->data == b->data && a->dtype == b->dtype)
        return RLSHM_OK;
    AUTO_FREE rlshm_array *fetched = NULL;
    TRY(fetch_to_host((rlshm_array[]){*a, *b}, 2, &fetched));
    if (a->dtype == b->dtype && memcmp(fetched[0].data, fetched[1].data, array_bytes(a)) == 0)
        return RLSHM_OK;
    return fail(RLSHM_E_SCHEMA, "%s and %s are tied in this model, but have different values",
                PATH_TEXT(model, first), PATH_TEXT(model, second));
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
        if (copies && to->device && gpu_is_read_only(to->data))
            return fail(RLSHM_E_SCHEMA,
                        "%s is bound to a version on a GPU, which cannot be written: bind again instead",
                        PATH_TEXT(model, i));
        TRY(check_tie(model, first_tied[i], i, from, &stored->nodes[partner[first_tied[i]]].array));
    }
    return transfer_all(pairs, count);
}
