#include "python/binding/binding.h"

#include <time.h>

#define TABLE_CAPSULE "table"
#define WRITER_CAPSULE "writer"
#define ANY (-1)

typedef struct {
    rlshm_table *table;
    plan *plan; /* NULL until the fields are known */
} table_state;

static void drop_table(PyObject *capsule) {
    table_state *state = PyCapsule_GetPointer(capsule, TABLE_CAPSULE);
    plan_free(state->plan);
    rlshm_table_close(state->table);
    free(state);
}

PyObject *table_capsule(rlshm_table *table) {
    table_state *state = calloc(1, sizeof *state);
    if (state) {
        state->table = table;
        PyObject *capsule = PyCapsule_New(state, TABLE_CAPSULE, drop_table);
        if (capsule)
            return capsule;
    }
    free(state);
    rlshm_table_close(table);
    return PyErr_NoMemory();
}

static table_state *begin(PyObject *const *args, Py_ssize_t count, Py_ssize_t wanted, double *timeout_s) {
    return begin_timed(args, count, wanted, TABLE_CAPSULE, timeout_s);
}

static double now_s(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

/* Takes the time that it waits off the timeout. */
static bool await_plan(table_state *state, double *timeout_s) {
    if (state->plan)
        return true;
    const rlshm_tree *schema;
    double began_s = now_s();
    if (!CALL(rlshm_table_schema(state->table, &schema, *timeout_s)))
        return false;
    *timeout_s -= now_s() - began_s;
    if (!state->plan) /* another thread may have been first */
        state->plan = plan_new(schema, rlshm_table_name(state->table));
    return state->plan != NULL;
}

/* Turns a batch into one row. An extent of ANY is taken from the first array. */
static bool strip_axes(flat_tree *flat, axes lead) {
    for (size_t i = 0; i < flat->tree.count; i++) {
        rlshm_array *array = &flat->nodes[i].array;
        if (lead.ndim > 0 && flat->nodes[i].kind == RLSHM_LIST) {
            raise_error(RLSHM_E_SCHEMA, "is a list, which could be several rows or the parts of one: stack "
                                        "it into arrays, or make it a tuple");
            return blame("", &flat->tree, i);
        }
        for (int axis = 0; flat->nodes[i].kind == RLSHM_ARRAY && axis < lead.ndim;
             axis++, array->shape++, array->ndim--) {
            if (array->ndim > 0 && lead.shape[axis] == ANY)
                lead.shape[axis] = array->shape[0];
            if (array->ndim == 0)
                raise_error(RLSHM_E_SCHEMA, "lacks a leading axis");
            else if (array->shape[0] != lead.shape[axis])
                raise_error(RLSHM_E_SCHEMA, "has %lld entries on axis %d, where there must be %lld",
                            (long long)array->shape[0], axis, (long long)lead.shape[axis]);
            if (PyErr_Occurred())
                return blame("", &flat->tree, i);
        }
    }
    return true;
}

/* The first write fixes the fields. If another writer's came first, these rows may yet convert to them. */
static bool plan_for_write(table_state *state, PyObject *rows, const axes *lead, double *timeout_s) {
    bool defined = state->plan != NULL;
    if (!defined && !CALL(rlshm_table_defined(state->table, &defined, *timeout_s)))
        return false;
    if (!defined) {
        FLAT_TREE flat = {0};
        if (!flat_tree_read(rows, USE_ROW, &flat) || !strip_axes(&flat, *lead))
            return false;
        rlshm_result result = ATTEMPT(rlshm_table_define(state->table, &flat.tree, *timeout_s));
        if (result == RLSHM_E_SCHEMA && !CALL(rlshm_table_defined(state->table, &defined, *timeout_s)))
            return false;
        if (!defined && !raise_result(result))
            return false;
    }
    return await_plan(state, timeout_s);
}

static PyObject *ids_new(framework framework, const axes *lead, spares *spares, int64_t **data) {
    rlshm_array array = {.dtype = RLSHM_INT64, .ndim = lead->ndim, .shape = lead->shape};
    PyObject *ids = array_new(framework, &array, spares);
    *data = array.data;
    return ids;
}

/* (job, name, capacity, like, backing, numa, episode_end, memory, timeout) */
static FUNCTION(table_open) {
    rlshm_table_options options = {0};
    const char *name, *ends[RLSHM_MAX_FIELDS + 1] = {0};
    int64_t capacity;
    double timeout_s;
    FLAT_TREE like = {0};
    rlshm_job *job = begin_timed(args, count, 9, JOB_CAPSULE, &timeout_s);
    if (!job || !read_text(args[1], &name) || !read_integer(args[2], &capacity) ||
        !read_text(args[4], &options.backing) || !read_text(args[5], &options.numa) ||
        !read_size(args[7], &options.memory_bytes) ||
        (args[3] != Py_None && !flat_tree_read(args[3], USE_ROW, &like)))
        return NULL;
    for (Py_ssize_t i = 0; args[6] != Py_None && i < PyTuple_Size(args[6]); i++)
        if (i == RLSHM_MAX_FIELDS ? !raise_error(RLSHM_E_SCHEMA, "episode_end= names too many fields")
                                  : !read_text(PyTuple_GetItem(args[6], i), &ends[i]))
            return NULL;
    options.capacity = (uint64_t)capacity;
    options.like = args[3] == Py_None ? NULL : &like.tree;
    options.episode_end = args[6] == Py_None ? NULL : ends;
    rlshm_table *table;
    return CALL(rlshm_table_open(job, name, &options, &table, timeout_s)) ? table_capsule(table) : NULL;
}

/* (table) -> (name, handle, capacity) */
static FUNCTION(table_describe) {
    table_state *state = expect_arguments(count, 1) ? read_capsule(args[0], TABLE_CAPSULE) : NULL;
    return state ? Py_BuildValue("syK", rlshm_table_name(state->table), rlshm_table_handle(state->table),
                                 (unsigned long long)rlshm_table_capacity(state->table))
                 : NULL;
}

/* (table, row, timeout) -> id */
static FUNCTION(table_append) {
    double timeout_s;
    int64_t id;
    FIELDS(row);
    table_state *state = begin(args, count, 3, &timeout_s);
    if (!state || !plan_for_write(state, args[1], &(axes){0}, &timeout_s) ||
        !fields_read(state->plan, args[1], USE_ROW, true, &row) ||
        !CALL(rlshm_table_append(state->table, row.arrays, &id, timeout_s)))
        return NULL;
    return PyLong_FromLongLong(id);
}

/* The mask is a dense array of bools, or None. */
static bool check_mask(PyObject *mask, axes *lead) {
    if (mask == Py_None)
        return true;
    PyArrayObject *array = (PyArrayObject *)mask;
    bool fits = PyArray_NDIM(array) == lead->ndim;
    for (int axis = 0; fits && axis < lead->ndim; axis++) {
        fits = lead->shape[axis] == ANY || lead->shape[axis] == PyArray_DIM(array, axis);
        lead->shape[axis] = PyArray_DIM(array, axis);
    }
    return fits || raise_error(RLSHM_E_SCHEMA, "mask= must have the leading axes of the rows: %s",
                               lead->ndim == 1 ? "[envs]" : "[envs, steps]");
}

/* With no writer, the table's own. Time, if `lead` has it, is the last axis and is ANY. */
static PyObject *write_rows(table_state *state, rlshm_writer *writer, PyObject *tree, axes lead,
                            PyObject *mask, framework framework, double timeout_s) {
    FIELDS(rows);
    if (!check_mask(mask, &lead) || !plan_for_write(state, tree, &lead, &timeout_s) ||
        !fields_read(state->plan, tree, USE_ROW, false, &rows))
        return NULL;
    int64_t *last = &lead.shape[lead.ndim - 1], *data;
    if (*last == ANY)
        *last = rows.arrays[0].ndim >= lead.ndim ? rows.arrays[0].shape[lead.ndim - 1] : 1;
    OWNED *ids = ids_new(framework, &lead, &state->plan->written_ids, &data);
    const uint8_t *kept = mask == Py_None ? NULL : PyArray_DATA((PyArrayObject *)mask);
    bool written = ids && CALL(!writer ? rlshm_table_extend(state->table, rows.arrays, *last, data, timeout_s)
                               : lead.ndim == 1
                                   ? rlshm_writer_append(writer, rows.arrays, kept, data, timeout_s)
                                   : rlshm_writer_extend(writer, rows.arrays, *last, kept, data, timeout_s));
    return written ? Py_NewRef(ids) : NULL;
}

/* (table, rows, is_torch, timeout) -> ids */
static FUNCTION(table_extend) {
    double timeout_s;
    table_state *state = begin(args, count, 4, &timeout_s);
    return state
               ? write_rows(state, NULL, args[1], (axes){1, {ANY}}, Py_None, framework_of(args[2]), timeout_s)
               : NULL;
}

static void drop_writer(PyObject *capsule) {
    rlshm_writer_close(PyCapsule_GetPointer(capsule, WRITER_CAPSULE));
}

/* (table, envs) */
static FUNCTION(writer_open) {
    int64_t envs;
    rlshm_writer *writer;
    table_state *state = expect_arguments(count, 2) ? read_capsule(args[0], TABLE_CAPSULE) : NULL;
    if (!state || !read_integer(args[1], &envs) || !CALL(rlshm_table_writer(state->table, envs, &writer)))
        return NULL;
    PyObject *capsule = PyCapsule_New(writer, WRITER_CAPSULE, drop_writer);
    if (!capsule)
        rlshm_writer_close(writer);
    return capsule;
}

/* (table, writer, envs, has_time, rows, mask, is_torch, timeout) -> ids */
static FUNCTION(writer_write) {
    double timeout_s;
    table_state *state = begin(args, count, 8, &timeout_s);
    rlshm_writer *writer = state ? read_capsule(args[1], WRITER_CAPSULE) : NULL;
    axes lead = {writer && args[3] == Py_True ? 2 : 1, {0, ANY}};
    if (!writer || !read_integer(args[2], &lead.shape[0]))
        return NULL;
    return write_rows(state, writer, args[4], lead, args[5], framework_of(args[6]), timeout_s);
}

/* (table, writer or None, env, timeout) */
static FUNCTION(end_episode) {
    double timeout_s;
    int64_t env;
    table_state *state = begin(args, count, 4, &timeout_s);
    if (!state || !read_integer(args[2], &env))
        return NULL;
    rlshm_writer *writer = args[1] == Py_None ? NULL : read_capsule(args[1], WRITER_CAPSULE);
    if (!CALL(writer ? rlshm_writer_end_episode(writer, env, timeout_s)
                     : rlshm_table_end_episode(state->table, timeout_s)))
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *ids_name(void) {
    static PyObject *name;
    return name ? name : (name = PyUnicode_InternFromString("ids"));
}

static PyObject *batch_with_ids(plan *plan, framework framework, const axes *lead, fields *columns,
                                int64_t **data) {
    OWNED *batch = batch_new(plan, framework, lead, columns);
    OWNED *ids = batch ? ids_new(framework, lead, &plan->sampled_ids, data) : NULL;
    return ids && PyObject_SetAttr(batch, ids_name(), ids) == 0 ? Py_NewRef(batch) : NULL;
}

/* The ids of a batch that is used again. A plain dict has none. */
static bool reuse_ids(PyObject *batch, const axes *lead, fields *columns, int64_t **data) {
    OWNED *ids = PyDict_CheckExact(batch) ? NULL : PyObject_GetAttr(batch, ids_name());
    rlshm_array array;
    *data = NULL;
    if (!ids) {
        PyErr_Clear();
        return true;
    }
    bool fits = leaf_read(ids, USE_TARGET, &columns->leaves[columns->count++], &array) &&
                array.dtype == RLSHM_INT64 && array.device == RLSHM_HOST && array.ndim == lead->ndim;
    for (int64_t axis = lead->ndim - 1, stride = sizeof **data; fits && axis >= 0;
         stride *= lead->shape[axis--])
        fits = array.shape[axis] == lead->shape[axis] &&
               (!array.strides || array.shape[axis] <= 1 || array.strides[axis] == stride);
    *data = array.data;
    return fits || raise_error(RLSHM_E_SCHEMA, "out= is a batch of another size, or its ids were replaced");
}

/* (table, count, slice_len or None, out or None, is_torch, timeout) -> batch */
static FUNCTION(table_sample) {
    double timeout_s;
    int64_t *ids = NULL;
    FIELDS(columns);
    table_state *state = begin(args, count, 6, &timeout_s);
    axes lead = {state && args[2] != Py_None ? 2 : 1, {0, 1}};
    if (!state || !read_integer(args[1], &lead.shape[0]) ||
        (lead.ndim == 2 && !read_integer(args[2], &lead.shape[1])))
        return NULL;
    if (lead.shape[0] < 0 || lead.shape[1] < 1 || lead.shape[0] > INT32_MAX / lead.shape[1]) {
        raise_error(RLSHM_E_SCHEMA, "a sample has 0 to %d rows, and a slice at least one", INT32_MAX);
        return NULL;
    }
    if (!await_plan(state, &timeout_s))
        return NULL;
    PyObject *out = args[3];
    OWNED *batch = out == Py_None ? batch_with_ids(state->plan, framework_of(args[4]), &lead, &columns, &ids)
                                  : Py_NewRef(out);
    if (!batch || (out != Py_None && !(fields_read(state->plan, out, USE_TARGET, false, &columns) &&
                                       reuse_ids(out, &lead, &columns, &ids))))
        return NULL;
    bool drawn =
        CALL(lead.ndim == 1 ? rlshm_table_sample(state->table, lead.shape[0], columns.arrays, ids, timeout_s)
                            : rlshm_table_sample_slices(state->table, lead.shape[0], lead.shape[1],
                                                        columns.arrays, ids, timeout_s));
    return drawn && (out == Py_None || leaves_changed(columns.leaves, columns.count)) ? Py_NewRef(batch)
                                                                                      : NULL;
}

/* (table, ids as a dense int64 array of at most two axes, is_torch, timeout) -> batch */
static FUNCTION(table_read) {
    double timeout_s;
    bool defined = true;
    FIELDS(columns);
    table_state *state = begin(args, count, 4, &timeout_s);
    if (!state || (!state->plan && !CALL(rlshm_table_defined(state->table, &defined, timeout_s))))
        return NULL;
    if (!defined)
        raise_error(RLSHM_E_NOT_FOUND, "table \"%s\" has no rows yet", rlshm_table_name(state->table));
    if (!defined || !await_plan(state, &timeout_s))
        return NULL;
    PyArrayObject *wanted = (PyArrayObject *)args[1];
    axes lead = {PyArray_NDIM(wanted), {0}};
    int64_t *ids, rows = PyArray_SIZE(wanted);
    for (int axis = 0; axis < lead.ndim; axis++)
        lead.shape[axis] = PyArray_DIM(wanted, axis);
    OWNED *batch = batch_with_ids(state->plan, framework_of(args[2]), &lead, &columns, &ids);
    if (!batch)
        return NULL;
    memcpy(ids, PyArray_DATA(wanted), (size_t)rows * sizeof *ids);
    for (size_t i = 0; i < columns.count; i++) { /* the library sees one leading axis */
        int64_t *shape = columns.leaves[i].shape;
        memmove(shape + 1, shape + lead.ndim, (size_t)(columns.arrays[i].ndim - lead.ndim) * sizeof *shape);
        shape[0] = rows;
        columns.arrays[i].ndim += 1 - lead.ndim;
    }
    return CALL(rlshm_table_read(state->table, ids, rows, columns.arrays, timeout_s)) ? Py_NewRef(batch)
                                                                                      : NULL;
}

/* (table, timeout) -> a batch of no rows, as tensors */
static FUNCTION(table_blank) {
    double timeout_s;
    FIELDS(columns);
    table_state *state = begin(args, count, 2, &timeout_s);
    return state && await_plan(state, &timeout_s)
               ? batch_new(state->plan, AS_TORCH, &(axes){1, {0}}, &columns)
               : NULL;
}

/* (table, is_torch, timeout) -> ids */
static FUNCTION(table_ids) {
    double timeout_s;
    int64_t *stored, *data;
    axes lead = {1, {0}};
    table_state *state = begin(args, count, 3, &timeout_s);
    if (!state || !CALL(rlshm_table_ids(state->table, &stored, &lead.shape[0], timeout_s)))
        return NULL;
    PyObject *ids = ids_new(framework_of(args[1]), &lead, NULL, &data);
    if (ids)
        memcpy(data, stored, (size_t)lead.shape[0] * sizeof *data);
    free(stored);
    return ids;
}

/* (table, timeout) -> rows */
static FUNCTION(table_size) {
    double timeout_s;
    int64_t size;
    table_state *state = begin(args, count, 2, &timeout_s);
    return state && CALL(rlshm_table_size(state->table, &size, timeout_s)) ? PyLong_FromLongLong(size) : NULL;
}

/* (table, seed) */
static FUNCTION(table_seed) {
    table_state *state = expect_arguments(count, 2) ? read_capsule(args[0], TABLE_CAPSULE) : NULL;
    uint64_t seed = state ? PyLong_AsUnsignedLongLongMask(args[1]) : 0;
    if (!state || PyErr_Occurred())
        return NULL;
    rlshm_table_seed(state->table, seed);
    Py_RETURN_NONE;
}

PyMethodDef table_functions[] = {
    METHOD(table_open),   METHOD(table_describe),
    METHOD(table_append), METHOD(table_extend),
    METHOD(writer_open),  METHOD(writer_write),
    METHOD(end_episode),  METHOD(table_sample),
    METHOD(table_read),   METHOD(table_ids),
    METHOD(table_size),   METHOD(table_seed),
    METHOD(table_blank),  {0},
};
