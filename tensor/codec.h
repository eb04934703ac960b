/* A tree as bytes, without the data of its arrays.
 *
 * Each node is a `wire_node`, then an array's shape or a dict's batch size as int64s, then its key and a NUL
 * if it has one, then the content of a str or bytes. Each part is padded to 8 bytes. Numbers are
 * little-endian.
 */
#pragma once

#include "tensor/tree.h"

size_t tree_encoded_size(const rlshm_tree *tree);
/* `offsets` says, for each node that is an array, where its data is. It may be NULL. */
void tree_encode(const rlshm_tree *tree, const uint64_t *offsets, char *out);

/* Trusts nothing, and copies `encoded` before reading it. Arrays point into `data`, or have NULL data if
 * that is NULL. The result is one block: release it with free(). */
rlshm_result tree_decode(const char *encoded, size_t size, char *data, uint64_t data_bytes, rlshm_tree **out);

/* The keys, types, shapes and plain values of a checked tree, as one block. */
rlshm_result tree_clone(const rlshm_tree *tree, rlshm_tree **out);
