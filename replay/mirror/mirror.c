/* Making and closing a mirror, and the order of calls on it. */
#include "replay/mirror/mirror.h"

#include "base/options.h"
#include "base/text.h"

/* Rows cross the bus in pieces of up to this size. */
#define MAX_COPIED_BYTES (32 * MIB)

/* A call may wait for the GPU with the lock held, so another thread's wait for the lock must be
 * interruptible. */
rlshm_result mirror_enter(rlshm_mirror *mirror, bool is_capturing, waiter *wait, mirror_call *call) {
    while (!lock_try(&mirror->lock) && !lock_acquire_within(&mirror->lock, SECOND_NS))
        TRY(waiter_pause(wait, 0, "another thread's call on the mirror of table \"%s\"",
                         mirror->table->resource.name));
    *call = (mirror_call){.mirror = mirror};
    void *stream = gpu_stream(mirror->device);
    if (is_capturing || !mirror->event || stream == mirror->stream)
        return RLSHM_OK;
    call->has_queued = true;
    return GPU(follow_event, mirror->device, mirror->event, stream);
}

/* The event is recorded now, and not at a change of stream: by then the old stream may be gone or capturing.
 */
static rlshm_result record(mirror_call *call) {
    rlshm_mirror *mirror = call->mirror;
    if (!call->has_queued)
        return RLSHM_OK;
    call->has_queued = false;
    mirror->stream = gpu_stream(mirror->device);
    const gpu_plugin *gpu = gpu_in_use();
    return gpu ? gpu->record_event(mirror->device, mirror->stream, &mirror->event) : RLSHM_E_SYSTEM;
}

/* If recording fails, the GPU is lost, which the next call reports. */
void mirror_leave(mirror_call *call) {
    if (!call->mirror)
        return;
    record(call);
    lock_release(&TAKE(call->mirror)->lock);
}

rlshm_result mirror_await(mirror_call *call, waiter *wait) {
    rlshm_mirror *mirror = call->mirror;
    record(call);
    if (mirror->event)
        TRY(gpu_await_event(mirror->device, mirror->event, wait));
    mirror->rows.oldest_unconfirmed = mirror->frames.oldest_unconfirmed = UINT64_MAX;
    return RLSHM_OK;
}

/* The counter is zeroed on another stream, or that would be captured too. */
rlshm_result mirror_add_captured(rlshm_mirror *mirror, uint64_t rows) {
    AUTO_FREE captured_sample *made = malloc(sizeof *made);
    void *memory, *stream;
    if (!made)
        return fail_memory();
    TRY(GPU(background_stream, mirror->device, false, &stream));
    TRY(GPU(allocate, mirror->device, GPU_ALIGNMENT + MIN(rows, MAX_PICKS) * sizeof(picked_row), &memory));
    *made = (captured_sample){.replays = memory,
                              .picked = (picked_row *)((char *)memory + GPU_ALIGNMENT),
                              .next = mirror->captured};
    mirror->captured = TAKE(made);
    TRY(GPU(zero, mirror->device, memory, sizeof(uint64_t), stream));
    return GPU(await_stream, mirror->device, stream);
}

static void *take(const rlshm_mirror *mirror, uint64_t *used, uint64_t bytes) {
    char *taken = mirror->memory ? mirror->memory + *used : NULL;
    *used += round_up(bytes, GPU_ALIGNMENT);
    return taken;
}

/* Divides the mirror's memory, and returns its size. Before there is any, this only measures. */
static uint64_t divide_memory(rlshm_mirror *mirror) {
    mirror_ring *rings[] = {&mirror->rows, &mirror->frames};
    uint64_t used = 0;
    for (size_t i = 0; i < COUNT_OF(rings); i++) {
        device_ring *ring = &rings[i]->device;
        uint64_t piece = MIN(ring->capacity * rings[i]->table_stride, MAX_COPIED_BYTES);
        mirror->copied_bytes = MAX(mirror->copied_bytes, MAX(piece, rings[i]->table_stride));
        ring->state = take(mirror, &used, sizeof *ring->state);
        ring->slots = take(mirror, &used, ring->capacity * sizeof *ring->slots);
        ring->rows = take(mirror, &used, ring->capacity * ring->stride);
    }
    mirror->copied = take(mirror, &used, mirror->copied_bytes);
    mirror->picked = take(mirror, &used, MAX_PICKS * sizeof *mirror->picked);
    return used;
}

static rlshm_result allocate(rlshm_mirror *mirror, waiter *wait) {
    uint64_t bytes = mirror->bytes = divide_memory(mirror), free_bytes;
    TRY(GPU(free_bytes, mirror->device, &free_bytes));
    rlshm_result result = bytes > free_bytes ? RLSHM_E_NO_SPACE
                                             : GPU(allocate, mirror->device, bytes, (void **)&mirror->memory);
    if (result == RLSHM_E_NO_SPACE)
        return fail(result,
                    "its mirror needs %s for %" PRIu64 " rows, and cuda:%d has %s free: mirror only some "
                    "fields with fields=, or free memory there",
                    SIZE_TEXT(bytes), mirror->rows.device.capacity, mirror->device - RLSHM_CUDA(0),
                    SIZE_TEXT(free_bytes));
    TRY(result);
    divide_memory(mirror);
    TRY(pinned_take(mirror->device, sizeof(mirror_report), wait, &mirror->report_memory));
    mirror->report = (mirror_report *)mirror->report_memory->memory;
    *mirror->report = (mirror_report){0};
    mirror->rows.lapped_below = &mirror->report->lapped_below[0];
    mirror->frames.lapped_below = &mirror->report->lapped_below[1];
    mirror->open_streams = calloc(mirror->rows.device.capacity / 64 + 1, sizeof *mirror->open_streams);
    return mirror->open_streams ? mirror_load_kernels(mirror->device) : fail_memory();
}

