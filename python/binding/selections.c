/* The module's functions for selections and mixes, each of which has a batch schema of its own. */
#include "python/binding/binding.h"

#define SELECTION_CAPSULE "selection"
#define MIX_CAPSULE "mix"

/* Selection options, with the lists that they point to. Start with a zeroed one. */
typedef struct {
    rlshm_selection_options options;
    path_list paths;
    rlshm_future_field future[RLSHM_MAX_FIELDS + 1];
} selection_request;

/* Reads (paths or None, a tuple of (name, path)). */
static bool read_request(PyObject *object, selection_request *out) {
    PyObject *paths, *future;
    if (!PyArg_ParseTuple(object, "OO!", &paths, &PyTuple_Type, &future))
        return false;
    if (PyTuple_Size(future) > RLSHM_MAX_FIELDS)
        return raise_error(RLSHM_E_SCHEMA, "future= names too many fields");
    for (Py_ssize_t i = 0; i < PyTuple_Size(future); i++)
        if (!PyArg_ParseTuple(PyTuple_GetItem(future, i), "yy", &out->future[i].name, &out->future[i].field))
            return false;
    out->options.future = out->future;
    return read_paths(paths, "fields=", out->paths, &out->options.fields);
}

typedef struct {
    rlshm_selection *selection;
    schema_cache *schema_cache;
} selection_state;

static void drop_selection(PyObject *capsule) {
    selection_state *state = PyCapsule_GetPointer(capsule, SELECTION_CAPSULE);
    schema_cache_free(state->schema_cache);
    rlshm_selection_close(state->selection);
    free(state);
}

/* Returns a capsule that owns `bytes` of zeros. */
static PyObject *state_capsule(size_t bytes, const char *name, PyCapsule_Destructor drop) {
    void *state = calloc(1, bytes);
    PyObject *capsule = state ? PyCapsule_New(state, name, drop) : PyErr_NoMemory();
    if (!capsule)
        free(state);
    return capsule;
}

bool read_selection(PyObject *object, const rlshm_selection **selection, schema_cache **schema_cache) {
    if (object == Py_None)
        return true;
    const selection_state *state = read_capsule(object, SELECTION_CAPSULE);
    if (state) {
        *selection = state->selection;
        *schema_cache = state->schema_cache;
    }
    return state != NULL;
}

/* Reads the capsule of a table or a mirror, and gives the table's name. */
static bool read_part(PyObject *object, rlshm_mix_part *part, const char **name) {
    const sample_source *mirror = mirror_source(object);
    const table_state *table = mirror ? NULL : read_capsule(object, TABLE_CAPSULE);
    if (!mirror && !table)
        return false;
    *part = mirror ? (rlshm_mix_part){.mirror = mirror->mirror} : (rlshm_mix_part){.table = table->table};
    *name = mirror ? mirror->schema_cache->table_name : rlshm_table_name(table->table);
    return true;
}

/* (table or mirror, request, timeout) -> selection */
static FUNCTION(select_fields) {
    double timeout_s;
    selection_request request = {0};
    rlshm_mix_part from;
    const char *name;
    if (!expect_arguments(count, 3) || !read_part(args[0], &from, &name) ||
        !read_request(args[1], &request) || !read_timeout(args[2], &timeout_s))
        return NULL;
    OWNED *capsule = state_capsule(sizeof(selection_state), SELECTION_CAPSULE, drop_selection);
    selection_state *state = capsule ? PyCapsule_GetPointer(capsule, SELECTION_CAPSULE) : NULL;
    if (!state ||
        !CALL(from.mirror ? rlshm_mirror_select(from.mirror, &request.options, &state->selection, timeout_s)
                          : rlshm_table_select(from.table, &request.options, &state->selection, timeout_s)))
        return NULL;
    state->schema_cache = schema_cache_new(rlshm_selection_schema(state->selection), name);
    return state->schema_cache ? Py_NewRef(capsule) : NULL;
}

