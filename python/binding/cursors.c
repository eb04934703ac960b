/* The module's functions for a table's cursors. */
#include "python/binding/binding.h"

/* (table, name, slice_len or 0, timeout) -> (slice_len, rows missed) */
static FUNCTION(cursor_open) {
    double timeout_s;
    const char *name;
    int64_t slice_len;
    rlshm_cursor_status status;
    table_state *state = table_begin(args, count, 4, &timeout_s);
    if (!state || !read_text(args[1], &name) || !read_integer(args[2], &slice_len) ||
        !CALL(rlshm_cursor_open(state->table, name, (uint64_t)slice_len, &status, timeout_s)))
        return NULL;
    return Py_BuildValue("KK", (unsigned long long)status.slice_len, (unsigned long long)status.missed);
}

/* (table, count, slice_len, None, options, is_torch, device, name, at_least, timeout) -> (batch, slices
 * taken) */
static FUNCTION(cursor_take) {
    double timeout_s;
    int64_t device;
    sample_source source = {0};
    table_state *state = table_begin(args, count, 10, &timeout_s);
    if (!state || !read_integer(args[6], &device) || !read_text(args[7], &source.cursor) ||
        !read_integer(args[8], &source.at_least) || !await_schema(state, &timeout_s))
        return NULL;
    source.table = state->table;
    source.schema_cache = state->schema_cache;
    source.framework = framework_of(args[5]);
    source.device = (int)device;
    return sample_from(&source, args + 1, timeout_s);
}

/* (table, name, timeout) */
static FUNCTION(cursor_remove) {
    double timeout_s;
    const char *name;
    table_state *state = table_begin(args, count, 3, &timeout_s);
    return state && read_text(args[1], &name) && CALL(rlshm_cursor_remove(state->table, name, timeout_s))
               ? Py_NewRef(Py_None)
               : NULL;
}

PyMethodDef cursor_functions[] = {METHOD(cursor_open), METHOD(cursor_take), METHOD(cursor_remove), {0}};
