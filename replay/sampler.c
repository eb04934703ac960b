/* Sampling: choose, copy, and choose again for whatever a writer got to first. */
#include "replay/columns.h"
#include "replay/gather.h"
#include "replay/picker.h"
#include "replay/spill_reader.h"

/* Rounds lost to writers before the caller's timeout and hooks are consulted. */
#define FREE_ROUNDS 64
/* After a fruitless look at every row, rest this many times as long as it took. */
#define REST_FACTOR 4
#define STACK_IDS 1024

typedef struct {
    size_t slices, length;
    const rlshm_array *outputs;
    int64_t *ids; /* a slice with any NO_ROW is still to be drawn */
    generator random;
} sample;

void rlshm_table_seed(rlshm_table *table, uint64_t seed) {
    atomic_store(&table->seed, seed);
    atomic_store(&table->draws, 0);
    atomic_store(&table->seeded_in, process_generation);
}

static generator next_generator(rlshm_table *table) {
    /* The count of draws goes on, so threads that both get here still differ. */
    if (UNLIKELY(atomic_load(&table->seeded_in) != process_generation)) {
        atomic_store(&table->seed, random_entropy());
        atomic_store(&table->seeded_in, process_generation);
    }
    return random_stream(atomic_load(&table->seed), atomic_fetch_add(&table->draws, 1));
}

/* Nearly every id of a window is a stored row, so single rows are copied without a look first. */
static bool draw_blindly(sample *sample, const window *window) {
    generator random = sample->random;
    const uint64_t first = window->first, count = window->count;
    for (size_t i = 0; i < sample->slices; i++)
        sample->ids[i] = (int64_t)(first + random_below(&random, count));
    sample->random = random;
    return gather(window, sample->ids, 0, sample->slices, sample->outputs) == 0;
}

static bool slice_is_missing(const sample *sample, size_t slice) {
    for (size_t i = slice * sample->length; i < (slice + 1) * sample->length; i++)
        if (sample->ids[i] == NO_ROW)
            return true;
    return false;
}

/* Reads the candidates from their last rows back, one step of all at a time, straight into the output. */
static rlshm_result follow_links(sample *sample, picker *picker, wanted_row *rows, size_t count,
                                 size_t *whole) {
    for (size_t before = sample->length; before-- > 0 && count > 0;) {
        size_t kept = 0;
        TRY(spill_fetch(picker->table, picker->window, rows, count, sample->outputs));
        for (const wanted_row *row = rows; row < rows + count; row++)
            if (row->stored && row->step >= before) {
                sample->ids[row->place] = (int64_t)row->id;
                rows[kept++] = (wanted_row){.id = row->previous_id, .place = row->place - 1};
            }
        count = kept;
    }
    *whole = count;
    return RLSHM_OK;
}

/* A slice gets the id of its first row last, so one that failed on the way is still missing. */
static rlshm_result draw_spilled(sample *sample, picker *picker, bool *complete) {
    AUTO_FREE wanted_row *rows = malloc(sample->slices * sizeof *rows);
    if (!rows)
        return fail_memory();
    for (size_t whole = 0, count;; picker->misses_left -= MIN(count - whole, picker->misses_left)) {
        count = 0;
        for (size_t slice = 0; slice < sample->slices; slice++)
            if (slice_is_missing(sample, slice)) {
                rows[count].place = (slice + 1) * sample->length - 1;
                TRY(picker_propose(picker, &rows[count++].id));
            }
        TRY(follow_links(sample, picker, rows, count, &whole));
        *complete = whole == count;
        /* A listed slice fails only if the window has moved on. */
        if (*complete || picker->valid)
            return RLSHM_OK;
    }
}

/* Draws every missing slice once. */
static rlshm_result draw_missing(rlshm_table *table, sample *sample, const window *window, bool *complete) {
    AUTO(picker_deinit) picker picker = picker_start(table, window, sample->length, &sample->random);
    *complete = true;
    if (window->grip->index)
        return draw_spilled(sample, &picker, complete);
    for (size_t first = 0, end; first < sample->slices; first = end + 1) {
        for (end = first; end < sample->slices && slice_is_missing(sample, end);)
            end++;
        if (end == first)
            continue;
        size_t from = first * sample->length, to = end * sample->length;
        rlshm_result result = picker_choose(&picker, end - first, sample->ids + from);
        if (result != RLSHM_OK) {
            memset(sample->ids + from, NO_ROW, (to - from) * sizeof *sample->ids);
            return result;
        }
        *complete &= gather(window, sample->ids, from, to, sample->outputs) == 0;
    }
    return RLSHM_OK;
}