/* Without `paths`, it selects all the fields that have a fixed size. */
static rlshm_result select_mirrored(const rlshm_table *table, const table_layout *layout,
                                    const char *const *paths, rlshm_selection **out) {
    rlshm_selection fixed = {0};
    for (size_t f = 0; f < layout->field_count; f++)
        if (!RLSHM_IS_VARIABLE(&layout->schema->nodes[layout->fields[f].node]))
            fixed.sources[fixed.own_count++] = (uint16_t)f;
    TRY(selection_new(table, layout, &(rlshm_selection_options){.fields = paths},
                      fixed.own_count ? &fixed : NULL, out));
    for (size_t i = 0; i < (*out)->own_count; i++)
        TRY(field_require_mirrorable(layout, &layout->fields[(*out)->sources[i]]));
    return RLSHM_OK;
}

static rlshm_result select_fields(rlshm_mirror *mirror, const char *const *paths, waiter *wait) {
    rlshm_table *table = mirror->table;
    table_binding *binding;
    field_roles roles;
    window window;
    ENTER_TABLE(table);
    TRY(table_acquire(table, UNDEFINED_AWAIT, wait, &binding));
    TRY(window_open(table, binding, wait, &window));
    TRY(table_roles(table, binding, wait, &roles));
    const table_layout *frames = window.frames ? &window.frames->layout : NULL;
    TRY(resource_add_context(&table->resource,
                             select_mirrored(table, &binding->layout, paths, &mirror->selection)));
    return resource_add_context(&table->resource, mirror_lay_out(mirror, &binding->layout, frames, &roles));
}

static void mirror_discard_at(rlshm_mirror **mirror) {
    rlshm_mirror_discard(*mirror);
}

rlshm_result rlshm_table_mirror(rlshm_table *table, const rlshm_mirror_options *options,
                                rlshm_mirror **mirror, double timeout_s) {
    rlshm_mirror_options chosen;
    TRY(OPTIONS_READ(&chosen, options));
    if (chosen.device <= RLSHM_HOST || chosen.device > RLSHM_MAX_GPUS)
        return resource_add_context(
            &table->resource,
            fail(RLSHM_E_SCHEMA, "a mirror is on a GPU: on the host, sample the table itself"));
    waiter wait = waiter_start(timeout_s);
    TRY(resource_add_context(&table->resource, gpu_refuse_capture(chosen.device)));
    TRY(leftovers_release(&wait));
    AUTO(mirror_discard_at) rlshm_mirror *made = calloc(1, sizeof *made);
    if (!made)
        return fail_memory();
    atomic_fetch_add(&table->references, 1);
    made->table = table;
    made->device = chosen.device;
    rlshm_result result;
    while ((result = select_fields(made, chosen.fields, &wait)) == RESULT_STALE)
        TRY(waiter_tick(&wait, "table \"%s\"", table->resource.name));
    TRY(result);
    TRY(resource_add_context(&table->resource, allocate(made, &wait)));
    TRY(rlshm_mirror_refresh(made, waiter_left_s(&wait)));
    *mirror = TAKE(made);
    return RLSHM_OK;
}

const rlshm_tree *rlshm_mirror_schema(const rlshm_mirror *mirror) {
    return mirror->selection->schema;
}

uint64_t rlshm_mirror_bytes(const rlshm_mirror *mirror) {
    return mirror->bytes;
}

/* A graph keeps addresses and not their owner, so what a captured kernel uses stays unless the user closes
 * it. */
static void mirror_free(leftover *leftover) {
    rlshm_mirror *mirror = (rlshm_mirror *)leftover;
    ring_detach(&mirror->rows);
    ring_detach(&mirror->frames);
    if (mirror->event)
        GPU_CLEAN_UP(destroy_event, mirror->device, mirror->event);
    bool stays = mirror->captured && !mirror->is_closed;
    while (mirror->captured) {
        AUTO_FREE captured_sample *each = mirror->captured;
        mirror->captured = each->next;
        if (!stays)
            GPU_CLEAN_UP(release, mirror->device, each->replays);
    }
    if (!stays && mirror->memory)
        GPU_CLEAN_UP(release, mirror->device, mirror->memory);
    if (stays)
        free(mirror->report_memory);
    else
        pinned_give_back(mirror->report_memory);
    free(mirror->open_streams);
    free(mirror);
}

void rlshm_mirror_discard(rlshm_mirror *mirror) {
    if (!mirror)
        return;
    rlshm_selection_close(mirror->selection);
    rlshm_table_close(mirror->table);
    if (mirror->memory)
        leftover_add(&mirror->leftover, mirror->device, mirror_free);
    else
        mirror_free(&mirror->leftover);
}

void rlshm_mirror_close(rlshm_mirror *mirror) {
    if (!mirror)
        return;
    mirror->is_closed = true;
    rlshm_mirror_discard(mirror);
    leftovers_release_quietly();
}
