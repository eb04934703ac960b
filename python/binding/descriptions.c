/* The module's functions that tell what a table is: its fields and its stored options. */
#include "python/binding/binding.h"

#define LONGEST_PATH ((size_t)RLSHM_MAX_DEPTH * (RLSHM_MAX_KEY + 1))

static bool append_new(PyObject *list, PyObject *entry) {
    OWNED *held = entry;
    return held && PyList_Append(list, held) == 0;
}

/* (table, timeout) -> whether the table's fields are fixed */
static FUNCTION(table_defined) {
    double timeout_s;
    bool defined;
    table_state *state = table_begin(args, count, 2, &timeout_s);
    return state && CALL(rlshm_table_defined(state->table, &defined, timeout_s)) ? PyBool_FromLong(defined)
                                                                                 : NULL;
}

/* (table, timeout) -> a list of (path, type name, shape as a list, form), which is empty until the fields are
 * fixed */
static FUNCTION(table_fields) {
    double timeout_s;
    bool defined = true;
    table_state *state = table_begin(args, count, 2, &timeout_s);
    if (!state || !knows_fields(state, timeout_s, &defined) || (defined && !await_schema(state, &timeout_s)))
        return NULL;
    OWNED *listed = PyList_New(0);
    for (size_t node = 0; listed && defined && node < state->schema_cache->node_count; node++) {
        const rlshm_tree *schema = state->schema_cache->schema;
        const rlshm_array *like = &schema->nodes[node].array;
        char path[LONGEST_PATH];
        if (schema->nodes[node].kind != RLSHM_ARRAY)
            continue;
        OWNED *shape = PyList_New(0);
        for (int axis = 0; shape && axis < like->ndim; axis++)
            if (!append_new(shape, PyLong_FromLongLong(like->shape[axis])))
                return NULL;
        rlshm_tree_path(schema, node, path, sizeof path);
        if (!shape || !append_new(listed, Py_BuildValue("ssOi", path, rlshm_dtype_name(like->dtype), shape,
                                                        schema->nodes[node].form)))
            return NULL;
    }
    return Py_XNewRef(listed);
}

PyObject *paths_result(const char *const *paths) {
    OWNED *listed = paths ? PyList_New(0) : Py_NewRef(Py_None);
    for (; listed && paths && *paths; paths++)
        if (!append_new(listed, PyUnicode_FromString(*paths)))
            return NULL;
    return Py_XNewRef(listed);
}

static PyObject *stacks_result(const rlshm_frame_stack *stack) {
    OWNED *listed = PyList_New(0);
    for (; listed && stack && stack->field; stack++)
        if (!append_new(listed, Py_BuildValue("siz", stack->field, stack->frames, stack->next)))
            return NULL;
    return Py_XNewRef(listed);
}

/* (table, timeout) -> a dict of the members of rlshm_table_options, with the limits at its top */
static FUNCTION(table_options) {
    double timeout_s;
    FREED rlshm_table_options *stored = NULL;
    table_state *state = table_begin(args, count, 2, &timeout_s);
    if (!state || !CALL(rlshm_table_stored_options(state->table, &stored, timeout_s)))
        return NULL;
    return Py_BuildValue(
        "{sK sz sz sN sK sN sN si sK sd sd sz sz sN si sN sN sN}", "capacity",
        (unsigned long long)stored->capacity, "backing", stored->backing, "numa", stored->numa, "episode_end",
        paths_result(stored->episode_end), "memory", (unsigned long long)stored->memory_bytes, "alpha",
        stored->prioritized ? PyFloat_FromDouble(stored->alpha) : Py_NewRef(Py_None), "frame_stacks",
        stacks_result(stored->frame_stacks), "frame_axis", stored->frame_axis, "min_size",
        (unsigned long long)stored->limits.min_size, "samples_per_insert", stored->limits.samples_per_insert,
        "tolerance", stored->limits.tolerance, "terminated", stored->terminated, "truncated",
        stored->truncated, "next_fields", paths_result(stored->next_fields), "end_rule",
        (int)stored->end_rule, "mutable", paths_result(stored->mutable_fields), "compress",
        paths_result(stored->compressed_fields), "ragged", paths_result(stored->ragged_fields));
}

PyMethodDef description_functions[] = {
    METHOD(table_defined), METHOD(table_fields), METHOD(table_options), {0}};
