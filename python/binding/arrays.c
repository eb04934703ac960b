/* Makes the arrays of results: NumPy arrays, tensors and DeviceArrays, over new or existing memory. */
#include "python/binding/binding.h"

/* Arrays of this size or more come from the recycler. About here, malloc() starts to give memory back to
 * the kernel on each free(). */
#define RECYCLED_BYTES ((size_t)64 << 10)
#define ALIGNMENT 64

void block_unref(block *block) {
    if (block && atomic_fetch_sub(&block->references, 1) == 1)
        block->release(block);
}

static void drop_block(PyObject *capsule) {
    block_unref(PyCapsule_GetPointer(capsule, NULL));
}

static PyObject *numpy_array(const rlshm_array *array, bool writable) {
    int type = elements[array->dtype].numpy;
    PyArray_Descr *descr =
        type != NPY_NOTYPE ? PyArray_DescrFromType(type)
                           : (PyArray_Descr *)helper("numpy_dtype", "(s)", rlshm_dtype_name(array->dtype));
    if (!descr)
        return NULL;
    int flags = array->data && writable ? NPY_ARRAY_WRITEABLE : 0;
    return PyArray_NewFromDescr(&PyArray_Type, descr, array->ndim, (const npy_intp *)array->shape, NULL,
                                array->data, flags, NULL);
}

PyObject *scalar_new(const rlshm_array *array) {
    PyObject *whole = numpy_array(array, false);
    return whole ? PyArray_Return((PyArrayObject *)whole) : NULL;
}

static PyObject *numpy_wrap(const rlshm_array *array, block *owner, bool writable) {
    OWNED *made = numpy_array(array, writable);
    PyObject *base = made ? PyCapsule_New(owner, NULL, drop_block) : NULL;
    if (!base)
        return NULL;
    atomic_fetch_add(&owner->references, 1);
    return PyArray_SetBaseObject((PyArrayObject *)made, base) == 0 ? Py_NewRef(made) : NULL;
}

/* A tensor handed out through DLPack. One allocation holds this struct, the shape, the strides and, if
 * there is no owner, the data. */
typedef struct {
    union {
        dl_versioned versioned;
        dl_unversioned unversioned;
    };
    block *owner;
    int64_t axes[];
} exported;

static void export_free(void *pointer) {
    block_unref(((exported *)pointer)->owner);
    free(pointer);
}

static void release_versioned(dl_versioned *managed) {
    export_free(managed);
}

static void release_unversioned(dl_unversioned *managed) {
    export_free(managed);
}

static void drop_unconsumed(PyObject *capsule) {
    if (PyCapsule_IsValid(capsule, "dltensor"))
        export_free(PyCapsule_GetPointer(capsule, "dltensor"));
}

/* Returns a tensor for AS_TORCH, else a DLPack capsule. Either takes over `export`. A torch with no
 * exchange API may lack 8-bit floats in its DLPack too, so those are exported as bytes. */
static PyObject *export_tensor(framework framework, exported *export, const dl_tensor *tensor,
                               rlshm_dtype dtype) {
    if (framework == AS_TORCH && torch_exchange) {
        void *made = NULL;
        export->versioned = (dl_versioned){.major = 1, .release = release_versioned, .tensor = *tensor};
        return torch_exchange->wrap(&export->versioned, &made) == 0 ? made : NULL;
    }
    export->unversioned = (dl_unversioned){.tensor = *tensor, .release = release_unversioned};
    bool as_bytes = framework == AS_TORCH && dtype >= RLSHM_FLOAT8_E4M3FN;
    if (as_bytes)
        export->unversioned.tensor.code = DL_UINT;
    OWNED *capsule = PyCapsule_New(export, "dltensor", drop_unconsumed);
    if (!capsule)
        export_free(export);
    if (!capsule || framework != AS_TORCH)
        return Py_XNewRef(capsule);
    return helper("torch_from_capsule", "(Oz)", capsule, as_bytes ? rlshm_dtype_name(dtype) : NULL);
}

