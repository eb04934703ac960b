/* Walks a torch module at the speed of C, so that rlshm._plans can tell whether its plan still holds. */
#include "python/binding/binding.h"

typedef struct {
    PyObject *modules, *tensors, *structure; /* lists */
    PyObject *kinds;                         /* the names of the dicts of parameters, buffers and children */
    PyObject *watched;
} module_walk;

/* These return 1, or 0 for a module that is not made of plain dicts, or -1 with an error set. */

static int add_entries(const module_walk *walk, PyObject *dict, PyObject *into) {
    PyObject *name, *value;
    if (!dict || !PyDict_Check(dict))
        return 0;
    for (Py_ssize_t at = 0; PyDict_Next(dict, &at, &name, &value);)
        if (value != Py_None && (PyList_Append(walk->structure, name) < 0 || PyList_Append(into, value) < 0))
            return -1;
    return PyList_Append(walk->structure, Py_None) < 0 ? -1 : 1;
}

static int add_watched(const module_walk *walk, PyObject *name, PyObject *value) {
    int is_set = value ? PyObject_IsTrue(value) : 0;
    if (is_set <= 0)
        return is_set < 0 ? -1 : 1;
    bool is_names = PyAnySet_Check(value) || PyList_Check(value) || PyTuple_Check(value);
    OWNED *entry = Py_BuildValue("(ON)", name, is_names ? PySequence_Tuple(value) : Py_NewRef(Py_True));
    return entry && PyList_Append(walk->structure, entry) == 0 ? 1 : -1;
}

static int add_module(const module_walk *walk, PyObject *module) {
    OWNED *attributes = PyObject_GenericGetDict(module, NULL);
    if (!attributes || PyList_Append(walk->structure, (PyObject *)Py_TYPE(module)) < 0)
        return -1;
    int added = 1;
    for (Py_ssize_t i = 0; added == 1 && i < 3; i++)
        added = add_entries(walk, PyDict_GetItem(attributes, PyTuple_GetItem(walk->kinds, i)),
                            i < 2 ? walk->tensors : walk->modules);
    for (Py_ssize_t i = 0; added == 1 && i < PyTuple_Size(walk->watched); i++) {
        PyObject *name = PyTuple_GetItem(walk->watched, i);
        added = add_watched(walk, name, PyDict_GetItem(attributes, name));
    }
    return added;
}

/* (module, the names of its three dicts, the names of other attributes to watch) -> (the parameters and
 * buffers of each module, breadth first; a list that is equal for two modules of the same structure), or
 * None. The second list refers to no module and no tensor. */
static FUNCTION(walk_module) {
    if (!expect_arguments(count, 3))
        return NULL;
    OWNED *modules = Py_BuildValue("[O]", args[0]);
    OWNED *tensors = modules ? PyList_New(0) : NULL;
    OWNED *structure = tensors ? PyList_New(0) : NULL;
    module_walk walk = {modules, tensors, structure, .kinds = args[1], .watched = args[2]};
    int added = structure ? 1 : -1;
    for (Py_ssize_t i = 0; added == 1 && i < PyList_Size(modules); i++)
        added = i < RLSHM_MAX_NODES ? add_module(&walk, PyList_GetItem(modules, i)) : 0;
    if (added < 0)
        return NULL;
    return added ? PyTuple_Pack(2, tensors, structure) : Py_NewRef(Py_None);
}

PyMethodDef module_functions[] = {METHOD(walk_module), {0}};
