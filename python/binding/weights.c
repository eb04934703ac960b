/* The module's functions for opening and reading weights, and for keeping their versions. */
#include "python/binding/binding.h"

#define WEIGHTS_CAPSULE "weights"

DEFINE_CAPSULE(weights)

rlshm_weights *weights_begin_call(PyObject *const *args, Py_ssize_t count, Py_ssize_t wanted,
                                  double *timeout_s) {
    rlshm_weights *weights = begin_timed(args, count, wanted, WEIGHTS_CAPSULE, timeout_s);
    return weights && follow_leftovers() ? weights : NULL;
}

/* (job, name, device, legacy_ipc, timeout) */
static FUNCTION(weights_open) {
    const char *name;
    double timeout_s;
    int64_t device;
    rlshm_weights *weights;
    rlshm_job *job = begin_timed(args, count, 5, JOB_CAPSULE, &timeout_s);
    if (!job || !read_text(args[1], &name) || !read_integer(args[2], &device))
        return NULL;
    rlshm_weights_options options = {.device = (int)device, .legacy_ipc = args[3] == Py_True};
    return CALL(rlshm_weights_open(job, name, &options, &weights, timeout_s)) ? weights_capsule(weights)
                                                                              : NULL;
}

/* (weights) -> (name, handle) */
static FUNCTION(weights_describe) {
    rlshm_weights *weights = expect_arguments(count, 1) ? read_capsule(args[0], WEIGHTS_CAPSULE) : NULL;
    return weights ? Py_BuildValue("sy", rlshm_weights_name(weights), rlshm_weights_handle(weights)) : NULL;
}

/* Reads (version or 0, kept name or None, whether the load is partial). */
static bool read_choice(PyObject *choice, rlshm_pull_options *options) {
    int64_t version;
    if (!read_integer(PyTuple_GetItem(choice, 0), &version) ||
        !read_text(PyTuple_GetItem(choice, 1), &options->kept))
        return false;
    options->version = (uint64_t)version;
    options->is_partial = PyTuple_GetItem(choice, 2) == Py_True;
    return true;
}

/* For a partial load, gives bytes that the library fills in for each node. Otherwise gives None. */
static PyObject *new_loaded(const rlshm_tree *tree, rlshm_pull_options *options) {
    if (!options->is_partial)
        Py_RETURN_NONE;
    PyObject *loaded = PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)tree->count);
    options->loaded = loaded ? (uint8_t *)PyByteArray_AsString(loaded) : NULL;
    return loaded;
}

/* Keeps only the bytes of the root's entries. Returns `loaded`, borrowed. */
static PyObject *loaded_entries(const rlshm_tree *tree, PyObject *loaded) {
    char *bytes = loaded == Py_None ? NULL : PyByteArray_AsString(loaded);
    Py_ssize_t entries = 0;
    for (size_t node = 1, open = 0; bytes && node < tree->count; node++) {
        if (open == 0)
            bytes[entries++] = bytes[node];
        open += tree->nodes[node].children - (size_t)(open > 0);
    }
    return bytes && PyByteArray_Resize(loaded, entries) < 0 ? NULL : loaded;
}

/* (weights, tree, choice, check, rank group or None, timeout) -> (version, the plain values in a tree of the
 * same shape or None if there are none, a byte for each entry that is 1 if it was loaded or None for all) */
static FUNCTION(weights_pull) {
    double timeout_s;
    uint64_t version;
    rlshm_view *values = NULL;
    rlshm_pull_options options = {0};
    FLAT_TREE flat = {.takes_shards = true, .takes_ranges = true, .replaces_values = true};
    rlshm_weights *weights = weights_begin_call(args, count, 6, &timeout_s);
    if (!weights || !read_choice(args[2], &options) || !read_group(args[4], &options.group) ||
        !flat_tree_read(args[1], USE_TARGET, &flat) || !flat_tree_changed(&flat))
        return NULL;
    options.shards = flat.shards;
    options.check = args[3] == Py_True;
    OWNED *loaded = new_loaded(&flat.tree, &options);
    if (!loaded || !CALL(rlshm_weights_pull_with(weights, &flat.tree, &options, &version,
                                                 flat.has_values ? &values : NULL, timeout_s)))
        return NULL;
    return Py_BuildValue("KNO", (unsigned long long)version,
                         values ? view_values(values, &flat) : Py_NewRef(Py_None),
                         loaded_entries(&flat.tree, loaded));
}

