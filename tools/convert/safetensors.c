/* safetensors files: the size of a JSON header as 8 bytes, that header, and the arrays with no gap between
 * them. */
#include "tools/convert/exchange.h"

#define MAX_HEADER_BYTES 100000000
#define METADATA "__metadata__"

static const char *const types[] = {NULL,  "BOOL", "I8",  "I16", "I32", "I64",  "U8",      "U16",
                                    "U32", "U64",  "F16", "F32", "F64", "BF16", "F8_E4M3", "F8_E5M2"};

static size_t bytes_of(const rlshm_array *array) {
    return element_count(array) * rlshm_dtype_size(array->dtype);
}

/* Joins the keys on the way to each array with dots, as a state dict does. Returns the node after `node`. */
static size_t name_arrays(const rlshm_tree *tree, size_t node, char *name, char **names) {
    const rlshm_node *own = &tree->nodes[node];
    size_t child = node + 1;
    if (own->kind > RLSHM_TUPLE)
        die("%s is a plain value, and safetensors holds only arrays", name);
    names[node] = name;
    for (uint32_t i = 0; own->kind != RLSHM_ARRAY && i < own->children; i++) {
        const rlshm_node *inner = &tree->nodes[child];
        const char *key = (own->kind == RLSHM_DICT || own->form == RLSHM_FORM_NAMED) && inner->key
                              ? inner->key
                              : text_of("%" PRId64, own->kind == RLSHM_DICT ? inner->index : i);
        child = name_arrays(tree, child, text_of("%s%s%s", name, node ? "." : "", key), names);
    }
    return child;
}

size_t safetensors_write(const char *path, const rlshm_tree *tree, uint64_t version) {
    char **names = allocate(tree->count, sizeof *names);
    size_t *nodes = array_nodes(tree), *offsets = allocate(tree->count, sizeof *offsets), end = 0;
    json_t *header =
        json_pack("{s{ss ss}}", METADATA, "format", "pt", "rlshm_version", text_of("%" PRIu64, version));
    name_arrays(tree, 0, "", names);
    for (size_t width = 8; width > 0; width /= 2) /* the widest first, so that each is aligned */
        for (const size_t *node = nodes; *node; node++) {
            const rlshm_array *array = &tree->nodes[*node].array;
            if (rlshm_dtype_size(array->dtype) != width)
                continue;
            json_t *shape = json_array();
            for (int axis = 0; axis < array->ndim; axis++)
                json_array_append_new(shape, json_integer(array->shape[axis]));
            offsets[*node] = end;
            end += bytes_of(array);
            if (json_object_get(header, names[*node]) ||
                json_object_set_new(header, names[*node],
                                    json_pack("{ss so s[II]}", "dtype", types[array->dtype], "shape", shape,
                                              "data_offsets", (json_int_t)offsets[*node], (json_int_t)end)) <
                    0)
                die("the name %s is not UTF-8, or two entries would have it", names[*node]);
        }
    char *text = text_of("%s        ", json_dumps(header, JSON_COMPACT));
    uint64_t length = strlen(text) / 8 * 8;
    write_at(path, &length, sizeof length, 0, 0);
    write_at(path, text, length, sizeof length, 0);
    for (const size_t *node = nodes; *node; node++)
        write_at(path, tree->nodes[*node].array.data, bytes_of(&tree->nodes[*node].array),
                 sizeof length + length + offsets[*node], 0);
    return json_object_size(header) - 1;
}

static rlshm_array read_entry(const char *path, const char *name, json_t *entry, const char *data,
                              size_t room) {
    const char *type;
    json_t *listed;
    json_int_t first, end;
    if (json_unpack(entry, "{ss so s[II]}", "dtype", &type, "shape", &listed, "data_offsets", &first, &end) <
            0 ||
        !json_is_array(listed))
        die("%s has no type, shape and place for %s", path, name);
    int64_t *shape = allocate(json_array_size(listed), sizeof *shape);
    rlshm_array array = {NULL, RLSHM_BOOL, (int)json_array_size(listed), shape};
    for (int axis = 0; axis < array.ndim; axis++)
        shape[axis] = json_integer_value(json_array_get(listed, (size_t)axis));
    while (strcmp(types[array.dtype], type) != 0)
        if (!rlshm_dtype_name(++array.dtype))
            die("%s in %s is of type %s, which rlshm does not store", name, path, type);
    if (first < 0 || end < first || (size_t)(end - first) != bytes_of(&array))
        die("the place of %s in %s does not fit its shape", name, path);
    if ((size_t)end > room)
        die("%s is too short: it ends before %s does", path, name);
    array.data = (void *)(data + first);
    return array;
}

size_t safetensors_read(const char *path, rlshm_tree *out) {
    size_t bytes;
    uint64_t length;
    json_error_t error;
    const char *file = map_file(path, sizeof length + 1, &bytes), *text = file + sizeof length, *name;
    memcpy(&length, file, sizeof length);
    if (length > MAX_HEADER_BYTES || *text != '{')
        die("%s is neither a folder nor a safetensors file", path);
    if (length > bytes - sizeof length)
        die("%s is too short: it ends in its header", path);
    json_t *header = json_loadb(text, length, JSON_REJECT_DUPLICATES, &error), *entry;
    if (!header)
        die("the header of %s is damaged: %s", path, error.text);
    json_object_del(header, METADATA);
    rlshm_node *nodes = allocate(json_object_size(header), sizeof *nodes), *next = nodes;
    *next++ = (rlshm_node){.kind = RLSHM_DICT, .children = (uint32_t)json_object_size(header)};
    json_object_foreach(header, name, entry) {
        *next++ = (rlshm_node){
            .key = name,
            .array = read_entry(path, name, entry, text + length, bytes - sizeof length - length)};
    }
    *out = (rlshm_tree){nodes, (size_t)(next - nodes)};
    return nodes->children;
}
