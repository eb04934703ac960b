/* tensordict's memmap folders: a directory for each level, with meta.json and a headerless file for each
 * tensor. */
#include "tools/convert/exchange.h"

#define MAX_FOLDER_NODES (16 * RLSHM_MAX_FIELDS)
#define TYPE_PREFIX "torch."

/* Escapes a key into a file name as tensordict does, so that no key is ever a path. */
static char *name_of(const char *key) {
    if (strspn(key, ".") == strlen(key) && strlen(key) <= 2)
        return text_of("%s", (const char *[]){"%", "%2E", "%2E%2E"}[strlen(key)]);
    char *name = allocate(strlen(key), 3), *end = name;
    for (const unsigned char *c = (const unsigned char *)key; *c; c++)
        end += sprintf(end, *c <= ' ' || *c == 0x7f || strchr("/<>:\"|?*\\%", *c) ? "%%%02X" : "%c", *c);
    return name;
}

/* Finds a key's file or directory. Older releases of tensordict did not escape the key. */
static char *entry_path(const char *directory, const char *key, const char *suffix) {
    char *path = text_of("%s/%s%s", directory, name_of(key), suffix),
         *plain = text_of("%s/%s%s", directory, key, suffix);
    return !exists(path) && !strchr(key, '/') && strspn(key, ".") < strlen(key) && exists(plain) ? plain
                                                                                                 : path;
}

rlshm_array read_shape(const json_t *listed, const char *what, const char *meta_path) {
    int64_t *shape = allocate(json_array_size(listed), sizeof *shape);
    bool fits = json_is_array(listed) && json_array_size(listed) <= RLSHM_MAX_DIMS;
    for (size_t axis = 0; fits && axis < json_array_size(listed); axis++)
        fits = (shape[axis] = json_integer_value(json_array_get(listed, axis))) >= 0 &&
               json_is_integer(json_array_get(listed, axis));
    if (!fits)
        die("%s in %s has no shape of at most %d axes", what, meta_path, RLSHM_MAX_DIMS);
    return (rlshm_array){.ndim = (int)json_array_size(listed), .shape = shape};
}

static rlshm_array read_tensor(const folder *whole, const char *directory, const char *key,
                               const json_t *entry, const char *meta_path) {
    rlshm_array array = read_shape(json_object_get(entry, "shape"), key, meta_path);
    const char *type = json_text(entry, "dtype");
    for (array.dtype = RLSHM_BOOL;
         rlshm_dtype_name(array.dtype) &&
         strcmp(type, text_of(TYPE_PREFIX "%s", rlshm_dtype_name(array.dtype))) != 0;)
        array.dtype++;
    if (!rlshm_dtype_name(array.dtype) || json_is_true(json_object_get(entry, "is_nested")))
        die("%s in %s is nested, or of a type that rlshm does not store: %s", key, meta_path, type);
    if (array.ndim < whole->batch_axes ||
        memcmp(array.shape, whole->batch, (size_t)whole->batch_axes * sizeof(int64_t)) != 0)
        die("%s in %s does not start with the batch's shape", key, meta_path);
    /* tensordict does not shorten a file when it writes fewer rows over it, so the file may be longer. */
    size_t bytes = bytes_of(&array);
    array.data = (void *)(bytes ? map_file(entry_path(directory, key, ".memmap"), bytes, &(size_t){0}) : "");
    return array;
}

static void read_level(folder *whole, const char *directory, const char *own_key, int depth) {
    const char *meta_path = text_of("%s/meta.json", directory), *key;
    json_t *meta = json_of_file(meta_path), *entry;
    rlshm_node *nodes = (rlshm_node *)whole->tree.nodes, *own = &nodes[whole->tree.count++];
    if (!strstr(json_text(meta, "_type"), ".TensorDict'>"))
        die("%s is a %s, and a row holds only tensors and plain TensorDicts", directory,
            json_text(meta, "_type"));
    if (depth == 0) {
        rlshm_array batch = read_shape(json_object_get(meta, "shape"), "the batch", meta_path);
        if (batch.ndim < 1 || batch.ndim > 2)
            die("%s has %d batch axes, and a table is made of one or two", directory, batch.ndim);
        whole->batch_axes = batch.ndim;
        memcpy(whole->batch, batch.shape, (size_t)batch.ndim * sizeof(int64_t));
    }
    *own = (rlshm_node){.kind = RLSHM_DICT, .key = own_key};
    json_object_foreach(meta, key, entry) {
        if (!json_is_object(entry))
            continue;
        if (whole->tree.count >= MAX_FOLDER_NODES || depth == RLSHM_MAX_DEPTH)
            die("%s has more fields or levels than a row can", directory);
        own->children++;
        size_t child = whole->tree.count;
        if (!json_object_get(entry, "type")) {
            nodes[whole->tree.count++] =
                (rlshm_node){.key = key, .array = read_tensor(whole, directory, key, entry, meta_path)};
            continue;
        }
        const char *below = entry_path(directory, key, "");
        read_level(whole, below, key, depth + 1);
        if (json_object_get(entry, FORM_KEY))
            variable_field_join(whole, child, json_text(entry, FORM_KEY), below);
    }
}

