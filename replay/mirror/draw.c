/* Sampling a mirror.
 *
 * A kernel chooses uniform rows, with or without n-step returns, so those samples can be captured in a CUDA
 * graph. For every other kind, and for future=, the table's own samplers choose the ids, and the same kernels
 * copy the rows.
 *
 * Outside a capture, the host first makes sure that the mirror has rows to draw. It has none if the table is
 * empty, or if writers lap the table faster than it can be copied. The sample then comes from the table
 * itself, whose sampler waits if need be. */
#include "base/options.h"
#include "replay/mirror/mirror.h"

static bool is_chosen_by_host(const rlshm_sample_options *options, const rlshm_batch *batch,
                              const table_layout *layout) {
    return options->slice_len || options->pad || options->by_episode || options->epoch || batch->mask ||
           selection_has_future(options->selection) || layout_is_prioritized(layout);
}

static bool has_frames_from(const rlshm_mirror *mirror, uint64_t oldest_frame) {
    return !mirror->frame_id_count ||
           (oldest_frame >= mirror->frames.first && oldest_frame >= *mirror->frames.lapped_below);
}

static bool has_row(const void *context, const wanted_row *row) {
    const rlshm_mirror *mirror = context;
    return row->stored && ring_has(&mirror->rows, row->id) && has_frames_from(mirror, row->oldest_frame);
}

/* The `accept` of a sample whose rows the host chooses. The rows that it turns down are nearly always newer
 * than the refresh. */
static rlshm_result accept_mirrored(const sample *sample, const window *window, int64_t *ids, size_t count,
                                    bool *whole) {
    return table_drop_missing(sample->table, window, ids, count, has_row, sample->mirror, whole);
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

static rlshm_result upload_ids(const sample *sample, const int64_t *ids, const rlshm_batch *batch,
                               waiter *wait) {
    int64_t rows = (int64_t)(sample->slices * sample->length);
    rlshm_array output = {batch->ids, RLSHM_INT64, 1, &rows, .device = batch->device};
    AUTO(upload_deinit) upload upload = {0};
    TRY(upload_open(&output, 1, wait, &upload));
    memcpy(upload.on_host->data, ids, (size_t)rows * sizeof *ids);
    return upload_send(&upload);
}

/* Draws the rows and their later steps, and queues the copy of the steps' fields. The batch's ids on the GPU
 * first name those steps, and then the rows. */
static rlshm_result draw_with_future(mirror_call *call, sample *sample, table_binding *binding,
                                     const rlshm_batch *batch, rlshm_batch labels, waiter *wait) {
    size_t rows = sample->slices * sample->length;
    AUTO_FREE int64_t *ids = malloc(2 * rows * sizeof *ids);
    if (!ids)
        return fail_memory();
    labels.ids = ids;
    sample->future_ids = ids + rows;
    sample->uploads_ids = false;
    rlshm_result result = sample_draw(sample, binding, &labels, wait);
    sample->future_ids = NULL;
    sample->uploads_ids = true;
    if (result != RLSHM_OK || sample->slices == 0)
        return result;
    call->has_queued = true;
    TRY(upload_ids(sample, ids + rows, batch, wait));
    TRY(launch_future(call->mirror, sample, &binding->layout,
                      &(rlshm_batch){.fields = batch->fields, .ids = batch->ids}));
    return upload_ids(sample, ids, batch, wait);
}

static rlshm_result draw_by_host(mirror_call *call, sample *sample, table_binding *binding,
                                 const rlshm_batch *batch, waiter *wait) {
    rlshm_batch labels = *batch;
    labels.fields = NULL;
    labels.discounts = NULL; /* the kernel computes them */
    TRY(mirror_confirm(call, wait));
    sample->accept = accept_mirrored;
    if (selection_has_future(sample->selection))
        TRY(draw_with_future(call, sample, binding, batch, labels, wait));
    else
        TRY(sample_draw(sample, binding, &labels, wait));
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

static rlshm_result check_capture(const sample *sample, table_binding *binding, const rlshm_batch *batch) {
    rlshm_limits limits = rate_rule_now(&binding->shared->rate).limits;
    if (is_chosen_by_host(sample->options, batch, &binding->layout))
        return fail(RLSHM_E_SCHEMA,
                    "the host chooses slices, epochs, future= and rows by priority, so a CUDA graph cannot "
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
    const table_layout *outputs = &sample->selection->outputs;
    leading_axes lead = sample_axes(sample->options);
    TRY(columns_check_output(outputs, batch->fields, &lead));
    for (size_t f = 0; f < outputs->field_count; f++) {
        const rlshm_array *output = &batch->fields[f];
        size_t source = sample->selection->sources[f];
        if (mirror->rows.offsets[source] == NOT_MIRRORED) {
            TRY(field_require_mirrorable(layout, &layout->fields[source]));
            return fail(RLSHM_E_SCHEMA, "this mirror lacks field %s: add it to the fields= of mirror()",
                        PATH_TEXT(layout->schema, layout->fields[source].node));
        }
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

rlshm_result mirror_try_draw(rlshm_mirror *mirror, const rlshm_sample_options *options, rlshm_batch *batch,
                             waiter *wait, sample_receipt *receipt) {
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
    sample.selection = options->selection ? options->selection : mirror->selection;
    TRY(resource_add_context(&table->resource, check_batch(mirror, &sample, &binding->layout, batch)));
    sample.mirror = mirror;
    sample.uploads_ids = true;
    batch->count = options->count;
    if (options->count == 0)
        return RLSHM_OK;
    if (is_capturing)
        return resource_add_context(&table->resource, capture(mirror, &sample, binding, batch, wait));
    TRY(sample_admit(&sample, binding, wait, &counted));
    rlshm_result result = refresh_and_draw(mirror, &sample, binding, batch, wait);
    if (result == RESULT_AGAIN) { /* the table itself serves, as for sample(device=) */
        sample.accept = NULL;
        result = sample_draw(&sample, binding, batch, wait);
    }
    *receipt = sample_settle(&sample, binding, counted, result);
    batch->count = (int64_t)sample.slices;
    return result;
}

rlshm_result rlshm_mirror_draw(rlshm_mirror *mirror, const rlshm_sample_options *options, rlshm_batch *batch,
                               double timeout_s) {
    rlshm_sample_options chosen;
    sample_receipt receipt;
    TRY(OPTIONS_READ(&chosen, options));
    if (chosen.fresh)
        return fail(RLSHM_E_SCHEMA, "fresh= does not go with a mirror: sample the table with device=");
    waiter wait = waiter_start(timeout_s);
    return table_draw(mirror->table, mirror, &chosen, batch, &wait, &receipt);
}

rlshm_result rlshm_mirror_select(rlshm_mirror *mirror, const rlshm_selection_options *options,
                                 rlshm_selection **selection, double timeout_s) {
    return selection_open(mirror->table, options, mirror->selection, timeout_s, selection);
}
