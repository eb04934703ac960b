/* Sampling a mirror.
 *
 * A kernel chooses uniform rows, with or without n-step returns, so those samples can be captured in a CUDA
 * graph. For every other kind the table's own samplers choose the ids, and the same kernels copy the rows.
 *
 * Outside a capture, the host first makes sure that the mirror has rows to draw. It has none if the table is
 * empty, or if writers lap the table faster than it can be copied. The sample then comes from the table
 * itself, whose sampler waits if need be. */
#include "base/options.h"
#include "replay/mirror/mirror.h"

#define HEADERS_AT_ONCE 256

static bool is_chosen_by_host(const rlshm_sample_options *options, const rlshm_batch *batch,
                              const table_layout *layout) {
    return options->slice_len || options->pad || options->by_episode || options->epoch || batch->mask ||
           layout_is_prioritized(layout);
}

static bool has_frames_from(const rlshm_mirror *mirror, uint64_t oldest_frame) {
    return !mirror->frame_id_count ||
           (oldest_frame >= mirror->frames.first && oldest_frame >= *mirror->frames.lapped_below);
}

static bool has_row(const rlshm_mirror *mirror, const wanted_row *row) {
    return row->stored && ring_has(&mirror->rows, row->id) && has_frames_from(mirror, row->oldest_frame);
}

/* The `accept` of a sample whose rows the host chooses. The rows that it turns down are nearly always newer
 * than the refresh. */
static rlshm_result accept_mirrored(sample *sample, const window *window, size_t first, size_t end) {
    size_t each = sample->chains ? sample->horizon : 1;
    const int64_t *ids = sample->chains ? sample->chains : sample->ids;
    size_t at = first * sample->length * each, last = end * sample->length * each;
    for (size_t count; at < last; at += count) {
        wanted_row rows[HEADERS_AT_ONCE];
        count = MIN(last - at, HEADERS_AT_ONCE);
        for (size_t i = 0; i < count; i++)
            rows[i] = (wanted_row){.id = (uint64_t)ids[at + i]};
        TRY(table_read_headers(sample->table, window, rows, count));
        for (size_t i = 0; i < count; i++)
            if (!has_row(sample->mirror, &rows[i]) || rows[i].oldest_frame < window->first_frame) {
                sample->ids[(at + i) / each] = NO_ROW;
                sample->complete = false;
            }
    }
    return RLSHM_OK;
}

/* Sets `known` if a return can end in this row: the row ends its episode, or has enough steps before it. */
static rlshm_result try_as_last_step(rlshm_mirror *mirror, const window *window, uint64_t id,
                                     size_t horizon) {
    wanted_row row = {.id = id};
    TRY(table_read_headers(mirror->table, window, &row, 1));
    /* The mirror knows of an end only once the row's stream is no longer open. */
    uint64_t slot = id % mirror->rows.device.capacity;
    bool ends = row.ends && !(mirror->open_streams[slot / 64] >> slot % 64 & 1);
    size_t steps_back = ends ? 0 : horizon - 1;
    uint64_t oldest_frame = row.oldest_frame;
    for (; has_row(mirror, &row) && steps_back > 0 && row.step >= steps_back; steps_back--) {
        row = (wanted_row){.id = row.previous_id};
        TRY(table_read_headers(mirror->table, window, &row, 1));
        oldest_frame = MIN(oldest_frame, row.oldest_frame);
    }
    if (steps_back == 0 && has_row(mirror, &row))
        mirror->known = (known_row){.id = row.id, .oldest_frame = oldest_frame, .horizon = horizon};
    return RLSHM_OK;
}

static bool knows_a_row(const rlshm_mirror *mirror, size_t horizon) {
    const known_row *known = &mirror->known;
    return known->horizon >= horizon && ring_has(&mirror->rows, known->id) &&
           has_frames_from(mirror, known->oldest_frame);
}

/* Gives RESULT_AGAIN unless the mirror has a row to draw. The newest such row serves for a whole lap. */
static rlshm_result find_a_row(rlshm_mirror *mirror, const table_binding *binding, size_t horizon) {
    if (LIKELY(knows_a_row(mirror, horizon)))
        return RLSHM_OK;
    window window = window_now(binding);
    mirror->known = (known_row){0};
    for (uint64_t id = mirror->rows.end;
         !mirror->known.horizon && id > MAX(mirror->rows.first, window.first);)
        TRY(try_as_last_step(mirror, &window, --id, horizon));
    return mirror->known.horizon ? RLSHM_OK : RESULT_AGAIN;
}

