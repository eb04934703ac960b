#include "ipc/object.h"

#include "base/error.h"
#include "gpu/import.h"
#include "gpu/transfer.h"
#include "tensor/codec.h"

#define ARRAY_ALIGNMENT 256 /* what cudaMalloc gives, and cuBLAS is fastest with */
#define HEAD_UNIT (64 * KIB)
#define MAX_OBJECT_BYTES ((uint64_t)1 << 50)

static bool is_shard(const rlshm_shard *shards, size_t node) {
    return shards && shards[node].whole_shape;
}

/* Copies the tree's nodes, and gives each shard the shape of its whole array. */
static rlshm_result copy_with_whole_shapes(const rlshm_tree *tree, const rlshm_shard *shards,
                                           rlshm_node *nodes) {
    memcpy(nodes, tree->nodes, tree->count * sizeof *nodes);
    for (size_t i = 0; shards && i < tree->count; i++) {
        rlshm_array *whole = &nodes[i].array;
        if (nodes[i].kind != RLSHM_ARRAY || !is_shard(shards, i))
            continue;
        const int64_t *shape = whole->shape;
        whole->shape = shards[i].whole_shape;
        bool fits = array_check(whole) == RLSHM_OK && shards[i].offset;
        for (int axis = 0; fits && axis < whole->ndim; axis++)
            fits = shards[i].offset[axis] >= 0 && shards[i].offset[axis] <= whole->shape[axis] - shape[axis];
        if (!fits)
            return fail(RLSHM_E_SCHEMA, "%s is a shard of %s that does not lie within %s", PATH_TEXT(tree, i),
                        ARRAY_TEXT(&tree->nodes[i].array), ARRAY_TEXT(whole));
    }
    return RLSHM_OK;
}

/* tree_find_ties() for a tree with shards. Two shards are tied only if they are the same part of arrays of
 * the same shape, since one buffer may hold shards of different arrays. Empty shards have no memory to
 * compare, and are never tied. */
static rlshm_result find_ties(const rlshm_tree *tree, const rlshm_shard *shards, uint32_t *first) {
    TRY(tree_find_ties(tree, first));
    for (uint32_t i = 0; shards && i < tree->count; i++) {
        const rlshm_shard *own = &shards[i], *other = &shards[first[i]];
        if (first[i] == i || (!own->whole_shape && !other->whole_shape))
            continue;
        size_t size = (size_t)tree->nodes[i].array.ndim * sizeof(int64_t);
        if (!own->whole_shape || !other->whole_shape || array_elements(&tree->nodes[i].array) == 0 ||
            memcmp(own->whole_shape, other->whole_shape, size) != 0 ||
            memcmp(own->offset, other->offset, size) != 0)
            first[i] = i;
    }
    return RLSHM_OK;
}

static uint64_t alignment_of(const object_style *style, const rlshm_array *array) {
    if (!style->is_packed)
        return ARRAY_ALIGNMENT;
    return array_bytes(array) < KIB ? 16 : CACHE_LINE;
}

/* Of all that two versions of a model may differ in, only texts and bytes change the size of the head. */
static bool has_text(const rlshm_tree *tree) {
    for (size_t i = 0; i < tree->count; i++)
        if (tree->nodes[i].kind >= RLSHM_TEXT)
            return true;
    return false;
}

rlshm_result object_plan_init(object_plan *plan, const rlshm_tree *source, object_style style) {
    TRY(tree_check(source));
    return object_plan_of_checked(plan, source, style);
}

rlshm_result object_plan_of_checked(object_plan *plan, const rlshm_tree *source, object_style style) {
    rlshm_node *nodes =
        malloc(source->count * (sizeof *nodes + sizeof *plan->offsets + sizeof *plan->first_tied));
    *plan = (object_plan){.source = source,
                          .stored = {.nodes = nodes, .count = source->count},
                          .tree_bytes = tree_encoded_size(source)};
    if (!nodes)
        return fail_memory();
    plan->offsets = memset(nodes + source->count, 0, source->count * sizeof *plan->offsets);
    plan->first_tied = (uint32_t *)(plan->offsets + source->count);
    TRY(copy_with_whole_shapes(source, style.shards, nodes));
    TRY(find_ties(source, style.shards, plan->first_tied));
    plan->bytes = object_head_bytes(plan);
    if (style.keeps_offsets && has_text(source))
        plan->bytes = round_up(plan->bytes, HEAD_UNIT);
    for (uint32_t i = 0; i < source->count; i++) {
        rlshm_array *array = &nodes[i].array;
        if (nodes[i].kind != RLSHM_ARRAY)
            continue;
        if (!style.lacks_data && !array->data && array_elements(&source->nodes[i].array) > 0)
            return fail(RLSHM_E_SCHEMA, "%s has no data", PATH_TEXT(source, i));
        array->strides = NULL;
        if (style.dtypes && style.dtypes[i])
            array->dtype = style.dtypes[i];
        if (style.is_untied || nodes[plan->first_tied[i]].array.dtype != array->dtype)
            plan->first_tied[i] = i;
        if (plan->first_tied[i] != i) {
            plan->offsets[i] = plan->offsets[plan->first_tied[i]];
            continue;
        }
        plan->offsets[i] = round_up(plan->bytes, alignment_of(&style, array));
        plan->bytes = plan->offsets[i] + array_bytes(array);
        if (plan->bytes > MAX_OBJECT_BYTES)
            return fail(RLSHM_E_NO_SPACE, "it is larger than any memory from %s on", PATH_TEXT(source, i));
    }
    return RLSHM_OK;
}

