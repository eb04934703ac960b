/* Cursors: handing out each stream's rows once, in slices that do not overlap.
 *
 * A cursor has read the header of every id below its position. Its state also lists, for each stream, the
 * last row so far and how many rows have gathered towards the next slice. A slice is complete with its last
 * row, and is found from there by the links. An id whose writer has not finished is listed too, as a hole, so
 * a stopped writer delays only its own stream.
 *
 * A take works on a copy of the state, and copies its slices. It then asks the supervisor (server/cursors.c)
 * to store the new state, which fails if another take has done so first. So no slice is taken twice.
 */
#include "base/options.h"
#include "base/text.h"
#include "replay/columns.h"
#include "replay/fetch.h"
#include "replay/sample/sample.h"

#define MAX_MARKS RLSHM_MAX_STREAMS
/* Twice a power of two above MAX_MARKS. */
#define BUCKETS 16384
#define HOLE 0
/* The timeout is checked once so many attempts have been lost to other takes. */
#define FREE_RACES 64

/* The cursor's state, as the supervisor and checkpoints keep it. */
typedef struct {
    uint64_t position, missed;
    uint64_t forgotten_end; /* one more than the newest id whose mark has had to give way, or 0 */
    struct {
        uint32_t behind; /* the id is `position` - 1 - this */
        uint32_t rows;   /* of its stream that are in no slice yet, or HOLE */
    } marks[MAX_MARKS];
} cursor_state;
static_assert(sizeof(cursor_state) <= MAX_PAYLOAD, "a state is one payload");

typedef struct {
    uint64_t id;
    uint32_t rows;
    uint16_t next; /* one more than the index of the next mark in its bucket, or 0 */
    bool is_used;
} mark;

/* One attempt at a take. */
typedef struct {
    rlshm_table *table;
    const char *name;
    window window;
    cursor_reply stored;
    uint64_t position, missed, forgotten_end;
    int64_t *ids; /* of the slices so far */
    size_t taken, wanted;
    size_t touched; /* the most slices of the output that have been written */
    uint16_t buckets[BUCKETS], first_free, high_water;
    mark marks[MAX_MARKS];
    cursor_state state;
} take;

/* ---- Marks, in a hash table by id ---- */

static uint16_t *link_to(take *self, uint64_t id) {
    uint16_t *link = &self->buckets[id % BUCKETS];
    while (*link && self->marks[*link - 1].id != id)
        link = &self->marks[*link - 1].next;
    return link;
}

static mark *mark_find(take *self, uint64_t id) {
    uint16_t number = *link_to(self, id);
    return number ? &self->marks[number - 1] : NULL;
}

/* How many rows are missed if a mark is given up. */
static uint32_t rows_at_stake(uint32_t rows) {
    return rows == HOLE ? 1 : rows;
}

/* Returns the mark's rows. */
static uint32_t mark_remove(take *self, mark *gone) {
    *link_to(self, gone->id) = gone->next;
    gone->next = self->first_free;
    gone->is_used = false;
    self->first_free = (uint16_t)(gone - self->marks + 1);
    return gone->rows;
}

/* Streams that have ended leave their marks behind, so the oldest gives way. If that stream goes on after
 * all, visit() refuses it. */
static void mark_make_room(take *self) {
    mark *oldest = self->marks;
    for (mark *each = self->marks; each < self->marks + MAX_MARKS; each++)
        oldest = each->id < oldest->id ? each : oldest;
    self->forgotten_end = MAX(self->forgotten_end, oldest->id + 1);
    self->missed += rows_at_stake(mark_remove(self, oldest));
}

static void mark_add(take *self, uint64_t id, uint32_t rows) {
    if (!self->first_free && self->high_water == MAX_MARKS)
        mark_make_room(self);
    uint16_t number = self->first_free ? self->first_free : ++self->high_water;
    self->first_free = self->first_free ? self->marks[number - 1].next : 0;
    self->marks[number - 1] = (mark){id, rows, self->buckets[id % BUCKETS], true};
    self->buckets[id % BUCKETS] = number;
}

