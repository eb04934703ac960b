/* Fields of variable length: text, bytes and ragged arrays. The library passes each as an rlshm_value. */
#include "python/binding/binding.h"

static PyObject *variable_module(void) {
    static PyObject *module;
    if (!module)
        module = PyImport_ImportModule("rlshm._variable");
    return module;
}

#define VARIABLE_HELPER(name, ...)                                                                           \
    (variable_module() ? PyObject_CallMethod(variable_module(), name, __VA_ARGS__) : NULL)

static size_t item_bytes(const rlshm_array *like) {
    size_t bytes = rlshm_dtype_size(like->dtype);
    for (int axis = 1; axis < like->ndim; axis++)
        bytes *= (size_t)like->shape[axis];
    return bytes;
}

/* ---- Writing ---- */

typedef struct {
    const rlshm_node *node;
    int lead_ndim;
    int64_t *shape; /* the leading axes, each -1 until it is known */
    PyObject *held; /* a list that keeps the values alive */
    rlshm_value *values;
    size_t count, room;
} value_walk;

static bool is_usable(const rlshm_array *array, const rlshm_array *like) {
    bool fits = !array->device && array->dtype == like->dtype && array->ndim == like->ndim;
    for (int64_t axis = like->ndim - 1, stride = (int64_t)rlshm_dtype_size(like->dtype); fits && axis >= 0;
         stride *= array->shape[axis--])
        fits = (axis == 0 || array->shape[axis] == like->shape[axis]) &&
               (!array->strides || array->shape[axis] <= 1 || array->strides[axis] == stride);
    return fits;
}

static bool describe(const value_walk *walk, PyObject *object, rlshm_array *out, leaf *leaf) {
    if (!leaf_read(object, USE_ROW, leaf, out))
        return false;
    OWNED *owner = leaf->owner;
    return !owner || PyList_Append(walk->held, owner) == 0;
}

static bool read_ragged(const value_walk *walk, PyObject *object, rlshm_value *out) {
    const rlshm_array *like = &walk->node->array;
    rlshm_array array = {.ndim = -1};
    leaf leaf;
    if (!PyList_Check(object) && !PyTuple_Check(object) && !describe(walk, object, &array, &leaf))
        return false;
    if (!is_usable(&array, like)) {
        OWNED *rest = PyList_New(0);
        for (int axis = 1; rest && axis < like->ndim; axis++) {
            OWNED *extent = PyLong_FromLongLong(like->shape[axis]);
            if (!extent || PyList_Append(rest, extent) < 0)
                return false;
        }
        OWNED *converted =
            rest ? VARIABLE_HELPER("conform", "OsO", object, rlshm_dtype_name(like->dtype), rest) : NULL;
        if (!converted || PyList_Append(walk->held, converted) < 0 ||
            !describe(walk, converted, &array, &leaf))
            return false;
    }
    if (!array.shape || !is_usable(&array, like))
        return raise_error(RLSHM_E_SCHEMA, "is not an array of its field's type");
    *out = (rlshm_value){array.data, array.shape[0]};
    return true;
}

static bool read_value(const value_walk *walk, PyObject *object, rlshm_value *out) {
    bool is_text = walk->node->form == RLSHM_FORM_TEXT;
    if (PyList_Append(walk->held, object) < 0)
        return false;
    if (walk->node->form == RLSHM_FORM_RAGGED)
        return read_ragged(walk, object, out);
    if (is_text ? !PyUnicode_Check(object) : !PyBytes_Check(object))
        return raise_error(RLSHM_E_SCHEMA, "is %s, and this row has a %R", is_text ? "text" : "bytes",
                           Py_TYPE(object));
    rlshm_node read = {.kind = is_text ? RLSHM_TEXT : RLSHM_BYTES};
    if (!value_read(object, walk->held, &read))
        return false;
    *out = (rlshm_value){read.bytes.data, (int64_t)read.bytes.size};
    return true;
}

/* Cuts the padding off a value. Only zeros are ever dropped, in case the lengths are those of another array.
 */
