/* The module's functions for jobs, handles, checkpoints and private supervisors. */
#include "python/binding/binding.h"

#define SUPERVISOR_CAPSULE "supervisor"

DEFINE_CAPSULE(job)

/* Returns the text as a str, and frees it. */
static PyObject *take_text(char *text) {
    PyObject *result = PyUnicode_FromString(text);
    free(text);
    return result;
}

/* (name, socket, mode, read_only, defer_load, force, config or None, timeout) -> job */
static FUNCTION(attach) {
    const char *name, *socket;
    int64_t mode;
    double timeout_s;
    rlshm_job *job;
    FLAT_TREE config = {0};
    if (!expect_arguments(count, 8) || !read_text(args[0], &name) || !read_text(args[1], &socket) ||
        !read_integer(args[2], &mode) || !read_timeout(args[7], &timeout_s) ||
        (args[6] != Py_None && !flat_tree_read(args[6], USE_SOURCE, &config) &&
         !add_argument_context("config=:")))
        return NULL;
    rlshm_attach_options options = {.socket = socket,
                                    .mode = (rlshm_mode)mode,
                                    .read_only = args[3] == Py_True,
                                    .defer_load = args[4] == Py_True,
                                    .force = args[5] == Py_True,
                                    .config = args[6] == Py_None ? NULL : &config.tree};
    return CALL(rlshm_attach(name, &options, &job, timeout_s)) ? job_capsule(job) : NULL;
}

/* (job, is_torch, timeout) -> its config, or None */
static FUNCTION(job_config) {
    double timeout_s;
    rlshm_view *config;
    rlshm_job *job = begin_timed(args, count, 3, JOB_CAPSULE, &timeout_s);
    if (!job || !CALL(rlshm_job_config(job, &config, timeout_s)))
        return NULL;
    return config ? view_tree(config, framework_of(args[1]), WRITABLE_ARRAYS) : Py_NewRef(Py_None);
}

/* (job, config, timeout) */
static FUNCTION(job_set_config) {
    double timeout_s;
    FLAT_TREE config = {0};
    rlshm_job *job = begin_timed(args, count, 3, JOB_CAPSULE, &timeout_s);
    return job && flat_tree_read(args[1], USE_SOURCE, &config) &&
                   CALL(rlshm_job_set_config(job, &config.tree, timeout_s))
               ? Py_NewRef(Py_None)
               : NULL;
}

/* (handle, read_only, timeout) -> ("job", "table", "weights", "shared tree" or "queue", its capsule) */
static FUNCTION(open_handle) {
    const char *handle;
    double timeout_s;
    rlshm_opened opened;
    if (!expect_arguments(count, 3) || !read_text(args[0], &handle) || !read_timeout(args[2], &timeout_s) ||
        !CALL(rlshm_open(handle, args[1] == Py_True, &opened, timeout_s)))
        return NULL;
    if (!opened.table && !opened.weights && !opened.shared && !opened.queue)
        return Py_BuildValue("sN", "job", job_capsule(opened.job));
    rlshm_job_close(opened.job);
    if (opened.table)
        return Py_BuildValue("sN", "table", table_capsule(opened.table));
    if (opened.weights)
        return Py_BuildValue("sN", "weights", weights_capsule(opened.weights));
    if (opened.shared)
        return Py_BuildValue("sN", "shared tree", shared_capsule(opened.shared));
    return Py_BuildValue("sN", "queue", queue_capsule(opened.queue));
}

/* (job) -> (name, handle, resumed) */
static FUNCTION(job_describe) {
    rlshm_job *job = expect_arguments(count, 1) ? read_capsule(args[0], JOB_CAPSULE) : NULL;
    return job ? Py_BuildValue("syN", rlshm_job_name(job), rlshm_job_handle(job),
                               PyBool_FromLong(rlshm_job_resumed(job)))
               : NULL;
}

/* (job, timeout) -> JSON */
static PyObject *fetch_json(PyObject *const *args, Py_ssize_t count,
                            rlshm_result (*fetch)(rlshm_job *, char **, double)) {
    double timeout_s;
    char *json;
    rlshm_job *job = begin_timed(args, count, 2, JOB_CAPSULE, &timeout_s);
    return job && CALL(fetch(job, &json, timeout_s)) ? take_text(json) : NULL;
}

static FUNCTION(job_status) {
    return fetch_json(args, count, rlshm_job_status);
}

static FUNCTION(job_checkpoints) {
    return fetch_json(args, count, rlshm_job_checkpoints);
}

/* (job, name, timeout) */
static PyObject *act_on_name(PyObject *const *args, Py_ssize_t count,
                             rlshm_result (*act)(rlshm_job *, const char *, double)) {
    double timeout_s;
    const char *name;
    rlshm_job *job = begin_timed(args, count, 3, JOB_CAPSULE, &timeout_s);
    return job && follow_leftovers() && read_text(args[1], &name) && CALL(act(job, name, timeout_s))
               ? Py_NewRef(Py_None)
               : NULL;
}

static FUNCTION(job_remove) {
    return act_on_name(args, count, rlshm_job_remove);
}

static FUNCTION(job_force_remove) {
    return act_on_name(args, count, rlshm_job_force_remove);
}

