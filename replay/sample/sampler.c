/* The public sampling calls: choose rows, copy them, and choose again for any that a writer overwrote. */
#include "base/options.h"
#include "replay/columns.h"
#include "replay/limits.h"
#include "replay/priority/priorities.h"
#include "replay/sample/sample.h"

/* The caller's timeout and hooks are checked only after this many rounds have been lost to writers. */
#define FREE_ROUNDS 64
/* After this many rounds of drawing ids blindly, the sampler finds out which ids have rows. */
#define BLIND_ROUNDS 24
/* After a scan of every row that found nothing, the sampler rests this many times as long as the scan
 * took. */
#define REST_FACTOR 4
/* A sample for a mirror gives up after this many rounds: writers are then outrunning the mirror. */
#define ACCEPT_ROUNDS 16
#define STACK_ROWS 1024

void rlshm_table_seed(rlshm_table *table, uint64_t seed) {
    atomic_store(&table->seed, seed);
    atomic_store(&table->draws, 0);
    atomic_store(&table->seeded_in, process_generation);
}

rng table_next_rng(rlshm_table *table) {
    /* The count of draws is not reset, so two threads that both reseed still get different streams. */
    if (UNLIKELY(atomic_load(&table->seeded_in) != process_generation)) {
        atomic_store(&table->seed, random_entropy());
        atomic_store(&table->seeded_in, process_generation);
    }
    return rng_for_call(atomic_load(&table->seed), atomic_fetch_add(&table->draws, 1));
}

static rlshm_result await_rows(const sample *sample, table_binding *binding, int64_t spent_ns, waiter *wait) {
    char what[RLSHM_MAX_NAME + 64];
    size_t needed = (sample->options->pad ? 1 : sample->length) + sample->horizon - 1;
    if (needed == 1)
        snprintf(what, sizeof what, "a row in table \"%s\"", sample->table->resource.name);
    else
        snprintf(what, sizeof what, "%zu rows of one %s in table \"%s\"", needed,
                 sample->options->cross_episodes ? "stream" : "episode", sample->table->resource.name);
    limits_report_starved(sample->table, binding);
    table_release_old_bindings(sample->table, binding);
    TRY(waiter_sleep(wait, &binding->shared->committed, "%s", what));
    /* Do not rest past the timeout: the last round should still get to run. */
    if (spent_ns > 100 * MICROSECOND_NS && waiter_left_ns(wait) > REST_FACTOR * spent_ns)
        TRY(waiter_pause(wait, REST_FACTOR * spent_ns, "%s", what));
    return RLSHM_OK;
}

/* Runs the cheapest strategy that can serve this sample. */
static rlshm_result draw_once(sample *sample, const window *window, unsigned round, waiter *wait) {
    const rlshm_sample_options *options = sample->options;
    bool looks_ahead = sample->chains || options->pad || options->by_episode;
    bool has_links_alone = !window->frames && !layout_is_prioritized(&window->binding->layout);
    sample->complete = true;
    if (options->epoch)
        return draw_epoch(sample, window, wait);
    if (!looks_ahead && sample->length == 1 && round < (has_links_alone ? 1 : BLIND_ROUNDS))
        return draw_rows(sample, window);
    /* draw_linked() reads spilled rows straight into the outputs, which a mirror does not have. */
    bool follows_links = !looks_ahead && has_links_alone && !(sample->accept && window->binding->index);
    return follows_links ? draw_linked(sample, window) : draw_from_episodes(sample, window, wait);
}

rlshm_result table_require_order(const rlshm_table *table, const table_binding *binding, uint64_t first_id) {
    if (LIKELY(atomic_load(&binding->shared->unordered_end) <= first_id))
        return RLSHM_OK;
    return resource_add_context(
        &table->resource,
        fail(
            RLSHM_E_SCHEMA,
            "threads took turns within an episode of one Table object, so the order of some rows is unknown, "
            "and slices, future= and n-step returns need it: write through one table.writer() for each "
            "stream, then "
            "clear() the table or let those rows be overwritten"));
}

