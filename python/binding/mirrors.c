/* The module's functions for mirrors, and for what else rlshm keeps on GPUs. */
#include "python/binding/binding.h"

#define MIRROR_CAPSULE "mirror"

typedef struct {
    sample_source source;
    bool is_closed; /* by the user, and not only dropped */
} mirror_state;

static void drop_mirror(PyObject *capsule) {
    mirror_state *state = PyCapsule_GetPointer(capsule, MIRROR_CAPSULE);
    schema_cache_free(state->source.schema_cache);
    (state->is_closed ? rlshm_mirror_close : rlshm_mirror_discard)(state->source.mirror);
    free(state);
}

const sample_source *mirror_source(PyObject *object) {
    bool is_mirror = PyCapsule_IsValid(object, MIRROR_CAPSULE);
    return is_mirror ? &((mirror_state *)PyCapsule_GetPointer(object, MIRROR_CAPSULE))->source : NULL;
}

/* (table, device, paths or None, is_torch, timeout) -> (mirror, its bytes) */
static FUNCTION(mirror_open) {
    double timeout_s;
    int64_t device;
    path_list paths = {0};
    rlshm_mirror_options options = {0};
    table_state *table = table_begin(args, count, 5, &timeout_s);
    if (!table || !read_integer(args[1], &device) || !read_paths(args[2], "fields=", paths, &options.fields))
        return NULL;
    mirror_state *state = calloc(1, sizeof *state);
    OWNED *capsule = state ? PyCapsule_New(state, MIRROR_CAPSULE, drop_mirror) : NULL;
    if (!capsule) {
        free(state);
        return PyErr_NoMemory();
    }
    sample_source *source = &state->source;
    source->device = options.device = (int)device;
    source->is_mirrored = true;
    source->framework = framework_of(args[3]);
    if ((device && !follow_stream(source->device)) || !follow_leftovers() ||
        !CALL(rlshm_table_mirror(table->table, &options, &source->mirror, timeout_s)))
        return NULL;
    source->schema_cache =
        schema_cache_new(rlshm_mirror_schema(source->mirror), rlshm_table_name(table->table));
    return source->schema_cache
               ? Py_BuildValue("OK", capsule, (unsigned long long)rlshm_mirror_bytes(source->mirror))
               : NULL;
}

/* (mirror, None). The mirror is freed with its capsule, which another thread's call may still hold. */
static FUNCTION(mirror_close) {
    mirror_state *state = begin_timed(args, count, 2, MIRROR_CAPSULE, &(double){0});
    if (!state || !follow_stream(state->source.device) || !follow_leftovers())
        return NULL;
    state->is_closed = true;
    Py_RETURN_NONE;
}

/* (mirror, timeout) */
static FUNCTION(mirror_refresh) {
    double timeout_s;
    mirror_state *state = begin_timed(args, count, 2, MIRROR_CAPSULE, &timeout_s);
    if (!state || !follow_stream(state->source.device) ||
        !CALL(rlshm_mirror_refresh(state->source.mirror, timeout_s)))
        return NULL;
    Py_RETURN_NONE;
}

/* (mirror, count, slice_len or None, out or None, options, timeout) -> as sample_from() */
static FUNCTION(mirror_sample) {
    double timeout_s;
    mirror_state *state = begin_timed(args, count, 6, MIRROR_CAPSULE, &timeout_s);
    if (!state)
        return NULL;
    sample_source source = state->source;
    return sample_from(&source, args + 1, timeout_s);
}

/* (device) -> a cudaStream_t */
static FUNCTION(gpu_background_stream) {
    int64_t device;
    void *stream;
    if (!expect_arguments(count, 1) || !read_integer(args[0], &device) ||
        !CALL(rlshm_gpu_background_stream((int)device, &stream)))
        return NULL;
    return PyLong_FromVoidPtr(stream);
}

/* (timeout) */
static FUNCTION(gpu_release) {
    double timeout_s;
    if (!expect_arguments(count, 1) || !read_timeout(args[0], &timeout_s) || !follow_leftovers() ||
        !CALL(rlshm_gpu_release(timeout_s)))
        return NULL;
    Py_RETURN_NONE;
}

PyMethodDef mirror_functions[] = {METHOD(mirror_open),
                                  METHOD(mirror_close),
                                  METHOD(mirror_refresh),
                                  METHOD(mirror_sample),
                                  METHOD(gpu_background_stream),
                                  METHOD(gpu_release),
                                  {0}};