uint64_t object_largest(const object_plan *plan, size_t *node) {
    uint64_t most = 0;
    *node = 0;
    for (size_t i = 0; i < plan->stored.count; i++) {
        const rlshm_node *each = &plan->stored.nodes[i];
        uint64_t bytes = 0;
        if (each->kind == RLSHM_ARRAY)
            bytes = array_bytes(&each->array);
        else if (each->kind >= RLSHM_TEXT)
            bytes = each->bytes.size;
        if (bytes > most) {
            *node = i;
            most = bytes;
        }
    }
    return most;
}

void object_plan_deinit(object_plan *plan) {
    free((void *)plan->stored.nodes);
}

void object_write_head(const object_plan *plan, char *extent) {
    memcpy(extent, &plan->tree_bytes, sizeof plan->tree_bytes);
    tree_encode(&plan->stored, plan->offsets, extent + sizeof plan->tree_bytes);
}

rlshm_result object_write(const object_plan *plan, char *extent, object_data data, uint64_t *digest) {
    AUTO_FREE array_pair *pairs = malloc(plan->stored.count * (sizeof *pairs + sizeof(uint32_t)));
    if (!pairs)
        return fail_memory();
    uint32_t *nodes = (uint32_t *)(pairs + plan->stored.count);
    object_write_head(plan, extent);
    size_t count = 0;
    for (uint32_t i = 0; i < plan->stored.count; i++)
        if (plan->stored.nodes[i].kind == RLSHM_ARRAY && plan->first_tied[i] == i) {
            pairs[count] = (array_pair){plan->stored.nodes[i].array, plan->source->nodes[i].array};
            pairs[count].to.device = data.device;
            pairs[count].to.data = data.base + plan->offsets[i];
            nodes[count++] = i;
        }
    fault_point("object.writing");
    if (!digest)
        return transfer_all(pairs, count);
    *digest = digest_of_head(extent, object_head_bytes(plan));
    return digest_copy(pairs, nodes, count, digest);
}

rlshm_result object_read(const char *extent, uint64_t bytes, object_data data, rlshm_tree **out) {
    uint64_t tree_bytes = 0;
    memcpy(&tree_bytes, extent, MIN(bytes, sizeof tree_bytes));
    if (bytes < sizeof tree_bytes || tree_bytes > bytes - sizeof tree_bytes)
        return fail(RLSHM_E_CORRUPT, "its header is damaged");
    TRY(tree_decode(extent + sizeof tree_bytes, tree_bytes, data.base, data.bytes, out));
    for (rlshm_node *node = (rlshm_node *)(*out)->nodes; node < (*out)->nodes + (*out)->count; node++)
        if (node->kind == RLSHM_ARRAY)
            node->array.device = data.device;
    return RLSHM_OK;
}

/* Arrays that are tied in the model must have equal values, `a` and `b`, in the object. */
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

/* True if some array that is to be bound, not copied into, has the stored type. Otherwise a bind would
 * convert every array, which is only a copy. */
static bool binds_any(const rlshm_tree *model, const rlshm_tree *stored, const uint8_t *copied,
                      const uint32_t *partner) {
    for (size_t i = 0; copied && i < model->count; i++)
        if (model->nodes[i].kind == RLSHM_ARRAY && !copied[i] && partner[i] != NO_PARTNER &&
            model->nodes[i].array.dtype == stored->nodes[partner[i]].array.dtype)
            return true;
    return false;
}

void load_plan_deinit(load_plan *plan) {
    free(plan->partner);
    free(plan->pairs);
    free(plan->strides);
}

