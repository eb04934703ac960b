/* The extension module rlshm._core. It converts arguments and results, and uses only rlshm.h.
 *
 * The module's functions take positional arguments, which the classes of the Python package have already
 * checked. The comment above each function lists them, and _core.pyi has their types. Objects of the
 * library cross into Python as capsules.
 *
 * Values go in as descriptions of Python's own memory: leaf.c describes one array, trees.c any tree, and
 * rows.c a tree that must match a table's schema. Results come out through arrays.c and views.c. Uncommon
 * types are left to "helpers", the Python functions in rlshm._convert. No module that the extension
 * imports may import the extension in turn.
 *
 * A function here that returns bool or a pointer has set a Python error if it returns false or NULL. */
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

/* Memory that is freed at the end of its scope. */
#define FREED __attribute__((cleanup(free_at)))

static inline void free_at(void *pointer) {
    free(*(void **)pointer);
}

#define PATH_BYTES 256

/* ---- call.c: the GIL, errors and plain arguments ---- */

/* A library call in progress. Calls nest when a signal handler or a log handler calls rlshm. */
typedef struct call {
    PyThreadState *released; /* NULL while the GIL is held */
    struct call *outer;
} call;

void call_begin(call *call);
rlshm_result call_end(call *call, rlshm_result result);
/* Raises the exception for a failed call, with rlshm_last_error() as its text. Returns true for RLSHM_OK. */
bool raise_result(rlshm_result result);

/* Runs a library call. The GIL is released only if the library says that it will block. */
#define ATTEMPT(expression)                                                                                  \
    ({                                                                                                       \
        call running;                                                                                        \
        call_begin(&running);                                                                                \
        call_end(&running, (expression));                                                                    \
    })
/* As ATTEMPT(), but a failure raises an exception and gives false. */
#define CALL(expression) raise_result(ATTEMPT(expression))

/* Imports the error classes and the helpers, and installs the library's hooks. */
bool calls_init(void);
PyObject *error_class(rlshm_result code); /* a borrowed reference */
/* Raises the error class for `code`, with a format as for PyErr_Format(). Returns false. */
bool raise_error(rlshm_result code, const char *format, ...);
/* Calls a function of rlshm._convert. `format` is as for Py_BuildValue(), and describes a tuple. */
PyObject *helper(const char *name, const char *format, ...);

/* Makes the next library call use torch's current stream on `device`. */
bool follow_stream(int device);
/* The same with no Python code, for a torch that has the exchange API and is using that device. */
bool follow_torch_stream(int device);
/* The same for each GPU with leftovers, which the call must not release during a capture. */
bool follow_leftovers(void);

bool expect_arguments(Py_ssize_t count, Py_ssize_t wanted);
bool read_timeout(PyObject *object, double *timeout_s);
bool read_integer(PyObject *object, int64_t *value);
/* Points `*text` into a bytes object. None gives NULL. */
bool read_text(PyObject *object, const char **text);
/* Points into each element of a list of bytes, and ends with NULL. Release the result with free(). */
const char **read_texts(PyObject *list);
/* Parses a size, such as b"8G". None leaves `*bytes` alone. */
bool read_size(PyObject *object, uint64_t *bytes);
/* Returns the capsule's pointer. None stands for an object that was closed, and raises an error. */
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
/* Starts a function whose first argument is a capsule called `name` and whose last is the timeout: checks
 * the number of arguments, reads the timeout, and returns the capsule's pointer. */
void *begin_timed(PyObject *const *args, Py_ssize_t count, Py_ssize_t wanted, const char *name,
                  double *timeout_s);

/* ---- leaf.c: reading Python's arrays ---- */

/* Keeps an array's memory and description valid while the GIL is released. */
typedef struct {
    PyObject *owner;
    int64_t scalar;
    int64_t shape[RLSHM_MAX_DIMS], strides[RLSHM_MAX_DIMS];
} leaf;

/* What a call does with the values that it is given. */
typedef enum {
    USE_ROW,       /* read; numbers and lists of numbers count as arrays */
    USE_SOURCE,    /* read */
    USE_TARGET,    /* written in place */
    USE_UNWRITTEN, /* for leaf_read(): a target that may be expanded, as its memory is not written */
} use;

/* Describes `object` in `out`, which points into `leaf`. The caller then owns leaf->owner. If the object
 * does not fit, the SchemaError lacks only the path at its start: see add_context(). */
bool leaf_read(PyObject *object, use use, leaf *leaf, rlshm_array *out);
/* Tells autograd that the tensors among the leaves were written in place, as torch's own operations do. */
bool leaves_changed(const leaf *leaves, size_t count);
/* Starts to fetch what leaf_read() will need of a tensor. */
void leaf_prefetch(PyObject *object);
/* True if `object` is exactly a Parameter. */
bool is_plain_parameter(PyObject *object);
/* Returns the dict, list or tuple that `object` is or stands for, or else None, as a new reference. */
PyObject *container_of(PyObject *object, use use);
/* True if `object` is exactly an ndarray, a Tensor, a Parameter or a JAX array, and so no container or shard.
 */