/* (weights, framework, device, choice, timeout) -> (version, tree) */
static FUNCTION(weights_view) {
    double timeout_s;
    int64_t device;
    rlshm_view *view;
    rlshm_pull_options options = {0};
    rlshm_weights *weights = weights_begin_call(args, count, 5, &timeout_s);
    bool viewed = weights && read_integer(args[2], &device) && read_choice(args[3], &options) &&
                  (device <= 0 || follow_stream((int)device)) &&
                  CALL(rlshm_weights_view_with(weights, (int)device, &options, &view, timeout_s));
    return viewed ? view_result(view, framework_of(args[1]), READ_ONLY_ARRAYS) : NULL;
}

/* (weights, choice, timeout) -> as view_layout() */
static FUNCTION(weights_layout) {
    double timeout_s;
    rlshm_view *view;
    rlshm_pull_options options = {0};
    rlshm_weights *weights = weights_begin_call(args, count, 3, &timeout_s);
    bool viewed = weights && read_choice(args[1], &options) &&
                  CALL(rlshm_weights_view_with(weights, RLSHM_LAYOUT_ONLY, &options, &view, timeout_s));
    return viewed ? view_layout(view) : NULL;
}

/* (weights, timeout) -> as view_whole(), on the host */
static FUNCTION(weights_view_whole) {
    double timeout_s;
    rlshm_view *view;
    rlshm_weights *weights = weights_begin_call(args, count, 2, &timeout_s);
    return weights && CALL(rlshm_weights_view(weights, RLSHM_HOST, &view, timeout_s)) ? view_whole(view)
                                                                                      : NULL;
}

/* (weights, state dict, a byte for each entry: 1 to copy into it, choice, timeout) -> (what view_bound()
 * gives, the loaded entries as for weights_pull()) */
static FUNCTION(weights_bind) {
    double timeout_s;
    rlshm_view *view;
    FLAT_TREE flat = {.replaces_values = true, .may_be_expanded = true};
    rlshm_weights *weights = weights_begin_call(args, count, 5, &timeout_s);
    rlshm_pull_options options = {0};
    if (!weights || !read_choice(args[3], &options) || !flat_tree_read(args[1], USE_TARGET, &flat) ||
        !flat_tree_changed(&flat))
        return NULL;
    OWNED *loaded = new_loaded(&flat.tree, &options);
    FREED uint8_t *copied = loaded ? spread_over_nodes(&flat.tree, args[2]) : NULL;
    if (!copied)
        return NULL;
    for (size_t node = 1; node < flat.tree.count; node++)
        if (!copied[node])
            flat.nodes[node].form = RLSHM_FORM_CONVERTIBLE;
    bool bound = CALL(rlshm_weights_bind_with(weights, &flat.tree, copied, &options, &view, timeout_s));
    return bound ? Py_BuildValue("NO", view_bound(view, &flat, args[1], copied),
                                 loaded_entries(&flat.tree, loaded))
                 : NULL;
}

/* (weights, the caller's version, rank group or None, timeout) -> 0 if there is a version to pull, else the
 * newest version */
static FUNCTION(weights_up_to_date) {
    double timeout_s;
    int64_t had;
    uint64_t newest;
    bool is_new;
    rlshm_group *group;
    rlshm_weights *weights = weights_begin_call(args, count, 4, &timeout_s);
    if (!weights || !read_integer(args[1], &had) || !read_group(args[2], &group))
        return NULL;
    uint64_t own = had < 0 ? 0 : (uint64_t)had;
    if (!CALL(group ? rlshm_weights_check_together(weights, group, own, &newest, &is_new, timeout_s)
                    : rlshm_weights_check(weights, own, &newest, &is_new, timeout_s)))
        return NULL;
    return PyLong_FromUnsignedLongLong(is_new ? 0 : newest);
}

