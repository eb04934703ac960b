/* Runs library calls on behalf of Python: releases the GIL when a call blocks, passes on Ctrl-C, turns
 * results into exceptions, and reads plain arguments. */
#include "python/binding/binding.h"

static _Thread_local call *current; /* this thread's innermost library call, or NULL */
static _Thread_local bool hook_has_raised;
static _Thread_local uint64_t streams_followed; /* a bit for each GPU whose stream is set for the next call */
static _Thread_local PyObject *check_cancelled; /* in call_for_loop(): raises to end a wait */
static bool uses_streams;                       /* until then, calls need not touch `streams_followed` */
static PyObject *error_classes, *helpers;

void call_begin(call *call) {
    *call = (struct call){.outer = current};
    current = call;
}

static void take_gil(call *call) {
    if (call->released)
        PyEval_RestoreThread(call->released);
    call->released = NULL;
}

rlshm_result call_end(call *call, rlshm_result result) {
    take_gil(call);
    current = call->outer;
    streams_followed = 0;
    /* A call that has already made its change finishes despite Ctrl-C. The exception is still pending, so
     * it is raised as if it had come just after the call. */
    if (hook_has_raised)
        result = RLSHM_E_INTERRUPTED;
    hook_has_raised = false;
    return result;
}

static void will_block(void) {
    if (current && !current->released)
        current->released = PyEval_SaveThread();
}

/* Takes the GIL back during a wait, to log a message, if any, and to run signal handlers. Returns true if
 * an exception was raised.
 *
 * `current` is NULL meanwhile: the Python code may close rlshm objects, which is no part of the waiting
 * call. */
static bool run_python(const char *to_log) {
    call *waiting = current;
    if (!waiting)
        return false;
    take_gil(waiting);
    current = NULL;
    if (to_log)
        Py_XDECREF(helper("log", "(y)", to_log));
    if (check_cancelled && !PyErr_Occurred())
        Py_XDECREF(PyObject_CallNoArgs(check_cancelled));
    bool raised = PyErr_Occurred() || PyErr_CheckSignals() < 0;
    current = waiting;
    hook_has_raised = raised;
    return raised;
}

static bool interrupted(void) {
    return run_python(NULL);
}

static void log_wait(const char *message) {
    run_python(message);
}

static void *allocate(size_t bytes, void **owner) {
    void *data = NULL;
    *owner = recycler_take(bytes, &data);
    return data;
}

static void release(void *owner) {
    block_unref(owner);
}

/* (function, a function that raises once the call is cancelled, whether to defer waits) -> (result, None) or,
 * if the function would have waited, (None, (address, value)) */
static FUNCTION(call_for_loop) {
    rlshm_wakeup wakeup = {0};
    if (!expect_arguments(count, 3))
        return NULL;
    check_cancelled = args[1];
    rlshm_defer_waits(args[2] == Py_True ? &wakeup : NULL);
    PyObject *result = PyObject_CallNoArgs(args[0]);
    rlshm_defer_waits(NULL);
    check_cancelled = NULL;
    if (result || !wakeup.word || !PyErr_ExceptionMatches(error_class(RLSHM_E_TIMEOUT)))
        return result ? Py_BuildValue("NO", result, Py_None) : NULL;
    PyErr_Clear();
    return Py_BuildValue("O(NI)", Py_None, PyLong_FromVoidPtr((void *)wakeup.word), wakeup.value);
}

/* (address, value, timeout) -> whether the wake-up has come */
static FUNCTION(wakeup_wait) {
    double timeout_s;
    int64_t value;
    bool has_come;
    if (!expect_arguments(count, 3) || !read_integer(args[1], &value) || !read_timeout(args[2], &timeout_s))
        return NULL;
    rlshm_wakeup wakeup = {.word = PyLong_AsVoidPtr(args[0]), .value = (uint32_t)value};
    PyThreadState *released = PyEval_SaveThread();
    has_come = rlshm_wakeup_wait(wakeup, timeout_s);
    PyEval_RestoreThread(released);
    return PyBool_FromLong(has_come);
}

PyMethodDef loop_functions[] = {METHOD(call_for_loop), METHOD(wakeup_wait), {0}};

bool calls_init(void) {
    OWNED *errors = PyImport_ImportModule("rlshm._errors");
    error_classes = errors ? PyObject_GetAttrString(errors, "BY_CODE") : NULL;
    helpers = error_classes ? PyImport_ImportModule("rlshm._convert") : NULL;
    rlshm_set_hooks(&(rlshm_hooks){.will_block = will_block,
                                   .interrupted = interrupted,
                                   .log = log_wait,
                                   .allocate = allocate,
                                   .release = release});
    return helpers != NULL;
}