bool is_plain_array(PyObject *object);
/* Puts "<prefix><path> " in front of the pending error, if that is a SchemaError. Returns false. */
bool add_context(const char *prefix, const rlshm_tree *tree, size_t node);
/* As add_context(), with the name of an argument in place of the path. */
bool add_argument_context(const char *name);

extern const dl_exchange *torch_exchange; /* NULL until torch is loaded, and for an old torch */
/* NumPy's and DLPack's code for each rlshm_dtype. */
extern const struct element {
    int numpy; /* NPY_NOTYPE if the type comes from ml_dtypes */
    uint8_t dlpack;
} elements[RLSHM_FLOAT8_E5M2 + 1];
FUNCTION(import_torch);

/* ---- arrays.c: making Python's arrays ---- */

/* AS_TENSORDICT is AS_TORCH, except that a dict with a batch size becomes a TensorDict. AS_JAX is only
 * for views, since JAX must get an array that is already filled. */
typedef enum { AS_NUMPY, AS_TORCH, AS_TENSORDICT, AS_JAX } framework;

/* Reads a framework's number. False means AS_NUMPY, and True means AS_TORCH. */
static inline framework framework_of(PyObject *number) {
    if (number == Py_False)
        return AS_NUMPY;
    return number == Py_True ? AS_TORCH : (framework)PyLong_AsLong(number);
}

/* Reference-counted memory that arrays point into. The last reference may be dropped on any thread,
 * without the GIL. */
typedef struct block {
    _Atomic size_t references;
    void (*release)(struct block *block);
} block;

void block_unref(block *block);
/* Makes a Python array over the memory of a dense `array`, with no copy. It adds a reference to `owner`. */
PyObject *array_wrap(framework framework, const rlshm_array *array, block *owner, bool writable);

/* Makes a NumPy scalar from an array in host memory that has no axes. */
PyObject *scalar_new(const rlshm_array *array);

/* The last two small NumPy arrays that were made for one field of a result. Making and freeing such an
 * array costs more than filling it, so a spare that nothing else refers to is handed out again. There are
 * two because a loop still holds its last result when it asks for the next. */
typedef struct {
    PyObject *arrays[2];
} spares;

void spares_deinit(spares *spares);
/* Allocates a Python array of the type and shape of `array`, and sets array->data. `spares` may be NULL. On a
 * GPU it is a tensor from torch's own allocator. */
PyObject *array_new(framework framework, rlshm_array *array, spares *spares);
FUNCTION(recycled_bytes);

/* ---- recycler.c: memory for large results ---- */

/* Returns a block of at least `bytes`, with one reference, or NULL. Sets no error, and needs no GIL. */
block *recycler_take(size_t bytes, void **data);

/* ---- values.c: keys and plain values, in both directions ---- */

/* Sets the node's key. What the node then points to is kept alive in the list `held`. */
bool key_read(PyObject *key, PyObject *held, rlshm_node *node);
/* Sets the node's plain value, in the same way. The node already has its kind, from plain_kind(). */
bool value_read(PyObject *object, PyObject *held, rlshm_node *node);
/* Returns the kind of None, a bool, an int, a float, a str or bytes, and RLSHM_ARRAY for anything else. */
rlshm_kind plain_kind(PyObject *object);
/* Returns a namedtuple's field names, as a new reference. For anything else, returns NULL with no error. */
PyObject *field_names(PyObject *object);

/* The reverse of key_read() and value_read(). */
PyObject *node_key(const rlshm_node *node);
PyObject *value_build(const rlshm_node *node);

/* ---- trees.c: whole trees, in both directions ---- */

/* A Python tree as an rlshm_tree, with all that keeps the nodes' pointers valid. */
typedef struct {
    rlshm_tree tree;
    rlshm_node *nodes;
    size_t capacity; /* of `nodes` and `shards` */
    use use;
    bool has_values; /* some leaf is a plain value */
    PyObject *held;  /* a list that keeps keys and strings alive */
    struct leaf_page *leaves;
    bool takes_shards; /* set by the caller */
    bool takes_ranges; /* likewise: a shard may be a range of an array's elements */
    /* Set by a caller that replaces a target's plain values. A NumPy scalar is then loaded into a copy. */
    bool replaces_values;
    bool may_be_expanded; /* set by the caller: a target's own memory is not written */
    rlshm_shard *shards;  /* one for each node; NULL unless some leaf is a shard */
} flat_tree;

#define FLAT_TREE __attribute__((cleanup(flat_tree_deinit))) flat_tree