static bool cut_padding(const value_walk *walk, PyObject *length, rlshm_value *value) {
    int64_t kept;
    if (!read_integer(length, &kept))
        return false;
    size_t item = item_bytes(&walk->node->array);
    bool fits = kept >= 0 && kept <= value->length;
    for (size_t at = (size_t)kept * item; fits && at < (size_t)value->length * item; at++)
        fits = ((const char *)value->data)[at] == 0;
    value->length = kept;
    return fits ||
           raise_error(RLSHM_E_SCHEMA,
                       "does not fit the batch's .lengths: change those too, or give it as a list of rows");
}

static bool add_value(value_walk *walk, PyObject *object, PyObject *length) {
    rlshm_value value = {0};
    if (!read_value(walk, object, &value) || (length && !cut_padding(walk, length, &value)))
        return false;
    if (!walk->values || walk->count == walk->room) {
        rlshm_value *larger = realloc(walk->values, (walk->room = 2 * walk->room + 16) * sizeof *larger);
        if (!larger) {
            PyErr_NoMemory();
            return false;
        }
        walk->values = larger;
    }
    walk->values[walk->count++] = value;
    return true;
}

/* `lengths` is NULL, or has the true length of each of these values. */
static bool read_axis(value_walk *walk, PyObject *object, PyObject *lengths, int axis) {
    if (axis == walk->lead_ndim)
        return add_value(walk, object, lengths);
    bool is_sequence = !PyDict_Check(object) && !PyUnicode_Check(object) && !PyBytes_Check(object);
    Py_ssize_t size = is_sequence ? PyObject_Size(object) : -1;
    if (size < 0 || (walk->shape[axis] >= 0 && size != walk->shape[axis]) ||
        (lengths && PyObject_Size(lengths) != size)) {
        PyErr_Clear();
        return raise_error(RLSHM_E_SCHEMA, "must be a list with a value for each row, %s",
                           walk->lead_ndim == 1 ? "as [rows]" : "as [envs][steps]");
    }
    walk->shape[axis] = size;
    for (Py_ssize_t i = 0; i < size; i++) {
        OWNED *index = PyLong_FromSsize_t(i), *each = index ? PyObject_GetItem(object, index) : NULL;
        OWNED *length = lengths && each ? PyObject_GetItem(lengths, index) : NULL;
        if (!each || (lengths && !length) || !read_axis(walk, each, length, axis + 1))
            return false;
    }
    return true;
}

/* A batch that is written back has padded arrays, and their true lengths. Returns NULL if `root` has none. */
static PyObject *lengths_of(PyObject *root, const rlshm_tree *schema, size_t node) {
    char path[PATH_BYTES];
    if (PyDict_CheckExact(root) || schema->nodes[node].form != RLSHM_FORM_RAGGED)
        return NULL;
    OWNED *all = PyObject_GetAttrString(root, "lengths");
    PyErr_Clear();
    return all && PyDict_Check(all)
               ? Py_XNewRef(PyDict_GetItemString(all, rlshm_tree_path(schema, node, path, sizeof path)))
               : NULL;
}

bool variable_read(PyObject *root, PyObject *object, const rlshm_tree *schema, size_t node, int lead_ndim,
                   leaf *leaf, rlshm_array *out) {
    OWNED *held = PyList_New(0),
          *lengths = PyList_Check(object) || PyTuple_Check(object) ? NULL : lengths_of(root, schema, node);
    leaf->shape[0] = leaf->shape[1] = -1;
    value_walk walk = {
        .node = &schema->nodes[node], .lead_ndim = lead_ndim, .shape = leaf->shape, .held = held};
    bool is_read = held && read_axis(&walk, object, lengths, 0);
    OWNED *values = is_read ? PyBytes_FromStringAndSize((char *)walk.values,
                                                        (Py_ssize_t)(walk.count * sizeof *walk.values))
                            : NULL;
    free(walk.values);
    if (!values || PyList_Append(held, values) < 0)
        return false;
    leaf->shape[1] = leaf->shape[1] < 0 ? 0 : leaf->shape[1];
    leaf->shape[lead_ndim] = VALUE_WORDS;
    leaf->owner = Py_NewRef(held);
    *out = (rlshm_array){PyBytes_AsString(values), RLSHM_INT64, lead_ndim + 1, leaf->shape};
    return true;
}