/* ---- The state ---- */

static rlshm_result cursor_call(rlshm_table *table, const table_binding *binding, request ask, reply *out,
                                waiter *wait) {
    ask.subject = binding->binding.resource_id;
    return job_call(table->resource.job, &ask, out, wait);
}

/* Rows that have left the table since the last take are counted as missed. A cursor that does not exist is
 * made at the id `start`. */
static rlshm_result state_get(take *self, uint64_t slice_len, uint64_t start, waiter *wait) {
    cursor_state *state = &self->state;
    size_t head = offsetof(cursor_state, marks);
    memset(state, 0, head);
    state->position = start;
    AUTO(reply_deinit) reply got = {0};
    cursor_request wanted = {.slice_len = slice_len};
    request ask = {.op = OP_CURSOR_GET,
                   .name = self->name,
                   .fields = STRUCT_AT(&wanted),
                   .payload = (char *)state,
                   .payload_bytes = head,
                   .reply_fields = STRUCT_AT(&self->stored)};
    TRY(cursor_call(self->table, self->window.binding, ask, &got, wait));
    TRY(window_open(self->table, self->window.binding, wait, &self->window));
    TRY(window_check_live(&self->window));
    fault_point("window.opened");
    size_t bytes = MIN(got.payload_bytes, sizeof *state);
    if (bytes >= head)
        memcpy(state, got.payload, bytes);
    self->position = MAX(state->position, self->window.first);
    self->missed = state->missed + self->position - state->position;
    self->forgotten_end = state->forgotten_end;
    memset(self->buckets, 0, sizeof self->buckets);
    self->first_free = self->high_water = 0;
    for (size_t i = 0; head + (i + 1) * sizeof *state->marks <= bytes; i++) {
        uint64_t id = state->position - 1 - state->marks[i].behind;
        if (window_has(&self->window, id) && !mark_find(self, id))
            mark_add(self, id, state->marks[i].rows);
        else
            self->missed += rows_at_stake(state->marks[i].rows);
    }
    return RLSHM_OK;
}

/* Gives RESULT_STALE if another take has moved the cursor. */
static rlshm_result state_set(take *self, waiter *wait) {
    cursor_state *state = &self->state;
    size_t count = 0;
    state->position = self->position;
    state->missed = self->missed;
    state->forgotten_end = self->forgotten_end;
    for (const mark *each = self->marks; each < self->marks + self->high_water; each++)
        if (each->is_used)
            state->marks[count++] =
                (typeof(*state->marks)){(uint32_t)(self->position - 1 - each->id), each->rows};
    cursor_request follows = {.version = self->stored.version};
    cursor_reply moved = {0};
    request ask = {.op = OP_CURSOR_SET,
                   .name = self->name,
                   .fields = STRUCT_AT(&follows),
                   .payload = (char *)state,
                   .payload_bytes = offsetof(cursor_state, marks) + count * sizeof *state->marks,
                   .reply_fields = STRUCT_AT(&moved)};
    TRY(cursor_call(self->table, self->window.binding, ask, NULL, wait));
    return moved.version ? RLSHM_OK : RESULT_STALE;
}

/* ---- Finding slices ---- */

/* Adds the slice that ends at `last`. If its first rows are gone, the others start the stream's next slice.
 */
static rlshm_result add_slice(take *self, wanted_row last) {
    uint64_t length = self->stored.slice_len, found = 0;
    int64_t *ids = self->ids + self->taken * length;
    for (wanted_row row = last; row_is_readable(&self->window, &row);) {
        ids[length - ++found] = (int64_t)row.id;
        if (found == length || row.previous_id >= row.id)
            break;
        row = (wanted_row){.id = row.previous_id};
        TRY(table_read_headers(self->table, &self->window, &row, 1));
    }
    self->taken += found == length;
    self->missed += length - found;
    if (found < length)
        mark_add(self, last.id, (uint32_t)found);
    return RLSHM_OK;
}

