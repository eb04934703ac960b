/* The module's functions that copy rows out of a table: samples, epochs and reads. */
#include "python/binding/binding.h"

#define EPOCH_CAPSULE "epoch"

static const struct {
    const char *name;
    rlshm_dtype dtype;
} labels[LABELS] = {{"ids", RLSHM_INT64},
                    {"weights", RLSHM_FLOAT32},
                    {"discounts", RLSHM_FLOAT32},
                    {"mask", RLSHM_BOOL},
                    {"sources", RLSHM_INT64}};

static PyObject *label_name(int label) {
    static PyObject *names[LABELS];
    if (!names[label])
        names[label] = PyUnicode_InternFromString(labels[label].name);
    return names[label];
}

/* Returns a label's type and shape. Weights and sources have one entry for each slice, the others for each
 * row. */
static rlshm_array label_like(int label, const axes *lead) {
    bool is_by_slice = label == LABEL_WEIGHTS || label == LABEL_SOURCES;
    return (rlshm_array){
        .dtype = labels[label].dtype, .ndim = is_by_slice ? 1 : lead->ndim, .shape = lead->shape};
}

/* The ids of a table's own sample stay on the host. */
static int device_of_ids(const sample_source *source) {
    return source->is_mirrored ? source->device : RLSHM_HOST;
}

static bool label_add(PyObject *batch, int label, const sample_source *source, const axes *lead,
                      rlshm_array *out) {
    *out = label_like(label, lead);
    if (label != LABEL_SOURCES)
        out->device = label == LABEL_IDS ? device_of_ids(source) : source->device;
    OWNED *made = array_new(source->framework, out, &source->schema_cache->labels[label]);
    return made && PyObject_SetAttr(batch, label_name(label), made) == 0;
}

/* A namedtuple may have a field with a label's name, so a tuple's labels are looked up only in its
 * __dict__. */
static PyObject *label_find(PyObject *batch, int label) {
    if (!PyTuple_Check(batch))
        return PyDict_CheckExact(batch) ? NULL : PyObject_GetAttr(batch, label_name(label));
    OWNED *attributes = PyObject_GetAttrString(batch, "__dict__");
    return attributes ? PyObject_GetItem(attributes, label_name(label)) : NULL;
}

/* Describes a label of the batch that was passed as out=. A table accepts a batch with no ids, such as a
 * plain dict, which then gets none. */
static bool label_reuse(PyObject *batch, int label, const sample_source *source, const axes *lead,
                        fields *columns, rlshm_array *out) {
    OWNED *found = label_find(batch, label);
    if (!found && (label != LABEL_IDS || source->is_mirrored))
        return raise_error(RLSHM_E_SCHEMA,
                           "out= has no .%s: pass an earlier result of the same kind of sample",
                           labels[label].name);
    if (!found) {
        PyErr_Clear();
        return true;
    }
    rlshm_array like = label_like(label, lead);
    bool fits = leaf_read(found, USE_TARGET, &columns->leaves[columns->count++], out);
    if (fits && label == LABEL_IDS && out->device != device_of_ids(source))
        return raise_error(
            RLSHM_E_SCHEMA,
            source->is_mirrored
                ? "out= has its ids on another device than this mirror: pass an earlier batch of the mirror"
                : "out= has its ids on a GPU, as a mirror's batch does: pass an earlier batch of the table");
    fits = fits && (label != LABEL_SOURCES || !out->device) && out->dtype == like.dtype &&
           out->ndim == like.ndim;
    for (int64_t axis = like.ndim - 1, stride = (int64_t)rlshm_dtype_size(like.dtype); fits && axis >= 0;
         stride *= like.shape[axis--])
        fits = out->shape[axis] == like.shape[axis] &&
               (!out->strides || out->shape[axis] <= 1 || out->strides[axis] == stride);
    return fits || raise_error(RLSHM_E_SCHEMA, "out= is a batch of another size, or its %s were replaced",
                               labels[label].name);
}

/* Reads None or (beta or None, n_step, gamma, reward or None, pad, by_episode, epoch or None), after which
 * may come a selection or None, cross_episodes, and the name of a cursor. Marks in `wanted` the labels that
 * such a sample has. A selection replaces `*schema_cache`. */
