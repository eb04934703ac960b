/* The module's functions for versioned weights. */
#include "python/binding/binding.h"

#define WEIGHTS_CAPSULE "weights"

DEFINE_CAPSULE(weights)

static rlshm_weights *begin(PyObject *const *args, Py_ssize_t count, Py_ssize_t wanted, double *timeout_s) {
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

/* Given a byte for each entry of the root, returns a byte for each node: that of the entry which the node
 * is in. Release the result with free(). */
static uint8_t *spread_over_nodes(const rlshm_tree *tree, PyObject *for_entries) {
    const char *entries = PyBytes_AsString(for_entries);
    if (!entries || !expect_arguments(PyBytes_Size(for_entries), tree->nodes[0].children))
        return NULL;
    uint8_t *spread = calloc(tree->count, 1);
    if (!spread)
        return (uint8_t *)PyErr_NoMemory();
    for (size_t node = 1, open = 1; node < tree->count; node++) {
        spread[node] = (uint8_t)*entries;
        open += tree->nodes[node].children;
        if (--open == 0) {
            open = 1;
            entries++;
        }
    }
    return spread;
}

/* Returns the type to store each node as, or 0 for its own. `cast` is None, or has a byte for each entry that
 * is 0 if the entry keeps its type. Scalars and 8-bit floats always keep theirs. Release the result with
 * free(). */
static rlshm_dtype *choose_dtypes(const rlshm_tree *tree, rlshm_dtype dtype, PyObject *cast) {
    uint8_t *is_cast = cast == Py_None ? NULL : spread_over_nodes(tree, cast);
    if (cast != Py_None && !is_cast)
        return NULL;
    rlshm_dtype *dtypes = calloc(tree->count, sizeof *dtypes);
    for (size_t i = 0; dtypes && i < tree->count; i++) {
        const rlshm_node *node = &tree->nodes[i];
        bool is_wide_float = node->kind == RLSHM_ARRAY && node->array.dtype >= RLSHM_FLOAT16 &&
                             rlshm_dtype_size(node->array.dtype) > 1;
        if (is_wide_float && node->form == RLSHM_FORM_PLAIN && (!is_cast || is_cast[i]))
            dtypes[i] = dtype;
    }
    free(is_cast);
    return dtypes ? dtypes : (rlshm_dtype *)PyErr_NoMemory();
}

/* (weights, tree, how many of its last entries are hidden, dtype code or 0, which entries are cast or None,
 * rank group or None, version or 0, rlshm_digest, merges_repeats, timeout) -> version */
static FUNCTION(weights_publish) {
    double timeout_s;
    int64_t hidden, dtype, wanted, digest;
    uint64_t version;
    rlshm_group *group;
    FLAT_TREE flat = {.takes_shards = true};
    rlshm_weights *weights = begin(args, count, 10, &timeout_s);
    if (!weights || !read_integer(args[2], &hidden) || !read_integer(args[3], &dtype) ||
        !read_group(args[5], &group) || !read_integer(args[6], &wanted) || !read_integer(args[7], &digest) ||
        !flat_tree_read(args[1], USE_SOURCE, &flat))
        return NULL;
    for (size_t node = flat.tree.count - 1; hidden > 0 && node > 0; node--, hidden--)
        flat.nodes[node].form = RLSHM_FORM_HIDDEN;
    rlshm_dtype *dtypes = dtype ? choose_dtypes(&flat.tree, (rlshm_dtype)dtype, args[4]) : NULL;
    if (dtype && !dtypes)
        return NULL;
    rlshm_publish_options options = {.dtype = (rlshm_dtype)dtype,
                                     .shards = flat.shards,
                                     .group = group,
                                     .version = (uint64_t)wanted,
                                     .digest = (rlshm_digest)digest,
                                     .dtypes = dtypes,
                                     .merges_repeats = args[8] == Py_True};
    bool published = CALL(rlshm_weights_publish_with(weights, &flat.tree, &options, &version, timeout_s));
    free(dtypes);
    return published ? PyLong_FromUnsignedLongLong(version) : NULL;
}

/* (weights, tree, rank group or None, check, timeout) -> (version, the plain values in a tree of the same
 * shape, or None if there are none) */
static FUNCTION(weights_pull) {
    double timeout_s;
    uint64_t version;
    rlshm_view *values = NULL;
    rlshm_group *group;
    FLAT_TREE flat = {.takes_shards = true, .replaces_values = true};
    rlshm_weights *weights = begin(args, count, 5, &timeout_s);
    if (!weights || !read_group(args[2], &group) || !flat_tree_read(args[1], USE_TARGET, &flat) ||
        !flat_tree_changed(&flat))
        return NULL;
    rlshm_pull_options options = {.shards = flat.shards, .group = group, .check = args[3] == Py_True};
    if (!CALL(rlshm_weights_pull_with(weights, &flat.tree, &options, &version,
                                      flat.has_values ? &values : NULL, timeout_s)))
        return NULL;
    return Py_BuildValue("KN", (unsigned long long)version,
                         values ? view_values(values, &flat) : Py_NewRef(Py_None));
}

/* (weights, framework, device, timeout) -> (version, tree) */
static FUNCTION(weights_view) {
    double timeout_s;
    int64_t device;
    rlshm_view *view;
    rlshm_weights *weights = begin(args, count, 4, &timeout_s);
    bool viewed = weights && read_integer(args[2], &device) && (device <= 0 || follow_stream((int)device)) &&
                  CALL(rlshm_weights_view(weights, (int)device, &view, timeout_s));
    return viewed ? view_result(view, framework_of(args[1]), READ_ONLY_ARRAYS) : NULL;
}

/* (weights, timeout) -> as view_whole(), on the host */
static FUNCTION(weights_view_whole) {
    double timeout_s;
    rlshm_view *view;
    rlshm_weights *weights = begin(args, count, 2, &timeout_s);
    return weights && CALL(rlshm_weights_view(weights, RLSHM_HOST, &view, timeout_s)) ? view_whole(view)
                                                                                      : NULL;
}

/* (weights, state dict, a byte for each entry: 1 to copy into it, timeout) -> as view_bound() */
static FUNCTION(weights_bind) {
    double timeout_s;
    rlshm_view *view;
    FLAT_TREE flat = {.replaces_values = true};
    rlshm_weights *weights = begin(args, count, 4, &timeout_s);
    if (!weights || !flat_tree_read(args[1], USE_TARGET, &flat) || !flat_tree_changed(&flat))
        return NULL;
    uint8_t *copied = spread_over_nodes(&flat.tree, args[2]);
    if (!copied)
        return NULL;
    for (size_t node = 1; node < flat.tree.count; node++)
        if (!copied[node])
            flat.nodes[node].form = RLSHM_FORM_CONVERTIBLE;
    bool bound = CALL(rlshm_weights_bind(weights, &flat.tree, copied, &view, timeout_s));
    free(copied);
    return bound ? view_bound(view, &flat) : NULL;
}

/* (weights, the caller's version, rank group or None, timeout) -> 0 if there is a version to pull, else the
 * newest version */
static FUNCTION(weights_up_to_date) {
    double timeout_s;
    int64_t had;
    uint64_t newest;
    bool is_new;
    rlshm_group *group;
    rlshm_weights *weights = begin(args, count, 4, &timeout_s);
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
    rlshm_weights *weights = begin(args, count, 3, &timeout_s);
    if (!weights || !read_integer(args[1], &version) ||
        !CALL(rlshm_weights_wait(weights, version < 0 ? 0 : (uint64_t)version, &newest, timeout_s)))
        return NULL;
    return PyLong_FromUnsignedLongLong(newest);
}

/* (weights, version, readers, timeout) */
static FUNCTION(weights_wait_adopted) {
    double timeout_s;
    int64_t version, readers;
    rlshm_weights *weights = begin(args, count, 4, &timeout_s);
    if (!weights || !read_integer(args[1], &version) || !read_integer(args[2], &readers) ||
        !CALL(rlshm_weights_wait_adopted(weights, version < 0 ? 0 : (uint64_t)version,
                                         readers == (int)readers ? (int)readers : INT32_MAX, timeout_s)))
        return NULL;
    Py_RETURN_NONE;
}

PyMethodDef weights_functions[] = {
    METHOD(weights_open), METHOD(weights_describe),     METHOD(weights_publish),
    METHOD(weights_pull), METHOD(weights_view),         METHOD(weights_view_whole),
    METHOD(weights_bind), METHOD(weights_adopt),        METHOD(weights_up_to_date),
    METHOD(weights_wait), METHOD(weights_wait_adopted), {0},
};