static rlshm_result visit(take *self, const wanted_row *row) {
    if (!row->stored) {
        /* In this order, or a row that is overwritten between the two would pass for a gap. */
        bool may_come = binding_may_yet_store(self->window.binding, row->id);
        if (row->id < window_now(self->window.binding).first)
            self->missed++;
        else if (may_come)
            mark_add(self, row->id, HOLE);
        return RLSHM_OK;
    }
    mark *before = row->previous_id < row->id ? mark_find(self, row->previous_id) : NULL;
    if (!before && row->previous_id < MIN(row->id, self->forgotten_end) &&
        window_has(&self->window, row->previous_id))
        return fail(
            RLSHM_E_NO_SPACE,
            "a cursor follows at most %d streams, each writer's environments being one each: use fewer, and "
            "clear() the table or let these rows be overwritten",
            MAX_MARKS);
    if (before && before->rows == HOLE) {
        mark_add(self, row->id, HOLE);
        return RLSHM_OK;
    }
    uint32_t rows = (before ? mark_remove(self, before) : 0) + 1;
    if (!row_is_readable(&self->window, row))
        self->missed += rows;
    else if (rows < self->stored.slice_len)
        mark_add(self, row->id, rows);
    else
        return add_slice(self, *row);
    return RLSHM_OK;
}

static rlshm_result visit_holes(take *self) {
    AUTO_FREE uint64_t *holes = malloc(((size_t)self->high_water + 1) * sizeof *holes);
    size_t count = 0;
    if (!holes)
        return fail_memory();
    for (const mark *each = self->marks; each < self->marks + self->high_water; each++)
        if (each->is_used && each->rows == HOLE)
            holes[count++] = each->id;
    qsort(holes, count, sizeof *holes, compare_leading_uint64);
    for (size_t i = 0; i < count && self->taken < self->wanted; i++) {
        wanted_row row = {.id = holes[i]};
        mark *hole = mark_find(self, row.id);
        if (!hole)
            continue;
        mark_remove(self, hole);
        TRY(table_read_headers(self->table, &self->window, &row, 1));
        TRY(visit(self, &row));
    }
    return RLSHM_OK;
}

static rlshm_result find_slices(take *self) {
    TRY(visit_holes(self));
    for (uint64_t end = self->window.first + self->window.count;
         self->position < end && self->taken < self->wanted;) {
        wanted_row rows[HEADERS_AT_ONCE];
        size_t count = MIN(HEADERS_AT_ONCE, end - self->position);
        for (size_t i = 0; i < count; i++)
            rows[i] = (wanted_row){.id = self->position + i};
        TRY(table_read_headers(self->table, &self->window, rows, count));
        for (size_t i = 0; i < count && self->taken < self->wanted; i++, self->position++)
            TRY(visit(self, &rows[i]));
    }
    return RLSHM_OK;
}

/* ---- The public calls ---- */

static rlshm_result take_new(rlshm_table *table, const char *name, take **out) {
    TRY(name_check("cursor", name, ""));
    take *self = *out = malloc(sizeof *self);
    if (!self)
        return fail_memory();
    self->table = table;
    self->name = name;
    self->touched = 0;
    return RLSHM_OK;
}

static rlshm_result take_bind(take *self, uint64_t slice_len, waiter *wait) {
    table_binding *binding;
    TRY(table_acquire(self->table, UNDEFINED_AWAIT, wait, &binding));
    if (slice_len > binding->layout.capacity || slice_len > INT32_MAX)
        return resource_add_context(&self->table->resource,
                                    fail(RLSHM_E_SCHEMA, "a slice has 1 to %" PRIu64 " rows, not %" PRIu64,
                                         binding->layout.capacity, slice_len));
    self->window.binding = binding;
    return RLSHM_OK;
}