rlshm_result sample_fill(sample *sample, table_binding *binding, waiter *wait) {
    rlshm_table *table = sample->table;
    if (UNLIKELY(sample->future_ids))
        memset(sample->future_ids, NO_ROW, sample->slices * sample->length * sizeof *sample->future_ids);
    for (unsigned round = 0, failed_rounds = 0;; round++, failed_rounds++) {
        window window;
        int64_t began_ns = round > 0 ? clock_ns() : 0;
        TRY(window_open(table, binding, wait, &window));
        if (UNLIKELY(window.frames) && layout_is_prioritized(&binding->layout))
            TRY(leaves_sweep(table, &window));
        rlshm_result result = draw_once(sample, &window, failed_rounds, wait);
        sample->is_blank = false;
        if (UNLIKELY(sample->options->epoch)) /* it passes over rows that are gone */
            TRY(window_check_live(&window));
        if (UNLIKELY(result != RLSHM_OK && result != RESULT_AGAIN))
            return result;
        if (UNLIKELY(sample->future_ids))
            TRY(future_fetch(sample, &window, wait));
        if (sample->length > 1 || sample->horizon > 1 || sample->options->by_episode || sample->future_ids)
            TRY(table_require_order(table, binding, window.first));
        if (LIKELY(result == RLSHM_OK && sample->complete)) {
            given_ids_add(&table->given, window.first + window.count, MAX_BATCHES_AHEAD);
            return RLSHM_OK;
        }
        if (sample->accept && (result == RESULT_AGAIN || (round >= ACCEPT_ROUNDS && !sample->options->epoch)))
            return RESULT_AGAIN;
        /* If writers have overwritten much of the window, finding nothing in it says nothing about the
         * table. */
        bool lapped = window_now(binding).first > window.first + window.count / 2;
        if (result == RESULT_AGAIN && !lapped) {
            TRY(await_rows(sample, binding, round > 0 ? clock_ns() - began_ns : 0, wait));
            failed_rounds = 0;
        } else if (round >= FREE_ROUNDS && !sample->options->epoch) {
            TRY(waiter_pause(wait, 0, "rows of table \"%s\" that last long enough to be copied",
                             table->resource.name));
        }
        if (!binding_is_live(&binding->binding))
            return RESULT_STALE;
    }
}

/* Zeroes the padding, which so far repeats the last row. Ids grow along a slice, so any repeated id is
 * padding. */
static void finish_padding(const sample *sample, const table_layout *outputs, bool *mask) {
    for (size_t row = sample->slices * sample->length; row-- > 0;) {
        bool is_padding = row % sample->length > 0 && sample->ids[row] == sample->ids[row - 1];
        if (mask)
            mask[row] = !is_padding;
        for (size_t f = 0; is_padding && sample->batch_fields && f < outputs->field_count; f++)
            if (outputs->fields[f].bytes)
                memset((char *)sample->batch_fields[f].data + row * outputs->fields[f].bytes, 0,
                       outputs->fields[f].bytes);
        if (is_padding && sample->future_ids)
            sample->future_ids[row] = NO_ROW;
        if (is_padding && sample->discounts)
            sample->discounts[row] = 0;
        sample->ids[row] = is_padding ? NO_ROW : sample->ids[row];
    }
}

static rlshm_result check_options(sample *sample, const table_layout *layout, const rlshm_batch *batch) {
    const rlshm_sample_options *options = sample->options;
    if (options->slice_len < 0 ||
        (uint64_t)options->slice_len > (options->pad ? INT32_MAX : layout->capacity))
        return fail(RLSHM_E_SCHEMA, "a slice has 1 to %" PRIu64 " rows, not %" PRId64, layout->capacity,
                    options->slice_len);
    if (options->epoch && (options->slice_len || options->pad || options->by_episode || batch->weights))
        return fail(RLSHM_E_SCHEMA,
                    "an epoch takes each row once, so it has no slices, padding, weighting or weights");
    if (options->cross_episodes && !options->slice_len)
        return fail(RLSHM_E_SCHEMA, "cross_episodes= means nothing without slices");
    if (options->cross_episodes && options->by_episode)
        return fail(RLSHM_E_SCHEMA, "a slice with cross_episodes= has no one episode, so it does not go with "
                                    "weighting=\"episode\"");
    if (options->fresh && (options->pad || options->n_step || selection_has_future(sample->selection)))
        return fail(RLSHM_E_SCHEMA, "fresh= does not go with pad=, n_step= or future=");
    if (options->fresh)
        TRY(job_require_writable(sample->table->resource.job));
    TRY(selection_check(sample->selection, sample->table));
    if (batch->weights)
        TRY(require_prioritized(layout, "beta="));
    if (!(options->beta >= 0 && isfinite(options->beta)))
        return fail(RLSHM_E_SCHEMA, "beta= is a number of at least 0, not %g", options->beta);
    if (batch->discounts && !options->n_step)
        return fail(RLSHM_E_SCHEMA, "discounts come only with n_step=");
    return options->n_step ? returns_check(sample, layout) : RLSHM_OK;
}

