/* Describes one Python value, a NumPy array, a tensor, a DLPack capsule or a number, as an rlshm_array.
 *
 * The common types are read here with no Python code. All others go through rlshm._convert.as_array()
 * first. */
#include "python/binding/binding.h"

#include <numpy/arrayscalars.h>

const struct element elements[] = {
    [RLSHM_BOOL] = {NPY_BOOL, DL_BOOL},          [RLSHM_INT8] = {NPY_INT8, DL_INT},
    [RLSHM_INT16] = {NPY_INT16, DL_INT},         [RLSHM_INT32] = {NPY_INT32, DL_INT},
    [RLSHM_INT64] = {NPY_INT64, DL_INT},         [RLSHM_UINT8] = {NPY_UINT8, DL_UINT},
    [RLSHM_UINT16] = {NPY_UINT16, DL_UINT},      [RLSHM_UINT32] = {NPY_UINT32, DL_UINT},
    [RLSHM_UINT64] = {NPY_UINT64, DL_UINT},      [RLSHM_FLOAT16] = {NPY_FLOAT16, DL_FLOAT},
    [RLSHM_FLOAT32] = {NPY_FLOAT32, DL_FLOAT},   [RLSHM_FLOAT64] = {NPY_FLOAT64, DL_FLOAT},
    [RLSHM_BFLOAT16] = {NPY_NOTYPE, DL_BFLOAT},  [RLSHM_FLOAT8_E4M3FN] = {NPY_NOTYPE, DL_E4M3FN},
    [RLSHM_FLOAT8_E5M2] = {NPY_NOTYPE, DL_E5M2},
};

const dl_exchange *torch_exchange;
/* Only these exact types are read directly: a subclass may mean something else by its data. */
static PyObject *tensor_type, *parameter_type;
static PyObject *is_negated; /* Tensor.is_neg */
static PyObject *increment_version;
static PyObject *jax_type; /* NULL until a JAX array has been read */

/* Imports torch and, the first time, looks for its DLPack exchange API. */
static bool load_torch(void) {
    static bool is_loaded;
    if (is_loaded)
        return true;
    OWNED *api = helper("torch_exchange_api", "()");
    if (!api)
        return false;
    if (api != Py_None) {
        PyObject *tensor, *parameter, *capsule, *increment;
        if (!PyArg_ParseTuple(api, "OOOO", &tensor, &parameter, &capsule, &increment))
            return false;
        const dl_exchange *exchange = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
        if (!exchange)
            return false;
        /* Another thread may have come first, while the helper ran. */
        if (!torch_exchange && exchange->major == 1 && exchange->describe && exchange->current_stream) {
            is_negated = PyObject_GetAttrString(tensor, "is_neg");
            if (!is_negated)
                return false;
            increment_version = Py_NewRef(increment);
            tensor_type = Py_NewRef(tensor);
            parameter_type = Py_NewRef(parameter);
            torch_exchange = exchange;
        }
    }
    is_loaded = true;
    return true;
}

/* (). Must be called before any function is asked to return tensors. */
FUNCTION(import_torch) {
    return load_torch() ? Py_NewRef(Py_None) : NULL;
}

/* Finds the rlshm type that has the same name as a NumPy or torch dtype. */
static bool read_dtype(PyObject *dtype, rlshm_dtype *out) {
    OWNED *name = helper("dtype_name", "(O)", dtype);
    if (!name)
        return false;
    for (*out = RLSHM_BOOL; rlshm_dtype_name(*out); (*out)++)
        if (PyUnicode_CompareWithASCIIString(name, rlshm_dtype_name(*out)) == 0)
            return true;
    return raise_error(RLSHM_E_SCHEMA, "has the type %U, which rlshm does not store", name);
}

/* Returns 0 for a type that is not built into NumPy, or that rlshm does not store. */
static rlshm_dtype builtin_dtype(const PyArray_Descr *descr) {
    static const uint8_t known[] = {
        [NPY_BOOL] = RLSHM_BOOL,       [NPY_INT8] = RLSHM_INT8,        [NPY_INT16] = RLSHM_INT16,
        [NPY_INT32] = RLSHM_INT32,     [NPY_LONG] = RLSHM_INT64,       [NPY_LONGLONG] = RLSHM_INT64,
        [NPY_UINT8] = RLSHM_UINT8,     [NPY_UINT16] = RLSHM_UINT16,    [NPY_UINT32] = RLSHM_UINT32,
        [NPY_ULONG] = RLSHM_UINT64,    [NPY_ULONGLONG] = RLSHM_UINT64, [NPY_FLOAT16] = RLSHM_FLOAT16,
        [NPY_FLOAT32] = RLSHM_FLOAT32, [NPY_FLOAT64] = RLSHM_FLOAT64};
    return (size_t)descr->type_num < sizeof known ? known[descr->type_num] : 0;
}

