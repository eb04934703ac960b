/* Creates the module rlshm._core from the other files' lists of functions. */
#define BINDING_IMPORTS_NUMPY
#include "python/binding/binding.h"

static FUNCTION(gpu_count) {
    int found;
    return CALL(rlshm_gpu_count(&found)) ? PyLong_FromLong(found) : NULL;
}

static PyMethodDef functions[] = {METHOD(import_torch), METHOD(gpu_count), METHOD(recycled_bytes), {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "rlshm._core", .m_size = -1,
                                 .m_methods = functions};

/* Returns a dict from each type's name to its rlshm_dtype. */
static PyObject *dtype_codes(void) {
    OWNED *codes = PyDict_New();
    for (rlshm_dtype dtype = RLSHM_BOOL; codes && rlshm_dtype_name(dtype); dtype++) {
        OWNED *code = PyLong_FromLong(dtype);
        if (!code || PyDict_SetItemString(codes, rlshm_dtype_name(dtype), code) < 0)
            return NULL;
    }
    return Py_XNewRef(codes);
}

PyMODINIT_FUNC PyInit__core(void) {
    if (_import_array() < 0 || !calls_init() || !batches_init())
        return NULL;
    OWNED *module = PyModule_Create(&definition);
    OWNED *codes = module ? dtype_codes() : NULL;
    if (!codes || PyModule_AddObjectRef(module, "DTYPES", codes) < 0 ||
        PyModule_AddIntConstant(module, "MAX_DIMS", RLSHM_MAX_DIMS) < 0 ||
        PyModule_AddStringConstant(module, "VERSION", RLSHM_VERSION) < 0)
        return NULL;
    PyMethodDef *const lists[] = {job_functions,
                                  table_functions,
                                  sample_functions,
                                  cursor_functions,
                                  weights_functions,
                                  publish_functions,
                                  loop_functions,
                                  store_functions,
                                  queue_functions,
                                  group_functions,
                                  mirror_functions,
                                  module_functions,
                                  dataset_functions,
                                  selection_functions,
                                  description_functions,
                                  tensordict_functions,
                                  NULL};
    for (PyMethodDef *const *each = lists; *each; each++)
        if (PyModule_AddFunctions(module, *each) < 0)
            return NULL;
    return Py_NewRef(module);
}
