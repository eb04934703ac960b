/* rlshm_table_update(): checks a caller's values, and gives rows new cells (cells.h) that hold them. */
#include "base/pool.h"
#include "gpu/transfer.h"
#include "replay/fields/cells.h"
#include "replay/priority/priorities.h"
#include "replay/resize.h"
#include "tensor/copy.h"

/* Threads share a large update by id, in runs of this many, so that a repeated id ends with its last value.
 */
#define SHARED_RUN 8
#define MAX_SHARES 8

typedef struct {
    cell_pool pool;
    int64_t *ids;
    size_t count;
    const char *columns[RLSHM_MAX_FIELDS]; /* dense, and NULL for a field that keeps its value */
    void *converted[RLSHM_MAX_FIELDS];
    rlshm_array *fetched;
    cell_seat *seats[MAX_SHARES];
    size_t shares;
    bool bypasses_cache;
    _Atomic int64_t updated;
} update;

static void update_deinit(update *self) {
    for (size_t i = 0; i < self->shares; i++)
        seat_release(self->seats[i]);
    for (size_t f = 0; f < COUNT_OF(self->converted); f++)
        free(self->converted[f]);
    free(self->fetched);
    free(self->ids);
}

static rlshm_result check_values(const field *field, const char *path, const rlshm_array *ids,
                                 const rlshm_array *values) {
    if (!field || !field->is_mutable)
        return fail(RLSHM_E_SCHEMA,
                    field ? "field %s is not in mutable=, which is given when the table is made"
                          : "there is no field %s",
                    path);
    bool fits = array_has_shape(values, ids->ndim, &field->like);
    for (int axis = 0; fits && axis < ids->ndim; axis++)
        fits = values->shape[axis] == ids->shape[axis];
    if (!fits || !dtype_converts(field->like.dtype, values->dtype))
        return fail(RLSHM_E_SCHEMA, "field %s is %s and the ids are %s, so its values cannot be %s", path,
                    ARRAY_TEXT(&field->like), ARRAY_TEXT(ids), ARRAY_TEXT(values));
    return RLSHM_OK;
}

static rlshm_result add_column(update *self, const char *path, const rlshm_array *ids,
                               const rlshm_array *values) {
    const table_layout *layout = self->pool.layout;
    const field *field = layout_find(layout, path);
    TRY(check_values(field, path, ids, values));
    size_t f = (size_t)(field - layout->fields);
    if (self->columns[f])
        return fail(RLSHM_E_SCHEMA, "field %s is given twice", path);
    self->columns[f] = values->data;
    if (values->dtype == field->like.dtype && array_is_dense(values))
        return RLSHM_OK;
    rlshm_array dense = {NULL, field->like.dtype, values->ndim, values->shape};
    self->columns[f] = self->converted[f] = dense.data = malloc(array_bytes(&dense) + 1);
    if (!dense.data)
        return fail_memory();
    if (!array_copy_range(&dense, values, 0, array_elements(&dense), false))
        return fail(RLSHM_E_SCHEMA, "field %s is %s, and a value given as %s does not fit it", path,
                    ARRAY_TEXT(&field->like), rlshm_dtype_name(values->dtype));
    return RLSHM_OK;
}

/* Checks and converts everything before any row changes. */
static rlshm_result read_values(update *self, const rlshm_array *ids, const rlshm_tree *values,
                                waiter *wait) {
    rlshm_array arrays[1 + RLSHM_MAX_FIELDS] = {*ids};
    size_t count = 1;
    char path[MAX_EXTRAS_BYTES];
    TRY(array_check(ids));
    TRY(tree_check(values));
    if (values->count == 1)
        return fail(RLSHM_E_SCHEMA,
                    "the values of an update are a tree of fields, such as {\"latent\": array}");
    TRY(schema_check(values));
    for (size_t i = 0; i < values->count; i++)
        if (values->nodes[i].kind == RLSHM_ARRAY)
            arrays[count++] = values->nodes[i].array;
    if (any_on_gpu(arrays, count))
        TRY(fetch_after_stream(arrays, count, wait, &self->fetched));
    const rlshm_array *next = self->fetched ? self->fetched : arrays;
    TRY(read_numbers(next++, RLSHM_INT64, "ids", (void **)&self->ids));
    self->count = array_elements(ids);
    for (size_t i = 0; i < values->count; i++)
        if (values->nodes[i].kind == RLSHM_ARRAY)
            TRY(add_column(self, rlshm_tree_path(values, i, path, sizeof path), ids, next++));
    return RLSHM_OK;
}