static bool check_axes(int ndim) {
    return ndim <= RLSHM_MAX_DIMS || raise_error(RLSHM_E_SCHEMA, "has more than %d axes", RLSHM_MAX_DIMS);
}

static bool read_numpy(PyArrayObject *array, use use, leaf *leaf, rlshm_array *out) {
    out->dtype = builtin_dtype(PyArray_DESCR(array));
    if (!out->dtype && !read_dtype((PyObject *)PyArray_DESCR(array), &out->dtype))
        return false;
    if (use == USE_TARGET && !PyArray_ISWRITEABLE(array))
        return raise_error(RLSHM_E_SCHEMA, "is read-only");
    out->data = PyArray_DATA(array);
    out->ndim = PyArray_NDIM(array);
    if (!check_axes(out->ndim))
        return false;
    for (int axis = 0; axis < out->ndim; axis++) {
        leaf->shape[axis] = PyArray_DIM(array, axis);
        leaf->strides[axis] = PyArray_STRIDE(array, axis);
    }
    out->strides = PyArray_IS_C_CONTIGUOUS(array) ? NULL : leaf->strides;
    return true;
}

static bool read_dlpack(const dl_tensor *tensor, leaf *leaf, rlshm_array *out) {
    if (tensor->device_type == DL_CUDA)
        out->device = RLSHM_CUDA(tensor->device_id);
    else if (tensor->device_type != DL_CPU && tensor->device_type != DL_PINNED)
        return raise_error(RLSHM_E_SCHEMA, "is neither in host memory nor on a CUDA device");
    if (out->device && !follow_stream(out->device))
        return false;
    size_t size = tensor->bits / 8;
    for (out->dtype = RLSHM_FLOAT8_E5M2; out->dtype; out->dtype--)
        if (elements[out->dtype].dlpack == tensor->code && rlshm_dtype_size(out->dtype) == size)
            break;
    if (!out->dtype || tensor->lanes != 1)
        return raise_error(RLSHM_E_SCHEMA, "has an element type that rlshm does not store");
    if (!check_axes(tensor->ndim))
        return false;
    bool empty = false, is_dense = true;
    int64_t dense_stride = 1;
    for (int axis = tensor->ndim - 1; axis >= 0; axis--) {
        is_dense &= !tensor->strides || tensor->shape[axis] == 1 || tensor->strides[axis] == dense_stride;
        is_dense &=
            !__builtin_mul_overflow(dense_stride, tensor->shape[axis], &dense_stride) || !tensor->strides;
        leaf->shape[axis] = tensor->shape[axis];
        leaf->strides[axis] = tensor->strides ? tensor->strides[axis] * (int64_t)size : 0;
        empty |= tensor->shape[axis] == 0;
    }
    out->data = tensor->data ? (char *)tensor->data + tensor->byte_offset : (char *)&leaf->scalar;
    out->ndim = tensor->ndim;
    out->strides = is_dense ? NULL : leaf->strides;
    return tensor->data || empty || raise_error(RLSHM_E_SCHEMA, "has no data");
}

/* The capsule stays unconsumed, so dropping it releases the tensor. */
static bool read_capsule_tensor(PyObject *capsule, use use, leaf *leaf, rlshm_array *out) {
    if (PyCapsule_IsValid(capsule, "dltensor"))
        return read_dlpack(&((dl_unversioned *)PyCapsule_GetPointer(capsule, "dltensor"))->tensor, leaf, out);
    const dl_versioned *managed = PyCapsule_GetPointer(capsule, "dltensor_versioned");
    if (!managed || managed->major != 1)
        return raise_error(RLSHM_E_SCHEMA, "does not speak DLPack 1");
    if (use == USE_TARGET && managed->flags & (DL_READ_ONLY | DL_COPIED))
        return raise_error(RLSHM_E_SCHEMA, "is read-only");
    return read_dlpack(&managed->tensor, leaf, out);
}

/* Returns false, with no error set, for any object that rlshm._convert should see first. That includes a
 * lazily negated tensor, which DLPack cannot describe. */
static bool describe_torch(PyObject *object, dl_tensor *out) {
    PyObject *type = (PyObject *)Py_TYPE(object);
    if (type != tensor_type && type != parameter_type)
        return false;
    OWNED *negated = PyObject_CallFunctionObjArgs(is_negated, object, NULL);
    if (negated == Py_False && torch_exchange->describe(object, out) == 0)
        return true;
    PyErr_Clear();
    return false;
}