rlshm_result rlshm_cursor_open(rlshm_table *table, const char *name, uint64_t slice_len,
                               rlshm_cursor_status *status, double timeout_s) {
    ENTER_TABLE(table);
    AUTO_FREE take *self = NULL;
    TRY(take_new(table, name, &self));
    rlshm_result result = RESULT_STALE;
    for (waiter wait = waiter_start(timeout_s); result == RESULT_STALE;) {
        TRY(take_bind(self, slice_len, &wait));
        result = state_get(self, slice_len, window_now(self->window.binding).first, &wait);
    }
    TRY(result);
    *status = (rlshm_cursor_status){.slice_len = self->stored.slice_len, .missed = self->missed};
    return RLSHM_OK;
}

rlshm_result rlshm_cursor_remove(rlshm_table *table, const char *name, double timeout_s) {
    TRY(name_check("cursor", name, ""));
    return table_request(table, (request){.op = OP_CURSOR_REMOVE, .name = name}, timeout_s);
}

/* Copies the slices that were found. One that has lost a row meanwhile is missed, and the others move up. */
static rlshm_result copy_slices(take *self, const rlshm_selection *selection, const rlshm_array *fields) {
    const table_layout *layout = &self->window.binding->layout;
    size_t length = self->stored.slice_len;
    rlshm_array by_field[RLSHM_MAX_FIELDS];
    char *columns[RLSHM_MAX_FIELDS];
    columns_at(layout, selection_spread(selection, layout, fields, by_field), 0, columns);
    for (bool whole = false; !whole;) {
        whole = true;
        TRY(table_fetch_selected(self->table, &self->window, self->ids, self->taken * length, columns,
                                 &whole));
        const sample found = {.ids = self->ids, .length = length};
        size_t kept = 0;
        for (size_t i = 0; i < self->taken; i++)
            if (!slice_is_missing(&found, i))
                memmove(self->ids + kept++ * length, self->ids + i * length, length * sizeof *self->ids);
        self->missed += (self->taken - kept) * length;
        self->taken = kept;
    }
    return RLSHM_OK;
}

/* One attempt, which state_set() makes final. It gives RESULT_AGAIN after a wait for rows. */
static rlshm_result collect_slices(take *self, const rlshm_cursor_options *options, const rlshm_array *fields,
                                   waiter *wait) {
    rlshm_table *table = self->table;
    /* If the cursor is missing, the table had no fields when it was opened, or has been cleared since. */
    TRY(state_get(self, (uint64_t)options->slice_len, 0, wait));
    const table_binding *binding = self->window.binding;
    for (self->taken = 0;;) {
        size_t before = self->taken;
        TRY(resource_add_context(&table->resource, find_slices(self)));
        TRY(table_require_order(table, binding, self->window.first));
        if (self->taken < (size_t)options->at_least) {
            TRY(waiter_sleep(wait, &binding->shared->committed, "%" PRId64 " new slices in table \"%s\"",
                             options->at_least, table->resource.name));
            return RESULT_AGAIN;
        }
        fault_point("cursor.found");
        size_t found = self->taken;
        self->touched = MAX(self->touched, found);
        if (found > before)
            TRY(resource_add_context(&table->resource, copy_slices(self, options->selection, fields)));
        if (self->taken == found)
            break;
    }
    TRY(window_check_live(&self->window));
    given_ids_add(&table->given, self->window.first + self->window.count, MAX_BATCHES_AHEAD);
    return RLSHM_OK;
}