/* (weights, version) */
static FUNCTION(weights_adopt) {
    int64_t version;
    rlshm_weights *weights = expect_arguments(count, 2) ? read_capsule(args[0], WEIGHTS_CAPSULE) : NULL;
    if (!weights || !read_integer(args[1], &version))
        return NULL;
    rlshm_weights_adopt(weights, (uint64_t)version);
    Py_RETURN_NONE;
}

/* (weights, version, timeout) -> the newest version */
static FUNCTION(weights_wait) {
    double timeout_s;
    int64_t version;
    uint64_t newest;
    rlshm_weights *weights = weights_begin_call(args, count, 3, &timeout_s);
    if (!weights || !read_integer(args[1], &version) ||
        !CALL(rlshm_weights_wait(weights, version < 0 ? 0 : (uint64_t)version, &newest, timeout_s)))
        return NULL;
    return PyLong_FromUnsignedLongLong(newest);
}

/* (weights, version, readers, timeout) */
static FUNCTION(weights_wait_adopted) {
    double timeout_s;
    int64_t version, readers;
    rlshm_weights *weights = weights_begin_call(args, count, 4, &timeout_s);
    if (!weights || !read_integer(args[1], &version) || !read_integer(args[2], &readers) ||
        !CALL(rlshm_weights_wait_adopted(weights, version < 0 ? 0 : (uint64_t)version,
                                         readers == (int)readers ? (int)readers : INT32_MAX, timeout_s)))
        return NULL;
    Py_RETURN_NONE;
}

/* (weights, name, version or 0, whether to replace, timeout) -> version */
static FUNCTION(weights_keep) {
    double timeout_s;
    const char *name;
    int64_t version;
    rlshm_weights *weights = weights_begin_call(args, count, 5, &timeout_s);
    return weights && read_text(args[1], &name) && read_integer(args[2], &version) &&
                   CALL(
                       rlshm_weights_keep(weights, name, (uint64_t *)&version, args[3] == Py_True, timeout_s))
               ? PyLong_FromLongLong(version)
               : NULL;
}

/* (weights, name, timeout) */
static FUNCTION(weights_release) {
    double timeout_s;
    const char *name;
    rlshm_weights *weights = weights_begin_call(args, count, 3, &timeout_s);
    return weights && read_text(args[1], &name) && CALL(rlshm_weights_release(weights, name, timeout_s))
               ? Py_NewRef(Py_None)
               : NULL;
}

/* (weights, timeout) -> a dict from each name to its version */
static FUNCTION(weights_kept) {
    double timeout_s;
    rlshm_kept kept[RLSHM_MAX_KEPT];
    size_t names;
    rlshm_weights *weights = weights_begin_call(args, count, 2, &timeout_s);
    OWNED *dict = weights && CALL(rlshm_weights_kept(weights, kept, &names, timeout_s)) ? PyDict_New() : NULL;
    for (size_t i = 0; dict && i < names; i++) {
        OWNED *version = PyLong_FromUnsignedLongLong(kept[i].version);
        if (!version || PyDict_SetItemString(dict, kept[i].name, version) < 0)
            return NULL;
    }
    return Py_XNewRef(dict);
}

/* (weights, choice, timeout) -> the new version */
static FUNCTION(weights_rollback) {
    double timeout_s;
    rlshm_pull_options chosen;
    rlshm_weights *weights = weights_begin_call(args, count, 3, &timeout_s);
    return weights && read_choice(args[1], &chosen) &&
                   CALL(rlshm_weights_rollback(weights, chosen.kept, &chosen.version, timeout_s))
               ? PyLong_FromUnsignedLongLong(chosen.version)
               : NULL;
}

PyMethodDef weights_functions[] = {
    METHOD(weights_open),       METHOD(weights_describe),
    METHOD(weights_keep),       METHOD(weights_release),
    METHOD(weights_kept),       METHOD(weights_rollback),
    METHOD(weights_pull),       METHOD(weights_view),
    METHOD(weights_view_whole), METHOD(weights_bind),
    METHOD(weights_adopt),      METHOD(weights_up_to_date),
    METHOD(weights_wait),       METHOD(weights_wait_adopted),
    METHOD(weights_layout),     {0},
};
