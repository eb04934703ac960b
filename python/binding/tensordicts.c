/* Converts between nested dicts of tensors and TensorDicts, with no Python code.
 *
 * TensorDict's own constructor checks every entry, which takes longer than drawing a small batch. A table has
 * checked the shapes already, so the attributes are set here directly. They are private to tensordict, and
 * the helper tensordict_types() first makes sure that the installed version has just these. Both functions
 * return None for whatever they do not handle, and their callers then use tensordict's public calls. */
#include "python/binding/binding.h"

enum { ENTRIES, BATCH_SIZE, DEVICE, DIM_NAMES, REQUIRES_GRAD, ATTRIBUTES };

static PyObject *attributes[ATTRIBUTES];
static PyTypeObject *tensordict_type, *tensor_type; /* NULL if this version of tensordict is not known */

static bool load_tensordict(void) {
    static const char *const names[ATTRIBUTES] = {"_tensordict", "_batch_size", "_device", "_td_dim_names",
                                                  "requires_grad"};
    static bool is_loaded;
    if (is_loaded)
        return true;
    for (int i = 0; i < ATTRIBUTES; i++) {
        if (!attributes[i])
            attributes[i] = PyUnicode_InternFromString(names[i]);
        if (!attributes[i])
            return false;
    }
    OWNED *types = helper("tensordict_types", "(OOOO)", attributes[ENTRIES], attributes[BATCH_SIZE],
                          attributes[DEVICE], attributes[DIM_NAMES]);
    if (!types)
        return false;
    if (types != Py_None && !is_loaded) { /* Another thread may have come first, while the helper ran. */
        tensordict_type = (PyTypeObject *)Py_NewRef(PyTuple_GetItem(types, 0));
        tensor_type = (PyTypeObject *)Py_NewRef(PyTuple_GetItem(types, 1));
    }
    is_loaded = true;
    return true;
}

static PyObject *tensordict_new(PyObject *entries, PyObject *batch_size, PyObject *device) {
    OWNED *no_arguments = PyTuple_New(0);
    newfunc create = (newfunc)PyType_GetSlot(tensordict_type, Py_tp_new);
    OWNED *made = no_arguments ? create(tensordict_type, no_arguments, NULL) : NULL;
    if (!made || PyObject_SetAttr(made, attributes[DEVICE], device) < 0 ||
        PyObject_SetAttr(made, attributes[ENTRIES], entries) < 0 ||
        PyObject_SetAttr(made, attributes[BATCH_SIZE], batch_size) < 0 ||
        PyObject_SetAttr(made, attributes[DIM_NAMES], Py_None) < 0)
        return NULL;
    return Py_NewRef(made);
}

static PyObject *wrap_level(PyObject *dict, PyObject *batch_size, PyObject *device, int depth) {
    OWNED *entries = PyDict_Copy(dict);
    PyObject *key, *value;
    for (Py_ssize_t at = 0; entries && PyDict_Next(entries, &at, &key, &value);) {
        if (!PyUnicode_CheckExact(key))
            Py_RETURN_NONE;
        if (Py_TYPE(value) == tensor_type)
            continue;
        if (!PyDict_CheckExact(value) || depth == RLSHM_MAX_DEPTH)
            Py_RETURN_NONE;
        OWNED *level = wrap_level(value, batch_size, device, depth + 1);
        if (!level || level == Py_None)
            return Py_XNewRef(level);
        if (PyDict_SetItem(entries, key, level) < 0)
            return NULL;
    }
    return entries ? tensordict_new(entries, batch_size, device) : NULL;
}

/* (batch, its batch size as a torch.Size, its torch.device or None) -> a TensorDict, or None unless the batch
 * is only tensors in dicts with string keys. Neither the shapes nor the devices are checked. */
static FUNCTION(tensordict_wrap) {
    if (!expect_arguments(count, 3) || !load_tensordict())
        return NULL;
    if (!tensordict_type || !PyDict_Check(args[0]))
        Py_RETURN_NONE;
    return wrap_level(args[0], args[1], args[2], 0);
}

/* Returns -1 on failure. */
static Py_ssize_t batch_axes(PyObject *tensordict) {
    OWNED *batch_size = PyObject_GetAttr(tensordict, attributes[BATCH_SIZE]);
    return batch_size ? PyObject_Size(batch_size) : -1;
}

static PyObject *unwrap_level(PyObject *tensordict, Py_ssize_t axes, int depth) {
    if (Py_TYPE(tensordict) != tensordict_type || depth > RLSHM_MAX_DEPTH)
        Py_RETURN_NONE;
    Py_ssize_t found = batch_axes(tensordict);
    if (found != axes)
        return found < 0 ? NULL : Py_NewRef(Py_None);
    OWNED *own = PyObject_GetAttr(tensordict, attributes[ENTRIES]);
    OWNED *entries = own ? PyDict_Copy(own) : NULL;
    PyObject *key, *value;
    for (Py_ssize_t at = 0; entries && PyDict_Next(entries, &at, &key, &value);) {
        if (Py_TYPE(value) == tensor_type) {
            OWNED *requires_grad = PyObject_GetAttr(value, attributes[REQUIRES_GRAD]);
            if (requires_grad != Py_False)
                return requires_grad ? Py_NewRef(Py_None) : NULL;
            continue;
        }
        OWNED *level = unwrap_level(value, axes, depth + 1);
        if (!level || level == Py_None)
            return Py_XNewRef(level);
        if (PyDict_SetItem(entries, key, level) < 0)
            return NULL;
    }
    return Py_XNewRef(entries);
}

/* (TensorDict, axes) -> new nested dicts of its tensors, or None unless every level is exactly a TensorDict
 * with that many batch axes, and every leaf exactly a Tensor that needs no gradient. */
static FUNCTION(tensordict_unwrap) {
    int64_t axes;
    if (!expect_arguments(count, 2) || !read_integer(args[1], &axes) || !load_tensordict())
        return NULL;
    return unwrap_level(args[0], axes, 0);
}

PyMethodDef tensordict_functions[] = {METHOD(tensordict_wrap), METHOD(tensordict_unwrap), {0}};