static bool read_sample_options(PyObject *object, rlshm_sample_options *options, bool *wanted,
                                schema_cache **schema_cache) {
    PyObject *beta, *reward, *epoch, *selection = Py_None, *fresh = Py_None;
    long long n_step;
    int pad, by_episode, cross_episodes = false;
    if (object == Py_None)
        return true;
    if (!PyArg_ParseTuple(object, "OLdOppO|OpO", &beta, &n_step, &options->gamma, &reward, &pad, &by_episode,
                          &epoch, &selection, &cross_episodes, &fresh) ||
        !read_text(fresh, &options->fresh) || !read_selection(selection, &options->selection, schema_cache) ||
        !read_text(reward, &options->reward))
        return false;
    options->beta = beta != Py_None ? PyFloat_AsDouble(beta) : 0;
    options->n_step = n_step;
    options->pad = pad;
    options->cross_episodes = cross_episodes;
    options->by_episode = by_episode;
    options->epoch = epoch == Py_None ? NULL : read_capsule(epoch, EPOCH_CAPSULE);
    wanted[LABEL_WEIGHTS] = beta != Py_None;
    wanted[LABEL_DISCOUNTS] = n_step != 0;
    wanted[LABEL_MASK] = pad;
    return !PyErr_Occurred();
}

static bool read_extents(PyObject *slices, PyObject *slice_len, axes *lead, rlshm_sample_options *options) {
    *lead = (axes){slice_len != Py_None ? 2 : 1, {0, 1}};
    if (!read_integer(slices, &lead->shape[0]) ||
        (lead->ndim == 2 && !read_integer(slice_len, &lead->shape[1])))
        return false;
    options->count = lead->shape[0];
    options->slice_len = lead->ndim == 2 ? lead->shape[1] : 0;
    return (lead->shape[0] >= 0 && lead->shape[1] >= 1 &&
            (__int128)lead->shape[0] * lead->shape[1] <= INT32_MAX) ||
           raise_error(RLSHM_E_SCHEMA, "a sample has 0 to %d rows, and a slice at least one", INT32_MAX);
}

static bool describe_batch(const rlshm_array *found, const fields *columns, rlshm_batch *out) {
    *out = (rlshm_batch){.fields = columns->arrays,
                         .ids = found[LABEL_IDS].data,
                         .weights = found[LABEL_WEIGHTS].data,
                         .discounts = found[LABEL_DISCOUNTS].data,
                         .mask = found[LABEL_MASK].data};
    for (int label = 0; label < LABELS; label++)
        out->device |= found[label].device;
    for (int label = LABEL_WEIGHTS; label <= LABEL_MASK; label++)
        if (found[label].data && found[label].device != out->device)
            return raise_error(RLSHM_E_SCHEMA,
                               "the weights, discounts and mask of out= are on different devices");
    return true;
}

static rlshm_result draw(const sample_source *source, const rlshm_sample_options *options, rlshm_batch *batch,
                         int64_t *sources, double timeout_s) {
    if (source->cursor)
        return rlshm_cursor_take(source->table, source->cursor,
                                 &RLSHM_OPTIONS(rlshm_cursor_options, .count = options->count,
                                                .at_least = source->at_least, .slice_len = options->slice_len,
                                                .selection = options->selection),
                                 batch, timeout_s);
    if (source->mix)
        return rlshm_mix_draw(source->mix, options, batch, sources, timeout_s);
    return source->mirror ? rlshm_mirror_draw(source->mirror, options, batch, timeout_s)
                          : rlshm_table_draw(source->table, options, batch, timeout_s);
}

/* Takes a batch for which the library has been called, and returns it as the caller gets it, or NULL. */
static PyObject *batch_finish(bool is_filled, PyObject *batch, const sample_source *source,
                              const fields *columns, const axes *lead, int64_t rows_filled) {
    if (!source->schema_cache->has_variable_fields)
        return is_filled ? Py_NewRef(batch) : NULL;
    PyObject *finished = is_filled ? variable_finish(batch, source, columns, lead, rows_filled) : NULL;
    rlshm_values_release();
    return finished;
}

PyObject *sample_from(sample_source *source, PyObject *const *args, double timeout_s) {
    axes lead;
    rlshm_sample_options options = {.struct_bytes = sizeof options};
    bool wanted[LABELS] = {[LABEL_IDS] = true, [LABEL_SOURCES] = source->mix != NULL};
    rlshm_array found[LABELS] = {0};
    FIELDS(columns);
    if (!read_extents(args[0], args[1], &lead, &options) ||
        !read_sample_options(args[3], &options, wanted, &source->schema_cache))
        return NULL;
    bool is_new = args[2] == Py_None;
    if (is_new && source->device && source->framework == AS_NUMPY) {
        raise_error(RLSHM_E_SCHEMA,
                    "a new batch on a GPU is tensors: attach with framework=\"torch\", or pass "
                    "arrays on the GPU as out=");
        return NULL;
    }
    OWNED *batch = is_new
                       ? batch_new(source->schema_cache, source->framework, source->device, &lead, &columns)
                       : Py_NewRef(args[2]);
    if (!batch || (!is_new && !fields_read(source->schema_cache, batch, USE_TARGET, lead.ndim, &columns)))
        return NULL;
    for (int label = 0; label < LABELS; label++)
        if (wanted[label] && !(is_new ? label_add(batch, label, source, &lead, &found[label])
                                      : label_reuse(batch, label, source, &lead, &columns, &found[label])))
            return NULL;
    rlshm_batch into;
    if (!describe_batch(found, &columns, &into) || (source->is_mirrored && !follow_stream(source->device)))
        return NULL;
    bool is_drawn = CALL(draw(source, &options, &into, found[LABEL_SOURCES].data, timeout_s)) &&
                    (is_new || leaves_changed(columns.leaves, columns.count));
    PyObject *result = batch_finish(is_drawn, batch, source, &columns, &lead, into.count * lead.shape[1]);
    if (result && source->cursor)
        return Py_BuildValue("NL", result, (long long)into.count);
    return result && options.epoch ? Py_BuildValue("NLL", result, (long long)into.count,
                                                   (long long)rlshm_epoch_left(options.epoch))
                                   : result;
}

