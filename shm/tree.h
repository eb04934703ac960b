/* Trees: checking them, naming their nodes, and pairing the nodes of two. */
#pragma once

#include "shm/array.h"

#define MAX_KEY_BYTES 1024

static inline bool kind_is_container(rlshm_kind kind) {
    return kind == RLSHM_DICT || kind == RLSHM_LIST || kind == RLSHM_TUPLE;
}

static inline uint32_t node_children(const rlshm_node *node) {
    return kind_is_container(node->kind) ? node->children : 0;
}

const char *kind_name(rlshm_kind kind);

/* Structure, limits, arrays and distinct keys. The functions below assume a checked tree. */
rlshm_result tree_check(const rlshm_tree *tree);

/* The index after the last descendant of `node`. */
size_t tree_skip(const rlshm_tree *tree, size_t node);

/* The path of a node, valid until the end of the enclosing block. */
#define PATH_TEXT(tree, node) rlshm_tree_path(tree, node, (char[256]){0}, 256)

/* Sets partner[i] to the node of `stored` that has the path of given->nodes[i]. The order of keys does
 * not matter, nor list against tuple, nor which plain value a leaf is. Arrays must agree in shape.
 * `given_as` is what messages call the given tree, such as "this row". */
rlshm_result tree_match(const rlshm_tree *given, const rlshm_tree *stored, const char *given_as,
                        uint32_t *partner);

/* Sets first[i] to the lowest node that is the same memory as node i, which is i unless they are tied. */
rlshm_result tree_find_ties(const rlshm_tree *tree, uint32_t *first);