rlshm_result sample_admit(const sample *sample, table_binding *binding, waiter *wait, uint64_t *counted) {
    const rlshm_epoch *epoch = sample->options->epoch;
    uint64_t rows =
        epoch ? MIN(sample->slices, (uint64_t)(epoch->count - epoch->next)) : sample->slices * sample->length;
    *counted = 0;
    if (UNLIKELY(atomic_load(&binding->shared->rate.generation)) && rows > 0)
        return limits_admit_sample(sample->table, binding, rows, wait, counted);
    return RLSHM_OK;
}

static _Atomic uint64_t *drawn_counter(table_binding *binding) {
    return &binding->shared->drawn[binding->binding.client_slot % DRAWN_COUNTERS].rows;
}

sample_receipt sample_settle(const sample *sample, table_binding *binding, uint64_t counted,
                             rlshm_result result) {
    uint64_t drawn = result == RLSHM_OK ? sample->slices * sample->length : 0;
    atomic_fetch_add_explicit(drawn_counter(binding), drawn, memory_order_relaxed);
    if (UNLIKELY(drawn < counted))
        limits_refund(binding, counted - drawn);
    return (sample_receipt){
        .binding_number = binding->number, .counted = MIN(counted, drawn), .drawn = drawn};
}

void sample_refund(rlshm_table *table, const sample_receipt *receipt) {
    ENTER_TABLE(table);
    table_binding *binding = (table_binding *)resource_live_binding(&table->resource);
    if (!binding || binding->number != receipt->binding_number)
        return;
    atomic_fetch_sub_explicit(drawn_counter(binding), receipt->drawn, memory_order_relaxed);
    if (receipt->counted)
        limits_refund(binding, receipt->counted);
}

/* The whole batch is on the host. */
static rlshm_result draw_on_host(sample *sample, table_binding *binding, const rlshm_batch *batch,
                                 waiter *wait) {
    const table_layout *layout = &binding->layout;
    size_t rows = sample->slices * sample->length;
    int64_t on_stack[STACK_ROWS];
    bool needs_leaves = !batch->weights && layout_is_prioritized(layout);
    AUTO_FREE int64_t *own_ids = batch->ids || rows <= STACK_ROWS ? NULL : malloc(rows * sizeof *own_ids);
    AUTO_FREE float *own_leaves = needs_leaves ? malloc(sample->slices * sizeof *own_leaves) : NULL;
    AUTO_FREE int64_t *chains = sample->reward ? malloc(rows * sample->horizon * sizeof *chains) : NULL;
    int64_t *ids = batch->ids ? batch->ids : rows <= STACK_ROWS ? on_stack : own_ids;
    /* A mirror brings its own `future_ids`, since it needs them afterwards. */
    bool needs_future_ids = selection_has_future(sample->selection) && !sample->future_ids;
    AUTO_FREE int64_t *own_future_ids = needs_future_ids ? malloc(rows * sizeof *own_future_ids) : NULL;
    if (!ids || (needs_leaves && !own_leaves) || (sample->reward && !chains) ||
        (needs_future_ids && !own_future_ids))
        return fail_memory();
    struct sample work = *sample;
    rlshm_array by_field[RLSHM_MAX_FIELDS];
    work.batch_fields = batch->fields;
    work.outputs = selection_spread(sample->selection, layout, batch->fields, by_field);
    work.future_ids = needs_future_ids ? own_future_ids : sample->future_ids;
    work.ids = ids;
    work.chains = chains;
    work.leaves = batch->weights ? batch->weights : own_leaves;
    work.discounts = batch->discounts;
    memset(ids, NO_ROW, rows * sizeof *ids);
    work.is_blank = true;
    rlshm_result result = sample_fill(&work, binding, wait);
    /* The least multiple of an episode's mean would take a scan of every row, so the batch's stands in. */
    float least_leaf = 0;
    if (batch->weights && !work.options->by_episode && result == RLSHM_OK) {
        fault_point("sample.weighing");
        least_leaf = priority_tree_root(binding_tree(binding)).least;
        result = window_check_live(&(window){.binding = binding});
    }
    /* The cursor comes second, so that a sample which times out has taken nothing. */
    if (UNLIKELY(work.options->fresh) && result == RLSHM_OK)
        result = cursor_take_fresh(&work, binding, wait);
    sample->random = work.random;
    TRY(result);
    if (batch->weights)
        weights_of(work.leaves, work.slices, least_leaf, (float)work.options->beta);
    if (work.options->pad || batch->mask)
        finish_padding(&work, selection_outputs(work.selection, layout), batch->mask);
    sample->slices = work.slices;
    return RLSHM_OK;
}