/* (table, count, slice_len or None, out or None, options, is_torch, device, timeout) -> as sample_from() */
static FUNCTION(table_sample) {
    double timeout_s;
    int64_t device;
    table_state *state = table_begin(args, count, 8, &timeout_s);
    if (!state || !read_integer(args[6], &device) || !await_schema(state, &timeout_s))
        return NULL;
    sample_source source = {.table = state->table,
                            .schema_cache = state->schema_cache,
                            .framework = framework_of(args[5]),
                            .device = (int)device};
    return sample_from(&source, args + 1, timeout_s);
}

static void drop_epoch(PyObject *capsule) {
    rlshm_epoch_close(PyCapsule_GetPointer(capsule, EPOCH_CAPSULE));
}

/* (table, timeout) -> an epoch, or None if the table has no fields */
static FUNCTION(table_epoch) {
    double timeout_s;
    rlshm_epoch *epoch;
    bool defined = false;
    table_state *state = table_begin(args, count, 2, &timeout_s);
    if (!state || !CALL(rlshm_table_epoch(state->table, &epoch, timeout_s)))
        return NULL;
    OWNED *capsule = PyCapsule_New(epoch, EPOCH_CAPSULE, drop_epoch);
    if (!capsule)
        rlshm_epoch_close(epoch);
    if (!capsule || !CALL(rlshm_table_defined(state->table, &defined, timeout_s)))
        return NULL;
    return Py_NewRef(defined ? capsule : Py_None);
}

/* (table, ids as a dense int64 array of at most two axes, selection or None, skips_missing, is_torch,
 * timeout) -> batch, or with skips_missing (batch, rows found) */
static FUNCTION(table_read) {
    double timeout_s;
    bool defined = true;
    FIELDS(columns);
    table_state *state = table_begin(args, count, 6, &timeout_s);
    if (!state || !knows_fields(state, timeout_s, &defined))
        return NULL;
    if (!defined)
        raise_error(RLSHM_E_NOT_FOUND, "table \"%s\" has no rows yet", rlshm_table_name(state->table));
    if (!defined || !await_schema(state, &timeout_s))
        return NULL;
    PyArrayObject *wanted = (PyArrayObject *)args[1];
    axes lead = {PyArray_NDIM(wanted), {0}};
    int64_t rows = PyArray_SIZE(wanted);
    for (int axis = 0; axis < lead.ndim; axis++)
        lead.shape[axis] = PyArray_DIM(wanted, axis);
    rlshm_array label;
    sample_source source = {.schema_cache = state->schema_cache, .framework = framework_of(args[4])};
    rlshm_row_options options = {.skips_missing = args[3] == Py_True};
    if (!read_selection(args[2], &options.selection, &source.schema_cache))
        return NULL;
    OWNED *batch = batch_new(source.schema_cache, source.framework, RLSHM_HOST, &lead, &columns);
    if (!batch || !label_add(batch, LABEL_IDS, &source, &lead, &label))
        return NULL;
    for (size_t i = 0; i < columns.count; i++) { /* the library sees one leading axis */
        int64_t *shape = columns.leaves[i].shape;
        memmove(shape + 1, shape + lead.ndim, (size_t)(columns.arrays[i].ndim - lead.ndim) * sizeof *shape);
        shape[0] = rows;
        columns.arrays[i].ndim += 1 - lead.ndim;
    }
    rlshm_batch into = {.fields = columns.arrays, .ids = label.data};
    bool is_read =
        CALL(rlshm_table_read_with(state->table, PyArray_DATA(wanted), rows, &options, &into, timeout_s));
    PyObject *result = batch_finish(is_read, batch, &source, &columns, &lead, into.count);
    return result && options.skips_missing ? Py_BuildValue("NL", result, (long long)into.count) : result;
}

PyMethodDef sample_functions[] = {METHOD(table_sample), METHOD(table_epoch), METHOD(table_read), {0}};
