#include "replay/priority/priorities.h"

#include <float.h>

#include "gpu/transfer.h"
#include "replay/fetch.h"
#include "replay/priority/powers.h"
#include "replay/resize.h"
#include "tensor/copy.h"

#define WEIGHTS_AT_ONCE 256

rlshm_result require_prioritized(const table_layout *layout, const char *what) {
    return layout_is_prioritized(layout)
               ? RLSHM_OK
               : fail(RLSHM_E_SCHEMA, "%s needs a table that was made with alpha=", what);
}

rlshm_result read_numbers(const rlshm_array *given, rlshm_dtype dtype, const char *what, void **out) {
    AUTO_FREE rlshm_array *fetched = NULL;
    TRY(array_check(given));
    if (given->device)
        TRY(fetch_to_host(given, 1, &fetched));
    rlshm_array dense = {NULL, dtype, given->ndim, given->shape};
    uint64_t count = array_elements(given);
    if (count > INT32_MAX)
        return fail(RLSHM_E_SCHEMA, "one call takes at most %d %s", INT32_MAX, what);
    *out = dense.data = calloc(count + 1, rlshm_dtype_size(dtype));
    if (!*out)
        return fail_memory();
    if (count > 0 && (given->dtype == RLSHM_BOOL || !dtype_converts(dtype, given->dtype) ||
                      !array_copy_range(&dense, fetched ? fetched : given, 0, count, false)))
        return fail(RLSHM_E_SCHEMA, "%s are %s, not %s", what, dtype == RLSHM_INT64 ? "integers" : "numbers",
                    ARRAY_TEXT(given));
    return RLSHM_OK;
}

/* Returns how many elements of `like` one priority covers, or 0 if the shapes do not match. Axes of one
 * element are ignored, so [n, 1] will do for [n]. */
static uint64_t spread_of(const rlshm_array *priorities, const rlshm_array *like) {
    int axis = 0;
    for (int given = 0; given < priorities->ndim; given++) {
        while (priorities->shape[given] != 1 && axis < like->ndim && like->shape[axis] == 1)
            axis++;
        if (priorities->shape[given] != 1 &&
            (axis == like->ndim || like->shape[axis++] != priorities->shape[given]))
            return 0;
    }
    uint64_t spread = array_elements(&(rlshm_array){.ndim = like->ndim - axis, .shape = like->shape + axis});
    return MAX(spread, 1);
}

static uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

void weights_of(float *leaves, size_t count, float least, float beta) {
    /* Positive floats are ordered as their bits are. 0 wraps around, and negative ones are above the rest. */
    uint32_t lowest = bits_of(least) - 1;
    for (size_t i = 0; i < count; i++)
        lowest = MIN(lowest, bits_of(leaves[i]) - 1);
    memcpy(&least, &(uint32_t){lowest + 1}, sizeof least);
    for (size_t at = 0; at < count; at += WEIGHTS_AT_ONCE) {
        double ratios[WEIGHTS_AT_ONCE];
        size_t size = MIN(WEIGHTS_AT_ONCE, count - at);
        for (size_t i = 0; i < size; i++)
            ratios[i] = leaves[at + i] > 0 ? (double)least / leaves[at + i] : 1;
        powers_of(ratios, 0, beta, size, leaves + at);
    }
}

rlshm_result priorities_check(const table_layout *layout, const rlshm_array *priorities,
                              const rlshm_array *like) {
    TRY(require_prioritized(layout, "a priority"));
    TRY(array_check(priorities));
    if (spread_of(priorities, like) == 0)
        return fail(RLSHM_E_SCHEMA, "the priorities are %s, but there must be one, or one for each row of %s",
                    ARRAY_TEXT(priorities),
                    ARRAY_TEXT((&(rlshm_array){NULL, RLSHM_INT64, like->ndim, like->shape})));
    return RLSHM_OK;
}

rlshm_result leaves_of(const table_layout *layout, const rlshm_array *priorities, const rlshm_array *like,
                       const uint8_t *mask, float **out) {
    AUTO_FREE double *values = NULL;
    TRY(priorities_check(layout, priorities, like));
    TRY(read_numbers(priorities, RLSHM_FLOAT64, "priorities", (void **)&values));
    uint64_t count = array_elements(like), spread = spread_of(priorities, like);
    ASSERT(spread > 0);
    float *leaves = *out = malloc(count * sizeof *leaves + 1);
    if (!leaves)
        return fail_memory();
    uint64_t given = count / spread;
    powers_of(values, PRIORITY_EPSILON, layout->alpha, given, leaves);
    for (uint64_t i = 0; i < given; i++)
        if (UNLIKELY(!(values[i] >= 0 && values[i] <= FLT_MAX && leaves[i] <= MAX_LEAF)) &&
            (!mask || spread > 1 || mask[i]))
            return fail(RLSHM_E_SCHEMA,
                        "priority %" PRIu64
                        " is %g, and a priority is from 0 to %g, and to the power alpha at most %g",
                        i, values[i], FLT_MAX, MAX_LEAF);
    for (uint64_t i = count; spread > 1 && i-- > 0;)
        leaves[i] = leaves[i / spread];
    return RLSHM_OK;
}

