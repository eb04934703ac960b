#include "python/binding/binding.h"

typedef struct {
    block block;
    rlshm_view *view;
} view_block;

typedef struct {
    builder builder;
    framework framework;
    block *owner;
    arrays_as how;
} viewing;

static void release_view(block *block) {
    rlshm_view_close(((view_block *)block)->view);
    free(block);
}

static PyObject *view_array(builder *builder, const rlshm_array *array) {
    const viewing *job = (viewing *)builder;
    return job->how ? array_wrap(job->framework, array, job->owner, job->how == WRITABLE_ARRAYS)
                    : Py_NewRef(Py_None);
}

PyObject *view_tree(rlshm_view *view, framework framework, arrays_as how) {
    view_block *owner = malloc(sizeof *owner);
    if (!owner) {
        rlshm_view_close(view);
        return PyErr_NoMemory();
    }
    *owner = (view_block){{1, release_view}, view};
    viewing job = {{.tree = rlshm_view_tree(view), .make_array = view_array}, framework, &owner->block, how};
    PyObject *tree = tree_build(&job.builder);
    block_unref(&owner->block);
    return tree;
}

PyObject *view_result(rlshm_view *view, framework framework, arrays_as how) {
    unsigned long long version = rlshm_view_version(view);
    return Py_BuildValue("KN", version, view_tree(view, framework, how));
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
