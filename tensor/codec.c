#include "tensor/codec.h"

#include "base/error.h"

typedef struct {
    uint8_t kind, dtype, ndim, form;
    uint32_t key_bytes; /* with the NUL; 0 if the key is `index` */
    int64_t index;
    uint64_t value; /* children, an array's offset, a number's bits, or the size of a str or bytes */
} wire_node;
static_assert(sizeof(wire_node) == 24, "wire_node is part of the shared layout");

static bool has_bytes(rlshm_kind kind) {
    return kind == RLSHM_TEXT || kind == RLSHM_BYTES;
}

static wire_node wire_node_of(const rlshm_node *node, uint64_t offset) {
    wire_node wire = {.kind = (uint8_t)node->kind, .form = node->form, .index = node->key ? 0 : node->index};
    wire.key_bytes = node->key ? (uint32_t)strlen(node->key) + 1 : 0;
    wire.ndim = node_has_shape(node) ? (uint8_t)node->array.ndim : 0;
    if (node->kind == RLSHM_ARRAY) {
        wire.dtype = (uint8_t)node->array.dtype;
        wire.value = offset;
    } else if (kind_is_container(node->kind)) {
        wire.value = node->children;
    } else if (node->kind != RLSHM_NONE) {
        wire.value = has_bytes(node->kind) ? node->bytes.size : (uint64_t)node->integer;
    }
    return wire;
}

/* Writes one padded part at offset `at`, and returns the offset of the next. */
static size_t put(char *out, size_t at, const void *part, size_t size) {
    if (out && size > 0) {
        memcpy(out + at, part, size);
        memset(out + at + size, 0, round_up(size, 8) - size);
    }
    return at + round_up(size, 8);
}

/* Returns the encoded size. If `out` is NULL, nothing is written. */
static size_t encode(const rlshm_tree *tree, const uint64_t *offsets, char *out) {
    size_t at = 0;
    for (size_t i = 0; i < tree->count; i++) {
        const rlshm_node *node = &tree->nodes[i];
        wire_node wire = wire_node_of(node, offsets ? offsets[i] : 0);
        at = put(out, at, &wire, sizeof wire);
        if (node_has_shape(node))
            at = put(out, at, node->array.shape, wire.ndim * sizeof(int64_t));
        if (node->key)
            at = put(out, at, node->key, wire.key_bytes);
        if (has_bytes(node->kind))
            at = put(out, at, node->bytes.data, node->bytes.size);
    }
    return at;
}

size_t tree_encoded_size(const rlshm_tree *tree) {
    return encode(tree, NULL, NULL);
}

void tree_encode(const rlshm_tree *tree, const uint64_t *offsets, char *out) {
    encode(tree, offsets, out);
}

typedef struct {
    const char *at;
    size_t left; /* a multiple of 8 */
} reader;

/* Consumes one padded part. Returns NULL if the input is too short. */
static const void *take(reader *in, uint64_t size) {
    if (size > in->left)
        return NULL;
    const char *part = in->at;
    in->at += round_up(size, 8);
    in->left -= round_up(size, 8);
    return part;
}

static bool decode_array(const wire_node *wire, const int64_t *shape, char *data, uint64_t data_bytes,
                         rlshm_array *array) {
    *array = (rlshm_array){.dtype = wire->dtype, .ndim = wire->ndim, .shape = shape};
    if (array_check(array) != RLSHM_OK)
        return false;
    if (data && (wire->value > data_bytes || array_bytes(array) > data_bytes - wire->value))
        return false;
    array->data = data ? data + wire->value : NULL;
    return true;
}

static bool decode_node(reader *in, char *data, uint64_t data_bytes, rlshm_node *node) {
    const wire_node *wire = take(in, sizeof *wire);
    if (!wire)
        return false;
    *node = (rlshm_node){.kind = wire->kind, .index = wire->index, .form = wire->form};
    const int64_t *shape = take(in, wire->ndim * sizeof *shape);
    const char *key = take(in, wire->key_bytes);
    if (!shape || !key || (wire->key_bytes && key[wire->key_bytes - 1] != '\0'))
        return false;
    node->key = wire->key_bytes ? key : NULL;
    if (node->kind == RLSHM_ARRAY)
        return decode_array(wire, shape, data, data_bytes, &node->array);
    if (has_bytes(node->kind)) {
        node->bytes.size = wire->value;
        node->bytes.data = take(in, wire->value);
        return node->bytes.data != NULL;
    }
    if (node_has_shape(node))
        node->array = (rlshm_array){.ndim = wire->ndim, .shape = shape};
    else
        node->integer = (int64_t)wire->value;
    node->children = kind_is_container(node->kind) ? (uint32_t)MIN(wire->value, UINT32_MAX) : 0;
    return true;
}

static rlshm_result fail_damaged(void) {
    return fail(RLSHM_E_CORRUPT, "an encoded tree is damaged");
}

rlshm_result tree_decode(const char *encoded, size_t size, char *data, uint64_t data_bytes,
                         rlshm_tree **out) {
    if (size % 8 != 0)
        return fail_damaged();
    /* The block has room for as many nodes as could fit in `size`. They come last, so that the unused room is
     * never touched. */
    size_t most = MIN(size / sizeof(wire_node), RLSHM_MAX_NODES);
    AUTO_FREE rlshm_tree *tree = malloc(sizeof *tree + size + most * sizeof(rlshm_node));
    if (!tree)
        return fail_memory();
    char *copy = (char *)(tree + 1);
    memcpy(copy, encoded, size);
    reader in = {.at = copy, .left = size};
    rlshm_node *nodes = (rlshm_node *)(copy + size);
    *tree = (rlshm_tree){.nodes = nodes, .count = 0};
    for (; in.left > 0; tree->count++)
        if (tree->count == most || !decode_node(&in, data, data_bytes, &nodes[tree->count]))
            return fail_damaged();
    rlshm_result result = tree_check(tree);
    if (result != RLSHM_OK)
        return result == RLSHM_E_SCHEMA ? fail_damaged() : result;
    *out = TAKE(tree);
    return RLSHM_OK;
}

rlshm_result tree_clone(const rlshm_tree *tree, rlshm_tree **out) {
    size_t size = tree_encoded_size(tree);
    AUTO_FREE char *encoded = malloc(size + 1);
    if (!encoded)
        return fail_memory();
    tree_encode(tree, NULL, encoded);
    return tree_decode(encoded, size, NULL, 0, out);
}
