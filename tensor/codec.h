/* Encoding a tree as bytes. The data of its arrays is stored elsewhere, and referred to by offset.
 *
 * Each node is a `wire_node`, then an array's shape or a dict's batch size as int64s, then its key and a NUL
 * if it has one, then the content of a str or bytes. Each part is padded to 8 bytes. Numbers are
 * little-endian.
 */
#pragma once

#include "tensor/tree.h"

size_t tree_encoded_size(const rlshm_tree *tree);
/* Writes tree_encoded_size() bytes to `out`. If node i is an array, offsets[i] is where its data is.
 * `offsets` may be NULL. */
void tree_encode(const rlshm_tree *tree, const uint64_t *offsets, char *out);

/* Decodes and checks a tree. `encoded` is untrusted and may be changing, so it is copied before it is read.
 * The arrays point into `data`, or have NULL data if `data` is NULL. Release the result with free(). */
rlshm_result tree_decode(const char *encoded, size_t size, char *data, uint64_t data_bytes, rlshm_tree **out);

/* Copies the keys, types, shapes and plain values of a checked tree. The copy's arrays have NULL data.
 * Release it with free(). */
rlshm_result tree_clone(const rlshm_tree *tree, rlshm_tree **out);