typedef struct {
    const update *update;
    size_t index;
} row_update;

static void fill_cell(void *context, char *cell, const char *old) {
    const row_update *row = context;
    const table_layout *layout = row->update->pool.layout;
    for (size_t f = 0; f < layout->field_count; f++) {
        const field *field = &layout->fields[f];
        const char *column = row->update->columns[f];
        if (field->is_mutable)
            copy_either_way(cell + field->cell_offset,
                            column ? column + row->index * field->bytes : old + field->cell_offset,
                            field->bytes, row->update->bypasses_cache);
    }
}

static void update_share(void *context, size_t share) {
    update *self = context;
    int64_t updated = 0;
    for (row_update row = {self, 0}; row.index < self->count; row.index++) {
        int64_t id = self->ids[row.index];
        if (id >= 0 && (uint64_t)id / SHARED_RUN % self->shares == share)
            updated += cell_replace(&self->pool, self->seats[share], (uint64_t)id, fill_cell, &row);
    }
    self->updated += updated;
}

static rlshm_result take_seats(update *self, const table_binding *binding, size_t wanted, waiter *wait) {
    while (self->shares < wanted) {
        cell_seat *seat = seat_take(&self->pool, binding->binding.client_slot);
        if (seat)
            self->seats[self->shares++] = seat;
        else if (self->shares)
            break;
        else
            TRY(waiter_pause(wait, MILLISECOND_NS, "one of %d other updates to end", CELL_SEATS));
    }
    return RLSHM_OK;
}

static rlshm_result update_rows(rlshm_table *table, const window *window, const rlshm_array *ids,
                                const rlshm_tree *values, waiter *wait, int64_t *updated) {
    const table_binding *binding = window->binding;
    /* If this client dies, the hazard slot tells the supervisor to free its seats. So it is released last. */
    AUTO(hazard_slot_release_at) hazard_slot *hazard = NULL;
    AUTO(update_deinit) update self = {.pool = cells_of(&binding->layout, binding->shared)};
    TRY(read_values(&self, ids, values, wait));
    id_range stale = given_ids_count_value_update(&table->given);
    for (size_t i = 0; i < self.count; i++)
        if (!window_has(window, (uint64_t)self.ids[i]) || (uint64_t)self.ids[i] - stale.first < stale.count)
            self.ids[i] = -1;
    uint64_t bytes = self.count * binding->layout.cell_bytes;
    if (bytes >= LONG_COPY_BYTES)
        will_block();
    self.bypasses_cache = bytes >= NONTEMPORAL_COPY_BYTES;
    TRY(binding_take_hazard(&binding->binding, &hazard));
    atomic_store(&hazard->value, SEAT_HAZARD);
    TRY(take_seats(&self, binding, bytes >= POOL_WORTH_BYTES ? MAX_SHARES : 1, wait));
    pool_run(update_share, &self, self.shares, bytes);
    *updated = self.updated;
    return RLSHM_OK;
}

rlshm_result rlshm_table_update(rlshm_table *table, const rlshm_array *ids, const rlshm_tree *values,
                                int64_t *updated, double timeout_s) {
    ENTER_TABLE(table);
    TRY(job_require_writable(table->resource.job));
    int64_t unused, *count = updated ? updated : &unused;
    *count = 0;
    for (waiter wait = waiter_start(timeout_s);;) {
        table_binding *binding;
        TRY(table_acquire(table, UNDEFINED_PEEK, &wait, &binding));
        if (!binding)
            return RLSHM_OK;
        window window = window_now(binding);
        TRY(resource_add_context(&table->resource, update_rows(table, &window, ids, values, &wait, count)));
        rlshm_result result = resize_check_missed(table, binding, &wait);
        if (result != RESULT_STALE)
            return result;
    }
}