static FUNCTION(job_delete_checkpoint) {
    return act_on_name(args, count, rlshm_job_delete_checkpoint);
}

static FUNCTION(job_delete) {
    return act_on_name(args, count, rlshm_job_delete);
}

static FUNCTION(job_restore) {
    return act_on_name(args, count, rlshm_job_restore);
}

/* (job, name, timeout) -> JSON of what was lost */
static FUNCTION(job_salvage) {
    double timeout_s;
    const char *name;
    char *json;
    rlshm_job *job = begin_timed(args, count, 3, JOB_CAPSULE, &timeout_s);
    return job && read_text(args[1], &name) && CALL(rlshm_job_salvage(job, name, &json, timeout_s))
               ? take_text(json)
               : NULL;
}

/* (job, force, timeout) */
static FUNCTION(job_destroy) {
    double timeout_s;
    rlshm_job *job = begin_timed(args, count, 3, JOB_CAPSULE, &timeout_s);
    return job && follow_leftovers() &&
                   CALL((args[1] == Py_True ? rlshm_job_force_destroy : rlshm_job_destroy)(job, timeout_s))
               ? Py_NewRef(Py_None)
               : NULL;
}

/* (job, name, full, wait, timeout) -> the checkpoint's name or, without waiting, a ticket */
static FUNCTION(job_checkpoint) {
    double timeout_s;
    uint64_t ticket;
    char name[RLSHM_MAX_NAME + 1];
    rlshm_job *job = begin_timed(args, count, 5, JOB_CAPSULE, &timeout_s);
    rlshm_checkpoint_options options = {.full = job && args[2] == Py_True};
    if (!job || !read_text(args[1], &options.name))
        return NULL;
    if (args[3] == Py_True)
        return CALL(rlshm_job_checkpoint(job, &options, name, timeout_s)) ? PyUnicode_FromString(name) : NULL;
    return CALL(rlshm_job_checkpoint_begin(job, &options, &ticket, timeout_s))
               ? PyLong_FromUnsignedLongLong(ticket)
               : NULL;
}

/* (job, ticket, timeout) -> the checkpoint's name */
static FUNCTION(job_checkpoint_result) {
    double timeout_s;
    char name[RLSHM_MAX_NAME + 1];
    rlshm_job *job = begin_timed(args, count, 3, JOB_CAPSULE, &timeout_s);
    uint64_t ticket = job ? PyLong_AsUnsignedLongLongMask(args[1]) : 0;
    return job && CALL(rlshm_job_checkpoint_result(job, ticket, name, timeout_s)) ? PyUnicode_FromString(name)
                                                                                  : NULL;
}

/* (socket, timeout) -> JSON */
static FUNCTION(status) {
    const char *socket;
    double timeout_s;
    char *json;
    if (!expect_arguments(count, 2) || !read_text(args[0], &socket) || !read_timeout(args[1], &timeout_s))
        return NULL;
    return CALL(rlshm_status(socket, &json, timeout_s)) ? take_text(json) : NULL;
}

static bool read_duration(PyObject *object, double *seconds) {
    const char *text;
    return read_text(object, &text) && (!text || CALL(rlshm_parse_duration(text, seconds)));
}

/* (executable, state_dir, memory, checkpoint_every, unload_after, gpu_memory) -> (supervisor, socket).
 * Dropping the capsule does not stop the supervisor. */
static FUNCTION(serve) {
    rlshm_serve_options options = {0};
    rlshm_supervisor *supervisor;
    if (!expect_arguments(count, 6) || !read_size(args[5], &options.gpu_memory_bytes) ||
        !read_text(args[0], &options.executable) || !read_text(args[1], &options.state_dir) ||
        !read_size(args[2], &options.memory_bytes) || !read_duration(args[3], &options.checkpoint_every_s) ||
        !read_duration(args[4], &options.unload_after_s) || !CALL(rlshm_serve(&options, &supervisor)))
        return NULL;
    return Py_BuildValue("Ns", PyCapsule_New(supervisor, SUPERVISOR_CAPSULE, NULL),
                         rlshm_supervisor_socket(supervisor));
}

/* (supervisor). The capsule is renamed, so a second call fails and cannot use the freed supervisor. */
static FUNCTION(supervisor_stop) {
    rlshm_supervisor *supervisor =
        expect_arguments(count, 1) ? read_capsule(args[0], SUPERVISOR_CAPSULE) : NULL;
    if (!supervisor || PyCapsule_SetName(args[0], "stopped") < 0)
        return NULL;
    return CALL(rlshm_supervisor_stop(supervisor)) ? Py_NewRef(Py_None) : NULL;
}

PyMethodDef job_functions[] = {
    METHOD(attach),
    METHOD(open_handle),
    METHOD(job_describe),
    METHOD(job_status),
    METHOD(job_config),
    METHOD(job_set_config),
    METHOD(job_remove),
    METHOD(job_force_remove),
    METHOD(job_salvage),
    METHOD(job_delete),
    METHOD(job_destroy),
    METHOD(job_checkpoint),
    METHOD(job_checkpoint_result),
    METHOD(job_checkpoints),
    METHOD(job_delete_checkpoint),
    METHOD(job_restore),
    METHOD(status),
    METHOD(serve),
    METHOD(supervisor_stop),
    {0},
};
