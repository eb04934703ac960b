/* The module's functions for publishing weights, whole or as a stream. */
#include "python/binding/binding.h"

/* The arguments of a publish, and what they point to. */
typedef struct {
    flat_tree flat;
    rlshm_publish_options options;
} publishing;

#define PUBLISHING __attribute__((cleanup(publishing_deinit))) publishing

static void publishing_deinit(publishing *call) {
    flat_tree_deinit(&call->flat);
    free((void *)call->options.casts);
    free((void *)call->options.keeps_type);
}

/* Reads a tuple of (pattern, dtype code or 0). */
static bool read_casts(PyObject *casts, rlshm_publish_options *options) {
    Py_ssize_t count = PyTuple_Size(casts);
    if (count <= 0)
        return count == 0;
    rlshm_cast *listed = calloc((size_t)count + 1, sizeof *listed);
    options->casts = listed;
    if (!listed)
        return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count; i++) {
        int dtype;
        if (!PyArg_ParseTuple(PyTuple_GetItem(casts, i), "yi", &listed[i].pattern, &dtype))
            return false;
        listed[i].dtype = (rlshm_dtype)dtype;
    }
    return true;
}

/* Reads None or (tree, how many of its last entries are hidden, None or a byte for each entry that is 1 if it
 * keeps its type), then (dtype code or 0, casts, version or 0, rlshm_digest, merges_repeats), then a rank
 * group or None. */
static bool read_publishing(PyObject *const *args, publishing *call) {
    rlshm_publish_options *options = &call->options;
    PyObject *tree, *keeps_type, *casts;
    Py_ssize_t hidden;
    int dtype, digest, merges;
    int64_t version;
    PyObject *number;
    if (!PyArg_ParseTuple(args[1], "iOOip", &dtype, &casts, &number, &digest, &merges) ||
        !read_integer(number, &version) || !read_casts(casts, options) ||
        !read_group(args[2], &options->group))
        return false;
    options->dtype = (rlshm_dtype)dtype;
    options->version = (uint64_t)version;
    options->digest = (rlshm_digest)digest;
    options->merges_repeats = merges;
    if (args[0] == Py_None)
        return true;
    call->flat.takes_shards = true;
    if (!PyArg_ParseTuple(args[0], "OnO", &tree, &hidden, &keeps_type) ||
        !flat_tree_read(tree, USE_SOURCE, &call->flat))
        return false;
    for (size_t node = call->flat.tree.count - 1; hidden > 0 && node > 0; node--, hidden--)
        call->flat.nodes[node].form = RLSHM_FORM_HIDDEN;
    options->shards = call->flat.shards;
    options->keeps_type = keeps_type == Py_None ? NULL : spread_over_nodes(&call->flat.tree, keeps_type);
    return keeps_type == Py_None || options->keeps_type;
}

/* (weights, the three arguments of read_publishing(), timeout) -> version */
static FUNCTION(weights_publish) {
    double timeout_s;
    uint64_t version;
    PUBLISHING given = {0};
    rlshm_weights *weights = weights_begin_call(args, count, 5, &timeout_s);
    return weights && read_publishing(args + 1, &given) &&
                   CALL(rlshm_weights_publish_with(weights, &given.flat.tree, &given.options, &version,
                                                   timeout_s))
               ? PyLong_FromUnsignedLongLong(version)
               : NULL;
}

/* A draft's capsule has that of its weights as its context, since the weights must outlive it. */
static void drop_draft(PyObject *capsule) {
    rlshm_draft_close(PyCapsule_GetPointer(capsule, "draft"));
    Py_XDECREF((PyObject *)PyCapsule_GetContext(capsule));
}

/* The arguments of weights_publish() -> draft */
static FUNCTION(weights_begin) {
    double timeout_s;
    rlshm_draft *draft;
    PUBLISHING given = {0};
    rlshm_weights *weights = weights_begin_call(args, count, 5, &timeout_s);
    if (!weights || !read_publishing(args + 1, &given) ||
        !CALL(rlshm_weights_begin(weights, args[1] == Py_None ? NULL : &given.flat.tree, &given.options,
                                  &draft, timeout_s)))
        return NULL;
    PyObject *capsule = PyCapsule_New(draft, "draft", drop_draft);
    if (capsule)
        PyCapsule_SetContext(capsule, Py_NewRef(args[0]));
    else
        rlshm_draft_close(draft);
    return capsule;
}

/* (draft, a dict of entries, timeout) */
static FUNCTION(draft_write) {
    double timeout_s;
    FLAT_TREE flat = {.takes_shards = true, .takes_ranges = true};
    rlshm_draft *draft = begin_timed(args, count, 3, "draft", &timeout_s);
    return draft && flat_tree_read(args[1], USE_SOURCE, &flat) &&
                   CALL(rlshm_draft_write(draft, &flat.tree, flat.shards, timeout_s))
               ? Py_NewRef(Py_None)
               : NULL;
}

static rlshm_result abandon(rlshm_draft *draft, const char *reason, double timeout_s) {
    rlshm_draft_abandon(draft, reason, timeout_s);
    return RLSHM_OK;
}

/* (draft, None to commit or the reason to abandon it, timeout) -> the version, or 0 */
static FUNCTION(draft_end) {
    double timeout_s;
    const char *reason;
    uint64_t version = 0;
    rlshm_draft *draft = begin_timed(args, count, 3, "draft", &timeout_s);
    return draft && read_text(args[1], &reason) &&
                   CALL(reason ? abandon(draft, reason, timeout_s)
                               : rlshm_draft_commit(draft, &version, timeout_s))
               ? PyLong_FromUnsignedLongLong(version)
               : NULL;
}

PyMethodDef publish_functions[] = {
    METHOD(weights_publish), METHOD(weights_begin), METHOD(draft_write), METHOD(draft_end), {0}};