static bool read_int(PyObject *object, leaf *leaf, rlshm_array *out) {
    int overflow;
    leaf->scalar = PyLong_AsLongLongAndOverflow(object, &overflow);
    out->dtype = PyBool_Check(object) ? RLSHM_BOOL : RLSHM_INT64;
    if (!overflow)
        return true;
    out->dtype = RLSHM_UINT64;
    leaf->scalar = (int64_t)PyLong_AsUnsignedLongLong(object);
    return !PyErr_Occurred() || raise_error(RLSHM_E_SCHEMA, "is an integer of more than 64 bits");
}

/* Reads a scalar of exactly one of NumPy's common classes. NumPy's own calls would search for its type. */
static bool read_common_scalar(PyObject *object, leaf *leaf, rlshm_array *out) {
#define READ_IF(Class, its_dtype)                                                                            \
    if (Py_IS_TYPE(object, &Py##Class##ArrType_Type)) {                                                      \
        const Py##Class##ScalarObject *scalar = (void *)object;                                              \
        memcpy(&leaf->scalar, &scalar->obval, sizeof scalar->obval);                                         \
        out->dtype = its_dtype;                                                                              \
        return true;                                                                                         \
    }
    READ_IF(Bool, RLSHM_BOOL)
    READ_IF(Float, RLSHM_FLOAT32)
    READ_IF(Double, RLSHM_FLOAT64)
    READ_IF(Long, RLSHM_INT64)
    READ_IF(Int, RLSHM_INT32)
    READ_IF(UByte, RLSHM_UINT8)
#undef READ_IF
    return false;
}

/* Returns 1 if `object` was read as an array or a number, 0 if it needs conversion, and -1 on failure. */
static int read_known(PyObject *object, use use, leaf *leaf, rlshm_array *out) {
    dl_tensor tensor;
    *out = (rlshm_array){.data = &leaf->scalar, .shape = leaf->shape};
    if (PyArray_CheckExact(object) && PyArray_ISNOTSWAPPED((PyArrayObject *)object))
        return read_numpy((PyArrayObject *)object, use, leaf, out) ? 1 : -1;
    if (describe_torch(object, &tensor)) {
        bool has_stream = tensor.device_type != DL_CUDA || follow_torch_stream(RLSHM_CUDA(tensor.device_id));
        return has_stream && read_dlpack(&tensor, leaf, out) ? 1 : -1;
    }
    if (PyCapsule_CheckExact(object))
        return read_capsule_tensor(object, use, leaf, out) ? 1 : -1;
    if (use == USE_TARGET)
        return 0;
    if (read_common_scalar(object, leaf, out))
        return 1;
    if (PyLong_Check(object))
        return read_int(object, leaf, out) ? 1 : -1;
    if (PyFloat_CheckExact(object)) {
        memcpy(&leaf->scalar, &(double){PyFloat_AsDouble(object)}, sizeof(double));
        out->dtype = RLSHM_FLOAT64;
        return 1;
    }
    OWNED *descr = PyArray_IsScalar(object, Generic) ? (PyObject *)PyArray_DescrFromScalar(object) : NULL;
    out->dtype = descr ? builtin_dtype((PyArray_Descr *)descr) : 0;
    if (out->dtype)
        PyArray_ScalarAsCtype(object, &leaf->scalar);
    return out->dtype != 0;
}

/* Replaces the leaf's owner by what a helper makes of it. */
static bool convert_owner(const char *converter, use use, leaf *leaf) {
    PyObject *converted = helper(converter, "(OO)", leaf->owner, use == USE_TARGET ? Py_True : Py_False);
    Py_DECREF(leaf->owner);
    leaf->owner = converted;
    return converted != NULL;
}

/* Reads the leaf's owner, which as_array() made. Returns as read_known() does.
 *
 * A tensor comes as (tensor, dtype). If torch has no exchange API, the tensor is read through a capsule, in
 * which 8-bit floats appear as bytes. */
static int read_converted(use use, leaf *leaf, rlshm_array *out) {
    if (!PyTuple_CheckExact(leaf->owner) || PyTuple_Size(leaf->owner) != 2)
        return read_known(leaf->owner, use, leaf, out);
    OWNED *pair = leaf->owner;
    leaf->owner = Py_NewRef(PyTuple_GetItem(pair, 0));
    rlshm_dtype dtype;
    if (!read_dtype(PyTuple_GetItem(pair, 1), &dtype) || !load_torch())
        return -1;
    if (!torch_exchange && !convert_owner("torch_to_capsule", use, leaf))
        return -1;
    int known = read_known(leaf->owner, use, leaf, out);
    out->dtype = dtype;
    return known;
}

/* If the leaf's owner is a JAX array with a buffer on the host, replaces it by a NumPy array of that buffer.
 * Any other array has no buffer to give, and rlshm._convert takes it or says why not. */
static bool take_jax_buffer(leaf *leaf) {
    PyObject *type = (PyObject *)Py_TYPE(leaf->owner);
    if (!jax_type && PyObject_CheckBuffer(leaf->owner)) {
        OWNED *is_jax = helper("is_jax_array", "(O)", leaf->owner);
        if (is_jax == Py_True && !jax_type)
            jax_type = Py_NewRef(type);
    }
    OWNED *buffer = type == jax_type ? PyMemoryView_FromObject(leaf->owner) : NULL;
    PyObject *array = buffer ? PyArray_FROM_O(buffer) : NULL;
    if (!array) {
        if (PyErr_ExceptionMatches(PyExc_Exception))
            PyErr_Clear();
        return false;
    }
    Py_DECREF(leaf->owner);
    leaf->owner = array;
    return true;
}

static bool is_expanded(const rlshm_array *array) {
    bool repeats = false, is_empty = false;
    for (int axis = 0; array->strides && axis < array->ndim; axis++) {
        repeats |= array->strides[axis] == 0 && array->shape[axis] > 1;
        is_empty |= array->shape[axis] == 0;
    }
    return repeats && !is_empty;
}

bool leaf_read(PyObject *object, use use, leaf *leaf, rlshm_array *out) {
    bool is_written = use == USE_TARGET;
    use = use == USE_UNWRITTEN ? USE_TARGET : use;
    leaf->owner = Py_NewRef(object);
    int known = read_known(object, use, leaf, out);
    if (known == 0 && use != USE_TARGET && take_jax_buffer(leaf))
        known = read_known(leaf->owner, use, leaf, out);
    if (known == 0)
        known =
            !PyErr_Occurred() && convert_owner("as_array", use, leaf) ? read_converted(use, leaf, out) : -1;
    if (known == 0)
        raise_error(RLSHM_E_SCHEMA, "cannot be read as a dense array of a type that rlshm stores");
    if (known == 1 && is_written && is_expanded(out)) {
        raise_error(RLSHM_E_SCHEMA, "is expanded, so its elements share memory: clone it first");
        known = -1;
    }
    if (known != 1)
        Py_CLEAR(leaf->owner);
    return known == 1;
}

/* A tensor's first word points to torch's own record of it. That is only prefetched, so it may be another. */
void leaf_prefetch(PyObject *object) {
    if ((PyObject *)Py_TYPE(object) == tensor_type || is_plain_parameter(object))
        for (size_t offset = 0; offset < 256; offset += 64)
            __builtin_prefetch(*(char **)(object + 1) + offset);
}

bool leaves_changed(const leaf *leaves, size_t count) {
    OWNED *tensors = NULL;
    for (size_t i = 0; i < count; i++) {
        PyObject *type = leaves[i].owner ? (PyObject *)Py_TYPE(leaves[i].owner) : NULL;
        if (!type || (type != tensor_type && type != parameter_type))
            continue;
        if (!tensors)
            tensors = PyList_New(0);
        if (!tensors || PyList_Append(tensors, leaves[i].owner) < 0)
            return false;
    }
    OWNED *result = tensors ? PyObject_CallFunctionObjArgs(increment_version, tensors, NULL) : NULL;
    return result || !tensors;
}

bool is_plain_parameter(PyObject *object) {
    return (PyObject *)Py_TYPE(object) == parameter_type;
}

bool is_plain_array(PyObject *object) {
    PyObject *type = (PyObject *)Py_TYPE(object);
    return PyArray_CheckExact(object) || type == tensor_type || type == parameter_type || type == jax_type;
}

PyObject *container_of(PyObject *object, use use) {
    if (PyDict_Check(object) || PyList_Check(object) || PyTuple_Check(object))
        return Py_NewRef(object);
    if (is_plain_array(object))
        Py_RETURN_NONE;
    return helper("as_dict", "(OO)", object, use == USE_TARGET ? Py_True : Py_False);
}

bool add_argument_context(const char *name) {
    if (!PyErr_ExceptionMatches(error_class(RLSHM_E_SCHEMA)))
        return false;
    OWNED *type = NULL;
    OWNED *value = NULL;
    OWNED *traceback = NULL;
    PyErr_Fetch(&type, &value, &traceback);
    return raise_error(RLSHM_E_SCHEMA, "%s %S", name, value);
}

bool add_context(const char *prefix, const rlshm_tree *tree, size_t node) {
    char path[PATH_BYTES], name[2 * PATH_BYTES];
    snprintf(name, sizeof name, "%s%s%s", prefix, node ? "field " : "",
             rlshm_tree_path(tree, node, path, sizeof path));
    return add_argument_context(name);
}
