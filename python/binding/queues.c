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

/* Reads (rollout group or None, index, version or -1, cost or -1). */
static bool read_labels(PyObject *const *labels, rlshm_sample *sample) {
    return read_text(labels[0], &sample->group) && read_integer(labels[1], &sample->index) &&
           read_integer(labels[2], &sample->version) && read_integer(labels[3], &sample->cost);
}

/* (queue, sample, the four labels, timeout) -> whether the sample was added */
static FUNCTION(queue_put) {
    double timeout_s;
    rlshm_sample sample;
    FLAT_TREE flat = {0};
    rlshm_queue *queue = begin(args, count, 7, &timeout_s);
    if (!queue || !read_labels(args + 2, &sample) || !flat_tree_read(args[1], USE_SOURCE, &flat))
        return NULL;
    sample.tree = flat.tree;
    return CALL(rlshm_queue_put_many(queue, &sample, 1, timeout_s)) ? PyBool_FromLong(sample.added) : NULL;
}

/* (queue, a list of samples, a list as long for each of the four labels, timeout) -> whether each was added
 */
static FUNCTION(queue_put_many) {
    double timeout_s;
    FLAT_TREES trees = {0};
    rlshm_queue *queue = begin(args, count, 7, &timeout_s);
    if (!queue || !flat_trees_read(args[1], NULL, &trees))
        return NULL;
    FREED rlshm_sample *samples = calloc(trees.count + 1, sizeof *samples);
    if (!samples)
        return PyErr_NoMemory();
    for (size_t i = 0; i < trees.count; i++) {
        PyObject *labels[4];
        for (size_t label = 0; label < 4; label++)
            labels[label] = PyList_GetItem(args[2 + label], (Py_ssize_t)i);
        if (PyErr_Occurred() || !read_labels(labels, &samples[i]))
            return NULL;
        samples[i].tree = trees.trees[i];
    }
    PyObject *added = CALL(rlshm_queue_put_many(queue, samples, trees.count, timeout_s))
                          ? PyList_New((Py_ssize_t)trees.count)
                          : NULL;
    for (size_t i = 0; added && i < trees.count; i++)
        PyList_SetItem(added, (Py_ssize_t)i, PyBool_FromLong(samples[i].added));
    return added;
}

/* (queue, rollout group, timeout) */
static FUNCTION(queue_finish) {
    double timeout_s;
    const char *group;
    rlshm_queue *queue = begin(args, count, 3, &timeout_s);
    return queue && read_text(args[1], &group) && CALL(rlshm_queue_finish(queue, group, timeout_s))
               ? Py_NewRef(Py_None)
               : NULL;
}

/* (queue, count, at_least, max_cost, a list of names or None, whether to split, rank group or None, timeout)
 * -> lease */
static FUNCTION(queue_take) {
    double timeout_s;
    rlshm_take_options options = {0};
    rlshm_lease *lease;
    rlshm_queue *queue = begin(args, count, 8, &timeout_s);
    if (!queue || !read_integer(args[1], &options.count) || !read_integer(args[2], &options.at_least) ||
        !read_integer(args[3], &options.max_cost) || !read_group(args[6], &options.ranks))
        return NULL;
    FREED const char **names = args[4] == Py_None ? NULL : read_texts(args[4]);
    options.names = names;
    options.splits = args[5] == Py_True;
    return (names || args[4] == Py_None) && CALL(rlshm_queue_take_with(queue, &options, &lease, timeout_s))
               ? lease_capsule(lease)
               : NULL;
}

/* A negative number becomes None. */
static PyObject *optional_numbers(const int64_t *numbers, int64_t count) {
    PyObject *list = PyList_New(count);
    for (int64_t i = 0; list && i < count; i++) {
        PyObject *number = numbers[i] < 0 ? Py_NewRef(Py_None) : PyLong_FromLongLong(numbers[i]);
        if (!number || PyList_SetItem(list, i, number) < 0)
            Py_CLEAR(list);
    }
    return list;
}

static PyObject *read_samples(rlshm_lease *lease, framework framework, bool as_views, double timeout_s) {
    size_t count = 0;
    for (int64_t i = 0; i < rlshm_lease_count(lease); i++)
        count += (size_t)rlshm_lease_group(lease, i)->size;
    rlshm_view **views = (rlshm_view **)calloc(count + 1, sizeof(rlshm_view *));
    if (views && CALL(rlshm_lease_samples(lease, as_views, views, timeout_s)))
        return view_trees(views, count, framework, WRITABLE_ARRAYS);
    free((void *)views);
    return views ? NULL : PyErr_NoMemory();
}

/* (lease, framework, whether to give views, timeout) -> ((name, samples, versions, costs, indexes) for each
 * rollout group, the number of groups on all ranks, the queue's group_size) */
static FUNCTION(lease_read) {
    double timeout_s;
    rlshm_lease *lease = begin_timed(args, count, 4, "lease", &timeout_s);
    OWNED *samples = lease ? read_samples(lease, framework_of(args[1]), args[2] == Py_True, timeout_s) : NULL;
    OWNED *groups = samples ? PyList_New(rlshm_lease_count(lease)) : NULL;
    for (int64_t i = 0, first = 0; groups && i < rlshm_lease_count(lease); i++) {
        const rlshm_rollouts *own = rlshm_lease_group(lease, i);
        PyObject *group = Py_BuildValue(
            "NNNNN", PyUnicode_DecodeFSDefault(own->name), PyList_GetSlice(samples, first, first + own->size),
            optional_numbers(own->versions, own->size), optional_numbers(own->costs, own->size),
            optional_numbers(own->indexes, own->size));
        if (!group || PyList_SetItem(groups, i, group) < 0)
            return NULL;
        first += own->size;
    }
    return groups ? Py_BuildValue("Oll", groups, rlshm_lease_total(lease), rlshm_lease_group_size(lease))
                  : NULL;
}

/* (lease, queue, None or a list with a dict for each sample, timeout) */
static FUNCTION(lease_forward) {
    double timeout_s;
    FLAT_TREES added = {0};
    rlshm_lease *lease = begin_timed(args, count, 4, "lease", &timeout_s);
    rlshm_queue *to = lease ? read_capsule(args[1], "queue") : NULL;
    return to && (args[2] == Py_None || flat_trees_read(args[2], NULL, &added)) &&
                   CALL(rlshm_lease_forward(lease, to, added.trees, timeout_s))
               ? Py_NewRef(Py_None)
               : NULL;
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
                                 METHOD(queue_put_many),
                                 METHOD(queue_finish),
                                 METHOD(queue_take),
                                 METHOD(lease_forward),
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
