/* Converts keys and plain values, in both directions.
 *
 * Text is stored as UTF-8, with two additions that no valid UTF-8 has: a lone surrogate is encoded like
 * any other code point, and a NUL in a key is the bytes C0 80. */
#include "python/binding/binding.h"

/* Points `data` into the bytes that a function of rlshm._convert makes of `object`. */
static bool read_encoded(const char *encoder, PyObject *object, PyObject *held, const char **data,
                         size_t *size) {
    PyErr_Clear();
    OWNED *encoded = helper(encoder, "(O)", object);
    if (!encoded || PyList_Append(held, encoded) < 0)
        return false;
    *data = PyBytes_AsString(encoded);
    *size = (size_t)PyBytes_Size(encoded);
    return true;
}

static bool read_utf8(PyObject *text, const char **data, size_t *size) {
    Py_ssize_t length = 0;
    *data = PyUnicode_AsUTF8AndSize(text, &length);
    *size = (size_t)length;
    return *data != NULL;
}

bool key_read(PyObject *key, PyObject *held, rlshm_node *node) {
    size_t size;
    if (PyUnicode_Check(key))
        return (read_utf8(key, &node->key, &size) && strlen(node->key) == size) ||
               read_encoded("encode_key", key, held, &node->key, &size);
    node->index = PyBool_Check(key) ? 0 : PyLong_AsLongLong(key);
    return !(PyBool_Check(key) || PyErr_Occurred()) ||
           raise_error(RLSHM_E_SCHEMA, "has the key %R, and keys are strings or integers of 64 bits", key);
}

rlshm_kind plain_kind(PyObject *object) {
    if (object == Py_None)
        return RLSHM_NONE;
    if (PyBool_Check(object))
        return RLSHM_FLAG;
    if (PyLong_Check(object))
        return RLSHM_INTEGER;
    if (PyFloat_Check(object))
        return RLSHM_REAL;
    if (PyUnicode_Check(object))
        return RLSHM_TEXT;
    return PyBytes_Check(object) ? RLSHM_BYTES : RLSHM_ARRAY;
}

/* An integer of more than 64 bits is stored as hexadecimal text. */
static bool read_any_integer(PyObject *object, PyObject *held, rlshm_node *node) {
    int overflow;
    node->integer = PyLong_AsLongLongAndOverflow(object, &overflow);
    if (!overflow)
        return true;
    node->kind = RLSHM_TEXT;
    node->form = RLSHM_FORM_BIG_INTEGER;
    return read_encoded("encode_integer", object, held, &node->bytes.data, &node->bytes.size);
}

bool value_read(PyObject *object, PyObject *held, rlshm_node *node) {
    switch (node->kind) {
    case RLSHM_FLAG:
    case RLSHM_INTEGER:
        return read_any_integer(object, held, node);
    case RLSHM_REAL:
        node->real = PyFloat_AsDouble(object);
        if (!PyFloat_CheckExact(object) && PyArray_IsScalar(object, Double))
            node->form = RLSHM_FORM_SCALAR;
        return true;
    case RLSHM_TEXT:
        return read_utf8(object, &node->bytes.data, &node->bytes.size) ||
               read_encoded("encode_text", object, held, &node->bytes.data, &node->bytes.size);
    case RLSHM_BYTES:
        node->bytes.data = PyBytes_AsString(object);
        node->bytes.size = (size_t)PyBytes_Size(object);
        return true;
    default:
        return true;
    }
}

PyObject *field_names(PyObject *object) {
    static PyObject *attribute;
    if (!PyTuple_Check(object) || PyTuple_CheckExact(object))
        return NULL;
    if (!attribute)
        attribute = PyUnicode_InternFromString("_fields");
    OWNED *names = attribute ? PyObject_GetAttr(object, attribute) : NULL;
    if (!names)
        PyErr_Clear();
    bool fits = names && PyTuple_Check(names) && PyTuple_Size(names) == PyTuple_Size(object);
    return fits ? Py_NewRef(names) : NULL;
}

/* Passes on the result of decoding stored text. Whatever rlshm stored decodes, so a ValueError is raised
 * as Corrupt. */
static PyObject *decoded(PyObject *result) {
    if (!result && PyErr_ExceptionMatches(PyExc_ValueError)) {
        PyErr_Clear();
        raise_error(RLSHM_E_CORRUPT, "stored text is not UTF-8, or not a number");
    }
    return result;
}

PyObject *node_key(const rlshm_node *node) {
    if (!node->key)
        return PyLong_FromLongLong(node->index);
    PyObject *key = PyUnicode_InternFromString(node->key);
    if (key)
        return key;
    PyErr_Clear();
    return decoded(helper("decode_key", "(y)", node->key));
}

PyObject *value_build(const rlshm_node *node) {
    switch (node->kind) {
    case RLSHM_FLAG:
        return PyBool_FromLong(node->integer != 0);
    case RLSHM_INTEGER:
        return PyLong_FromLongLong(node->integer);
    case RLSHM_REAL:
        if (node->form == RLSHM_FORM_SCALAR)
            return scalar_new(&(rlshm_array){.data = (void *)&node->real, .dtype = RLSHM_FLOAT64});
        return PyFloat_FromDouble(node->real);
    case RLSHM_TEXT:
        if (node->form == RLSHM_FORM_BIG_INTEGER)
            return decoded(helper("decode_integer", "(y#)", node->bytes.data, (Py_ssize_t)node->bytes.size));
        return decoded(PyUnicode_DecodeUTF8(node->bytes.data, (Py_ssize_t)node->bytes.size, "surrogatepass"));
    case RLSHM_BYTES:
        return PyBytes_FromStringAndSize(node->bytes.data, (Py_ssize_t)node->bytes.size);
    default:
        Py_RETURN_NONE;
    }
}
