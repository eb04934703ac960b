/* Trees: checking them, naming their nodes, and pairing the nodes of two trees. A tree is a flat array of
 * nodes, in which each container is followed by its descendants. */
#pragma once

#include "tensor/array.h"

#define MAX_KEY_BYTES 1024

static inline bool kind_is_container(rlshm_kind kind) {
    return kind == RLSHM_DICT || kind == RLSHM_LIST || kind == RLSHM_TUPLE;
}

static inline uint32_t node_children(const rlshm_node *node) {
    return kind_is_container(node->kind) ? node->children : 0;
}

static inline bool node_is_named_tuple(const rlshm_node *node) {
    return node->kind == RLSHM_TUPLE && node->form == RLSHM_FORM_NAMED;
}

/* True for a dict whose one key is the name of a type. */
static inline bool node_names_type(const rlshm_node *node) {
    return node->form == RLSHM_FORM_TYPED || node->form == RLSHM_FORM_PACKED;
}

/* A sort order of the keys of a dict's children. */
int node_compare_keys(const rlshm_node *a, const rlshm_node *b);

/* True if `node->array` has a shape: an array's own, or the batch size of a dict. */
static inline bool node_has_shape(const rlshm_node *node) {
    return node->kind == RLSHM_ARRAY || (node->kind == RLSHM_DICT && node->form == RLSHM_FORM_BATCH);
}

/* A phrase for error messages, such as "a dict". */
const char *kind_name(rlshm_kind kind);

/* Checks a tree's structure, its limits and its arrays, and that no container has a key twice. The functions
 * below assume a checked tree. */
rlshm_result tree_check(const rlshm_tree *tree);

/* Returns the index that follows the last descendant of `node`. */
size_t tree_skip(const rlshm_tree *tree, size_t node);

/* Hidden arrays are always the last nodes of a tree. */
static inline bool tree_has_hidden(const rlshm_tree *tree) {
    return tree->nodes[tree->count - 1].form == RLSHM_FORM_HIDDEN;
}

/* Copies the nodes that are not hidden. They keep their indices. Release the copy with tree_free_nodes(). */
rlshm_result tree_without_hidden(const rlshm_tree *tree, rlshm_tree *out);

static inline void tree_free_nodes(rlshm_tree *tree) {
    free((void *)tree->nodes);
}

/* The path of a node, valid until the end of the enclosing block. */
#define PATH_TEXT(tree, node) rlshm_tree_path(tree, node, (char[256]){0}, 256)

/* Sets partner[i] to the node of `stored` that has the path of given->nodes[i]. The order of keys does
 * not matter. A list matches a tuple, and any plain value matches any other. Arrays must agree in shape.
 * Two named tuples are matched by key, and `given` may lack the hidden arrays of `stored`.
 * `given_as` is what messages call the given tree, such as "this row". */
rlshm_result tree_match(const rlshm_tree *given, const rlshm_tree *stored, const char *given_as,
                        uint32_t *partner);

/* In a tree that is given to tree_match(): an array with one axis that stands for the elements of an array of
 * any shape. No checked tree has this form. */
#define FORM_FLATTENED UINT8_MAX

#define NO_PARTNER UINT32_MAX

/* Like tree_match(), but either tree may have keys that the other lacks. The nodes under such a key of
 * `given` get NO_PARTNER. */
rlshm_result tree_match_common(const rlshm_tree *given, const rlshm_tree *stored, const char *given_as,
                               uint32_t *partner);

/* Finds tied arrays, which are the same elements of the same memory. Sets first[i] to the lowest node that is
 * tied to node i, or to i if no lower one is. */
rlshm_result tree_find_ties(const rlshm_tree *tree, uint32_t *first);