/* If this client dies midway, the hazard slot tells the supervisor to refresh the tree. */
static rlshm_result change_leaves(const table_binding *binding, const int64_t *ids, const float *leaves,
                                  size_t count) {
    AUTO(hazard_slot_release_at) hazard_slot *hazard = NULL;
    TRY(binding_take_hazard(&binding->binding, &hazard));
    atomic_store(&hazard->value, PRIORITY_HAZARD);
    priority_tree_change(binding_tree(binding), ids, leaves, count);
    priority_tree_refresh_ids(binding_tree(binding), ids, count);
    return RLSHM_OK;
}

void leaf_drop(const rlshm_table *table, const table_binding *binding, int64_t id) {
    if (!table->resource.job->connection.read_only)
        change_leaves(binding, &id, &(float){0}, 1); /* on failure, the next sampler of this id tries */
}

rlshm_result leaves_sweep(rlshm_table *table, const window *window) {
    table_binding *binding = (table_binding *)window->binding;
    uint64_t next = MAX(binding->swept, window->first), end = window->first + window->count;
    for (size_t count = 1; next < end && !table->resource.job->connection.read_only;
         count = HEADERS_AT_ONCE) {
        wanted_row rows[HEADERS_AT_ONCE];
        int64_t gone[HEADERS_AT_ONCE];
        size_t passed = 0, dropped = 0;
        count = MIN(count, end - next);
        for (size_t i = 0; i < count; i++)
            rows[i] = (wanted_row){.id = next + i};
        TRY(resource_add_context(&table->resource, table_read_headers(table, window, rows, count)));
        for (; passed < count && !row_is_readable(window, &rows[passed]); passed++)
            if (rows[passed].stored)
                gone[dropped++] = (int64_t)rows[passed].id;
        if (dropped)
            TRY(change_leaves(binding, gone, (float[HEADERS_AT_ONCE]){0}, dropped));
        next += passed;
        binding->swept = next;
        if (passed < count)
            break;
    }
    return RLSHM_OK;
}

static rlshm_result update(rlshm_table *table, const table_binding *binding, const rlshm_array *ids,
                           const rlshm_array *priorities) {
    AUTO_FREE int64_t *wanted = NULL;
    AUTO_FREE float *leaves = NULL;
    TRY(read_numbers(ids, RLSHM_INT64, "ids", (void **)&wanted));
    size_t count = array_elements(ids);
    if (count * CACHE_LINE >= LONG_COPY_BYTES)
        will_block();
    TRY(leaves_of(&binding->layout, priorities, ids, NULL, &leaves));
    /* A leaf holds a 31-bit wrap count, so ids outside the window are dropped: they could alias. */
    window window = window_now(binding);
    id_range stale = given_ids_count_update(&table->given);
    for (size_t i = 0; i < count; i++) {
        uint64_t id = (uint64_t)wanted[i];
        wanted[i] = window_has(&window, id) && id - stale.first >= stale.count ? wanted[i] : -1;
    }
    return change_leaves(binding, wanted, leaves, count);
}

/* Opens the current window, and fails unless the table is prioritized. A table with no fields, as after a
 * clear(), gives an empty window. */
static rlshm_result prioritized_window(rlshm_table *table, double timeout_s, window *out) {
    TRY(table_current_window(table, timeout_s, out));
    return table->alpha >= 0 ? RLSHM_OK
                             : resource_add_context(&table->resource,
                                                    require_prioritized(&(table_layout){0}, "a priority"));
}

rlshm_result rlshm_table_update_priorities(rlshm_table *table, const rlshm_array *ids,
                                           const rlshm_array *priorities, double timeout_s) {
    ENTER_TABLE(table);
    window window;
    TRY(job_require_writable(table->resource.job));
    waiter wait = waiter_start(timeout_s);
    if (ids->device)
        TRY(resource_add_context(&table->resource, gpu_await_stream(ids->device, &wait)));
    if (priorities->device && priorities->device != ids->device)
        TRY(resource_add_context(&table->resource, gpu_await_stream(priorities->device, &wait)));
    for (;;) {
        TRY(prioritized_window(table, timeout_s, &window));
        if (!window.binding) {
            given_ids_count_update(&table->given);
            return RLSHM_OK;
        }
        TRY(resource_add_context(&table->resource, update(table, window.binding, ids, priorities)));
        rlshm_result result = resize_check_missed(table, window.binding, &wait);
        if (result != RESULT_STALE)
            return result;
    }
}

static rlshm_result read_priorities(rlshm_table *table, const int64_t *ids, int64_t count, double *priorities,
                                    double timeout_s) {
    ENTER_TABLE(table);
    window window;
    TRY(prioritized_window(table, timeout_s, &window));
    for (int64_t i = 0; i < count; i++) {
        wanted_row row = {.id = (uint64_t)ids[i]};
        double leaf =
                   window_has(&window, row.id) ? priority_tree_leaf(binding_tree(window.binding), row.id) : 0,
               alpha = table->alpha;
        if (leaf > 0 && window.frames)
            TRY(resource_add_context(&table->resource, table_read_headers(table, &window, &row, 1)));
        if (!(leaf > 0) || (window.frames && !row_is_readable(&window, &row)))
            priorities[i] = NAN;
        else
            priorities[i] = alpha == 0 ? 1 : fmax(pow(leaf, 1 / alpha) - PRIORITY_EPSILON, 0);
    }
    return window_check_live(&window);
}

rlshm_result rlshm_table_priorities(rlshm_table *table, const int64_t *ids, int64_t count, double *priorities,
                                    double timeout_s) {
    rlshm_result result = RESULT_STALE;
    while (result == RESULT_STALE)
        result = read_priorities(table, ids, count, priorities, timeout_s);
    return result;
}
