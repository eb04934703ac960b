/* Builds Python trees from the library's views, and lists from its names. */
#include "python/binding/binding.h"

typedef struct {
    block block;
    rlshm_view *view;
} view_block;

typedef struct {
    builder builder;
    framework framework;
    block *owner;
    array_access access;
    const flat_tree *target; /* of a bind, or NULL */
} view_builder;

typedef struct {
    builder builder;
    const flat_tree *target;
} values_builder;

static void release_view(block *block) {
    rlshm_view_discard(((view_block *)block)->view);
    free(block);
}

static bool is_in_place(const rlshm_node *node, const rlshm_node *own) {
    return !node->array.data || (node->form != RLSHM_FORM_SCALAR && node->array.device == own->array.device &&
                                 node->array.data == own->array.data);
}

static PyObject *view_array(builder *builder, const rlshm_node *node) {
    const view_builder *state = (view_builder *)builder;
    if (state->target && is_in_place(node, &state->target->nodes[node - builder->tree->nodes]))
        Py_RETURN_NONE;
    if (node->form == RLSHM_FORM_SCALAR && node->array.device == RLSHM_HOST)
        return scalar_new(&node->array);
    PyObject *array =
        array_wrap(state->framework, &node->array, state->owner, state->access == WRITABLE_ARRAYS);
    if (!array || state->framework != AS_JAX || node->array.device != RLSHM_HOST)
        return array;
    PyObject *converted = helper("jax_array", "(N)", array);
    if (!converted)
        add_context("", builder->tree, (size_t)(node - builder->tree->nodes));
    return converted;
}

static PyObject *build_view(rlshm_view *view, view_builder state) {
    view_block *owner = malloc(sizeof *owner);
    if (!owner) {
        rlshm_view_discard(view);
        return PyErr_NoMemory();
    }
    *owner = (view_block){.block = {.references = 1, .release = release_view}, .view = view};
    state.builder.make_array = view_array;
    state.owner = &owner->block;
    PyObject *tree = tree_build(&state.builder);
    block_unref(&owner->block);
    return tree;
}

PyObject *view_tree(rlshm_view *view, framework framework, array_access access) {
    view_builder state = {.builder.tree = rlshm_view_tree(view), .framework = framework, .access = access};
    state.builder.make_typed = "from_stored";
    if (framework == AS_TENSORDICT) {
        state.framework = AS_TORCH;
        state.builder.make_batch = "batch_as_tensordict";
    }
    return build_view(view, state);
}

PyObject *view_trees(rlshm_view **views, size_t count, framework framework, array_access access) {
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; i < count; i++) {
        if (!list) {
            rlshm_view_close(views[i]);
            continue;
        }
        PyObject *tree = view_tree(views[i], framework, access);
        if (!tree || PyList_SetItem(list, (Py_ssize_t)i, tree) < 0)
            Py_CLEAR(list);
    }
    free((void *)views);
    return list;
}

PyObject *view_bound(rlshm_view *view, const flat_tree *target) {
    unsigned long long version = rlshm_view_version(view);
    const rlshm_tree *tree = rlshm_view_tree(view);
    bool has_news = target->has_values;
    for (size_t i = 0; !has_news && i < tree->count; i++)
        has_news = tree->nodes[i].kind == RLSHM_ARRAY && !is_in_place(&tree->nodes[i], &target->nodes[i]);
    if (!has_news) {
        rlshm_view_discard(view);
        return Py_BuildValue("KO", version, Py_None);
    }
    view_builder state = {.builder.tree = tree, .framework = AS_TORCH, .target = target};
    return Py_BuildValue("KN", version, build_view(view, state));
}

PyObject *view_whole(rlshm_view *view) {
    unsigned long long version = rlshm_view_version(view);
    const rlshm_tree *whole = rlshm_view_whole_tree(view);
    Py_ssize_t hidden = (Py_ssize_t)(whole->count - rlshm_view_tree(view)->count);
    view_builder state = {.builder = {.tree = whole, .make_typed = "Stored", .make_batch = "batch_as_dict"},
                          .framework = AS_TORCH};
    return Py_BuildValue("KNn", version, build_view(view, state), hidden);
}

static PyObject *describe_array(builder *builder, const rlshm_node *node) {
    OWNED *shape = PyTuple_New(node->array.ndim);
    for (int axis = 0; shape && axis < node->array.ndim; axis++) {
        PyObject *extent = PyLong_FromLongLong(node->array.shape[axis]);
        if (!extent || PyTuple_SetItem(shape, axis, extent) < 0)
            return NULL;
    }
    PyObject *is_on_host = node->array.device == RLSHM_HOST ? Py_True : Py_False;
    return shape ? Py_BuildValue("sOO", rlshm_dtype_name(node->array.dtype), shape, is_on_host) : NULL;
}

static void release_layout(PyObject *capsule) {
    rlshm_view_discard(PyCapsule_GetPointer(capsule, NULL));
}

PyObject *view_layout(rlshm_view *view) {
    OWNED *holder = PyCapsule_New(view, NULL, release_layout);
    if (!holder) {
        rlshm_view_discard(view);
        return NULL;
    }
    const rlshm_tree *tree = rlshm_view_tree(view);
    bool is_flat = tree->nodes[0].kind == RLSHM_DICT;
    for (size_t i = 1; i < tree->count; i++)
        is_flat &= tree->nodes[i].kind == RLSHM_ARRAY && tree->nodes[i].key;
    builder state = {.tree = tree, .make_array = describe_array, .make_batch = "batch_as_dict"};
    return Py_BuildValue("KNO", (unsigned long long)rlshm_view_version(view),
                         is_flat ? tree_build(&state) : PyDict_New(), holder);
}

/* Returns the new value of a target's NumPy scalar, and None for an array, which was filled in place. */
static PyObject *loaded_scalar(builder *builder, const rlshm_node *node) {
    const rlshm_node *own = &((values_builder *)builder)->target->nodes[node - builder->tree->nodes];
    return own->form == RLSHM_FORM_SCALAR ? scalar_new(&own->array) : Py_NewRef(Py_None);
}

PyObject *view_values(rlshm_view *view, const flat_tree *target) {
    values_builder state = {.builder = {.tree = rlshm_view_tree(view), .make_array = loaded_scalar},
                            .target = target};
    PyObject *values = tree_build(&state.builder);
    rlshm_view_close(view);
    return values;
}

PyObject *view_result(rlshm_view *view, framework framework, array_access access) {
    unsigned long long version = rlshm_view_version(view);
    return Py_BuildValue("KN", version, view_tree(view, framework, access));
}

PyObject *names_result(rlshm_names names) {
    PyObject *list = PyList_New((Py_ssize_t)names.count);
    const char *next = names.text;
    for (Py_ssize_t i = 0; list && i < (Py_ssize_t)names.count; i++, next += strlen(next) + 1) {
        PyObject *name = PyUnicode_DecodeFSDefault(next);
        if (!name || PyList_SetItem(list, i, name) < 0)
            Py_CLEAR(list);
    }
    free(names.text);
    return list;
}
