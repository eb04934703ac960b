/* Flattens a Python tree into an rlshm_tree, and builds a Python tree from one. */
#include "python/binding/binding.h"

/* Pages grow up to this size, so that a batch of many small trees takes little memory. */
#define LEAVES_PER_PAGE 64
#define FIRST_PAGE_LEAVES 4
/* A large state dict has left the cache, so its tensors are fetched this many entries early. */
#define CHILDREN_AHEAD 4

/* Leaves never move, because the nodes point into them. */
struct leaf_page {
    struct leaf_page *older;
    size_t used, room;
    leaf leaves[];
};

/* About what a call allocates for each node, here and in the library. */
#define CALL_BYTES_PER_NODE 1024
#define MOST_KEPT_HEAP_BYTES ((size_t)31 << 20)

/* glibc gives the top of its heap back after each call, and faulting that in again would double the time for
 * a large tree. But it keeps twice as much as the largest block, below 32 MiB, that it has seen freed. */
static void keep_heap_for(size_t nodes) {
    static size_t kept = (size_t)128 << 10; /* under the GIL */
    size_t wanted = Py_MIN(nodes * CALL_BYTES_PER_NODE, MOST_KEPT_HEAP_BYTES);
    if (wanted <= kept)
        return;
    kept = wanted;
    void *volatile block = malloc(wanted);
    free(block);
}

void flat_tree_deinit(flat_tree *flat) {
    keep_heap_for(flat->tree.count);
    for (struct leaf_page *page = flat->leaves, *older; page; page = older) {
        older = page->older;
        for (size_t i = 0; i < page->used; i++)
            Py_DECREF(page->leaves[i].owner);
        free(page);
    }
    Py_XDECREF(flat->held);
    free(flat->nodes);
    free(flat->shards);
}

bool flat_tree_changed(const flat_tree *flat) {
    return !flat->leaves || leaves_changed(flat->leaves->leaves, flat->leaves->used);
}

static bool add_array(flat_tree *flat, PyObject *object, use use, rlshm_node *node) {
    if (!flat->leaves || flat->leaves->used == flat->leaves->room) {
        if (flat->use == USE_TARGET && !flat_tree_changed(flat)) /* while its tensors are in the cache */
            return false;
        size_t room = flat->leaves || flat->use == USE_TARGET ? LEAVES_PER_PAGE : FIRST_PAGE_LEAVES;
        struct leaf_page *page = malloc(sizeof *page + room * sizeof(leaf));
        if (!page)
            return PyErr_NoMemory();
        page->older = flat->leaves;
        page->used = 0;
        page->room = room;
        flat->leaves = page;
    }
    bool read = leaf_read(object, use == USE_TARGET && flat->may_be_expanded ? USE_UNWRITTEN : use,
                          &flat->leaves->leaves[flat->leaves->used], &node->array);
    flat->leaves->used += read;
    return read;
}

/* as_shard() returns None for an ordinary array. For a shard it returns the local array, and an int64
 * array of the whole shape followed by the offset. */
static bool add_array_or_shard(flat_tree *flat, PyObject *object, rlshm_node *node) {
    OWNED *shard = flat->takes_shards && !is_plain_array(object)
                       ? helper("as_shard", "(Oi)", object, flat->takes_ranges)
                       : Py_NewRef(Py_None);
    if (!shard || shard == Py_None)
        return shard && add_array(flat, object, flat->use, node);
    if (!flat->shards)
        flat->shards = calloc(flat->capacity, sizeof *flat->shards);
    if (!flat->shards)
        return PyErr_NoMemory();
    if (PyList_Append(flat->held, shard) < 0 || !add_array(flat, PyTuple_GetItem(shard, 0), flat->use, node))
        return false;
    PyArrayObject *box = (PyArrayObject *)PyTuple_GetItem(shard, 1);
    if (PyArray_DIM(box, 0) != 2 * (npy_intp)node->array.ndim)
        return raise_error(RLSHM_E_SCHEMA,
                           "is a shard whose shape= and offset= do not have its number of axes");
    flat->shards[node - flat->nodes] = (rlshm_shard){
        .whole_shape = PyArray_DATA(box), .offset = (int64_t *)PyArray_DATA(box) + node->array.ndim};
    return true;
}

/* A NumPy scalar cannot be written in place. As a target it is copied, the library writes the copy, and
 * view_values() makes a new scalar from that. */
static bool add_scalar(flat_tree *flat, PyObject *object, rlshm_node *node) {
    flat->has_values = true;
    node->form = RLSHM_FORM_SCALAR;
    return add_array(flat, object, USE_SOURCE, node);
}

