/* A tree's containers as JSON. A safetensors file has only flat names, so an export keeps the outline in the
 * file's metadata, and an import builds the same tree from it.
 *
 * Each node is an object with its "kind". It may have a "key", a "form", a "batch" size and "children". */
#include "tools/convert/exchange.h"

#define COUNT(words) (sizeof(words) / sizeof *(words))

static const char *const kinds[] = {
    [RLSHM_ARRAY] = "array", [RLSHM_DICT] = "dict", [RLSHM_LIST] = "list", [RLSHM_TUPLE] = "tuple"};
static const char *const forms[] = {[RLSHM_FORM_NAMED] = "named",
                                    [RLSHM_FORM_BATCH] = "batch",
                                    [RLSHM_FORM_SCALAR] = "scalar",
                                    [RLSHM_FORM_TYPED] = "typed",
                                    [RLSHM_FORM_PACKED] = "packed"};

static bool is_state_dict(const rlshm_tree *tree) {
    bool is_flat = tree->nodes[0].kind == RLSHM_DICT && tree->nodes[0].form == RLSHM_FORM_PLAIN;
    for (const rlshm_node *node = tree->nodes + 1; node < tree->nodes + tree->count; node++)
        is_flat &= node->kind == RLSHM_ARRAY && node->key && node->form != RLSHM_FORM_SCALAR;
    return is_flat;
}

/* Describes the subtree at `*next`, and moves `*next` past it. */
static json_t *describe_node(const rlshm_tree *tree, size_t *next, bool has_key) {
    const rlshm_node *node = &tree->nodes[(*next)++];
    json_t *described = json_pack("{ss ss*}", "kind", kinds[node->kind], "form",
                                  node->form < COUNT(forms) ? forms[node->form] : NULL);
    if (has_key && json_object_set_new(described, "key",
                                       node->key ? json_string(node->key) : json_integer(node->index)) < 0)
        die("the key %s is not UTF-8", node->key);
    if (node->kind == RLSHM_ARRAY)
        return described;
    json_t *children = json_array(), *batch = node->form == RLSHM_FORM_BATCH ? json_array() : NULL;
    for (int axis = 0; batch && axis < node->array.ndim; axis++)
        json_array_append_new(batch, json_integer(node->array.shape[axis]));
    for (uint32_t i = 0; i < node->children; i++)
        json_array_append_new(
            children, describe_node(tree, next, node->kind == RLSHM_DICT || node->form == RLSHM_FORM_NAMED));
    json_object_update_new(described, json_pack("{so* so}", "batch", batch, "children", children));
    return described;
}

char *outline_of(const rlshm_tree *tree) {
    return is_state_dict(tree) ? NULL : json_dumps(describe_node(tree, &(size_t){0}, false), JSON_COMPACT);
}

/* Returns the word's place among `words`, or -1. */
static int place_of(const char *word, const char *const *words, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (words[i] && strcmp(word, words[i]) == 0)
            return (int)i;
    return -1;
}

/* Appends a subtree's nodes, with nothing in the arrays. The library checks their forms and keys. */
static void read_node(const char *path, const json_t *described, int depth, named_arrays *nodes) {
    const json_t *key = json_object_get(described, "key"), *children = json_object_get(described, "children");
    int kind = place_of(json_text(described, "kind"), kinds, COUNT(kinds));
    int form = json_object_get(described, "form")
                   ? place_of(json_text(described, "form"), forms, COUNT(forms))
                   : RLSHM_FORM_PLAIN;
    if (kind < 0 || form < 0 || depth > RLSHM_MAX_DEPTH || (kind == RLSHM_ARRAY) == json_is_array(children))
        die("the outline of the tree in %s is damaged", path);
    rlshm_node node = {.kind = (rlshm_kind)kind,
                       .form = (uint8_t)form,
                       .key = json_string_value(key),
                       .index = json_integer_value(key),
                       .children = (uint32_t)json_array_size(children)};
    if (form == RLSHM_FORM_BATCH)
        node.array = read_shape(json_object_get(described, "batch"), "a TensorDict", path);
    named_arrays_add(nodes, node);
    for (size_t i = 0; i < node.children; i++)
        read_node(path, json_array_get(children, i), depth + 1, nodes);
}

rlshm_tree outline_fill(const char *path, const char *outline, named_arrays arrays) {
    if (!outline)
        return named_arrays_as_tree(arrays);
    named_arrays nodes = {0};
    read_node(path, json_loads(outline, 0, NULL), 0, &nodes);
    rlshm_tree tree = {nodes.nodes, nodes.count};
    named_arrays wanted = named_arrays_of(&tree);
    json_t *places = json_object();
    for (size_t i = 0; i < arrays.count; i++)
        json_object_set_new(places, arrays.nodes[i].key, json_integer((json_int_t)i));
    /* Another program may have added or dropped arrays, and passed the metadata on. */
    bool fits = wanted.count == arrays.count;
    for (size_t node = 0, filled = 0; fits && node < nodes.count; node++) {
        if (nodes.nodes[node].kind != RLSHM_ARRAY)
            continue;
        const json_t *place = json_object_get(places, wanted.nodes[filled++].key);
        fits = place != NULL;
        nodes.nodes[node].array = arrays.nodes[json_integer_value(place)].array;
    }
    return fits ? tree : named_arrays_as_tree(arrays);
}
