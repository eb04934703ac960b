/* The extension module rlshm._core. It converts arguments and results, and uses only rlshm.h.
 *
 * Its functions take positional arguments, already checked by the classes in the Python package. A
 * function here that returns bool or a pointer has set a Python error if it gives false or NULL.
 */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_1_22_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL rlshm_numpy_api
#ifndef BINDING_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "python/binding/dlpack.h"
#include "rlshm.h"

#define FUNCTION(name) PyObject *name(PyObject *module, PyObject *const *args, Py_ssize_t count)
#define METHOD(name)                                                                                         \
    { #name, (PyCFunction)(void (*)(void))(name), METH_FASTCALL, NULL }

/* A reference that is dropped at the end of its scope. */
#define OWNED __attribute__((cleanup(drop_at))) PyObject

static inline void drop_at(PyObject **object) {
    Py_XDECREF(*object);
}

#define PATH_BYTES 256

/* ---- call.c: the GIL, errors and plain arguments ---- */

typedef struct call {
    PyThreadState *released;
    struct call *outer;
} call;

void call_begin(call *call);
rlshm_result call_end(call *call, rlshm_result result);
bool raise_result(rlshm_result result);

/* Runs a library call. The GIL is released only if the library says that it will block. */
#define ATTEMPT(expression)                                                                                  \
    ({                                                                                                       \
        call running;                                                                                        \
        call_begin(&running);                                                                                \
        call_end(&running, (expression));                                                                    \
    })
#define CALL(expression) raise_result(ATTEMPT(expression))

bool calls_init(void);
PyObject *error_class(rlshm_result code); /* borrowed */
/* Raises the error class for `code`, with a format as for PyErr_Format(). Returns false. */
bool raise_error(rlshm_result code, const char *format, ...);
/* Calls a function of rlshm._convert. */
PyObject *helper(const char *name, const char *format, ...);

/* Has the next library call use the stream that is current for torch on a device. */
bool follow_stream(int device);

bool expect_arguments(Py_ssize_t count, Py_ssize_t wanted);
bool read_timeout(PyObject *object, double *timeout_s);
bool read_integer(PyObject *object, int64_t *value);
/* Of bytes, or NULL for None. */
bool read_text(PyObject *object, const char **text);
/* Of such text; None leaves `*bytes` alone. */
bool read_size(PyObject *object, uint64_t *bytes);
void *read_capsule(PyObject *object, const char *name);
/* Defines <name>_capsule(), which takes over an rlshm_<name>. */
#define DEFINE_CAPSULE(name)                                                                                 \
    static void drop_##name(PyObject *capsule) {                                                             \
        rlshm_##name##_close(PyCapsule_GetPointer(capsule, #name));                                          \
    }                                                                                                        \
    PyObject *name##_capsule(rlshm_##name *object) {                                                         \
        PyObject *capsule = PyCapsule_New(object, #name, drop_##name);                                       \
        if (!capsule)                                                                                        \
            rlshm_##name##_close(object);                                                                    \
        return capsule;                                                                                      \
    }
/* For functions whose first argument is a capsule and whose last is the timeout. */
void *begin_timed(PyObject *const *args, Py_ssize_t count, Py_ssize_t wanted, const char *name,
                  double *timeout_s);

/* ---- leaf.c: reading Python's arrays ---- */

/* Keeps an array's memory and description valid while the GIL is released. */
typedef struct {
    PyObject *owner;
    int64_t scalar;
    int64_t shape[RLSHM_MAX_DIMS], strides[RLSHM_MAX_DIMS];
} leaf;

typedef enum {
    USE_ROW,    /* read; numbers and lists of numbers count as arrays */
    USE_SOURCE, /* read */
    USE_TARGET, /* written in place */
} use;