static bool add_batch_size(flat_tree *flat, PyObject *mapping, rlshm_node *node) {
    OWNED *size = helper("batch_size_of", "(O)", mapping);
    if (!size || size == Py_None)
        return size != NULL;
    node->form = RLSHM_FORM_BATCH;
    node->array = (rlshm_array){.ndim = (int)PyArray_SIZE((PyArrayObject *)size),
                                .shape = PyArray_DATA((PyArrayObject *)size)};
    return PyList_Append(flat->held, size) == 0;
}

/* In a row, a list of numbers is an array, and so is a list of such lists. Only the first list of each
 * level is looked at. */
static bool is_list_of_numbers(PyObject *list) {
    for (int axes = 1; PyList_Check(list) && PyList_Size(list) > 0 && PyList_Check(PyList_GetItem(list, 0)) &&
                       axes < RLSHM_MAX_DIMS;
         axes++)
        list = PyList_GetItem(list, 0);
    Py_ssize_t count = PyList_Check(list) ? PyList_Size(list) : 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *item = PyList_GetItem(list, i);
        if (!PyLong_Check(item) && !PyFloat_Check(item) && !PyArray_IsScalar(item, Generic))
            return false;
    }
    return count > 0;
}

static bool add_node(flat_tree *flat, PyObject *object, rlshm_node keyed, int depth);

/* Returns a list of a dict's keys and values in turn. A pair for each would keep the garbage collector busy.
 */
static PyObject *keys_and_values(PyObject *dict) {
    OWNED *pairs = PyDict_CheckExact(dict) ? NULL : PyMapping_Items(dict);
    if (!pairs && !PyDict_CheckExact(dict))
        return NULL;
    Py_ssize_t count = pairs ? PyList_Size(pairs) : PyDict_Size(dict);
    OWNED *items = PyList_New(2 * count);
    for (Py_ssize_t i = 0, at = 0; items && i < count; i++) {
        PyObject *key, *value, *pair = pairs ? PyList_GetItem(pairs, i) : NULL;
        if (pair && PyTuple_Check(pair) && PyTuple_Size(pair) == 2) {
            key = PyTuple_GetItem(pair, 0);
            value = PyTuple_GetItem(pair, 1);
        } else if (pair || !PyDict_Next(dict, &at, &key, &value)) {
            raise_error(RLSHM_E_SCHEMA, "is a dict whose items() are not pairs");
            return NULL;
        }
        PyList_SetItem(items, 2 * i, Py_NewRef(key));
        PyList_SetItem(items, 2 * i + 1, Py_NewRef(value));
    }
    return Py_XNewRef(items);
}

static bool add_children(flat_tree *flat, PyObject *container, size_t parent, int depth) {
    bool is_dict = PyDict_Check(container);
    /* The items are copied, since converting a child runs Python code that could change the container. */
    OWNED *items = is_dict ? keys_and_values(container) : PySequence_List(container);
    if (!items)
        return add_context("", &flat->tree, parent);
    OWNED *names = is_dict ? NULL : field_names(container);
    if (PyList_Append(flat->held, items) < 0 || (names && PyList_Append(flat->held, names) < 0))
        return false;
    if (names)
        flat->nodes[parent].form = RLSHM_FORM_NAMED;
    Py_ssize_t count = PyList_Size(items) / (is_dict ? 2 : 1);
    if (count > 0 && depth == RLSHM_MAX_DEPTH)
        raise_error(RLSHM_E_SCHEMA, "is nested deeper than %d levels", RLSHM_MAX_DEPTH);
    else if ((size_t)count + flat->tree.count > RLSHM_MAX_NODES)
        raise_error(RLSHM_E_SCHEMA, "takes the tree past %d nodes", RLSHM_MAX_NODES);
    if (is_dict)
        flat->nodes[parent].kind = RLSHM_DICT;
    else
        flat->nodes[parent].kind = PyList_Check(container) ? RLSHM_LIST : RLSHM_TUPLE;
    for (Py_ssize_t i = 0; i < count && !PyErr_Occurred(); i++) {
        rlshm_node keyed = {0};
        if (is_dict && i + 2 * CHILDREN_AHEAD < count) {
            __builtin_prefetch(PyList_GetItem(items, 2 * (i + 2 * CHILDREN_AHEAD) + 1));
            leaf_prefetch(PyList_GetItem(items, 2 * (i + CHILDREN_AHEAD) + 1));
        }
        if (is_dict && !key_read(PyList_GetItem(items, 2 * i), flat->held, &keyed))
            break;
        if (names && !key_read(PyTuple_GetItem(names, i), flat->held, &keyed))
            break;
        flat->nodes[parent].children++;
        if (!add_node(flat, PyList_GetItem(items, is_dict ? 2 * i + 1 : i), keyed, depth + 1))
            return false;
    }
    return !PyErr_Occurred() || add_context("", &flat->tree, parent);
}

