/* safetensors files: the size of a JSON header as 8 bytes, that header, and the arrays with no gap between
 * them. */
#include "tools/convert/exchange.h"

#define MAX_HEADER_BYTES 100000000
#define METADATA "__metadata__"
#define OUTLINE_KEY "rlshm_tree"
#define LFS_POINTER "version https://git-lfs"

static const char *const types[] = {NULL,  "BOOL", "I8",  "I16", "I32", "I64",  "U8",      "U16",
                                    "U32", "U64",  "F16", "F32", "F64", "BF16", "F8_E4M3", "F8_E5M2"};

void named_arrays_add(named_arrays *list, rlshm_node node) {
    bool is_full = (list->count & (list->count - 1)) == 0; /* the capacity is a power of two */
    if (is_full)
        list->nodes = reallocarray(list->nodes, list->count ? 2 * list->count : 1, sizeof node);
    if (!list->nodes)
        die("this process is out of memory");
    list->nodes[list->count++] = node;
}

rlshm_tree named_arrays_as_tree(named_arrays list) {
    rlshm_node *nodes = allocate(list.count + 1, sizeof *nodes);
    nodes[0] = (rlshm_node){.kind = RLSHM_DICT, .children = (uint32_t)list.count};
    for (size_t i = 0; i < list.count; i++)
        nodes[i + 1] = list.nodes[i];
    return (rlshm_tree){nodes, list.count + 1};
}

/* Lists the arrays at and below `node`, and returns the node after them. */
static size_t name_arrays(const rlshm_tree *tree, size_t node, const char *name, named_arrays *list) {
    const rlshm_node *own = &tree->nodes[node];
    size_t child = node + 1;
    if (own->kind > RLSHM_TUPLE)
        die("%s is a plain value, and safetensors holds only arrays", name);
    if (own->kind == RLSHM_ARRAY)
        named_arrays_add(list, (rlshm_node){.key = name, .array = own->array});
    for (uint32_t i = 0; own->kind != RLSHM_ARRAY && i < own->children; i++) {
        const rlshm_node *inner = &tree->nodes[child];
        const char *key = (own->kind == RLSHM_DICT || own->form == RLSHM_FORM_NAMED) && inner->key
                              ? inner->key
                              : text_of("%" PRId64, own->kind == RLSHM_DICT ? inner->index : i);
        child = name_arrays(tree, child, text_of("%s%s%s", name, node ? "." : "", key), list);
    }
    return child;
}

named_arrays named_arrays_of(const rlshm_tree *tree) {
    named_arrays list = {0};
    name_arrays(tree, 0, "", &list);
    return list;
}

static void describe_array(json_t *header, const rlshm_node *node, size_t offset) {
    const rlshm_array *array = &node->array;
    json_t *shape = json_array();
    for (int axis = 0; axis < array->ndim; axis++)
        json_array_append_new(shape, json_integer(array->shape[axis]));
    json_t *entry = json_pack("{ss so s[II]}", "dtype", types[array->dtype], "shape", shape, "data_offsets",
                              (json_int_t)offset, (json_int_t)offset + (json_int_t)bytes_of(array));
    if (json_object_get(header, node->key) || json_object_set_new(header, node->key, entry) < 0)
        die("the name %s is not UTF-8, or two entries would have it", node->key);
}

void safetensors_write(const char *path, named_arrays arrays, uint64_t version, const char *outline) {
    size_t *offsets = allocate(arrays.count, sizeof *offsets), end = 0;
    json_t *header = json_pack("{s{ss ss ss*}}", METADATA, "format", "pt", "rlshm_version",
                               text_of("%" PRIu64, version), OUTLINE_KEY, outline);
    for (size_t width = 8; width > 0; width /= 2) /* the widest first, so that each is aligned */
        for (size_t i = 0; i < arrays.count; i++) {
            if (rlshm_dtype_size(arrays.nodes[i].array.dtype) != width)
                continue;
            describe_array(header, &arrays.nodes[i], end);
            offsets[i] = end;
            end += bytes_of(&arrays.nodes[i].array);
        }
    char *text = text_of("%s        ", json_dumps(header, JSON_COMPACT));
    uint64_t length = strlen(text) / 8 * 8;
    write_at(path, &length, sizeof length, 0, 0);
    write_at(path, text, length, sizeof length, 0);
    for (size_t i = 0; i < arrays.count; i++)
        write_at(path, arrays.nodes[i].array.data, bytes_of(&arrays.nodes[i].array),
                 sizeof length + length + offsets[i], 0);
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

named_arrays safetensors_read(const char *path, const char **outline) {
    size_t bytes;
    uint64_t length;
    json_error_t error;
    const char *file = map_file(path, sizeof length + 1, &bytes), *text = file + sizeof length, *name;
    memcpy(&length, file, sizeof length);
    if (bytes >= strlen(LFS_POINTER) && memcmp(file, LFS_POINTER, strlen(LFS_POINTER)) == 0)
        die("%s is only a Git LFS pointer: fetch the file with `git lfs pull`", path);
    if (length > MAX_HEADER_BYTES || *text != '{')
        die("%s is neither a folder nor a safetensors file", path);
    if (length > bytes - sizeof length)
        die("%s is too short: it ends in its header", path);
    json_t *header = json_loadb(text, length, JSON_REJECT_DUPLICATES, &error), *entry;
    if (!header)
        die("the header of %s is damaged: %s", path, error.text);
    const char *found = json_string_value(json_object_get(json_object_get(header, METADATA), OUTLINE_KEY));
    if (outline)
        *outline = found ? text_of("%s", found) : NULL;
    json_object_del(header, METADATA);
    named_arrays list = {0};
    json_object_foreach(header, name, entry) {
        rlshm_array array = read_entry(path, name, entry, text + length, bytes - sizeof length - length);
        named_arrays_add(&list, (rlshm_node){.key = text_of("%s", name), .array = array});
    }
    json_decref(header);
    return list;
}