/* On failure, the error is a SchemaError that lacks only the path: see add_context(). */
bool leaf_read(PyObject *object, use use, leaf *leaf, rlshm_array *out);
/* For a write in place: tells autograd of those that are tensors, as torch's own operations do. */
bool leaves_changed(const leaf *leaves, size_t count);
/* The dict, list or tuple that `object` is or stands for, as a new reference; else None. */
PyObject *container_of(PyObject *object, use use);
/* Whether it is an array that needs no conversion. */
bool is_plain_array(PyObject *object);
/* Puts "<prefix><path> " in front of the pending error, if that is a SchemaError. Returns false. */
bool add_context(const char *prefix, const rlshm_tree *tree, size_t node);
/* The same with the name of an argument. */
bool add_argument_context(const char *name);

extern const dl_exchange *torch_exchange; /* NULL until torch is seen, and in old releases */
extern const struct element {
    int numpy; /* NPY_NOTYPE if it comes from ml_dtypes */
    uint8_t dlpack;
} elements[RLSHM_FLOAT8_E5M2 + 1];
FUNCTION(use_torch);

/* ---- arrays.c: making Python's arrays ---- */

/* AS_TENSORDICT is AS_TORCH, except that a dict with a batch size becomes a TensorDict. */
typedef enum { AS_NUMPY, AS_TORCH, AS_TENSORDICT } framework;

/* The argument is a framework's number, for which False and True serve too. */
static inline framework framework_of(PyObject *number) {
    if (number == Py_False)
        return AS_NUMPY;
    return number == Py_True ? AS_TORCH : (framework)PyLong_AsLong(number);
}

/* Memory that arrays point into. The last may be dropped on any thread, without the GIL. */
typedef struct block {
    _Atomic size_t references;
    void (*release)(struct block *block);
} block;

void block_unref(block *block);
FUNCTION(export_array);
/* For a dense array. Takes a reference to `owner`. */
PyObject *array_wrap(framework framework, const rlshm_array *array, block *owner, bool writable);

/* The NumPy scalar for an array in host memory that has no axes. */
PyObject *scalar_new(const rlshm_array *array);

/* The last small NumPy arrays made for one place in a result. Making and freeing one costs more than
 * filling it, so one that nothing else refers to any more is given out again. There are two because a
 * loop still holds its last result when it asks for the next. */
typedef struct {
    PyObject *arrays[2];
} spares;

void spares_deinit(spares *spares);
/* Sets array->data. `spares` may be NULL. */
PyObject *array_new(framework framework, rlshm_array *array, spares *spares);

/* ---- recycler.c: memory for large results ---- */

/* The block has one reference. It sets no error, and needs no GIL. */
block *recycler_take(size_t bytes, void **data);

/* ---- values.c: keys and plain values, in both directions ---- */

/* Each of these keeps what the node points to alive in the list `held`. */
bool key_read(PyObject *key, PyObject *held, rlshm_node *node);
/* The node already has its kind, from plain_kind(). */
bool value_read(PyObject *object, PyObject *held, rlshm_node *node);
/* RLSHM_ARRAY for anything but a plain value. */
rlshm_kind plain_kind(PyObject *object);
/* A namedtuple's field names, as a new reference. For anything else it is NULL, with no error. */
PyObject *field_names(PyObject *object);

PyObject *node_key(const rlshm_node *node);
PyObject *value_build(const rlshm_node *node);

/* ---- trees.c: whole trees, in both directions ---- */

typedef struct {
    rlshm_tree tree;
    rlshm_node *nodes;
    size_t room;
    use use;
    bool has_values; /* some leaf is a plain value */
    PyObject *held;  /* a list that keeps keys and strings alive */
    struct leaf_page *leaves;
    bool takes_shards; /* set by the caller */
    /* Set by a caller that replaces a target's plain values. A NumPy scalar is then written to a copy. */
    bool replaces_values;
    rlshm_shard *shards; /* NULL unless some leaf is one */
} flat_tree;

#define FLAT_TREE __attribute__((cleanup(flat_tree_deinit))) flat_tree