/* as_typed() returns None for a value of no registered or packed type, and otherwise a dict from the type's
 * name to the value's tree, and whether it is packed. Returns 1 if the value was added, 0 if not, and -1 on
 * failure. */
static int add_typed(flat_tree *flat, PyObject *object, size_t index, int depth) {
    if (flat->use == USE_ROW || PyDict_CheckExact(object) || PyList_CheckExact(object) ||
        PyTuple_CheckExact(object))
        return 0;
    OWNED *typed = helper("as_typed", "(Oi)", object, flat->use == USE_TARGET);
    if (!typed)
        add_context("", &flat->tree, index);
    if (!typed || typed == Py_None)
        return typed ? 0 : -1;
    flat->nodes[index].form = PyTuple_GetItem(typed, 1) == Py_True ? RLSHM_FORM_PACKED : RLSHM_FORM_TYPED;
    return add_children(flat, PyTuple_GetItem(typed, 0), index, depth) ? 1 : -1;
}

static bool add_node(flat_tree *flat, PyObject *object, rlshm_node keyed, int depth) {
    if (flat->tree.count == flat->capacity) {
        flat->capacity = 4 * flat->capacity + 8;
        rlshm_node *nodes = realloc(flat->nodes, flat->capacity * sizeof *nodes);
        if (!nodes)
            return PyErr_NoMemory();
        flat->nodes = nodes;
        flat->tree.nodes = nodes;
        rlshm_shard *shards = flat->shards ? realloc(flat->shards, flat->capacity * sizeof *shards) : NULL;
        if (flat->shards && !shards)
            return PyErr_NoMemory();
        flat->shards = shards;
    }
    size_t index = flat->tree.count++;
    rlshm_node *node = &flat->nodes[index];
    *node = keyed;
    if (flat->shards)
        flat->shards[index] = (rlshm_shard){0};
    if (is_plain_array(object))
        return add_array(flat, object, flat->use, node) || add_context("", &flat->tree, index);
    rlshm_kind plain = plain_kind(object);
    if (plain != RLSHM_ARRAY && (flat->use != USE_ROW || plain >= RLSHM_TEXT)) {
        flat->has_values = true;
        node->kind = plain;
        return value_read(object, flat->held, node) || add_context("", &flat->tree, index);
    }
    if ((flat->use == USE_SOURCE || flat->replaces_values) && PyArray_IsScalar(object, Generic))
        return add_scalar(flat, object, node) || add_context("", &flat->tree, index);
    int typed = add_typed(flat, object, index, depth);
    if (typed != 0)
        return typed > 0;
    bool is_leaf = plain != RLSHM_ARRAY || (flat->use == USE_ROW && depth > 0 && is_list_of_numbers(object));
    OWNED *container = is_leaf ? Py_NewRef(Py_None) : container_of(object, flat->use);
    if (!container || container == Py_None)
        return (container && add_array_or_shard(flat, object, node)) || add_context("", &flat->tree, index);
    if (container != object && flat->use == USE_SOURCE && !add_batch_size(flat, object, node))
        return add_context("", &flat->tree, index);
    return add_children(flat, container, index, depth);
}

bool flat_tree_read(PyObject *object, use use, flat_tree *out) {
    out->use = use;
    out->held = PyList_New(0);
    return out->held && add_node(out, object, (rlshm_node){0}, 0);
}

void flat_trees_deinit(flat_trees *flats) {
    for (size_t i = 0; i < flats->count; i++)
        flat_tree_deinit(&flats->flats[i]);
    free(flats->flats);
    free(flats->trees);
}

bool flat_trees_read(PyObject *list, PyObject *names, flat_trees *out) {
    size_t count = (size_t)PyList_Size(list);
    out->flats = calloc(count + 1, sizeof *out->flats);
    out->trees = calloc(count + 1, sizeof *out->trees);
    if (!out->flats || !out->trees)
        return PyErr_NoMemory();
    for (size_t i = 0; i < count; i++) {
        out->count++;
        if (!flat_tree_read(PyList_GetItem(list, (Py_ssize_t)i), USE_SOURCE, &out->flats[i])) {
            char name[PATH_BYTES];
            if (names)
                snprintf(name, sizeof name,
                         "key \"%.200s\":", PyBytes_AsString(PyList_GetItem(names, (Py_ssize_t)i)));
            else
                snprintf(name, sizeof name, "sample %zu:", i);
            return add_argument_context(name);
        }
        out->trees[i] = out->flats[i].tree;
    }
    return true;
}