/* The row is looked for before the wait too, since writers may have overwritten it in the table by the end.
 */
static rlshm_result draw_by_kernel(mirror_call *call, sample *sample, table_binding *binding,
                                   const rlshm_batch *batch, waiter *wait) {
    rlshm_mirror *mirror = call->mirror;
    TRY(find_a_row(mirror, binding, sample->horizon));
    TRY(mirror_confirm(call, wait));
    TRY(find_a_row(mirror, binding, sample->horizon));
    if (sample->horizon > 1)
        TRY(table_require_order(mirror->table, binding, mirror->rows.first));
    call->has_queued = true;
    return resource_add_context(&mirror->table->resource,
                                launch_sample(mirror, sample, &binding->layout, batch, CHOSEN_BY_KERNEL));
}

static rlshm_result draw_by_host(mirror_call *call, sample *sample, table_binding *binding,
                                 const rlshm_batch *batch, waiter *wait) {
    rlshm_batch chosen = *batch;
    chosen.fields = NULL;
    chosen.discounts = NULL; /* the kernel computes them */
    TRY(mirror_confirm(call, wait));
    sample->accept = accept_mirrored;
    TRY(sample_draw(sample, binding, &chosen, wait));
    call->has_queued = true;
    return resource_add_context(&sample->table->resource,
                                launch_sample(call->mirror, sample, &binding->layout, batch, CHOSEN_BY_HOST));
}

static rlshm_result refresh_and_draw(rlshm_mirror *mirror, sample *sample, table_binding *binding,
                                     const rlshm_batch *batch, waiter *wait) {
    AUTO(mirror_leave) mirror_call call = {0};
    TRY(mirror_enter(mirror, false, wait, &call));
    TRY(mirror_refresh(&call, binding, wait));
    TRY(mirror_check_report(mirror));
    return is_chosen_by_host(sample->options, batch, &binding->layout)
               ? draw_by_host(&call, sample, binding, batch, wait)
               : draw_by_kernel(&call, sample, binding, batch, wait);
}

/* Draws from the table itself, as sample(device=) does. The fields that the mirror lacks go to waste. */
static rlshm_result draw_from_table(const rlshm_mirror *mirror, sample *sample, table_binding *binding,
                                    const rlshm_batch *batch, waiter *wait) {
    const table_layout *layout = &binding->layout;
    rlshm_array fields[RLSHM_MAX_FIELDS] = {0};
    uint64_t rows = sample->slices * sample->length, wasted_bytes = 0;
    for (size_t i = 0; i < mirror->batch_layout.field_count; i++)
        fields[mirror->table_fields[i]] = batch->fields[i];
    for (size_t f = 0; f < layout->field_count; f++)
        wasted_bytes += fields[f].device ? 0 : rows * layout->fields[f].bytes;
    AUTO_FREE char *waste = malloc(wasted_bytes + 1);
    if (!waste)
        return fail_memory();
    for (size_t f = 0, at = 0; f < layout->field_count; f++)
        if (!fields[f].device) {
            fields[f] = (rlshm_array){.data = waste + at, .dtype = RLSHM_UINT8};
            at += rows * layout->fields[f].bytes;
        }
    sample->accept = NULL;
    rlshm_batch whole = *batch;
    whole.fields = fields;
    return sample_draw(sample, binding, &whole, wait);
}

static rlshm_result check_capture(const sample *sample, table_binding *binding, const rlshm_batch *batch) {
    rlshm_limits limits = rate_rule_now(&binding->shared->rate).limits;
    if (is_chosen_by_host(sample->options, batch, &binding->layout))
        return fail(RLSHM_E_SCHEMA,
                    "the host chooses slices, epochs and rows by priority, so a CUDA graph cannot "
                    "capture this sample: draw into the graph's input between replays");
    if (limits.samples_per_insert > 0)
        return fail(RLSHM_E_SCHEMA,
                    "samples_per_insert= cannot count the replays of a CUDA graph: draw into the "
                    "graph's input between replays, or lift the limit");
    if (window_now(binding).count < limits.min_size)
        return fail(RLSHM_E_SCHEMA,
                    "the replays of a CUDA graph cannot wait for min_size=: sample once before "
                    "the capture");
    return RLSHM_OK;
}