enum { IDS, WEIGHTS, DISCOUNTS, MASK, LABELS };

/* Rows are checked on the host, so only whole ones ever reach a GPU. The labels go in the same upload. */
static rlshm_result draw_and_upload(sample *sample, table_binding *binding, const rlshm_batch *batch,
                                    waiter *wait) {
    size_t fields = batch->fields ? selection_outputs(sample->selection, &binding->layout)->field_count : 0;
    int64_t slices = (int64_t)sample->slices, rows = slices * (int64_t)sample->length, none = 0;
    rlshm_array outputs[LABELS + RLSHM_MAX_FIELDS];
    outputs[IDS] = (rlshm_array){batch->ids, RLSHM_INT64, 1, &rows};
    outputs[WEIGHTS] = (rlshm_array){batch->weights, RLSHM_FLOAT32, 1, &slices};
    outputs[DISCOUNTS] = (rlshm_array){batch->discounts, RLSHM_FLOAT32, 1, &rows};
    outputs[MASK] = (rlshm_array){batch->mask, RLSHM_BOOL, 1, &rows};
    for (int label = 0; label < LABELS; label++) {
        bool is_uploaded = outputs[label].data && (label != IDS || sample->uploads_ids);
        outputs[label].device = is_uploaded ? batch->device : RLSHM_HOST;
        outputs[label].shape = is_uploaded ? outputs[label].shape : &none;
    }
    for (size_t f = 0; f < fields; f++)
        outputs[LABELS + f] = batch->fields[f];
    AUTO(upload_deinit) upload upload = {0};
    TRY(resource_add_context(&sample->table->resource, upload_open(outputs, LABELS + fields, wait, &upload)));
    rlshm_batch on_host = {.fields = fields ? upload.on_host + LABELS : NULL,
                           .ids = upload.on_host[IDS].data,
                           .weights = upload.on_host[WEIGHTS].data,
                           .discounts = upload.on_host[DISCOUNTS].data,
                           .mask = upload.on_host[MASK].data};
    TRY(draw_on_host(sample, binding, &on_host, wait));
    return resource_add_context(&sample->table->resource, upload_send(&upload));
}

rlshm_result sample_draw(sample *sample, table_binding *binding, const rlshm_batch *batch, waiter *wait) {
    const table_layout *outputs = selection_outputs(sample->selection, &binding->layout);
    if (UNLIKELY(batch->device || any_on_gpu(batch->fields, outputs->field_count)))
        return draw_and_upload(sample, binding, batch, wait);
    return draw_on_host(sample, binding, batch, wait);
}