PyObject *error_class(rlshm_result code) {
    return PyTuple_GetItem(error_classes, (unsigned)code <= RLSHM_E_STAGE ? code : RLSHM_E_SYSTEM);
}

bool raise_error(rlshm_result code, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    streams_followed = 0;
    PyErr_Clear();
    PyErr_FormatV(error_class(code), format, arguments);
    va_end(arguments);
    return false;
}

bool raise_result(rlshm_result result) {
    if (result != RLSHM_OK && result != RLSHM_E_INTERRUPTED)
        raise_error(result, "%s", rlshm_last_error());
    return result == RLSHM_OK;
}

PyObject *helper(const char *name, const char *format, ...) {
    va_list values;
    va_start(values, format);
    OWNED *arguments = Py_VaBuildValue(format, values);
    va_end(values);
    OWNED *function = arguments ? PyObject_GetAttrString(helpers, name) : NULL;
    return function ? PyObject_CallObject(function, arguments) : NULL;
}

static uint64_t device_bit(int device) {
    return (uint64_t)1 << (unsigned)device % RLSHM_MAX_GPUS;
}

static void use_stream(int device, void *stream) {
    rlshm_use_stream(device, stream);
    streams_followed |= device_bit(device);
    uses_streams = true;
}

bool follow_stream(int device) {
    if (streams_followed & device_bit(device))
        return true;
    OWNED *stream = helper("current_stream", "(i)", device - RLSHM_CUDA(0));
    if (!stream)
        return false;
    use_stream(device, PyLong_AsVoidPtr(stream));
    return true;
}

bool follow_torch_stream(int device) {
    void *stream;
    if (streams_followed & device_bit(device))
        return true;
    if (torch_exchange->current_stream(DL_CUDA, device - RLSHM_CUDA(0), &stream) < 0)
        return false;
    use_stream(device, stream);
    return true;
}

bool follow_leftovers(void) {
    for (uint64_t gpus = rlshm_gpus_with_leftovers(); gpus; gpus &= gpus - 1)
        if (!follow_stream(RLSHM_CUDA(__builtin_ctzll(gpus))))
            return false;
    return true;
}

bool expect_arguments(Py_ssize_t count, Py_ssize_t wanted) {
    if (count != wanted)
        PyErr_Format(PyExc_TypeError, "expected %zd arguments, got %zd", wanted, count);
    return count == wanted;
}

bool read_timeout(PyObject *object, double *timeout_s) {
    *timeout_s = object == Py_None ? RLSHM_FOREVER : PyFloat_AsDouble(object);
    if (isnan(*timeout_s) || (*timeout_s == -1 && PyErr_Occurred()))
        return raise_error(RLSHM_E_SCHEMA, "timeout= is a number of seconds or None, not %R", object);
    return true;
}

bool read_integer(PyObject *object, int64_t *value) {
    *value = PyLong_AsLongLong(object);
    if (*value == -1 && PyErr_Occurred())
        return raise_error(RLSHM_E_SCHEMA, "%R is not an integer of at most 64 bits", object);
    return true;
}

bool read_text(PyObject *object, const char **text) {
    *text = NULL;
    return object == Py_None || PyBytes_AsStringAndSize(object, (char **)text, NULL) == 0;
}

const char **read_texts(PyObject *list) {
    Py_ssize_t count = PyList_Size(list);
    const char **texts = count < 0 ? NULL : (const char **)calloc((size_t)count + 1, sizeof(char *));
    if (count >= 0 && !texts)
        PyErr_NoMemory();
    for (Py_ssize_t i = 0; texts && i < count; i++)
        if (!read_text(PyList_GetItem(list, i), &texts[i])) {
            free((void *)texts);
            return NULL;
        }
    return texts;
}

bool read_size(PyObject *object, uint64_t *bytes) {
    const char *text;
    return read_text(object, &text) && (!text || CALL(rlshm_parse_size(text, bytes)));
}

void *read_capsule(PyObject *object, const char *name) {
    if (object != Py_None)
        return PyCapsule_GetPointer(object, name);
    raise_error(RLSHM_E_SYSTEM, "this %s object is closed", name);
    return NULL;
}

void *begin_timed(PyObject *const *args, Py_ssize_t count, Py_ssize_t wanted, const char *name,
                  double *timeout_s) {
    /* An exception from Python code may have ended the last function early. */
    if (uses_streams)
        streams_followed = 0;
    return expect_arguments(count, wanted) && read_timeout(args[wanted - 1], timeout_s)
               ? read_capsule(args[0], name)
               : NULL;
}
