/* The module's functions that only rlshm.datasets needs. */
#include "python/binding/binding.h"

/* (job, name, timeout) -> an existing table, as an object whose writes bypass the rate limits */
static FUNCTION(table_open_preloading) {
    const char *name;
    double timeout_s;
    rlshm_table *table;
    rlshm_job *job = begin_timed(args, count, 3, JOB_CAPSULE, &timeout_s);
    if (!job || !read_text(args[1], &name) ||
        !CALL(rlshm_table_open(job, name, &(rlshm_table_options){.is_preloading = true}, &table, timeout_s)))
        return NULL;
    return table_capsule(table);
}

/* (row) -> whether some field has a name that ends episodes */
static FUNCTION(row_has_end_field) {
    FLAT_TREE row = {0};
    if (!expect_arguments(count, 1) || !flat_tree_read(args[0], USE_ROW, &row))
        return NULL;
    return PyBool_FromLong(rlshm_row_has_end_field(&row.tree));
}

static PyObject *copy_as_array(const int64_t *numbers, int64_t length) {
    rlshm_array array = {.dtype = RLSHM_INT64, .ndim = 1, .shape = &length};
    PyObject *made = array_new(AS_NUMPY, &array, NULL);
    if (made)
        memcpy(array.data, numbers, (size_t)length * sizeof *numbers);
    return made;
}

/* (table, timeout) -> (ids, each row's episode) */
static FUNCTION(table_episodes) {
    double timeout_s;
    int64_t rows;
    FREED int64_t *ids = NULL;
    FREED int64_t *episodes = NULL;
    table_state *state = table_begin(args, count, 2, &timeout_s);
    if (!state || !CALL(rlshm_table_episodes(state->table, &ids, &episodes, &rows, timeout_s)))
        return NULL;
    OWNED *id_array = copy_as_array(ids, rows);
    OWNED *episode_array = id_array ? copy_as_array(episodes, rows) : NULL;
    return episode_array ? PyTuple_Pack(2, id_array, episode_array) : NULL;
}

PyMethodDef dataset_functions[] = {
    METHOD(table_open_preloading), METHOD(row_has_end_field), METHOD(table_episodes), {0}};
