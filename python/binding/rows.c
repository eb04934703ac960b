/* Reads rows against a table's schema, and allocates batches of that schema. */
#include "python/binding/binding.h"

static PyObject *batch_class;

bool batches_init(void) {
    OWNED *results = PyImport_ImportModule("rlshm._results");
    batch_class = results ? PyObject_GetAttrString(results, "Batch") : NULL;
    return batch_class != NULL;
}

void schema_cache_free(schema_cache *schema_cache) {
    if (!schema_cache)
        return;
    for (size_t i = 0; i < schema_cache->node_count; i++)
        Py_XDECREF(schema_cache->keys[i]);
    for (size_t i = 0; i < RLSHM_MAX_FIELDS; i++)
        spares_deinit(&schema_cache->fields[i]);
    for (size_t i = 0; i < LABELS; i++)
        spares_deinit(&schema_cache->labels[i]);
    spares_deinit(&schema_cache->written_ids);
    free(schema_cache);
}

schema_cache *schema_cache_new(const rlshm_tree *schema, const char *table_name) {
    schema_cache *made = calloc(1, sizeof *made + schema->count * sizeof(PyObject *));
    if (!made)
        return (schema_cache *)PyErr_NoMemory();
    made->schema = schema;
    made->node_count = schema->count;
    snprintf(made->table_name, sizeof made->table_name, "%s", table_name);
    snprintf(made->prefix, sizeof made->prefix, "table \"%s\": ", table_name);
    for (size_t i = 0; i < schema->count; i++) {
        made->has_variable_fields |= RLSHM_IS_VARIABLE(&schema->nodes[i]);
        made->keys[i] = node_key(&schema->nodes[i]);
        if (!made->keys[i]) {
            schema_cache_free(made);
            return NULL;
        }
    }
    return made;
}

void fields_deinit(fields *fields) {
    for (size_t i = 0; i < fields->count; i++)
        Py_XDECREF(fields->leaves[i].owner);
}

typedef struct {
    const schema_cache *schema_cache;
    use use;
    int lead_ndim;
    PyObject *root;
    size_t next;
    fields *out;
} row_walk;

static bool add_node_context(const row_walk *walk, size_t node) {
    return add_context(walk->schema_cache->prefix, walk->schema_cache->schema, node);
}

static bool read_field(row_walk *walk, PyObject *object, size_t node) {
    rlshm_array *array = &walk->out->arrays[walk->out->count];
    leaf *leaf = &walk->out->leaves[walk->out->count];
    const rlshm_tree *schema = walk->schema_cache->schema;
    bool is_variable = RLSHM_IS_VARIABLE(&schema->nodes[node]);
    if (is_variable && walk->use == USE_TARGET)
        return raise_error(
            RLSHM_E_SCHEMA, "%sout= does not go with %s, which varies in length: leave it out with fields=",
            walk->schema_cache->prefix, rlshm_tree_path(schema, node, (char[PATH_BYTES]){0}, PATH_BYTES));
    if (is_variable ? !variable_read(walk->root, object, schema, node, walk->lead_ndim, leaf, array)
                    : !leaf_read(object, walk->use, leaf, array))
        return add_node_context(walk, node);
    walk->out->count++;
    /* A number may stand for a field whose extents are all 1. */
    if (walk->lead_ndim == 0 && array->ndim == 0) {
        array->strides = NULL;
        array->ndim = walk->schema_cache->schema->nodes[node].array.ndim;
        for (int axis = 0; axis < array->ndim; axis++)
            leaf->shape[axis] = 1;
        if (memcmp(leaf->shape, walk->schema_cache->schema->nodes[node].array.shape,
                   (size_t)array->ndim * sizeof(int64_t)) != 0)
            array->ndim = 0;
    }
    return true;
}

/* Returns the node that follows the subtree of `node`. */
static size_t skip_subtree(const rlshm_tree *schema, size_t node) {
    for (size_t open = 1; open > 0; open--)
        open += schema->nodes[node++].children;
    return node;
}

/* Raises the error for a dict that has every key of the schema's `node`, and more. */
static bool raise_extra_field(const row_walk *walk, PyObject *dict, size_t node) {
    const rlshm_tree *schema = walk->schema_cache->schema;
    OWNED *rest = PyDict_Copy(dict);
    for (size_t i = 0, child = node + 1; rest && i < schema->nodes[node].children;
         i++, child = skip_subtree(schema, child))
        if (PyDict_DelItem(rest, walk->schema_cache->keys[child]) < 0)
            return false;
    PyObject *key = Py_None;
    char path[PATH_BYTES] = "";
    if (!rest)
        return false;
    PyDict_Next(rest, &(Py_ssize_t){0}, &key, NULL);
    if (node)
        rlshm_tree_path(schema, node, path, sizeof path);
    return raise_error(RLSHM_E_SCHEMA, "%sthere is no field %s%s%S, but %s has one",
                       walk->schema_cache->prefix, path, node ? "." : "", key,
                       walk->use == USE_TARGET ? "the output" : "this row");
}

static bool read_node(row_walk *walk, PyObject *object);