static PyObject *dlpack_array(framework framework, rlshm_array *array, block *owner, size_t own_bytes) {
    size_t head = sizeof(exported) + 2 * (size_t)array->ndim * sizeof(int64_t);
    exported *export = malloc(head + (owner ? 0 : own_bytes + ALIGNMENT));
    if (!export)
        return PyErr_NoMemory();
    export->owner = owner;
    if (owner)
        atomic_fetch_add(&owner->references, 1);
    else
        array->data = (char *)export + head + (-((uintptr_t) export + head) % ALIGNMENT);
    int64_t *shape = export->axes, *strides = shape + array->ndim, stride = 1;
    for (int axis = array->ndim - 1; axis >= 0; axis--) {
        shape[axis] = array->shape[axis];
        strides[axis] = stride;
        stride *= shape[axis] ? shape[axis] : 1;
    }
    dl_tensor tensor = {.data = array->data,
                        .device_type = array->device ? DL_CUDA : DL_CPU,
                        .device_id = array->device ? array->device - RLSHM_CUDA(0) : 0,
                        .ndim = array->ndim,
                        .code = elements[array->dtype].dlpack,
                        .bits = (uint8_t)(8 * rlshm_dtype_size(array->dtype)),
                        .lanes = 1,
                        .shape = shape,
                        .strides = strides};
    return export_tensor(framework, export, &tensor, array->dtype);
}

/* The memory behind a DeviceArray, which may be exported many times. `array.shape` points into the owner. */
typedef struct {
    rlshm_array array;
    block *owner;
} device_memory;

static void drop_device_memory(PyObject *capsule) {
    device_memory *memory = PyCapsule_GetPointer(capsule, "device array");
    block_unref(memory->owner);
    free(memory);
}

/* The `export` argument of DeviceArray: a function that is bound to a capsule of device_memory. */
static PyObject *export_device_memory(PyObject *capsule, PyObject *no_arguments) {
    device_memory *memory = PyCapsule_GetPointer(capsule, "device array");
    return dlpack_array(AS_NUMPY, &memory->array, memory->owner, 0);
}

static PyMethodDef export_method = {
    .ml_name = "export", .ml_meth = export_device_memory, .ml_flags = METH_NOARGS};

static PyObject *device_array(const rlshm_array *array, block *owner) {
    device_memory *memory = malloc(sizeof *memory);
    OWNED *capsule = memory ? PyCapsule_New(memory, "device array", drop_device_memory) : NULL;
    if (!capsule) {
        free(memory);
        return PyErr_NoMemory();
    }
    *memory = (device_memory){.array = *array, .owner = owner};
    atomic_fetch_add(&owner->references, 1);
    OWNED *export = PyCFunction_NewEx(&export_method, capsule, NULL);
    return export ? helper("DeviceArray", "(Oi)", export, array->device - RLSHM_CUDA(0)) : NULL;
}

PyObject *array_wrap(framework framework, const rlshm_array *array, block *owner, bool writable) {
    rlshm_array copy = *array;
    if (framework == AS_TORCH)
        return dlpack_array(framework, &copy, owner, 0);
    return array->device ? device_array(array, owner) : numpy_wrap(array, owner, writable);
}

void spares_deinit(spares *spares) {
    Py_CLEAR(spares->arrays[0]);
    Py_CLEAR(spares->arrays[1]);
}

/* True if a spare array can be handed out again. Its last user may have reshaped, retyped or frozen it, or
 * may still hold a weak reference to it. */
static bool is_reusable(PyArrayObject *spare, const rlshm_array *wanted) {
    if (PyArray_TYPE(spare) != elements[wanted->dtype].numpy || PyArray_NDIM(spare) != wanted->ndim ||
        !PyArray_ISCARRAY(spare) || !PyArray_CHKFLAGS(spare, NPY_ARRAY_OWNDATA) ||
        ((PyArrayObject_fields *)spare)->weakreflist)
        return false;
    for (int axis = 0; axis < wanted->ndim; axis++)
        if (PyArray_DIM(spare, axis) != wanted->shape[axis])
            return false;
    return true;
}

static PyObject *take_spare(rlshm_array *array, const spares *spares) {
    for (int i = 0; i < 2; i++) {
        PyArrayObject *spare = (PyArrayObject *)spares->arrays[i];
        if (spare && Py_REFCNT(spares->arrays[i]) == 1 && is_reusable(spare, array)) {
            array->data = PyArray_DATA(spare);
            return Py_NewRef(spares->arrays[i]);
        }
    }
    return NULL;
}