typedef struct {
    sample_source source;
    PyObject *parts; /* keeps the mirrors open */
} mix_state;

static void drop_mix(PyObject *capsule) {
    mix_state *state = PyCapsule_GetPointer(capsule, MIX_CAPSULE);
    schema_cache_free(state->source.schema_cache);
    rlshm_mix_close(state->source.mix);
    Py_XDECREF(state->parts);
    free(state);
}

/* (a tuple of (table or mirror, share), request, is_torch, timeout) -> mix */
static FUNCTION(mix_open) {
    double timeout_s;
    selection_request request = {0};
    rlshm_mix_part parts[RLSHM_MAX_MIXED] = {0};
    const char *names[RLSHM_MAX_MIXED] = {0};
    if (!expect_arguments(count, 4) || !read_request(args[1], &request) || !read_timeout(args[3], &timeout_s))
        return NULL;
    OWNED *capsule = state_capsule(sizeof(mix_state), MIX_CAPSULE, drop_mix);
    if (!capsule)
        return NULL;
    mix_state *state = PyCapsule_GetPointer(capsule, MIX_CAPSULE);
    state->parts = Py_NewRef(args[0]);
    state->source.framework = framework_of(args[2]);
    Py_ssize_t listed = PyTuple_Size(args[0]);
    for (Py_ssize_t i = 0; i < listed && i < RLSHM_MAX_MIXED; i++) {
        PyObject *part;
        double share;
        if (!PyArg_ParseTuple(PyTuple_GetItem(args[0], i), "Od", &part, &share) ||
            !read_part(part, &parts[i], &names[i]))
            return NULL;
        parts[i].share = share;
        if (parts[i].mirror) {
            state->source.is_mirrored = true;
            state->source.device = mirror_source(part)->device;
        }
    }
    if (listed < 0 ||
        !CALL(rlshm_mix_open(parts, (size_t)listed, &request.options, &state->source.mix, timeout_s)))
        return NULL;
    state->source.schema_cache = schema_cache_new(rlshm_mix_schema(state->source.mix), names[0]);
    return state->source.schema_cache ? Py_NewRef(capsule) : NULL;
}

/* (mix, count, slice_len or None, out or None, options, device, timeout) -> batch */
static FUNCTION(mix_sample) {
    double timeout_s;
    int64_t device;
    const mix_state *state = begin_timed(args, count, 7, MIX_CAPSULE, &timeout_s);
    if (!state || !read_integer(args[5], &device))
        return NULL;
    sample_source source = state->source;
    if (!source.is_mirrored)
        source.device = (int)device;
    return sample_from(&source, args + 1, timeout_s);
}

/* (mix, sources, ids, priorities, timeout). The first two are dense int64 arrays of one length. */
static FUNCTION(mix_update_priorities) {
    double timeout_s;
    leaf leaf;
    rlshm_array priorities;
    const mix_state *state = begin_timed(args, count, 5, MIX_CAPSULE, &timeout_s);
    if (!state)
        return NULL;
    if (!leaf_read(args[3], USE_ROW, &leaf, &priorities)) {
        add_argument_context("priorities=");
        return NULL;
    }
    PyArrayObject *given = (PyArrayObject *)args[2];
    rlshm_array ids = {PyArray_DATA(given), RLSHM_INT64, PyArray_NDIM(given), PyArray_DIMS(given)};
    const int64_t *sources = PyArray_DATA((PyArrayObject *)args[1]);
    bool is_done =
        CALL(rlshm_mix_update_priorities(state->source.mix, sources, &ids, &priorities, timeout_s));
    Py_XDECREF(leaf.owner);
    return is_done ? Py_NewRef(Py_None) : NULL;
}

PyMethodDef selection_functions[] = {
    METHOD(select_fields), METHOD(mix_open), METHOD(mix_sample), METHOD(mix_update_priorities), {0}};
