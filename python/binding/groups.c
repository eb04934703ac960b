/* The module's functions for rank groups. */
#include "python/binding/binding.h"

DEFINE_CAPSULE(group)

static rlshm_group *begin(PyObject *const *args, Py_ssize_t count, Py_ssize_t wanted, double *timeout_s) {
    return begin_timed(args, count, wanted, "group", timeout_s);
}

bool read_group(PyObject *object, rlshm_group **group) {
    *group = object == Py_None ? NULL : read_capsule(object, "group");
    return *group || object == Py_None;
}

/* (job, name, rank or -1, world_size or -1, timeout) -> (group, rank, world_size) */
static FUNCTION(group_join) {
    double timeout_s;
    const char *name;
    int64_t rank, size;
    rlshm_group *group;
    rlshm_job *job = begin_timed(args, count, 5, JOB_CAPSULE, &timeout_s);
    if (!job || !read_text(args[1], &name) || !read_integer(args[2], &rank) ||
        !read_integer(args[3], &size) ||
        !CALL(rlshm_group_join(job, name, rank > INT32_MAX ? INT32_MAX : (int)rank,
                               size > INT32_MAX ? INT32_MAX : (int)size, &group, timeout_s)))
        return NULL;
    rank = rlshm_group_rank(group);
    size = rlshm_group_size(group);
    return Py_BuildValue("Nii", group_capsule(group), (int)rank, (int)size);
}

/* (group, timeout) */
static FUNCTION(group_barrier) {
    double timeout_s;
    rlshm_group *group = begin(args, count, 2, &timeout_s);
    return group && CALL(rlshm_group_barrier(group, timeout_s)) ? Py_NewRef(Py_None) : NULL;
}

/* (group) -> how many steps this rank has taken */
static FUNCTION(group_steps) {
    rlshm_group *group = count == 1 ? read_capsule(args[0], "group") : NULL;
    return group ? PyLong_FromUnsignedLongLong(rlshm_group_steps(group)) : NULL;
}

/* (group, reason, timeout). A failure is ignored, except Ctrl-C, since the caller has an error of its own
 * to raise. */
static FUNCTION(group_abstain) {
    double timeout_s;
    const char *reason;
    rlshm_group *group = begin(args, count, 3, &timeout_s);
    return group && read_text(args[1], &reason) &&
                   ATTEMPT(rlshm_group_abstain(group, reason, timeout_s)) != RLSHM_E_INTERRUPTED
               ? Py_NewRef(Py_None)
               : NULL;
}

static PyObject *reduce_or_broadcast(PyObject *const *args, Py_ssize_t count, bool reduces) {
    double timeout_s;
    int64_t op_or_root;
    FLAT_TREE flat = {0};
    rlshm_group *group = begin(args, count, 4, &timeout_s);
    if (!group || !read_integer(args[2], &op_or_root))
        return NULL;
    flat.may_be_expanded = !reduces && op_or_root == rlshm_group_rank(group);
    if (!flat_tree_read(args[1], USE_TARGET, &flat) || !flat_tree_changed(&flat))
        return NULL;
    op_or_root = op_or_root == (int)op_or_root ? op_or_root : -1;
    return CALL(reduces ? rlshm_group_all_reduce(group, &flat.tree, (rlshm_reduction)op_or_root, timeout_s)
                        : rlshm_group_broadcast(group, &flat.tree, (int)op_or_root, timeout_s))
               ? Py_NewRef(args[1])
               : NULL;
}

/* (group, tree, root, timeout) -> that tree */
static FUNCTION(group_broadcast) {
    return reduce_or_broadcast(args, count, false);
}

/* (group, tree, rlshm_reduction, timeout) -> that tree */
static FUNCTION(group_all_reduce) {
    return reduce_or_broadcast(args, count, true);
}

/* (group, tree, stage or None, error or None, framework, timeout) -> each rank's tree */
static FUNCTION(group_gather) {
    double timeout_s;
    const char *stage, *error;
    FLAT_TREE flat = {0};
    rlshm_group *group = begin(args, count, 6, &timeout_s);
    if (!group || !read_text(args[2], &stage) || !read_text(args[3], &error) ||
        !flat_tree_read(args[1], USE_SOURCE, &flat))
        return NULL;
    int size = rlshm_group_size(group);
    rlshm_view **views = (rlshm_view **)calloc((size_t)size, sizeof(rlshm_view *));
    PyObject *trees = views ? PyList_New(size) : PyErr_NoMemory();
    if (trees && !CALL(stage ? rlshm_group_gather_stage(group, stage, &flat.tree, error, views, timeout_s)
                             : rlshm_group_all_gather(group, &flat.tree, views, timeout_s)))
        Py_CLEAR(trees);
    for (int rank = 0; views && rank < size; rank++) {
        PyObject *tree = trees ? view_tree(views[rank], framework_of(args[4]), WRITABLE_ARRAYS) : NULL;
        if (!trees)
            rlshm_view_close(views[rank]);
        else if (!tree || PyList_SetItem(trees, rank, tree) < 0)
            Py_CLEAR(trees);
    }
    free((void *)views);
    return trees;
}

PyMethodDef group_functions[] = {
    METHOD(group_join),      METHOD(group_barrier),    METHOD(group_steps),  METHOD(group_abstain),
    METHOD(group_broadcast), METHOD(group_all_reduce), METHOD(group_gather), {0}};