/* Flattens a Python tree. `out` starts zeroed, except for the members that the caller sets. */
bool flat_tree_read(PyObject *object, use use, flat_tree *out);
/* Calls leaves_changed() for a target's last leaves. flat_tree_read() has done so for the others. */
bool flat_tree_changed(const flat_tree *flat);
/* Given a byte for each entry of the root, returns a byte for each node: that of the entry which the node
 * is in. Release the result with free(). */
uint8_t *spread_over_nodes(const rlshm_tree *tree, PyObject *for_entries);
void flat_tree_deinit(flat_tree *flat);

/* A list of Python trees, flattened for reading. */
typedef struct {
    flat_tree *flats;
    rlshm_tree *trees;
    size_t count;
} flat_trees;

#define FLAT_TREES __attribute__((cleanup(flat_trees_deinit))) flat_trees

/* `out` starts zeroed. For errors, `names` is a list of the trees' keys, or NULL for samples. */
bool flat_trees_read(PyObject *list, PyObject *names, flat_trees *out);
void flat_trees_deinit(flat_trees *flats);

/* How to turn an rlshm_tree into a Python tree. */
typedef struct builder {
    const rlshm_tree *tree;
    PyObject *const *keys; /* each node's key, or NULL to decode the keys from the nodes */
    PyObject *(*make_array)(struct builder *builder, const rlshm_node *node);
    PyObject *root;         /* the class of a dict at the top, or NULL for dict */
    size_t next;            /* the node to build next */
    const char *make_typed; /* the helper that makes a value of a named type, or NULL for its plain tree */
    const char *make_batch; /* the helper that makes a dict with a batch size, or NULL for a plain dict */
} builder;

/* Builds the subtree that starts at builder->next. */
PyObject *tree_build(builder *builder);

/* ---- views.c: Python trees from the library's views ---- */

typedef enum { READ_ONLY_ARRAYS, WRITABLE_ARRAYS } array_access;

/* Builds a view's tree with no copy. Takes over the view, which lasts as long as any array made from it. */
PyObject *view_tree(rlshm_view *view, framework framework, array_access access);
/* Makes a list with view_tree() of each view. Takes over the views and their array, which is from malloc().
 */
PyObject *view_trees(rlshm_view **views, size_t count, framework framework, array_access access);
/* As view_tree(), but returns (version, tree). */
PyObject *view_result(rlshm_view *view, framework framework, array_access access);
/* As view_result(), for a view that `target` is to be bound to. An array that `target` has already is None,
 * and so is the whole tree if it has nothing else. If `state`, the dict that `target` describes, has only
 * plain parameters to point at arrays of their own type, that is done here. */
PyObject *view_bound(rlshm_view *view, const flat_tree *target, PyObject *state, const uint8_t *copied);
/* Takes over a view that was loaded into `target`, and gives its plain values with None for each array. */
PyObject *view_values(rlshm_view *view, const flat_tree *target);
/* Takes over a view of weights, and gives (version, tree, how many of its last entries are hidden). Arrays
 * are tensors, and a dict with a batch size is a BatchedDict. */
PyObject *view_whole(rlshm_view *view);
/* Returns (version, {key: (type name, shape, is on the host)}, an object that holds the view) for a view with
 * no data. The dict is empty unless the version is a flat dict of arrays. */
PyObject *view_layout(rlshm_view *view);
/* Returns the names as a list of str, and frees their text. */
PyObject *names_result(rlshm_names names);

/* ---- rows.c: rows and batches, against a table's schema ---- */

/* A batch's labels: the attributes that it has beside its fields. */
enum { LABEL_IDS, LABEL_WEIGHTS, LABEL_DISCOUNTS, LABEL_MASK, LABEL_SOURCES, LABELS };

/* What is cached for a table's schema, so that reading a row or making a batch creates few objects. */
typedef struct {
    const rlshm_tree *schema;
    size_t node_count;
    char table_name[RLSHM_MAX_NAME + 1];
    bool has_variable_fields;
    char prefix[RLSHM_MAX_NAME + 32]; /* of error messages */
    spares fields[RLSHM_MAX_FIELDS], labels[LABELS], written_ids;
    PyObject *keys[]; /* for each node; names are interned */
} schema_cache;

/* The axes that come before each field's own, such as [rows] or [envs, steps]. */
typedef struct {
    int ndim;
    int64_t shape[2];
} axes;

/* The arrays of a row or a batch, in the schema's order. Declare it with FIELDS(). */
typedef struct {
    size_t count;
    rlshm_array arrays[RLSHM_MAX_FIELDS];
    leaf leaves[RLSHM_MAX_FIELDS + LABELS];
} fields;

#define FIELDS(name)                                                                                         \
    __attribute__((cleanup(fields_deinit))) fields name;                                                     \
    (name).count = 0

