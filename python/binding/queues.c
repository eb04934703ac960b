/* The module's functions for rollout queues and their leases. */
#include "python/binding/binding.h"

DEFINE_CAPSULE(queue)
DEFINE_CAPSULE(lease)

static rlshm_queue *begin(PyObject *const *args, Py_ssize_t count, Py_ssize_t wanted, double *timeout_s) {
    return begin_timed(args, count, wanted, "queue", timeout_s);
}

/* (job, name, (group_size, weights or None, max_lag, durable, capacity, max_attempts, expire, repeats,
 * absent), timeout) */
static FUNCTION(queue_open) {
    double timeout_s;
    const char *name;
    rlshm_queue *queue;
    rlshm_queue_options options = {0};
    PyObject *weights;
    int durable, repeats;
    rlshm_job *job = begin_timed(args, count, 4, JOB_CAPSULE, &timeout_s);
    if (!job || !read_text(args[1], &name) ||
        !PyArg_ParseTuple(args[2], "lOlplldiI", &options.group_size, &weights, &options.max_lag, &durable,
                          &options.capacity, &options.max_attempts, &options.expire_s, &repeats,
                          &options.absent) ||
        !read_text(weights, &options.weights))
        return NULL;
    options.durable = durable;
    options.repeats = (rlshm_repeats)repeats;
    return CALL(rlshm_queue_open(job, name, &options, &queue, timeout_s)) ? queue_capsule(queue) : NULL;
}

/* (queue) -> (name, handle) */
static FUNCTION(queue_describe) {
    rlshm_queue *queue = expect_arguments(count, 1) ? read_capsule(args[0], "queue") : NULL;
    return queue ? Py_BuildValue("sy", rlshm_queue_name(queue), rlshm_queue_handle(queue)) : NULL;
}

/* (queue, sample, rollout group or None, index, version or -1, timeout) -> whether the sample was added */
static FUNCTION(queue_put) {
    double timeout_s;
    const char *group;
    int64_t index, version;
    bool added;
    FLAT_TREE flat = {0};
    rlshm_queue *queue = begin(args, count, 6, &timeout_s);
    if (!queue || !read_text(args[2], &group) || !read_integer(args[3], &index) ||
        !read_integer(args[4], &version) || !flat_tree_read(args[1], USE_SOURCE, &flat))
        return NULL;
    return CALL(rlshm_queue_put(queue, &flat.tree, group, index, version, &added, timeout_s))
               ? PyBool_FromLong(added)
               : NULL;
}

/* (queue, count, rank group or None, timeout) -> lease */
static FUNCTION(queue_take) {
    double timeout_s;
    int64_t wanted;
    rlshm_group *ranks;
    rlshm_lease *lease;
    rlshm_queue *queue = begin(args, count, 4, &timeout_s);
    return queue && read_integer(args[1], &wanted) && read_group(args[2], &ranks) &&
                   CALL(rlshm_queue_take(queue, wanted, ranks, &lease, timeout_s))
               ? lease_capsule(lease)
               : NULL;
}

static PyObject *read_rollouts(rlshm_lease *lease, int64_t group, framework framework, double timeout_s) {
    const rlshm_rollouts *rollouts = rlshm_lease_group(lease, group);
    OWNED *samples = PyList_New(rollouts->size);
    OWNED *versions = PyList_New(rollouts->size);
    for (int64_t i = 0; samples && versions && i < rollouts->size; i++) {
        rlshm_view *view;
        PyObject *sample = CALL(rlshm_lease_sample(lease, group, i, &view, timeout_s))
                               ? view_tree(view, framework, WRITABLE_ARRAYS)
                               : NULL;
        if (!sample || PyList_SetItem(samples, i, sample) < 0)
            return NULL;
        PyObject *version =
            rollouts->versions[i] < 0 ? Py_NewRef(Py_None) : PyLong_FromLongLong(rollouts->versions[i]);
        if (!version || PyList_SetItem(versions, i, version) < 0)
            return NULL;
    }
    return samples && versions
               ? Py_BuildValue("NOO", PyUnicode_DecodeFSDefault(rollouts->name), samples, versions)
               : NULL;
}

/* (lease, framework, timeout) -> (name, samples, versions) for each rollout group */
static FUNCTION(lease_read) {
    double timeout_s;
    rlshm_lease *lease = begin_timed(args, count, 3, "lease", &timeout_s);
    OWNED *groups = lease ? PyList_New(rlshm_lease_count(lease)) : NULL;
    for (int64_t i = 0; groups && i < rlshm_lease_count(lease); i++) {
        PyObject *group = read_rollouts(lease, i, framework_of(args[1]), timeout_s);
        if (!group || PyList_SetItem(groups, i, group) < 0)
            return NULL;
    }
    return Py_XNewRef(groups);
}