static rlshm_result capture(rlshm_mirror *mirror, sample *sample, table_binding *binding,
                            const rlshm_batch *batch, waiter *wait) {
    AUTO(mirror_leave) mirror_call call = {0};
    TRY(check_capture(sample, binding, batch));
    TRY(mirror_enter(mirror, true, wait, &call));
    TRY(mirror_add_captured(mirror, sample->slices));
    mirror->was_captured_with_steps |= sample->horizon > 1;
    return launch_sample(mirror, sample, &binding->layout, batch, CHOSEN_IN_GRAPH);
}

static rlshm_result check_batch(const rlshm_mirror *mirror, const sample *sample, const table_layout *layout,
                                const rlshm_batch *batch) {
    const table_layout *outputs = &mirror->batch_layout;
    leading_axes lead = sample_axes(sample->options);
    TRY(columns_check_output(outputs, batch->fields, &lead));
    for (size_t f = 0; f < outputs->field_count; f++) {
        const rlshm_array *output = &batch->fields[f];
        if (output->device != mirror->device || (uintptr_t)output->data % rlshm_dtype_size(output->dtype))
            return fail(RLSHM_E_SCHEMA,
                        "the output for field %s must be on cuda:%d, as the mirror is, and aligned",
                        PATH_TEXT(outputs->schema, outputs->fields[f].node), mirror->device - RLSHM_CUDA(0));
    }
    if ((!batch->ids && sample->slices) || batch->device != mirror->device)
        return fail(RLSHM_E_SCHEMA,
                    "a batch from a mirror has ids, which are on cuda:%d with its other labels",
                    mirror->device - RLSHM_CUDA(0));
    return sample->reward ? mirror_check_returns(mirror, sample, layout) : RLSHM_OK;
}

static rlshm_result try_draw(rlshm_mirror *mirror, const rlshm_sample_options *options, rlshm_batch *batch,
                             waiter *wait) {
    rlshm_table *table = mirror->table;
    table_binding *binding;
    field_roles roles;
    sample sample;
    bool is_capturing;
    uint64_t counted;
    TRY(resource_add_context(&table->resource,
                             GPU(is_capturing, mirror->device, gpu_stream(mirror->device), &is_capturing)));
    TRY(table_acquire(table, UNDEFINED_AWAIT, wait, &binding));
    TRY(sample_init(table, binding, options, batch, wait, &roles, &sample));
    TRY(resource_add_context(&table->resource, check_batch(mirror, &sample, &binding->layout, batch)));
    sample.mirror = mirror;
    batch->count = options->count;
    if (options->count == 0)
        return RLSHM_OK;
    if (is_capturing)
        return resource_add_context(&table->resource, capture(mirror, &sample, binding, batch, wait));
    TRY(sample_admit(&sample, binding, wait, &counted));
    rlshm_result result = refresh_and_draw(mirror, &sample, binding, batch, wait);
    if (result == RESULT_AGAIN)
        result = draw_from_table(mirror, &sample, binding, batch, wait);
    sample_settle(&sample, binding, counted, result);
    batch->count = (int64_t)sample.slices;
    return result;
}

rlshm_result rlshm_mirror_draw(rlshm_mirror *mirror, const rlshm_sample_options *options, rlshm_batch *batch,
                               double timeout_s) {
    rlshm_sample_options chosen;
    TRY(OPTIONS_READ(&chosen, options));
    ENTER_TABLE(mirror->table);
    int64_t epoch_next = chosen.epoch ? chosen.epoch->next : 0;
    for (waiter wait = waiter_start(timeout_s);;) {
        rlshm_result result = try_draw(mirror, &chosen, batch, &wait);
        if (result != RLSHM_OK && chosen.epoch)
            chosen.epoch->next = epoch_next;
        if (LIKELY(result != RESULT_STALE))
            return result;
    }
}