rlshm_result cursor_take_fresh(sample *sample, table_binding *binding, waiter *wait) {
    AUTO_FREE take *self = NULL;
    TRY(take_new(sample->table, sample->options->fresh, &self));
    /* A slice that turns out not to be whole leaves ids behind, so the take has its own. */
    AUTO_FREE int64_t *ids = malloc(sample->slices * sample->length * sizeof *ids);
    if (!ids)
        return fail_memory();
    self->window.binding = binding;
    self->ids = ids;
    self->wanted = sample->slices;
    rlshm_cursor_options options = {.slice_len = sample->options->slice_len, .selection = sample->selection};
    TRY(collect_slices(self, &options, sample->batch_fields, wait));
    memcpy(sample->ids, ids, self->taken * sample->length * sizeof *ids);
    memset(sample->ids + self->taken * sample->length, NO_ROW,
           (self->touched - self->taken) * sample->length * sizeof *sample->ids);
    if (sample->leaves)
        memset(sample->leaves, 0, self->taken * sizeof *sample->leaves); /* which gives weights of 1 */
    if (self->touched > self->taken) {
        fault_point("sample.refilling");
        TRY(sample_fill(sample, binding, wait));
    }
    /* Last, since a failure after it would lose the slices. */
    return state_set(self, wait);
}

static rlshm_result check_take(rlshm_table *table, const rlshm_cursor_options *options,
                               const rlshm_batch *batch, const table_layout *layout) {
    TRY(job_require_writable(table->resource.job));
    TRY(selection_check(options->selection, table));
    if (selection_has_future(options->selection))
        return fail(RLSHM_E_SCHEMA, "future= does not go with a cursor");
    if (options->slice_len < 1 || !batch->ids)
        return fail(RLSHM_E_SCHEMA, "a take needs a slice_len, and room for the ids");
    if (options->at_least < 0 || options->at_least > options->count)
        return fail(RLSHM_E_SCHEMA, "at_least= is from 0 to the %" PRId64 " slices to take, not %" PRId64,
                    options->count, options->at_least);
    if ((uint64_t)options->at_least > layout->capacity / (uint64_t)options->slice_len)
        return fail(RLSHM_E_SCHEMA, "%" PRId64 " slices of %" PRId64 " rows are more than the table holds",
                    options->at_least, options->slice_len);
    return columns_check_output(selection_outputs(options->selection, layout), batch->fields,
                                &(leading_axes){2, {options->count, options->slice_len}});
}

rlshm_result rlshm_cursor_take(rlshm_table *table, const char *name, const rlshm_cursor_options *options,
                               rlshm_batch *batch, double timeout_s) {
    ENTER_TABLE(table);
    rlshm_cursor_options chosen;
    table_binding *binding;
    AUTO_FREE take *self = NULL;
    waiter wait = waiter_start(timeout_s);
    TRY(OPTIONS_READ(&chosen, options));
    TRY(take_new(table, name, &self));
    TRY(table_acquire(table, UNDEFINED_AWAIT, &wait, &binding));
    TRY(resource_add_context(&table->resource, check_take(table, &chosen, batch, &binding->layout)));
    AUTO(upload_deinit) upload upload = {0};
    size_t outputs = selection_outputs(chosen.selection, &binding->layout)->field_count;
    TRY(resource_add_context(&table->resource, upload_open(batch->fields, outputs, &wait, &upload)));
    self->ids = batch->ids;
    self->wanted = (size_t)chosen.count;
    batch->count = 0;
    rlshm_result result = RESULT_AGAIN;
    for (unsigned lost_races = 0; result == RESULT_AGAIN || result == RESULT_STALE;) {
        if (result == RESULT_STALE && ++lost_races > FREE_RACES)
            TRY(waiter_pause(&wait, 0, "other takes from cursor \"%s\"", name));
        TRY(take_bind(self, (uint64_t)chosen.slice_len, &wait));
        result = collect_slices(self, &chosen, upload.on_host, &wait);
        if (result == RLSHM_OK)
            result = state_set(self, &wait);
    }
    TRY(result);
    batch->count = (int64_t)self->taken;
    return upload_send(&upload);
}