static rlshm_result find_partners(const rlshm_tree *model, const rlshm_tree *stored, load_choice choice,
                                  uint32_t *partner) {
    size_t first_missing = 0;
    bool has_array = false;
    TRY((choice.is_partial ? tree_match_common : tree_match)(model, stored, "this model", partner));
    for (size_t i = 0; (choice.is_partial || choice.loaded) && i < model->count; i++) {
        has_array |= partner[i] != NO_PARTNER && model->nodes[i].kind == RLSHM_ARRAY;
        if (!first_missing && partner[i] == NO_PARTNER)
            first_missing = i;
        if (choice.loaded)
            choice.loaded[i] = partner[i] != NO_PARTNER;
    }
    if (first_missing && !has_array)
        return fail(RLSHM_E_SCHEMA, "there is no array of this model's: it has keys like %s, not like %s",
                    PATH_TEXT(model, first_missing), PATH_TEXT(stored, MIN(1, stored->count - 1)));
    return RLSHM_OK;
}

/* The first array that is tied to `node` and has a partner. An array without one points to that array. */
static uint32_t first_loaded_tie(uint32_t *first_tied, const uint32_t *partner, uint32_t node) {
    uint32_t first = first_tied[node];
    if (partner[first] == NO_PARTNER && first_tied[first] == first)
        first_tied[first] = node;
    return first_tied[first];
}

rlshm_result load_plan_init(load_plan *plan, const rlshm_tree *model, const rlshm_tree *stored,
                            load_choice choice) {
    const uint8_t *copied = choice.copied;
    const rlshm_shard *shards = choice.shards;
    AUTO_FREE uint32_t *first_tied = malloc(model->count * sizeof *first_tied);
    AUTO_FREE rlshm_node *widened = shards ? malloc(model->count * sizeof *widened) : NULL;
    const rlshm_node *whole = shards ? widened : model->nodes;
    uint32_t *partner = plan->partner = malloc(model->count * sizeof *partner);
    array_pair *pairs = plan->pairs = malloc(model->count * sizeof *pairs);
    int64_t *strides = plan->strides =
        shards ? malloc(model->count * RLSHM_MAX_DIMS * sizeof *strides) : NULL;
    if (!first_tied || !whole || !partner || !pairs || (shards && !strides))
        return fail_memory();
    if (shards)
        TRY(copy_with_whole_shapes(model, shards, widened));
    for (size_t i = 0; shards && i < model->count; i++)
        if (whole[i].kind == RLSHM_ARRAY && is_shard(shards, i) && whole[i].array.ndim == 1)
            widened[i].form = FORM_FLATTENED;
    TRY(find_partners(&(rlshm_tree){whole, model->count}, stored, choice, partner));
    TRY(find_ties(model, shards, first_tied));
    bool may_convert = binds_any(model, stored, copied, partner);
    for (size_t i = 0; i < model->count; i++) {
        if (model->nodes[i].kind != RLSHM_ARRAY || partner[i] == NO_PARTNER)
            continue;
        const rlshm_array *to = &model->nodes[i].array, *from = &stored->nodes[partner[i]].array;
        uint32_t first = first_loaded_tie(first_tied, partner, (uint32_t)i);
        bool copies = !copied || copied[i], casts = dtype_is_float(to->dtype) && dtype_is_float(from->dtype);
        bool converts = may_convert && model->nodes[i].form == RLSHM_FORM_CONVERTIBLE;
        if (to->dtype != from->dtype && !(casts && (copies || converts)))
            return fail(RLSHM_E_SCHEMA, "field %s is %s, but this model has %s%s", PATH_TEXT(model, i),
                        ARRAY_TEXT(from), ARRAY_TEXT(to),
                        casts ? ": convert the model, or pull instead" : "");
        if (copies && !to->data && array_elements(to) > 0)
            return fail(RLSHM_E_SCHEMA, "%s has no memory to copy into", PATH_TEXT(model, i));
        rlshm_array part = *from; /* with the model's whole shape, which may be flattened */
        part.ndim = whole[i].array.ndim;
        part.shape = whole[i].array.shape;
        if (is_shard(shards, i))
            part = array_narrow(&part, shards[i].offset, to->shape, strides + i * RLSHM_MAX_DIMS);
        if (copies && first == i)
            pairs[plan->pair_count++] = (array_pair){*to, part};
        if (copies && gpu_is_read_only(to))
            return fail(RLSHM_E_SCHEMA,
                        "%s is bound to a version on a GPU, which cannot be written: bind again instead",
                        PATH_TEXT(model, i));
        TRY(check_tie(model, first, i, from, &stored->nodes[partner[first]].array));
    }
    return RLSHM_OK;
}