static PyObject *small_numpy_array(rlshm_array *array, spares *spares) {
    PyObject *made = numpy_array(array, true);
    if (made && spares) {
        PyObject *oldest = spares->arrays[1];
        spares->arrays[1] = spares->arrays[0];
        spares->arrays[0] = Py_NewRef(made);
        Py_XDECREF(oldest);
    }
    if (made)
        array->data = PyArray_DATA((PyArrayObject *)made);
    return made;
}

/* Raises rlshm's own error if it cannot use a GPU, since that says why. */
static bool require_gpu(int device) {
    int count;
    if (!CALL(rlshm_gpu_count(&count)))
        return false;
    return device < RLSHM_CUDA(count) ||
           raise_error(RLSHM_E_SCHEMA, "there is no cuda:%d: this process sees %d GPUs",
                       device - RLSHM_CUDA(0), count);
}

/* Returns a borrowed function that makes a tensor of a given shape. */
static PyObject *allocator_of(int device, rlshm_dtype dtype) {
    static PyObject *allocators[RLSHM_MAX_GPUS + 1][RLSHM_FLOAT8_E5M2 + 1];
    if (device <= RLSHM_MAX_GPUS && allocators[device][dtype])
        return allocators[device][dtype];
    if (!require_gpu(device))
        return NULL;
    allocators[device][dtype] =
        helper("tensor_allocator", "(is)", device - RLSHM_CUDA(0), rlshm_dtype_name(dtype));
    return allocators[device][dtype];
}

/* After torch has failed to allocate, as it does in a forked child. */
static void explain_failure(int device) {
    PyObject *type, *error, *trace;
    PyErr_Fetch(&type, &error, &trace);
    if (require_gpu(device)) {
        PyErr_Restore(type, error, trace);
        return;
    }
    Py_XDECREF(type);
    Py_XDECREF(error);
    Py_XDECREF(trace);
}

/* Only memory from torch's own allocator follows record_stream(), and is kept by a captured graph. */
static PyObject *tensor_on_gpu(rlshm_array *array) {
    PyObject *allocator = allocator_of(array->device, array->dtype);
    OWNED *shape = allocator ? PyTuple_New(array->ndim) : NULL;
    for (int axis = 0; shape && axis < array->ndim; axis++) {
        PyObject *extent = PyLong_FromLongLong(array->shape[axis]);
        if (!extent || PyTuple_SetItem(shape, axis, extent) < 0)
            return NULL;
    }
    OWNED *tensor = shape ? PyObject_CallFunctionObjArgs(allocator, shape, NULL) : NULL;
    if (shape && !tensor)
        explain_failure(array->device);
    leaf leaf;
    rlshm_array found;
    if (!tensor || !leaf_read(tensor, USE_SOURCE, &leaf, &found))
        return NULL;
    Py_DECREF(leaf.owner);
    array->data = found.data == &leaf.scalar ? NULL : found.data;
    return Py_NewRef(tensor);
}

PyObject *array_new(framework framework, rlshm_array *array, spares *spares) {
    PyObject *spare = spares && framework != AS_TORCH && !array->device ? take_spare(array, spares) : NULL;
    if (spare)
        return spare;
    int64_t bytes = (int64_t)rlshm_dtype_size(array->dtype);
    for (int axis = 0; axis < array->ndim; axis++)
        if (__builtin_mul_overflow(bytes, array->shape[axis], &bytes))
            return PyErr_Format(PyExc_MemoryError, "the result is larger than any memory");
    array->data = NULL;
    if (array->device)
        return tensor_on_gpu(array);
    if ((size_t)bytes >= RECYCLED_BYTES) {
        block *owner = recycler_take((size_t)bytes, &array->data);
        PyObject *made = owner ? array_wrap(framework, array, owner, true)
                               : PyErr_Format(PyExc_MemoryError,
                                              "this process cannot allocate %s for one array of the result",
                                              rlshm_format_size((uint64_t)bytes, (char[RLSHM_SIZE_TEXT]){0}));
        block_unref(owner);
        return made;
    }
    return framework == AS_TORCH ? dlpack_array(AS_TORCH, array, NULL, (size_t)bytes)
                                 : small_numpy_array(array, spares);
}

/* (length) -> an array of uint8 with any contents. A large one starts at a page. */
FUNCTION(recycled_bytes) {
    int64_t length;
    if (!expect_arguments(count, 1) || !read_integer(args[0], &length))
        return NULL;
    return array_new(AS_NUMPY, &(rlshm_array){.dtype = RLSHM_UINT8, .ndim = 1, .shape = &length}, NULL);
}