/* `out` starts zeroed, but for what the caller sets. */
bool flat_tree_read(PyObject *object, use use, flat_tree *out);
/* As leaves_changed(). */
bool flat_tree_changed(const flat_tree *flat);
void flat_tree_deinit(flat_tree *flat);

/* `make_array` gives each array. If not NULL, `keys` has each node's key, and `root` is the class of a
 * dict at the top, and `make_batch` names the helper that makes a dict with a batch size. */
typedef struct builder {
    const rlshm_tree *tree;
    PyObject *const *keys;
    PyObject *(*make_array)(struct builder *builder, const rlshm_node *node);
    PyObject *root;
    size_t next;
    const char *make_batch;
} builder;

PyObject *tree_build(builder *builder);

/* ---- views.c ---- */

typedef enum { READ_ONLY_ARRAYS, WRITABLE_ARRAYS } arrays_as;

/* Takes over the view, which lasts as long as any array made from it. */
PyObject *view_tree(rlshm_view *view, framework framework, arrays_as how);
/* Gives (version, tree). */
PyObject *view_result(rlshm_view *view, framework framework, arrays_as how);
/* Takes over a view that was loaded into `target`, and gives its plain values with None for each array. */
PyObject *view_values(rlshm_view *view, const flat_tree *target);
/* Takes over a view of weights, and gives (version, tree, how many of its last entries are hidden). Arrays
 * are tensors, and a dict with a batch size is a BatchedDict. */
PyObject *view_whole(rlshm_view *view);
/* A list of str. Frees the text. */
PyObject *names_result(rlshm_names names);

/* ---- rows.c: rows and batches, against a table's schema ---- */

/* What a batch has beside its fields. */
enum { LABEL_IDS, LABEL_WEIGHTS, LABEL_DISCOUNTS, LABEL_MASK, LABELS };

typedef struct {
    const rlshm_tree *schema;
    size_t node_count;
    char prefix[RLSHM_MAX_NAME + 32]; /* of messages */
    spares fields[RLSHM_MAX_FIELDS], labels[LABELS], written_ids;
    PyObject *keys[]; /* for each node; names are interned */
} plan;

typedef struct {
    int ndim;
    int64_t shape[2];
} axes;

typedef struct {
    size_t count;
    rlshm_array arrays[RLSHM_MAX_FIELDS];
    leaf leaves[RLSHM_MAX_FIELDS + LABELS];
} fields;

#define FIELDS(name)                                                                                         \
    __attribute__((cleanup(fields_deinit))) fields name;                                                     \
    (name).count = 0

plan *plan_new(const rlshm_tree *schema, const char *table_name);
void plan_free(plan *plan);
void fields_deinit(fields *fields);
/* `single`: the tree is one row, in which a number may stand for an array of one element. */
bool fields_read(const plan *plan, PyObject *tree, use use, bool single, fields *out);
/* A new batch, whose memory `out` then describes. */
PyObject *batch_new(plan *plan, framework framework, const axes *lead, fields *out);
bool batches_init(void);

/* ---- The other files: the module's functions ---- */

extern PyMethodDef job_functions[], table_functions[], sample_functions[], weights_functions[],
    store_functions[], queue_functions[], group_functions[];

typedef struct {
    rlshm_table *table;
    plan *plan; /* NULL until the fields are known */
} table_state;

/* As begin_timed(). */
table_state *table_begin(PyObject *const *args, Py_ssize_t count, Py_ssize_t wanted, double *timeout_s);
/* Takes the time that it waits off the timeout. */
bool await_plan(table_state *state, double *timeout_s);

PyObject *table_capsule(rlshm_table *table);
PyObject *weights_capsule(rlshm_weights *object);
PyObject *shared_capsule(rlshm_shared *object);
PyObject *queue_capsule(rlshm_queue *object);
/* None is no group. */
bool read_group(PyObject *object, rlshm_group **group);
#define JOB_CAPSULE "job"
