/* The module's functions for a job's keyed store and for shared trees. */
#include "python/binding/binding.h"

/* (job, key, tree, whether to replace, timeout) -> whether it was stored */
static FUNCTION(job_put) {
    double timeout_s;
    const char *key;
    bool added = true;
    FLAT_TREE flat = {0};
    rlshm_job *job = begin_timed(args, count, 5, JOB_CAPSULE, &timeout_s);
    if (!job || !read_text(args[1], &key) || !flat_tree_read(args[2], USE_SOURCE, &flat))
        return NULL;
    bool replaces = args[3] == Py_True;
    return CALL(replaces ? rlshm_job_put(job, key, &flat.tree, timeout_s)
                         : rlshm_job_add(job, key, &flat.tree, &added, timeout_s))
               ? PyBool_FromLong(added)
               : NULL;
}

/* (job, key, into or None, framework, timeout) -> the tree or, with `into`, its plain values */
static FUNCTION(job_get) {
    double timeout_s;
    const char *key;
    rlshm_view *value;
    FLAT_TREE flat = {.replaces_values = true};
    rlshm_job *job = begin_timed(args, count, 5, JOB_CAPSULE, &timeout_s);
    bool fills = job && args[2] != Py_None;
    if (!job || !read_text(args[1], &key) ||
        (fills && (!flat_tree_read(args[2], USE_TARGET, &flat) || !flat_tree_changed(&flat))) ||
        !CALL(rlshm_job_get(job, key, fills ? &flat.tree : NULL, &value, timeout_s)))
        return NULL;
    return fills ? view_values(value, &flat) : view_tree(value, framework_of(args[3]), WRITABLE_ARRAYS);
}

/* (job, key, framework, timeout) -> the tree, or NotImplemented if it takes job_get(). The timeout is only
 * checked. */
static FUNCTION(job_try_get) {
    double timeout_s;
    const char *key;
    rlshm_job *job = begin_timed(args, count, 4, JOB_CAPSULE, &timeout_s);
    if (!job || !read_text(args[1], &key))
        return NULL;
    rlshm_view *value = rlshm_job_try_get(job, key);
    return value ? view_tree(value, framework_of(args[2]), WRITABLE_ARRAYS) : Py_NewRef(Py_NotImplemented);
}

/* (job, a list of keys, a list of trees, timeout) */
static FUNCTION(job_put_many) {
    double timeout_s;
    FLAT_TREES values = {0};
    rlshm_job *job = begin_timed(args, count, 4, JOB_CAPSULE, &timeout_s);
    FREED const char **keys = job ? read_texts(args[1]) : NULL;
    return keys && expect_arguments(PyList_Size(args[1]), PyList_Size(args[2])) &&
                   flat_trees_read(args[2], args[1], &values) &&
                   CALL(rlshm_job_put_many(job, keys, values.trees, values.count, timeout_s))
               ? Py_NewRef(Py_None)
               : NULL;
}

/* (job, a list of keys, framework, timeout) -> a list of trees */
static FUNCTION(job_get_many) {
    double timeout_s;
    rlshm_job *job = begin_timed(args, count, 4, JOB_CAPSULE, &timeout_s);
    FREED const char **keys = job ? read_texts(args[1]) : NULL;
    if (!keys)
        return NULL;
    size_t wanted = (size_t)PyList_Size(args[1]);
    rlshm_view **values = (rlshm_view **)calloc(wanted + 1, sizeof(rlshm_view *));
    if (values && CALL(rlshm_job_get_many(job, keys, wanted, values, timeout_s)))
        return view_trees(values, wanted, framework_of(args[2]), WRITABLE_ARRAYS);
    free((void *)values);
    return values ? NULL : PyErr_NoMemory();
}

/* (job, key, framework, timeout) -> tree */
static FUNCTION(job_view) {
    double timeout_s;
    const char *key;
    rlshm_view *value;
    rlshm_job *job = begin_timed(args, count, 4, JOB_CAPSULE, &timeout_s);
    return job && read_text(args[1], &key) && CALL(rlshm_job_view(job, key, &value, timeout_s))
               ? view_tree(value, framework_of(args[2]), READ_ONLY_ARRAYS)
               : NULL;
}

/* (job, key, timeout) -> bool */
static FUNCTION(job_contains) {
    double timeout_s;
    const char *key;
    bool found;
    rlshm_job *job = begin_timed(args, count, 3, JOB_CAPSULE, &timeout_s);
    return job && read_text(args[1], &key) && CALL(rlshm_job_contains(job, key, &found, timeout_s))
               ? PyBool_FromLong(found)
               : NULL;
}

/* (job, prefix, timeout) -> keys */
static FUNCTION(job_keys) {
    double timeout_s;
    const char *prefix;
    rlshm_names keys;
    rlshm_job *job = begin_timed(args, count, 3, JOB_CAPSULE, &timeout_s);
    return job && read_text(args[1], &prefix) && CALL(rlshm_job_keys(job, prefix, &keys, timeout_s))
               ? names_result(keys)
               : NULL;
}

DEFINE_CAPSULE(shared)

/* (job, name, like or None, count or 0, backing, device, timeout) */
static FUNCTION(shared_open) {
    double timeout_s;
    const char *name;
    int64_t device;
    rlshm_shared *shared;
    FLAT_TREE like = {0};
    rlshm_job *job = begin_timed(args, count, 7, JOB_CAPSULE, &timeout_s);
    rlshm_shared_options options = {.like = job && args[2] != Py_None ? &like.tree : NULL};
    if (!job || !read_text(args[1], &name) || (options.like && !flat_tree_read(args[2], USE_ROW, &like)) ||
        !read_integer(args[3], &options.count) || !read_text(args[4], &options.backing) ||
        !read_integer(args[5], &device))
        return NULL;
    options.device = (int)device;
    return CALL(rlshm_shared_open(job, name, &options, &shared, timeout_s)) ? shared_capsule(shared) : NULL;
}

/* (shared) -> (name, handle, count) */
static FUNCTION(shared_describe) {
    rlshm_shared *shared = expect_arguments(count, 1) ? read_capsule(args[0], "shared") : NULL;
    return shared ? Py_BuildValue("syL", rlshm_shared_name(shared), rlshm_shared_handle(shared),
                                  (long long)rlshm_shared_count(shared))
                  : NULL;
}

/* (shared, the edition that the caller has, is_torch, writable, timeout) -> None if that is current, else
 * (edition, tree) */
static FUNCTION(shared_map) {
    double timeout_s;
    int64_t had;
    uint64_t edition;
    rlshm_view *view;
    rlshm_shared *shared = begin_timed(args, count, 5, "shared", &timeout_s);
    if (!shared || !read_integer(args[1], &had) || !CALL(rlshm_shared_edition(shared, &edition, timeout_s)))
        return NULL;
    if (edition == (uint64_t)had)
        Py_RETURN_NONE;
    return CALL(rlshm_shared_map(shared, &view, timeout_s))
               ? view_result(view, framework_of(args[2]),
                             args[3] == Py_True ? WRITABLE_ARRAYS : READ_ONLY_ARRAYS)
               : NULL;
}

PyMethodDef store_functions[] = {METHOD(job_put),         METHOD(job_get),      METHOD(job_try_get),
                                 METHOD(job_view),        METHOD(job_put_many), METHOD(job_get_many),
                                 METHOD(job_contains),    METHOD(job_keys),     METHOD(shared_open),
                                 METHOD(shared_describe), METHOD(shared_map),   {0}};