/* (lease, error or None, timeout) */
static FUNCTION(lease_finish) {
    double timeout_s;
    const char *error;
    rlshm_lease *lease = begin_timed(args, count, 3, "lease", &timeout_s);
    return lease && read_text(args[1], &error) && CALL(rlshm_lease_finish(lease, error, timeout_s))
               ? Py_NewRef(Py_None)
               : NULL;
}

/* (lease, timeout) */
static FUNCTION(lease_give_back) {
    double timeout_s;
    rlshm_lease *lease = begin_timed(args, count, 2, "lease", &timeout_s);
    return lease && CALL(rlshm_lease_give_back(lease, timeout_s)) ? Py_NewRef(Py_None) : NULL;
}

/* (queue, timeout) -> mark */
static FUNCTION(queue_mark) {
    double timeout_s;
    int64_t mark;
    rlshm_queue *queue = begin(args, count, 2, &timeout_s);
    return queue && CALL(rlshm_queue_mark(queue, &mark, timeout_s)) ? PyLong_FromLongLong(mark) : NULL;
}

/* (queue, mark, whether to rewind to it or to release it, timeout) */
static FUNCTION(queue_rewind_or_release) {
    double timeout_s;
    int64_t mark;
    rlshm_queue *queue = begin(args, count, 4, &timeout_s);
    return queue && read_integer(args[1], &mark) &&
                   CALL((args[2] == Py_True ? rlshm_queue_rewind : rlshm_queue_release)(queue, mark,
                                                                                        timeout_s))
               ? Py_NewRef(Py_None)
               : NULL;
}

/* (queue, rollout group, whether to requeue it or to discard it, timeout) */
static FUNCTION(queue_requeue_or_discard) {
    double timeout_s;
    const char *group;
    rlshm_queue *queue = begin(args, count, 4, &timeout_s);
    return queue && read_text(args[1], &group) &&
                   CALL((args[2] == Py_True ? rlshm_queue_requeue : rlshm_queue_discard)(queue, group,
                                                                                         timeout_s))
               ? Py_NewRef(Py_None)
               : NULL;
}

/* (queue, ended, timeout) */
static FUNCTION(queue_set_ended) {
    double timeout_s;
    rlshm_queue *queue = begin(args, count, 3, &timeout_s);
    return queue && CALL(rlshm_queue_set_ended(queue, args[1] == Py_True, timeout_s)) ? Py_NewRef(Py_None)
                                                                                      : NULL;
}

/* (queue, timeout) -> names */
static FUNCTION(queue_aside) {
    double timeout_s;
    rlshm_names names;
    rlshm_queue *queue = begin(args, count, 2, &timeout_s);
    return queue && CALL(rlshm_queue_aside(queue, &names, timeout_s)) ? names_result(names) : NULL;
}

/* (queue, timeout) -> dict */
static FUNCTION(queue_stats) {
    static const char *const names[] = RLSHM_QUEUE_STATS;
    double timeout_s;
    union {
        rlshm_queue_stats named;
        uint64_t values[sizeof names / sizeof names[0]];
    } stats;
    rlshm_queue *queue = begin(args, count, 2, &timeout_s);
    OWNED *dict = queue && CALL(rlshm_queue_read_stats(queue, &stats.named, timeout_s)) ? PyDict_New() : NULL;
    for (size_t i = 0; dict && i < sizeof names / sizeof names[0]; i++) {
        OWNED *value = PyLong_FromUnsignedLongLong(stats.values[i]);
        if (!value || PyDict_SetItemString(dict, names[i], value) < 0)
            return NULL;
    }
    return Py_XNewRef(dict);
}

PyMethodDef queue_functions[] = {METHOD(queue_open),
                                 METHOD(queue_describe),
                                 METHOD(queue_put),
                                 METHOD(queue_take),
                                 METHOD(lease_read),
                                 METHOD(lease_finish),
                                 METHOD(lease_give_back),
                                 METHOD(queue_mark),
                                 METHOD(queue_rewind_or_release),
                                 METHOD(queue_requeue_or_discard),
                                 METHOD(queue_set_ended),
                                 METHOD(queue_aside),
                                 METHOD(queue_stats),
                                 {0}};