rlshm_result sample_init(rlshm_table *table, table_binding *binding, const rlshm_sample_options *options,
                         const rlshm_batch *batch, waiter *wait, field_roles *roles, sample *out) {
    *out = (sample){.table = table,
                    .options = options,
                    .slices = (size_t)options->count,
                    .length = (size_t)MAX(options->slice_len, 1),
                    .horizon = (size_t)MAX(options->n_step, 1),
                    .selection = options->selection,
                    .random = table_next_rng(table)};
    bool needs_episodes = (options->slice_len && !options->cross_episodes) || options->by_episode ||
                          selection_has_future(options->selection);
    bool needs_end_rule = needs_episodes && binding->layout.end_elements > 1;
    if (options->n_step || needs_end_rule) {
        TRY(table_roles(table, binding, wait, roles));
        out->roles = roles;
    }
    if (needs_episodes || (options->n_step && !roles->has_stops))
        TRY(table_require_episodes(table, binding));
    if (needs_end_rule)
        TRY(resource_add_context(&table->resource, roles_require_end_rule(roles, &binding->layout)));
    return resource_add_context(&table->resource, check_options(out, &binding->layout, batch));
}

static rlshm_result try_draw(rlshm_table *table, const rlshm_sample_options *options, rlshm_batch *batch,
                             waiter *wait, sample_receipt *receipt) {
    table_binding *binding;
    field_roles roles;
    sample sample;
    uint64_t counted;
    TRY(table_acquire(table, UNDEFINED_AWAIT, wait, &binding));
    TRY(sample_init(table, binding, options, batch, wait, &roles, &sample));
    leading_axes lead = sample_axes(options);
    const table_layout *outputs = selection_outputs(sample.selection, &binding->layout);
    TRY(resource_add_context(&table->resource, columns_check_output(outputs, batch->fields, &lead)));
    batch->count = 0;
    if (options->count == 0)
        return RLSHM_OK;
    TRY(sample_admit(&sample, binding, wait, &counted));
    rlshm_result result = sample_draw(&sample, binding, batch, wait);
    *receipt = sample_settle(&sample, binding, counted, result);
    TRY(result);
    batch->count = (int64_t)sample.slices;
    return RLSHM_OK;
}

/* If the binding goes stale, the whole sample starts again, so it never mixes rows from before and after a
 * clear() or a restore. */
rlshm_result table_draw(rlshm_table *table, rlshm_mirror *mirror, const rlshm_sample_options *options,
                        rlshm_batch *batch, waiter *wait, sample_receipt *receipt) {
    ENTER_TABLE(table);
    *receipt = (sample_receipt){0};
    for (int64_t epoch_next = options->epoch ? options->epoch->next : 0;;) {
        rlshm_result result = mirror ? mirror_try_draw(mirror, options, batch, wait, receipt)
                                     : try_draw(table, options, batch, wait, receipt);
        if (result != RLSHM_OK && options->epoch)
            options->epoch->next = epoch_next;
        if (LIKELY(result != RESULT_STALE))
            return result;
    }
}

rlshm_result rlshm_table_draw(rlshm_table *table, const rlshm_sample_options *options, rlshm_batch *batch,
                              double timeout_s) {
    rlshm_sample_options chosen;
    sample_receipt receipt;
    TRY(OPTIONS_READ(&chosen, options));
    chosen.cross_episodes |= chosen.fresh != NULL;
    waiter wait = waiter_start(timeout_s);
    return table_draw(table, NULL, &chosen, batch, &wait, &receipt);
}

rlshm_result rlshm_table_sample(rlshm_table *table, int64_t count, const rlshm_array *fields, int64_t *ids,
                                double timeout_s) {
    return rlshm_table_draw(table, &RLSHM_OPTIONS(rlshm_sample_options, .count = count),
                            &(rlshm_batch){fields, ids}, timeout_s);
}

rlshm_result rlshm_table_sample_slices(rlshm_table *table, int64_t slices, int64_t length,
                                       const rlshm_array *fields, int64_t *ids, double timeout_s) {
    if (length == 0)
        return resource_add_context(&table->resource, fail(RLSHM_E_SCHEMA, "a slice has at least one row"));
    return rlshm_table_draw(table, &RLSHM_OPTIONS(rlshm_sample_options, .count = slices, .slice_len = length),
                            &(rlshm_batch){fields, ids}, timeout_s);
}