uint8_t *spread_over_nodes(const rlshm_tree *tree, PyObject *for_entries) {
    const char *entries = PyBytes_AsString(for_entries);
    if (!entries || !expect_arguments(PyBytes_Size(for_entries), tree->nodes[0].children))
        return NULL;
    uint8_t *spread = calloc(tree->count, 1);
    if (!spread)
        return (uint8_t *)PyErr_NoMemory();
    for (size_t node = 1, open = 1; node < tree->count; node++) {
        spread[node] = (uint8_t)*entries;
        open += tree->nodes[node].children;
        if (--open == 0) {
            open = 1;
            entries++;
        }
    }
    return spread;
}

static PyObject *next_key(const builder *builder) {
    return builder->keys ? Py_NewRef(builder->keys[builder->next])
                         : node_key(&builder->tree->nodes[builder->next]);
}

/* A call of the class would also run dict's __init__, which has nothing to do. */
static PyObject *empty_dict_of(PyObject *class) {
    newfunc make = PyType_GetSlot((PyTypeObject *)class, Py_tp_new);
    OWNED *no_arguments = PyTuple_New(0);
    return no_arguments ? make((PyTypeObject *)class, no_arguments, NULL) : NULL;
}

static PyObject *build_dict(builder *builder, const rlshm_node *node) {
    OWNED *dict = builder->root && node == builder->tree->nodes ? empty_dict_of(builder->root) : PyDict_New();
    for (uint32_t i = 0; dict && i < node->children; i++) {
        OWNED *key = next_key(builder);
        OWNED *value = key ? tree_build(builder) : NULL;
        if (!value || PyDict_SetItem(dict, key, value) < 0)
            return NULL;
    }
    if (dict && node->form == RLSHM_FORM_BATCH && builder->make_batch)
        return helper(builder->make_batch, "(Oy#)", dict, node->array.shape,
                      (Py_ssize_t)(node->array.ndim * sizeof(int64_t)));
    return Py_XNewRef(dict);
}

static PyObject *build_typed(builder *builder, const rlshm_node *node) {
    OWNED *name = next_key(builder);
    OWNED *tree = name ? tree_build(builder) : NULL;
    if (!tree || !builder->make_typed)
        return Py_XNewRef(tree);
    return helper(builder->make_typed, "(OOO)", name, tree,
                  node->form == RLSHM_FORM_PACKED ? Py_True : Py_False);
}

static PyObject *build_named_tuple(builder *builder, const rlshm_node *node) {
    OWNED *names = PyTuple_New(node->children);
    OWNED *values = names ? PyTuple_New(node->children) : NULL;
    for (uint32_t i = 0; values && i < node->children; i++) {
        PyObject *name = next_key(builder);
        PyObject *value = name && PyTuple_SetItem(names, i, name) == 0 ? tree_build(builder) : NULL;
        if (!value || PyTuple_SetItem(values, i, value) < 0)
            return NULL;
    }
    return values ? helper("named_tuple", "(OO)", names, values) : NULL;
}

static PyObject *build_sequence(builder *builder, const rlshm_node *node) {
    OWNED *list = PyList_New(node->children);
    for (uint32_t i = 0; list && i < node->children; i++) {
        PyObject *value = tree_build(builder);
        if (!value || PyList_SetItem(list, i, value) < 0)
            return NULL;
    }
    return list && node->kind == RLSHM_TUPLE ? PyList_AsTuple(list) : Py_XNewRef(list);
}

PyObject *tree_build(builder *builder) {
    const rlshm_node *node = &builder->tree->nodes[builder->next++];
    switch (node->kind) {
    case RLSHM_ARRAY:
        return builder->make_array(builder, node);
    case RLSHM_DICT:
        if (node->form == RLSHM_FORM_TYPED || node->form == RLSHM_FORM_PACKED)
            return build_typed(builder, node);
        return build_dict(builder, node);
    case RLSHM_LIST:
    case RLSHM_TUPLE:
        return node->form == RLSHM_FORM_NAMED ? build_named_tuple(builder, node)
                                              : build_sequence(builder, node);
    default:
        return value_build(node);
    }
}