static rlshm_result await_rows(rlshm_table *table, const sample *sample, table_grip *grip, int64_t spent_ns,
                               waiter *wait) {
    char what[RLSHM_MAX_NAME + 64];
    if (sample->length == 1)
        snprintf(what, sizeof what, "a row in table \"%s\"", table->thing.name);
    else
        snprintf(what, sizeof what, "%zu rows of one episode in table \"%s\"", sample->length,
                 table->thing.name);
    TRY(waiter_sleep(wait, &grip->shared->committed, "%s", what));
    /* With no time left the next round is the last, and deserves its chance. */
    if (spent_ns > 100 * MICROSECOND_NS && waiter_left_ns(wait) > REST_FACTOR * spent_ns)
        TRY(waiter_pause(wait, REST_FACTOR * spent_ns, "%s", what));
    return RLSHM_OK;
}

static rlshm_result draw(rlshm_table *table, sample *sample, table_grip *grip, waiter *wait) {
    window window = window_now(grip);
    if (sample->length > 1 || window.count == 0 || grip->index)
        memset(sample->ids, NO_ROW, sample->slices * sample->length * sizeof *sample->ids);
    else if (LIKELY(draw_blindly(sample, &window)))
        return RLSHM_OK;
    for (unsigned round = 0;; round++) {
        bool complete;
        int64_t began_ns = round > 0 ? clock_ns() : 0;
        window = window_now(grip);
        rlshm_result result = draw_missing(table, sample, &window, &complete);
        if (result == RLSHM_OK && complete)
            return RLSHM_OK;
        if (result != RLSHM_OK && result != RESULT_AGAIN)
            return thing_blame(&table->thing, result);
        /* Of a window that writers have lapped meanwhile, "none" says nothing about the table. */
        bool lapped = window_now(grip).first > window.first + window.count / 2;
        if (result == RESULT_AGAIN && !lapped)
            TRY(await_rows(table, sample, grip, round > 0 ? clock_ns() - began_ns : 0, wait));
        else if (round >= FREE_ROUNDS)
            TRY(waiter_pause(wait, 0, "rows of table \"%s\" that last long enough to be copied",
                             table->thing.name));
        TRY(table_acquire(table, UNDEFINED_AWAIT, wait, &grip));
    }
}

static rlshm_result check_slices(const rlshm_table *table, const table_grip *grip, int64_t length) {
    TRY(table_require_episodes(table, grip));
    if (length >= 1 && (uint64_t)length <= grip->layout.capacity)
        return RLSHM_OK;
    return thing_blame(&table->thing, fail(RLSHM_E_SCHEMA, "a slice has 1 to %" PRIu64 " rows, not %" PRId64,
                                           grip->layout.capacity, length));
}

static rlshm_result sample_into(rlshm_table *table, const leading *lead, const rlshm_array *outputs,
                                int64_t *ids, double timeout_s) {
    waiter wait = waiter_start(timeout_s);
    table_grip *grip;
    TRY(table_acquire(table, UNDEFINED_AWAIT, &wait, &grip));
    if (lead->ndim == 2)
        TRY(check_slices(table, grip, lead->shape[1]));
    TRY(thing_blame(&table->thing, columns_check_output(&grip->layout, outputs, lead)));
    size_t rows = (size_t)leading_rows(lead);
    if (rows == 0)
        return RLSHM_OK;
    int64_t on_stack[STACK_IDS];
    AUTO_FREE int64_t *on_heap = ids || rows <= STACK_IDS ? NULL : malloc(rows * sizeof *ids);
    if (!ids)
        ids = rows <= STACK_IDS ? on_stack : on_heap;
    if (!ids)
        return fail_memory();
    size_t length = lead->ndim == 2 ? (size_t)lead->shape[1] : 1;
    /* Rows are checked on the host, so only whole ones ever reach a GPU. */
    AUTO(parcel_deinit) parcel parcel = {0};
    TRY(parcel_open(&table->courier, outputs, grip->layout.field_count, &parcel));
    TRY(draw(table, &(sample){(size_t)lead->shape[0], length, parcel.on_host, ids, next_generator(table)},
             grip, &wait));
    return parcel_send(&parcel);
}

rlshm_result rlshm_table_sample(rlshm_table *table, int64_t count, const rlshm_array *fields, int64_t *ids,
                                double timeout_s) {
    return sample_into(table, &(leading){1, {count}}, fields, ids, timeout_s);
}

rlshm_result rlshm_table_sample_slices(rlshm_table *table, int64_t slices, int64_t length,
                                       const rlshm_array *fields, int64_t *ids, double timeout_s) {
    return sample_into(table, &(leading){2, {slices, length}}, fields, ids, timeout_s);
}
