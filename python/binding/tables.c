/* The module's functions that open, write and configure tables. samples.c has those that read rows. */
#include "python/binding/binding.h"

#include <time.h>

#define WRITER_CAPSULE "writer"
#define ANY (-1) /* as the extent of a leading axis: whatever the arrays have */

static void drop_table(PyObject *capsule) {
    table_state *state = PyCapsule_GetPointer(capsule, TABLE_CAPSULE);
    schema_cache_free(state->schema_cache);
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

table_state *table_begin(PyObject *const *args, Py_ssize_t count, Py_ssize_t wanted, double *timeout_s) {
    return begin_timed(args, count, wanted, TABLE_CAPSULE, timeout_s);
}

static double now_s(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

bool await_schema(table_state *state, double *timeout_s) {
    if (state->schema_cache)
        return true;
    const rlshm_tree *schema;
    double began_s = now_s();
    if (!CALL(rlshm_table_schema(state->table, &schema, *timeout_s)))
        return false;
    *timeout_s -= now_s() - began_s;
    if (!state->schema_cache) /* another thread may have been first */
        state->schema_cache = schema_cache_new(schema, rlshm_table_name(state->table));
    return state->schema_cache != NULL;
}

bool knows_fields(table_state *state, double timeout_s, bool *out) {
    const rlshm_tree *schema;
    *out = state->schema_cache != NULL;
    if (!*out && !CALL(rlshm_table_defined(state->table, out, timeout_s)))
        return false;
    /* An object keeps the fields that it has seen, also once the table is cleared. */
    rlshm_result result = *out ? RLSHM_OK : ATTEMPT(rlshm_table_schema(state->table, &schema, 0));
    *out = result == RLSHM_OK;
    return result == RLSHM_E_TIMEOUT || raise_result(result);
}

/* Removes the leading axes from every array, which turns a batch into one row. An extent of ANY is taken
 * from the first array. */
static bool strip_axes(flat_tree *flat, axes lead) {
    for (size_t i = 0; i < flat->tree.count; i++) {
        rlshm_array *array = &flat->nodes[i].array;
        if (lead.ndim > 0 && flat->nodes[i].kind == RLSHM_LIST) {
            raise_error(RLSHM_E_SCHEMA, "is a list, which could be several rows or the parts of one: stack "
                                        "it into arrays, or make it a tuple");
            return add_context("", &flat->tree, i);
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
                return add_context("", &flat->tree, i);
        }
    }
    return true;
}

/* Sets state->schema_cache, and first defines the table's fields from `rows` if it has none. Losing that race
 * to another writer is no error: these rows may still convert to that writer's fields. */
static bool define_or_await_schema(table_state *state, PyObject *rows, const axes *lead, double *timeout_s) {
    bool defined = true;
    if (!state->schema_cache && !knows_fields(state, *timeout_s, &defined))
        return false;
    if (!defined) {
        FLAT_TREE flat = {0};
        OWNED *examples = variable_examples(state->table, rows, lead->ndim, *timeout_s);
        if (!examples || !flat_tree_read(examples, USE_ROW, &flat) || !strip_axes(&flat, *lead))
            return false;
        rlshm_result result = ATTEMPT(rlshm_table_define(state->table, &flat.tree, *timeout_s));
        if (result == RLSHM_E_SCHEMA && !CALL(rlshm_table_defined(state->table, &defined, *timeout_s)))
            return false;
        if (!defined && !raise_result(result))
            return false;
    }
    return await_schema(state, timeout_s);
}

static PyObject *ids_new(framework framework, const axes *lead, spares *spares, int64_t **data) {
    rlshm_array array = {.dtype = RLSHM_INT64, .ndim = lead->ndim, .shape = lead->shape};
    PyObject *ids = array_new(framework, &array, spares);
    *data = array.data;
    return ids;
}

/* (min_size, samples_per_insert, tolerance) */
static bool read_limits(PyObject *object, rlshm_limits *limits) {
    unsigned long long min_size = 0;
    bool read = PyArg_ParseTuple(object, "Kdd", &min_size, &limits->samples_per_insert, &limits->tolerance);
    limits->min_size = min_size;
    return read;
}

/* Reads a tuple of (field, frames, next or None). `stacks` starts zeroed, and has room for
 * RLSHM_MAX_FIELDS entries and a terminator. */
static bool read_stacks(PyObject *object, rlshm_frame_stack *stacks) {
    for (Py_ssize_t i = 0; i < PyTuple_Size(object) && i < RLSHM_MAX_FIELDS; i++) {
        PyObject *next;
        if (!PyArg_ParseTuple(PyTuple_GetItem(object, i), "yiO", &stacks[i].field, &stacks[i].frames,
                              &next) ||
            !read_text(next, &stacks[i].next))
            return false;
    }
    return true;
}

/* (alpha or None, stacks, frame_axis, limits, absent) */
static bool read_replay_options(PyObject *object, rlshm_frame_stack *stacks, rlshm_table_options *options) {
    PyObject *alpha, *listed, *limits;
    if (!PyArg_ParseTuple(object, "OOiOI", &alpha, &listed, &options->frame_axis, &limits, &options->absent))
        return false;
    options->prioritized = alpha != Py_None;
    options->alpha = options->prioritized ? PyFloat_AsDouble(alpha) : 0;
    options->frame_stacks = stacks;
    return read_stacks(listed, stacks) && read_limits(limits, &options->limits);
}

bool read_paths(PyObject *object, const char *option, path_list buffer, const char *const **out) {
    *out = object == Py_None ? NULL : buffer;
    if (*out && PyTuple_Size(object) > RLSHM_MAX_FIELDS)
        return raise_error(RLSHM_E_SCHEMA, "%s names too many fields", option);
    for (Py_ssize_t i = 0; *out && i < PyTuple_Size(object); i++)
        if (!read_text(PyTuple_GetItem(object, i), &buffer[i]))
            return false;
    return true;
}

/* (episode_end, end rule, terminated, truncated, next_fields) */
static bool read_episode_options(PyObject *object, path_list ends, path_list nexts,
                                 rlshm_table_options *options) {
    PyObject *episode_end, *terminated, *truncated, *next_fields;
    int rule;
    if (!PyArg_ParseTuple(object, "OiOOO", &episode_end, &rule, &terminated, &truncated, &next_fields))
        return false;
    options->end_rule = (rlshm_end_rule)rule;
    return read_paths(episode_end, "episode_end=", ends, &options->episode_end) &&
           read_text(terminated, &options->terminated) && read_text(truncated, &options->truncated) &&
           read_paths(next_fields, "next_fields=", nexts, &options->next_fields);
}

/* (job, name, capacity, like, backing, numa, episode options, memory, replay options, (mutable, compress,
 * ragged), timeout) */
static FUNCTION(table_open) {
    rlshm_table_options options = {.struct_bytes = sizeof options};
    const char *name;
    path_list ends = {0}, nexts = {0}, listed[3] = {0};
    int64_t capacity;
    double timeout_s;
    FLAT_TREE like = {0};
    rlshm_frame_stack stacks[RLSHM_MAX_FIELDS + 1] = {0};
    rlshm_job *job = begin_timed(args, count, 11, JOB_CAPSULE, &timeout_s);
    if (!job || !read_replay_options(args[8], stacks, &options) || !read_text(args[1], &name) ||
        !read_integer(args[2], &capacity) || !read_text(args[4], &options.backing) ||
        !read_text(args[5], &options.numa) || !read_size(args[7], &options.memory_bytes) ||
        !read_episode_options(args[6], ends, nexts, &options) ||
        !read_paths(PyTuple_GetItem(args[9], 0), "mutable=", listed[0], &options.mutable_fields) ||
        !read_paths(PyTuple_GetItem(args[9], 1), "compress=", listed[1], &options.compressed_fields) ||
        !read_paths(PyTuple_GetItem(args[9], 2), "ragged=", listed[2], &options.ragged_fields) ||
        (args[3] != Py_None && !flat_tree_read(args[3], USE_ROW, &like)))
        return NULL;
    options.capacity = (uint64_t)capacity;
    options.like = args[3] == Py_None ? NULL : &like.tree;
    rlshm_table *table;
    return CALL(rlshm_table_open(job, name, &options, &table, timeout_s)) ? table_capsule(table) : NULL;
}

/* (table) -> (name, handle, capacity, alpha) */
static FUNCTION(table_describe) {
    table_state *state = expect_arguments(count, 1) ? read_capsule(args[0], TABLE_CAPSULE) : NULL;
    return state ? Py_BuildValue("syKd", rlshm_table_name(state->table), rlshm_table_handle(state->table),
                                 (unsigned long long)rlshm_table_capacity(state->table),
                                 rlshm_table_alpha(state->table))
                 : NULL;
}

/* An argument that is an array or a number. */
typedef struct {
    const rlshm_array *array; /* NULL for None */
    rlshm_array described;
    leaf leaf;
} numbers;

static void numbers_deinit(numbers *numbers) {
    Py_XDECREF(numbers->leaf.owner);
}

#define NUMBERS(name)                                                                                        \
    __attribute__((cleanup(numbers_deinit))) numbers name;                                                   \
    (name).array = NULL, (name).leaf.owner = NULL

static bool numbers_read(PyObject *object, const char *name, numbers *out) {
    out->array = object == Py_None ? NULL : &out->described;
    return !out->array || leaf_read(object, USE_ROW, &out->leaf, &out->described) ||
           add_argument_context(name);
}

/* The argument is a writer, or None for the table's own stream. */
static bool read_writer(PyObject *object, rlshm_writer **writer) {
    *writer = object == Py_None ? NULL : read_capsule(object, WRITER_CAPSULE);
    return *writer || object == Py_None;
}

/* (table, writer of plain rows or None, row, priority, timeout) -> id */
static FUNCTION(table_append) {
    double timeout_s;
    int64_t id;
    rlshm_writer *writer;
    FIELDS(row);
    NUMBERS(priority);
    table_state *state = table_begin(args, count, 5, &timeout_s);
    if (!state || !read_writer(args[1], &writer) ||
        !define_or_await_schema(state, args[2], &(axes){0}, &timeout_s) ||
        !fields_read(state->schema_cache, args[2], USE_ROW, 0, &row) ||
        !numbers_read(args[3], "priority=", &priority) ||
        !CALL(writer ? rlshm_writer_append(writer, row.arrays, NULL, priority.array, &id, timeout_s)
                     : rlshm_table_append(state->table, row.arrays, priority.array, &id, timeout_s)))
        return NULL;
    return PyLong_FromLongLong(id);
}

/* Sets `.ids` on the pending exception, so that its catcher learns which rows were stored. The exception
 * may be any that a signal handler raised. */
static void add_ids_to_error(PyObject *ids) {
    PyObject *type, *error, *trace;
    PyErr_Fetch(&type, &error, &trace);
    PyErr_NormalizeException(&type, &error, &trace);
    if (error && PyObject_SetAttrString(error, "ids", ids) < 0)
        PyErr_Clear();
    PyErr_Restore(type, error, trace);
}

/* Checks `mask` against the leading axes, before the rows can fix a table's fields. An extent of ANY becomes
 * the mask's. */
static bool check_mask(const rlshm_array *mask, axes *lead) {
    if (!mask)
        return true;
    if (mask->dtype != RLSHM_BOOL)
        return raise_error(RLSHM_E_SCHEMA, "mask= must be of type bool, not %s",
                           rlshm_dtype_name(mask->dtype));
    bool fits = mask->ndim == lead->ndim;
    for (int axis = 0; fits && axis < lead->ndim; axis++) {
        fits = lead->shape[axis] == ANY || lead->shape[axis] == mask->shape[axis];
        lead->shape[axis] = mask->shape[axis];
    }
    return fits || raise_error(RLSHM_E_SCHEMA, "mask= must have the leading axes of the rows: %s",
                               lead->ndim == 1 ? "[envs]" : "[envs, steps]");
}

/* The arguments of a write of several rows. */
typedef struct {
    rlshm_writer *writer; /* NULL for the table's own stream */
    PyObject *rows, *mask, *priority;
    axes lead; /* a time axis is the last, and its extent is ANY */
    framework framework;
    bool defers;
} rows_write;

/* Returns the rows' ids, or None for a deferred write. */
static PyObject *write_rows(table_state *state, rows_write write, double timeout_s) {
    FIELDS(rows);
    NUMBERS(mask);
    NUMBERS(priority);
    axes lead = write.lead;
    bool has_time = lead.ndim > 0 && lead.shape[lead.ndim - 1] == ANY;
    if (!numbers_read(write.mask, "mask=", &mask) || !check_mask(mask.array, &lead) ||
        !define_or_await_schema(state, write.rows, &lead, &timeout_s) ||
        !fields_read(state->schema_cache, write.rows, USE_ROW, lead.ndim, &rows) ||
        !numbers_read(write.priority, "priority=", &priority) ||
        (mask.array && mask.array->device && !follow_stream(mask.array->device)))
        return NULL;
    int64_t steps = 1, *data;
    if (has_time && lead.shape[lead.ndim - 1] == ANY)
        lead.shape[lead.ndim - 1] =
            rows.arrays[0].ndim >= lead.ndim ? rows.arrays[0].shape[lead.ndim - 1] : 1;
    if (has_time)
        steps = lead.shape[lead.ndim - 1];
    rlshm_write_options options = {.has_time = has_time,
                                   .steps = steps,
                                   .mask = mask.array,
                                   .priority = priority.array,
                                   .defers = write.defers};
    if (write.defers)
        return CALL(rlshm_writer_write(write.writer, rows.arrays, &options, NULL, timeout_s))
                   ? Py_NewRef(Py_None)
                   : NULL;
    OWNED *ids = ids_new(write.framework, &lead, &state->schema_cache->written_ids, &data);
    if (!ids)
        return NULL;
    bool written;
    if (!write.writer)
        written = CALL(rlshm_table_extend(state->table, rows.arrays, steps, priority.array, data, timeout_s));
    else if (mask.array)
        written = CALL(rlshm_writer_write(write.writer, rows.arrays, &options, data, timeout_s));
    else if (has_time)
        written = CALL(
            rlshm_writer_extend(write.writer, rows.arrays, steps, NULL, priority.array, data, timeout_s));
    else
        written = CALL(rlshm_writer_append(write.writer, rows.arrays, NULL, priority.array, data, timeout_s));
    /* A signal that came during the write would raise just after this function returned, and the ids would
     * be lost. So its handler runs here. */
    if (written && PyErr_CheckSignals() == 0)
        return Py_NewRef(ids);
    if (!PyErr_ExceptionMatches(error_class(RLSHM_E_SCHEMA)))
        add_ids_to_error(ids);
    return NULL;
}

/* (table, writer of plain rows or None, rows, priority, is_torch, timeout) -> ids */
static FUNCTION(table_extend) {
    double timeout_s;
    rlshm_writer *writer;
    table_state *state = table_begin(args, count, 6, &timeout_s);
    if (!state || !read_writer(args[1], &writer))
        return NULL;
    rows_write write = {.writer = writer,
                        .rows = args[2],
                        .mask = Py_None,
                        .priority = args[3],
                        .lead = {1, {ANY}},
                        .framework = framework_of(args[4])};
    return write_rows(state, write, timeout_s);
}

static void drop_writer(PyObject *capsule) {
    rlshm_writer_close(PyCapsule_GetPointer(capsule, WRITER_CAPSULE));
}

/* (table, envs or RLSHM_PLAIN_ROWS) */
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

/* (table, writer, envs or RLSHM_PLAIN_ROWS, has_time, rows, mask, priority, is_torch, wait, timeout) -> ids,
 * or None without `wait` */
static FUNCTION(writer_write) {
    double timeout_s;
    int64_t envs;
    table_state *state = table_begin(args, count, 10, &timeout_s);
    rlshm_writer *writer = state ? read_capsule(args[1], WRITER_CAPSULE) : NULL;
    if (!writer || !read_integer(args[2], &envs))
        return NULL;
    rows_write write = {.writer = writer,
                        .rows = args[4],
                        .mask = args[5],
                        .priority = args[6],
                        .framework = framework_of(args[7]),
                        .defers = args[8] == Py_False};
    if (envs != RLSHM_PLAIN_ROWS)
        write.lead.shape[write.lead.ndim++] = envs;
    if (args[3] == Py_True)
        write.lead.shape[write.lead.ndim++] = ANY;
    return write_rows(state, write, timeout_s);
}

/* (writer, timeout) */
static FUNCTION(writer_flush) {
    double timeout_s;
    rlshm_writer *writer = begin_timed(args, count, 2, WRITER_CAPSULE, &timeout_s);
    return writer && CALL(rlshm_writer_flush(writer, timeout_s)) ? Py_NewRef(Py_None) : NULL;
}

/* (table, writer or None, env, timeout) */
static FUNCTION(end_episode) {
    double timeout_s;
    int64_t env;
    table_state *state = table_begin(args, count, 4, &timeout_s);
    rlshm_writer *writer;
    if (!state || !read_writer(args[1], &writer) || !read_integer(args[2], &env))
        return NULL;
    if (!CALL(writer ? rlshm_writer_end_episode(writer, env, timeout_s)
                     : rlshm_table_end_episode(state->table, timeout_s)))
        return NULL;
    Py_RETURN_NONE;
}

/* (table, is_torch, timeout) -> ids */
static FUNCTION(table_ids) {
    double timeout_s;
    int64_t *data, room;
    table_state *state = table_begin(args, count, 3, &timeout_s);
    if (!state || !CALL(rlshm_table_ids_into(state->table, NULL, &room, timeout_s)))
        return NULL;
    int64_t found = room;
    OWNED *ids = ids_new(framework_of(args[1]), &(axes){1, {room}}, NULL, &data);
    if (!ids || (room > 0 && !CALL(rlshm_table_ids_into(state->table, data, &found, timeout_s))))
        return NULL;
    return found == room ? Py_NewRef(ids) : PySequence_GetSlice(ids, 0, found);
}

/* (table, whether the newest or the oldest, most, timeout) -> ids, as a NumPy array */
static FUNCTION(table_end_ids) {
    double timeout_s;
    int64_t *stored, found, most;
    table_state *state = table_begin(args, count, 4, &timeout_s);
    if (!state || !read_integer(args[2], &most) ||
        !CALL(rlshm_table_end_ids(state->table, args[1] == Py_True, most, &stored, &found, timeout_s)))
        return NULL;
    int64_t *data;
    PyObject *ids = ids_new(AS_NUMPY, &(axes){1, {found}}, NULL, &data);
    if (ids)
        memcpy(data, stored, (size_t)found * sizeof *data);
    free(stored);
    return ids;
}

/* (table, timeout) -> rows */
static FUNCTION(table_size) {
    double timeout_s;
    int64_t size;
    table_state *state = table_begin(args, count, 2, &timeout_s);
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

/* (table, ids, priorities, timeout) */
static FUNCTION(table_update_priorities) {
    double timeout_s;
    NUMBERS(ids);
    NUMBERS(priorities);
    table_state *state = table_begin(args, count, 4, &timeout_s);
    if (!state || !numbers_read(args[1], "ids=", &ids) || !numbers_read(args[2], "priorities=", &priorities))
        return NULL;
    if (!ids.array || !priorities.array)
        raise_error(RLSHM_E_SCHEMA, "ids and priorities are arrays or numbers, not None");
    else if (CALL(rlshm_table_update_priorities(state->table, ids.array, priorities.array, timeout_s)))
        Py_RETURN_NONE;
    return NULL;
}

/* (table, ids, values, timeout) -> the number of rows that were changed */
static FUNCTION(table_update) {
    double timeout_s;
    int64_t updated;
    NUMBERS(ids);
    FLAT_TREE values = {0};
    table_state *state = table_begin(args, count, 4, &timeout_s);
    if (!state || !numbers_read(args[1], "ids=", &ids) || !flat_tree_read(args[2], USE_ROW, &values))
        return NULL;
    if (!ids.array)
        raise_error(RLSHM_E_SCHEMA, "ids are an array or a number, not None");
    else if (CALL(rlshm_table_update(state->table, ids.array, &values.tree, &updated, timeout_s)))
        return PyLong_FromLongLong(updated);
    return NULL;
}

/* (table, capacity, timeout) */
static FUNCTION(table_resize) {
    double timeout_s;
    int64_t capacity;
    table_state *state = table_begin(args, count, 3, &timeout_s);
    return state && read_integer(args[1], &capacity) &&
                   CALL(rlshm_table_resize(state->table, (uint64_t)capacity, timeout_s))
               ? Py_NewRef(Py_None)
               : NULL;
}

/* (table, ids as a dense int64 array, is_torch, timeout) -> priorities */
static FUNCTION(table_priorities) {
    double timeout_s;
    table_state *state = table_begin(args, count, 4, &timeout_s);
    if (!state)
        return NULL;
    PyArrayObject *ids = (PyArrayObject *)args[1];
    rlshm_array array = {.dtype = RLSHM_FLOAT64, .ndim = PyArray_NDIM(ids), .shape = PyArray_DIMS(ids)};
    OWNED *found = array_new(framework_of(args[2]), &array, NULL);
    return found && CALL(rlshm_table_priorities(state->table, PyArray_DATA(ids), PyArray_SIZE(ids),
                                                array.data, timeout_s))
               ? Py_NewRef(found)
               : NULL;
}

/* (table, limits, which, timeout) */
static FUNCTION(table_change_limits) {
    double timeout_s;
    rlshm_limits limits;
    int64_t which;
    table_state *state = table_begin(args, count, 4, &timeout_s);
    if (!state || !read_limits(args[1], &limits) || !read_integer(args[2], &which) ||
        !CALL(rlshm_table_change_limits(state->table, &limits, (unsigned)which, timeout_s)))
        return NULL;
    Py_RETURN_NONE;
}

/* (table, timeout) -> limits */
static FUNCTION(table_limits) {
    double timeout_s;
    rlshm_limits limits;
    table_state *state = table_begin(args, count, 2, &timeout_s);
    if (!state || !CALL(rlshm_table_limits(state->table, &limits, timeout_s)))
        return NULL;
    return Py_BuildValue("Kdd", (unsigned long long)limits.min_size, limits.samples_per_insert,
                         limits.tolerance);
}

/* (table, timeout) -> how many ids the table has given out */
static FUNCTION(table_written) {
    double timeout_s;
    int64_t written;
    table_state *state = table_begin(args, count, 2, &timeout_s);
    return state && CALL(rlshm_table_written(state->table, &written, timeout_s))
               ? PyLong_FromLongLong(written)
               : NULL;
}

/* (table, timeout) */
static FUNCTION(table_clear) {
    double timeout_s;
    table_state *state = table_begin(args, count, 2, &timeout_s);
    return state && CALL(rlshm_table_clear(state->table, timeout_s)) ? Py_NewRef(Py_None) : NULL;
}

PyMethodDef table_functions[] = {
    METHOD(table_open),       METHOD(table_describe),      METHOD(table_append),
    METHOD(table_extend),     METHOD(writer_open),         METHOD(writer_write),
    METHOD(writer_flush),     METHOD(end_episode),         METHOD(table_ids),
    METHOD(table_size),       METHOD(table_seed),          METHOD(table_update_priorities),
    METHOD(table_priorities), METHOD(table_update),        METHOD(table_resize),
    METHOD(table_limits),     METHOD(table_change_limits), METHOD(table_written),
    METHOD(table_clear),      METHOD(table_end_ids),       {0},
};