schema_cache *schema_cache_new(const rlshm_tree *schema, const char *table_name);
void schema_cache_free(schema_cache *schema_cache);
void fields_deinit(fields *fields);
/* Checks `tree` against the schema, and describes its arrays. With no leading axes, the tree is one row, in
 * which a number may stand for an array of one element. */
bool fields_read(const schema_cache *schema_cache, PyObject *tree, use use, int lead_ndim, fields *out);
/* Returns a batch to be filled, which can take labels, and describes its arrays in `out`. Each array has the
 * axes `lead` before its field's own, and may be a reused spare. */
PyObject *batch_new(schema_cache *schema_cache, framework framework, int device, const axes *lead,
                    fields *out);
/* Imports the class rlshm.Batch. */
bool batches_init(void);

/* ---- The other files: the module's functions ---- */

extern PyMethodDef job_functions[], table_functions[], sample_functions[], cursor_functions[],
    weights_functions[], publish_functions[], loop_functions[], store_functions[], queue_functions[],
    group_functions[], mirror_functions[], module_functions[], dataset_functions[], selection_functions[],
    description_functions[], tensordict_functions[];

typedef struct {
    rlshm_table *table;
    schema_cache *schema_cache; /* NULL until the fields are known */
} table_state;

/* As begin_timed(), for a table's capsule. */
table_state *table_begin(PyObject *const *args, Py_ssize_t count, Py_ssize_t wanted, double *timeout_s);
/* Waits until the table has fields, and sets state->schema_cache. The time waited is taken off the timeout.
 */
bool await_schema(table_state *state, double *timeout_s);
/* Finds out whether await_schema() would return at once. */
bool knows_fields(table_state *state, double timeout_s, bool *out);

/* What a sample is drawn from, and where a new batch is made. */
typedef struct {
    rlshm_table *table;
    /* If there is a mirror or a mix, it is drawn from in place of the table. */
    rlshm_mirror *mirror;
    rlshm_mix *mix;
    const char *cursor; /* the table's cursor to take from, or NULL */
    int64_t at_least;   /* slices that such a take waits for */
    bool is_mirrored;   /* a mirror, or a mix of mirrors */
    schema_cache *schema_cache;
    framework framework;
    int device;
} sample_source;

/* Draws a sample, given (count, slice_len or None, out or None, options). Returns the batch or, for a cursor,
 * (batch, slices taken), or, for an epoch, (batch, rows drawn, most rows left). A selection replaces the
 * source's schema cache. */
PyObject *sample_from(sample_source *source, PyObject *const *args, double timeout_s);

/* Returns a mirror's source, or NULL with no error for any other object. */
const sample_source *mirror_source(PyObject *object);
/* Reads a selection's capsule. None leaves both results alone. */
bool read_selection(PyObject *object, const rlshm_selection **selection, schema_cache **schema_cache);

typedef const char *path_list[RLSHM_MAX_FIELDS + 1];
/* Reads a tuple of paths into `buffer`, which starts zeroed. `*out` is that buffer, or NULL for None. */
bool read_paths(PyObject *object, const char *option, path_list buffer, const char *const **out);

/* Each of these takes over the object, and closes it if no capsule can be made. */
PyObject *table_capsule(rlshm_table *table);
PyObject *weights_capsule(rlshm_weights *object);
PyObject *shared_capsule(rlshm_shared *object);
PyObject *queue_capsule(rlshm_queue *object);
/* As begin_timed(), for the capsule of weights. */
rlshm_weights *weights_begin_call(PyObject *const *args, Py_ssize_t count, Py_ssize_t wanted,
                                  double *timeout_s);
/* Reads a rank group's capsule. None gives NULL. */
bool read_group(PyObject *object, rlshm_group **group);
#define JOB_CAPSULE "job"
#define TABLE_CAPSULE "table"
/* Returns a list of str, or None for NULL. */
PyObject *paths_result(const char *const *paths);

/* ---- variable.c: text, bytes and ragged arrays ---- */

#define VALUE_WORDS ((int64_t)(sizeof(rlshm_value) / sizeof(int64_t)))

/* As leaf_read(), for the variable field `node` of the rows `root`. */
bool variable_read(PyObject *root, PyObject *object, const rlshm_tree *schema, size_t node, int lead_ndim,
                   leaf *leaf, rlshm_array *out);
/* Returns a table's first rows in a form that can fix its fields. */
PyObject *variable_examples(rlshm_table *table, PyObject *rows, int lead_ndim, double timeout_s);
/* Returns the batch with its variable fields, which batch_new() has made as arrays of rlshm_value. */
PyObject *variable_finish(PyObject *batch, const sample_source *source, const fields *columns,
                          const axes *lead, int64_t rows_filled);
