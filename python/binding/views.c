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

/* Takes over the view. */
static block *own_view(rlshm_view *view) {
    view_block *owner = malloc(sizeof *owner);
    if (!owner) {
        rlshm_view_discard(view);
        return (block *)PyErr_NoMemory();
    }
    *owner = (view_block){.block = {.references = 1, .release = release_view}, .view = view};
    return &owner->block;
}

static PyObject *build_view(rlshm_view *view, view_builder state) {
    state.builder.make_array = view_array;
    state.owner = own_view(view);
    PyObject *tree = state.owner ? tree_build(&state.builder) : NULL;
    block_unref(state.owner);
    return tree;
}

PyObject *view_tree(rlshm_view *view, framework framework, array_access access) {
    view_builder state = {.builder.tree = rlshm_view_tree(view), .framework = framework, .access = access};
    state.builder.make_typed = "from_stored";
    if (framework == AS_TENSORDICT) {
        state.framework = AS_TORCH;
        state.builder.make_batch = "tensordict_of_entries";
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

/* A version with more arrays than this that lie before their predecessors is left to Python. */
#define MOST_TIES 16

/* True if each array that is not copied can become a parameter's data as it is. That is not so if it has
 * another type, or is tied in the version and not in the model. */
static bool binds_plainly(const rlshm_tree *tree, const flat_tree *target, PyObject *state,
                          const uint8_t *copied) {
    const char *highest = NULL;
    PyObject *value;
    size_t ties = 0, node = 1;
    if (target->has_values || !PyDict_CheckExact(state) || tree->count != (size_t)PyDict_Size(state) + 1)
        return false;
    for (Py_ssize_t at = 0; PyDict_Next(state, &at, NULL, &value); node++) {
        const rlshm_array *array = &tree->nodes[node].array, *own = &target->nodes[node].array;
        if (copied[node] || !array->data)
            continue;
        if (!is_plain_parameter(value) || array->dtype != own->dtype ||
            tree->nodes[node].form == RLSHM_FORM_SCALAR)
            return false;
        bool may_be_tied = (char *)array->data <= highest;
        if (may_be_tied && ++ties > MOST_TIES)
            return false;
        for (size_t other = 1; may_be_tied && other < node; other++)
            if (tree->nodes[other].array.data == array->data && target->nodes[other].array.data != own->data)
                return false;
        highest = may_be_tied ? highest : array->data;
    }
    return true;
}

static PyObject *point_parameters(view_builder *view, PyObject *state, const uint8_t *copied) {
    OWNED *data_name = PyUnicode_InternFromString("data");
    OWNED *is_inference = NULL;
    OWNED *made_in_inference = NULL;
    OWNED *parameters = data_name ? PyDict_Values(state) : NULL;
    for (size_t node = 1; parameters && node < view->builder.tree->count; node++) {
        const rlshm_node *stored = &view->builder.tree->nodes[node];
        if (copied[node] || is_in_place(stored, &view->target->nodes[node]))
            continue;
        PyObject *parameter = PyList_GetItem(parameters, (Py_ssize_t)node - 1);
        OWNED *data = parameter ? array_wrap(AS_TORCH, &stored->array, view->owner, false) : NULL;
        if (data && !is_inference &&
            (is_inference = PyObject_GetAttrString((PyObject *)Py_TYPE(data), "is_inference")))
            made_in_inference = PyObject_CallFunctionObjArgs(is_inference, data, NULL);
        OWNED *mode =
            data && made_in_inference ? PyObject_CallFunctionObjArgs(is_inference, parameter, NULL) : NULL;
        OWNED *pointed =
            mode && mode != made_in_inference ? helper("point_at", "(OO)", parameter, data) : NULL;
        if (!mode ||
            (mode == made_in_inference ? PyObject_SetAttr(parameter, data_name, data) < 0 : !pointed))
            return NULL;
    }
    return parameters ? Py_NewRef(Py_None) : NULL;
}

PyObject *view_bound(rlshm_view *view, const flat_tree *target, PyObject *state, const uint8_t *copied) {
    unsigned long long version = rlshm_view_version(view);
    const rlshm_tree *tree = rlshm_view_tree(view);
    bool has_news = target->has_values;
    for (size_t i = 0; !has_news && i < tree->count; i++)
        has_news = tree->nodes[i].kind == RLSHM_ARRAY && !is_in_place(&tree->nodes[i], &target->nodes[i]);
    if (!has_news) {
        rlshm_view_discard(view);
        return Py_BuildValue("KO", version, Py_None);
    }
    view_builder bound = {.builder.tree = tree, .framework = AS_TORCH, .target = target};
    if (!binds_plainly(tree, target, state, copied))
        return Py_BuildValue("KN", version, build_view(view, bound));
    bound.owner = own_view(view);
    PyObject *none = bound.owner ? point_parameters(&bound, state, copied) : NULL;
    block_unref(bound.owner);
    return Py_BuildValue("KN", version, none);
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