PyObject *variable_examples(rlshm_table *table, PyObject *rows, int lead_ndim, double timeout_s) {
    rlshm_table_options *options;
    if (!CALL(rlshm_table_stored_options(table, &options, timeout_s)))
        return NULL;
    OWNED *ragged = paths_result(options->ragged_fields);
    free(options);
    return ragged ? VARIABLE_HELPER("with_examples", "OiO", rows, lead_ndim, ragged) : NULL;
}

/* ---- Reading ---- */

static PyObject *texts_new(const rlshm_node *node, const rlshm_value *values, int64_t count) {
    OWNED *texts = PyList_New(count);
    for (int64_t i = 0; texts && i < count; i++) {
        const char *data = values[i].length ? values[i].data : "";
        PyObject *text = node->form == RLSHM_FORM_TEXT
                             ? PyUnicode_DecodeUTF8(data, values[i].length, "surrogatepass")
                             : PyBytes_FromStringAndSize(data, values[i].length);
        if (!text || PyList_SetItem(texts, i, text) < 0)
            return NULL;
    }
    return Py_XNewRef(texts);
}

/* Returns (the padded array, its lengths). */
static PyObject *padded_new(const rlshm_array *like, const rlshm_value *values, int64_t count,
                            const axes *lead, framework framework) {
    int64_t shape[RLSHM_MAX_DIMS], longest = 0;
    for (int64_t i = 0; i < count; i++)
        longest = values[i].length > longest ? values[i].length : longest;
    for (int axis = 0; axis < lead->ndim + like->ndim; axis++)
        shape[axis] = axis < lead->ndim ? lead->shape[axis] : like->shape[axis - lead->ndim];
    shape[lead->ndim] = longest;
    rlshm_array padded = {.dtype = like->dtype, .ndim = lead->ndim + like->ndim, .shape = shape};
    rlshm_array lengths = {.dtype = RLSHM_INT64, .ndim = lead->ndim, .shape = shape};
    OWNED *array = array_new(framework, &padded, NULL),
          *label = array ? array_new(framework, &lengths, NULL) : NULL;
    size_t item = item_bytes(like), row = (size_t)longest * item;
    for (int64_t i = 0; label && i < count; i++) {
        size_t used = (size_t)values[i].length * item;
        ((int64_t *)lengths.data)[i] = values[i].length;
        if (used)
            memcpy((char *)padded.data + (size_t)i * row, values[i].data, used);
        if (used < row)
            memset((char *)padded.data + (size_t)i * row + used, 0, row - used);
    }
    return label ? PyTuple_Pack(2, array, label) : NULL;
}

PyObject *variable_finish(PyObject *batch, const sample_source *source, const fields *columns,
                          const axes *lead, int64_t rows_filled) {
    const rlshm_tree *schema = source->schema_cache->schema;
    int64_t count = lead->ndim == 0 ? 1 : lead->shape[0] * (lead->ndim == 2 ? lead->shape[1] : 1);
    OWNED *found = PyDict_New();
    for (size_t node = 0, f = 0; found && node < schema->count;
         f += schema->nodes[node++].kind == RLSHM_ARRAY) {
        const rlshm_node *own = &schema->nodes[node];
        char path[PATH_BYTES];
        if (!RLSHM_IS_VARIABLE(own))
            continue;
        rlshm_value *values = columns->arrays[f].data;
        for (int64_t i = rows_filled; i < count; i++)
            values[i] = (rlshm_value){0};
        OWNED *made = own->form == RLSHM_FORM_RAGGED
                          ? padded_new(&own->array, values, count, lead, source->framework)
                          : texts_new(own, values, count);
        OWNED *number = PyLong_FromSize_t(f);
        OWNED *entry =
            made ? Py_BuildValue("sO", rlshm_tree_path(schema, node, path, sizeof path), made) : NULL;
        if (!entry || !number || PyDict_SetItem(found, number, entry) < 0)
            return NULL;
    }
    return found ? VARIABLE_HELPER("with_values", "OOi", batch, found, source->device) : NULL;
}