static bool read_dict(row_walk *walk, PyObject *dict, size_t node) {
    uint32_t children = walk->schema_cache->schema->nodes[node].children;
    for (uint32_t i = 0; i < children; i++) {
        OWNED *value = Py_XNewRef(PyDict_GetItemWithError(dict, walk->schema_cache->keys[walk->next]));
        if (!value && !PyErr_Occurred())
            raise_error(RLSHM_E_SCHEMA, "is missing from %s",
                        walk->use == USE_TARGET ? "the output" : "this row");
        if (!value)
            return add_node_context(walk, walk->next);
        if (!read_node(walk, value))
            return false;
    }
    return PyDict_Size(dict) == children || raise_extra_field(walk, dict, node);
}

static bool read_sequence(row_walk *walk, PyObject *sequence, uint32_t children) {
    for (uint32_t i = 0; i < children; i++) {
        OWNED *value = PySequence_GetItem(sequence, i);
        if (!value || !read_node(walk, value))
            return false;
    }
    return true;
}

/* True if a namedtuple's names are the very objects that the cache has, in the same order. That is the
 * usual case, and the tuple can then be read by position. */
static bool has_cached_names(const schema_cache *schema_cache, size_t node, PyObject *names) {
    uint32_t children = schema_cache->schema->nodes[node].children;
    if (PyTuple_Size(names) != children)
        return false;
    for (size_t i = 0, child = node + 1; i < children; i++, child = skip_subtree(schema_cache->schema, child))
        if (PyTuple_GetItem(names, (Py_ssize_t)i) != schema_cache->keys[child])
            return false;
    return true;
}

static bool read_by_name(row_walk *walk, PyObject *tuple, PyObject *names, size_t node) {
    OWNED *dict = PyDict_New();
    for (Py_ssize_t i = 0; dict && i < PyTuple_Size(names); i++)
        if (PyDict_SetItem(dict, PyTuple_GetItem(names, i), PyTuple_GetItem(tuple, i)) < 0)
            return false;
    return dict && read_dict(walk, dict, node);
}

static bool read_node(row_walk *walk, PyObject *object) {
    size_t node = walk->next++;
    const rlshm_node *wanted = &walk->schema_cache->schema->nodes[node];
    if (wanted->kind == RLSHM_ARRAY)
        return read_field(walk, object, node);
    OWNED *container = PyDict_CheckExact(object) ? Py_NewRef(object) : container_of(object, walk->use);
    if (!container)
        return add_node_context(walk, node);
    bool is_dict = PyDict_Check(container);
    if (wanted->kind == RLSHM_DICT && is_dict)
        return read_dict(walk, container, node);
    OWNED *names = wanted->form == RLSHM_FORM_NAMED ? field_names(container) : NULL;
    if (names && !has_cached_names(walk->schema_cache, node, names))
        return read_by_name(walk, container, names, node);
    if (wanted->kind != RLSHM_DICT && !is_dict && container != Py_None &&
        PySequence_Size(container) == wanted->children)
        return read_sequence(walk, container, wanted->children);
    raise_error(RLSHM_E_SCHEMA, "must be a %s of %u entries, and this %R is not",
                wanted->kind == RLSHM_DICT ? "dict" : "list or tuple", wanted->children, Py_TYPE(object));
    return add_node_context(walk, node);
}

bool fields_read(const schema_cache *schema_cache, PyObject *tree, use use, int lead_ndim, fields *out) {
    return read_node(
        &(row_walk){
            .schema_cache = schema_cache, .use = use, .lead_ndim = lead_ndim, .root = tree, .out = out},
        tree);
}

typedef struct {
    builder builder;
    framework framework;
    int device;
    const axes *lead;
    spares *spares;
    fields *out;
} batch_builder;

static PyObject *allocate_field(builder *builder, const rlshm_node *node) {
    bool is_variable = RLSHM_IS_VARIABLE(node);
    const rlshm_array *like =
        is_variable ? &(rlshm_array){NULL, RLSHM_INT64, 1, (int64_t[]){VALUE_WORDS}} : &node->array;
    const batch_builder *state = (batch_builder *)builder;
    rlshm_array *array = &state->out->arrays[state->out->count];
    leaf *leaf = &state->out->leaves[state->out->count++];
    int lead = state->lead->ndim;
    *array = (rlshm_array){.dtype = like->dtype,
                           .ndim = lead + like->ndim,
                           .shape = leaf->shape,
                           .device = is_variable ? RLSHM_HOST : state->device};
    for (int axis = 0; axis < array->ndim; axis++)
        leaf->shape[axis] = axis < lead ? state->lead->shape[axis] : like->shape[axis - lead];
    leaf->owner = NULL; /* no other thread can free the new batch's arrays */
    return array_new(state->framework, array, &state->spares[state->out->count - 1]);
}

PyObject *batch_new(schema_cache *schema_cache, framework framework, int device, const axes *lead,
                    fields *out) {
    batch_builder state = {.builder = {.tree = schema_cache->schema,
                                       .keys = schema_cache->keys,
                                       .make_array = allocate_field,
                                       .root = batch_class},
                           .framework = framework,
                           .device = device,
                           .lead = lead,
                           .spares = schema_cache->fields,
                           .out = out};
    OWNED *batch = tree_build(&state.builder);
    bool takes_labels =
        batch && (PyDict_Check(batch) || schema_cache->schema->nodes[0].form == RLSHM_FORM_NAMED);
    return !batch || takes_labels ? Py_XNewRef(batch) : helper("labelled", "(O)", batch);
}
