/* Walks a torch module at the speed of C, so that rlshm._plans can tell whether its plan still holds. */
#include "python/binding/binding.h"

#define KINDS 3 /* the dicts of parameters, buffers and children */
#define MOST_ATTRIBUTES 12
/* The attributes of so many modules are fetched before any is read, so that their cache misses overlap. */
#define BLOCK 16

typedef struct {
    PyObject *modules, *tensors, *structure; /* lists */
    Py_ssize_t checked; /* how much of a known structure has matched, or -1 to record it */
    PyObject *names[MOST_ATTRIBUTES];
    Py_ssize_t name_count;
} module_walk;

/* These return 1, or 0 for a module that is not made of plain dicts or differs from the known structure, or
 * -1 with an error set. */

static int add_mark(module_walk *walk, PyObject *mark) {
    if (walk->checked < 0)
        return PyList_Append(walk->structure, mark) < 0 ? -1 : 1;
    PyObject *known = PyList_GetItem(walk->structure, walk->checked++);
    if (!known)
        PyErr_Clear();
    return known == mark ? 1 : known ? PyObject_RichCompareBool(known, mark, Py_EQ) : 0;
}

static int add_entries(module_walk *walk, PyObject *dict, PyObject *into) {
    PyObject *name, *value;
    if (!dict || !PyDict_Check(dict))
        return 0;
    for (Py_ssize_t at = 0, left = PyDict_Size(dict); left > 0 && PyDict_Next(dict, &at, &name, &value);
         left--) {
        int added = value == Py_None ? 1 : add_mark(walk, name);
        if (added != 1 || (value != Py_None && PyList_Append(into, value) < 0))
            return added == 1 ? -1 : added;
    }
    return add_mark(walk, Py_None);
}

static int add_watched(module_walk *walk, PyObject *name, PyObject *value) {
    int is_set = value ? PyObject_IsTrue(value) : 0;
    if (is_set <= 0)
        return is_set < 0 ? -1 : 1;
    bool is_names = PyAnySet_Check(value) || PyList_Check(value) || PyTuple_Check(value);
    OWNED *entry = Py_BuildValue("(ON)", name, is_names ? PySequence_Tuple(value) : Py_NewRef(Py_True));
    return entry ? add_mark(walk, entry) : -1;
}

static int add_module(module_walk *walk, PyObject *module, PyObject *const *values) {
    int added = add_mark(walk, (PyObject *)Py_TYPE(module));
    for (Py_ssize_t i = 0; added == 1 && i < walk->name_count; i++)
        added = i < KINDS ? add_entries(walk, values[i], i < KINDS - 1 ? walk->tensors : walk->modules)
                          : add_watched(walk, walk->names[i], values[i]);
    return added;
}

static int add_block(module_walk *walk, Py_ssize_t first, Py_ssize_t count) {
    PyObject *attributes[BLOCK] = {0}, *values[BLOCK][MOST_ATTRIBUTES] = {0};
    int added = 1;
    for (Py_ssize_t i = 0; added == 1 && i < count; i++)
        added = (attributes[i] = PyObject_GenericGetDict(PyList_GetItem(walk->modules, first + i), NULL))
                    ? 1
                    : -1;
    for (Py_ssize_t i = 0; added == 1 && i < count; i++)
        for (Py_ssize_t name = 0; name < walk->name_count; name++) {
            values[i][name] = PyDict_GetItemWithError(attributes[i], walk->names[name]);
            __builtin_prefetch(values[i][name]);
        }
    for (Py_ssize_t i = 0; i < count; i++)
        for (Py_ssize_t name = 0; name < walk->name_count; name++)
            Py_XINCREF(values[i][name]);
    /* A dict's entries are a second miss. The word that points to them is only prefetched, so it may be
     * another. */
    for (Py_ssize_t i = 0; i < count; i++)
        for (Py_ssize_t kind = 0; kind < KINDS; kind++)
            if (values[i][kind] && PyDict_Check(values[i][kind]))
                __builtin_prefetch((char *)((void **)values[i][kind])[4] + 32);
    for (Py_ssize_t i = 0; i < count; i++) {
        if (added == 1)
            added =
                PyErr_Occurred() ? -1 : add_module(walk, PyList_GetItem(walk->modules, first + i), values[i]);
        for (Py_ssize_t name = 0; name < walk->name_count; name++)
            Py_XDECREF(values[i][name]);
        Py_XDECREF(attributes[i]);
    }
    return added;
}

/* Returns the module's tensors, or None. */
static PyObject *walk_from(PyObject *module, PyObject *names, PyObject *structure, bool is_known) {
    OWNED *modules = PyList_New(0);
    OWNED *tensors = modules && PyList_Append(modules, module) == 0 ? PyList_New(0) : NULL;
    module_walk walk = {modules, tensors, structure, .checked = is_known ? 0 : -1};
    for (; walk.name_count < PyTuple_Size(names) && walk.name_count < MOST_ATTRIBUTES; walk.name_count++)
        walk.names[walk.name_count] = PyTuple_GetItem(names, walk.name_count);
    int added = tensors ? 1 : -1;
    for (Py_ssize_t first = 0, left; added == 1 && (left = PyList_Size(modules) - first) > 0;) {
        Py_ssize_t count = left < BLOCK ? left : BLOCK;
        added = first < RLSHM_MAX_NODES ? add_block(&walk, first, count) : 0;
        first += count;
    }
    if (added < 0)
        return NULL;
    return Py_NewRef(added && (!is_known || walk.checked == PyList_Size(structure)) ? tensors : Py_None);
}

/* (module, the names of its three dicts and then of other attributes to watch, a list) -> the parameters and
 * buffers of each module, breadth first, or None. An empty list gets the module's structure, which refers to
 * no module and no tensor. Any other is the structure that the module must have. */
static FUNCTION(walk_module) {
    return expect_arguments(count, 3) ? walk_from(args[0], args[1], args[2], PyList_Size(args[2]) > 0) : NULL;
}

/* (keys, for each its place among the tensors, tensors) -> a dict */
static FUNCTION(state_from) {
    OWNED *state = expect_arguments(count, 3) ? PyDict_New() : NULL;
    for (Py_ssize_t i = 0, keys = state ? PyList_Size(args[0]) : 0; i < keys; i++) {
        PyObject *place = PyList_GetItem(args[1], i);
        PyObject *tensor = place ? PyList_GetItem(args[2], PyLong_AsSsize_t(place)) : NULL;
        if (!tensor || PyDict_SetItem(state, PyList_GetItem(args[0], i), tensor) < 0)
            return NULL;
    }
    return Py_XNewRef(state);
}

PyMethodDef module_functions[] = {METHOD(walk_module), METHOD(state_from), {0}};