folder folder_read(const char *path) {
    folder made = {{allocate(MAX_FOLDER_NODES, sizeof(rlshm_node))},
                   .lengths = allocate(MAX_FOLDER_NODES, sizeof *made.lengths)};
    read_level(&made, path, NULL, 0);
    return made;
}

static bool is_reserved(const char *key) {
    static const char *const names[] = {"shape",
                                        "device",
                                        "_type",
                                        "_class",
                                        "_format_version",
                                        "meta.json",
                                        "storage_metadata.json",
                                        EPISODES_FILE,
                                        PRIORITIES_FILE,
                                        ALPHA_KEY};
    for (size_t i = 0; i < sizeof names / sizeof names[0]; i++)
        if (strcmp(key, names[i]) == 0)
            return true;
    return false;
}

/* plan_level() and describe_level() each walk the dict at `node`, and return the node after it. */
static size_t plan_level(const char *directory, const rlshm_tree *row, size_t node, char **files) {
    char path[256];
    size_t child = node + 1;
    if (row->nodes[node].kind != RLSHM_DICT)
        die("%s is a list or a tuple, and a TensorDict has only dicts",
            rlshm_tree_path(row, node, path, sizeof path));
    make_directory(directory);
    for (uint32_t i = 0; i < row->nodes[node].children; i++) {
        const char *key = row->nodes[child].key;
        if (!key || is_reserved(key))
            die("field %s has a key that a tensordict folder cannot",
                rlshm_tree_path(row, child, path, sizeof path));
        char *below = text_of("%s/%s", directory, name_of(key));
        if (RLSHM_IS_VARIABLE(&row->nodes[child])) {
            make_directory(below);
            files[child++] = below;
        } else if (row->nodes[child].kind == RLSHM_ARRAY) {
            files[child++] = text_of("%s.memmap", below);
        } else {
            child = plan_level(below, row, child, files);
        }
    }
    return child;
}

char **folder_plan(const char *path, const rlshm_tree *row) {
    char **files = allocate(row->count, sizeof *files);
    plan_level(path, row, 0, files);
    return files;
}

static json_t *describe_tensor(const rlshm_array *like, int64_t rows) {
    json_t *shape = json_pack("[I]", (json_int_t)rows);
    for (int axis = 0; axis < like->ndim; axis++)
        json_array_append_new(shape, json_integer(like->shape[axis]));
    return json_pack("{ss so ss+ sb}", "device", "cpu", "shape", shape, "dtype", TYPE_PREFIX,
                     rlshm_dtype_name(like->dtype), "is_nested", false);
}

static size_t describe_level(const char *directory, const rlshm_tree *row, size_t node, int64_t rows,
                             json_t *more) {
    json_t *meta = json_object();
    size_t child = node + 1;
    for (uint32_t i = 0; i < row->nodes[node].children; i++) {
        const rlshm_node *own = &row->nodes[child];
        const char *below = text_of("%s/%s", directory, name_of(own->key)), *form = variable_form_name(own);
        bool is_array = own->kind == RLSHM_ARRAY;
        if (json_object_set_new(meta, own->key,
                                is_array && !form
                                    ? describe_tensor(&own->array, rows)
                                    : json_pack("{ss ss*}", "type", "TensorDict", FORM_KEY, form)) < 0)
            die("a field's key is not UTF-8");
        const rlshm_node parts[] = {{.kind = RLSHM_DICT, .children = 2},
                                    {.key = VALUES_KEY, .array = own->array},
                                    {.key = LENGTHS_KEY, .array = {.dtype = RLSHM_INT64}}};
        if (form)
            describe_level(below, &(rlshm_tree){parts, 1 + parts[0].children}, 0, rows, NULL);
        child = is_array ? child + 1 : describe_level(below, row, child, rows, NULL);
    }
    if (more)
        json_object_update_new(meta, more);
    json_object_update_new(meta, json_pack("{s[I] ss ss}", "shape", (json_int_t)rows, "device", "cpu",
                                           "_type", "<class 'tensordict._td.TensorDict'>"));
    write_json(text_of("%s/meta.json", directory), meta);
    return child;
}

void folder_describe(const char *path, const rlshm_tree *row, int64_t rows, const char *extra, double alpha) {
    json_t *more =
        json_pack("{sb so*}", EPISODES_FILE, true, ALPHA_KEY, alpha >= 0 ? json_real(alpha) : NULL);
    if (extra)
        json_object_set_new(more, extra, describe_tensor(&(rlshm_array){.dtype = RLSHM_INT64}, rows));
    describe_level(path, row, 0, rows, more);
}
