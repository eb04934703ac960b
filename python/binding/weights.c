#include "python/binding/binding.h"

#define WEIGHTS_CAPSULE "weights"

DEFINE_CAPSULE(weights)

static rlshm_weights *begin(PyObject *const *args, Py_ssize_t count, Py_ssize_t wanted, double *timeout_s) {
    return begin_timed(args, count, wanted, WEIGHTS_CAPSULE, timeout_s);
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
    rlshm_weights_options options = {(int)device, args[3] == Py_True};
    return CALL(rlshm_weights_open(job, name, &options, &weights, timeout_s)) ? weights_capsule(weights)
                                                                              : NULL;
}

/* (weights) -> (name, handle) */
static FUNCTION(weights_describe) {
    rlshm_weights *weights = expect_arguments(count, 1) ? read_capsule(args[0], WEIGHTS_CAPSULE) : NULL;
    return weights ? Py_BuildValue("sy", rlshm_weights_name(weights), rlshm_weights_handle(weights)) : NULL;
}

/* (weights, tree, dtype code or 0, group or None, version or 0, rlshm_digest, timeout) -> version */
static FUNCTION(weights_publish) {
    double timeout_s;
    int64_t dtype, wanted, digest;
    uint64_t version;
    rlshm_group *group;
    FLAT_TREE flat = {.takes_shards = true};
    rlshm_weights *weights = begin(args, count, 7, &timeout_s);
    if (!weights || !read_group(args[3], &group) || !read_integer(args[2], &dtype) ||
        !read_integer(args[4], &wanted) || !read_integer(args[5], &digest) ||
        !flat_tree_read(args[1], USE_SOURCE, &flat))
        return NULL;
    rlshm_publish_options options = {(rlshm_dtype)dtype, flat.shards, group, (uint64_t)wanted,
                                     (rlshm_digest)digest};
    return CALL(rlshm_weights_publish_with(weights, &flat.tree, &options, &version, timeout_s))
               ? PyLong_FromUnsignedLongLong(version)
               : NULL;
}

/* (weights, tree, group or None, check, timeout) -> (version, the plain values in a tree of the same shape,
 * or None if there are none) */
static FUNCTION(weights_pull) {
    double timeout_s;
    uint64_t version;
    rlshm_view *values = NULL;
    rlshm_group *group;
    FLAT_TREE flat = {.takes_shards = true};
    rlshm_weights *weights = begin(args, count, 5, &timeout_s);
    if (!weights || !read_group(args[2], &group) || !flat_tree_read(args[1], USE_TARGET, &flat) ||
        !flat_tree_changed(&flat))
        return NULL;
    rlshm_pull_options options = {flat.shards, group, args[3] == Py_True};
    if (!CALL(rlshm_weights_pull_with(weights, &flat.tree, &options, &version,
                                      flat.has_values ? &values : NULL, timeout_s)))
        return NULL;
    return values ? view_result(values, AS_NUMPY, NO_ARRAYS)
                  : Py_BuildValue("KO", (unsigned long long)version, Py_None);
}

/* (weights, is_torch, device, timeout) -> (version, tree) */
static FUNCTION(weights_view) {
    double timeout_s;
    int64_t device;
    rlshm_view *view;
    rlshm_weights *weights = begin(args, count, 4, &timeout_s);
    bool viewed = weights && read_integer(args[2], &device) &&
                  CALL(rlshm_weights_view(weights, (int)device, &view, timeout_s));
    return viewed ? view_result(view, framework_of(args[1]), READ_ONLY_ARRAYS) : NULL;
}

/* (weights, state dict, a byte for each entry: 1 to copy into it, timeout) -> (version, state dict of
 * tensors) */
static FUNCTION(weights_bind) {
    double timeout_s;
    rlshm_view *view;
    FLAT_TREE flat = {0};
    rlshm_weights *weights = begin(args, count, 4, &timeout_s);
    const char *entries = weights ? PyBytes_AsString(args[2]) : NULL;
    if (!entries || !flat_tree_read(args[1], USE_TARGET, &flat) || !flat_tree_changed(&flat))
        return NULL;
    uint8_t *copied = calloc(flat.tree.count, 1);
    if (!copied)
        return PyErr_NoMemory();
    for (size_t node = 1, open = 1; node < flat.tree.count; node++) {
        copied[node] = (uint8_t)*entries;
        open += flat.nodes[node].children;
        if (--open == 0) {
            open = 1;
            entries++;
        }
    }
    bool bound = CALL(rlshm_weights_bind(weights, &flat.tree, copied, &view, timeout_s));
    free(copied);
    return bound ? view_result(view, AS_TORCH, READ_ONLY_ARRAYS) : NULL;
}

/* (weights, had, timeout) -> the newest version if there is nothing to take, else 0 */
static FUNCTION(weights_check) {
    double timeout_s;
    int64_t had;
    uint64_t newest;
    bool is_news;
    rlshm_weights *weights = begin(args, count, 3, &timeout_s);
    if (!weights || !read_integer(args[1], &had) ||
        !CALL(rlshm_weights_check(weights, had < 0 ? 0 : (uint64_t)had, &newest, &is_news, timeout_s)))
        return NULL;
    return PyLong_FromUnsignedLongLong(is_news ? 0 : newest);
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
    METHOD(weights_open),
    METHOD(weights_describe),
    METHOD(weights_publish),
    METHOD(weights_pull),
    METHOD(weights_view),
    METHOD(weights_bind),
    METHOD(weights_adopt),
    METHOD(weights_check),
    METHOD(weights_wait),
    METHOD(weights_wait_adopted),
    {0},
};
