/* Bringing a mirror up to date.
 *
 * For each piece of new rows, the host notes which are committed, and queues a copy of the rows and then a
 * copy of the table's head. The kernel behind those keeps the noted rows that the head has not lapped. A row
 * that was unfinished is pending, and once it is committed, a refresh starts again from there.
 *
 * Rows that the host fetches (fetched_rows.c) are checked by then, so no head is copied and none is lapped.
 */
#include "replay/mirror/mirror.h"

/* The first piece is small, so that the GPU starts while the host notes the next. */
#define FIRST_PIECE_BYTES (2 * MIB)
#define PIECE_GROWTH 4
#define FETCHED_PIECE_BYTES (4 * MIB)
#define HEADERS_AHEAD 16

static_assert(sizeof(copied_header) == sizeof(row_header) &&
                  offsetof(copied_header, end_mark) == offsetof(row_header, end_mark),
              "the kernel reads row headers");

bool ring_has(const mirror_ring *ring, uint64_t id) {
    if (id < ring->first || id >= ring->end || id < *ring->lapped_below)
        return false;
    return ring->pending_count == 0 ||
           !bsearch(&id, ring->pending, ring->pending_count, sizeof id, compare_leading_uint64);
}

void ring_detach(mirror_ring *ring) {
    registration_release(TAKE(ring->registration));
    mapping_unref(TAKE(ring->segment));
    free(TAKE(ring->pending));
    ring->binding_number = ring->first = ring->end = ring->pending_count = ring->pending_room = 0;
    ring->oldest_unconfirmed = UINT64_MAX;
}

static rlshm_result fail_made_anew(void) {
    return fail(RLSHM_E_SCHEMA, "it was resized, or made anew with other options: make a new mirror");
}

/* A table of the same name may have been made since, with the same fields but other shared frames. */
static bool has_same_frames(const rlshm_mirror *mirror, const table_layout *layout) {
    bool is_same = true;
    for (size_t i = 0; i < mirror->selection->own_count; i++) {
        const field *own = &mirror->selection->outputs.fields[i],
                    *now = &layout->fields[mirror->selection->sources[i]];
        is_same &= own->frames == now->frames && own->stack == now->stack && own->outer == now->outer &&
                   field_can_be_mirrored(layout, now) &&
                   (mirror->is_fetched || !field_is_packed(layout, now));
    }
    return is_same;
}

/* Empties the ring, and makes it follow a binding, which may be NULL. */
static rlshm_result ring_attach(const rlshm_mirror *mirror, mirror_ring *ring, const table_binding *binding) {
    const device_ring *on_gpu = &ring->device;
    void *stream = gpu_stream(mirror->device);
    ring_detach(ring);
    *ring->lapped_below = 0;
    TRY(GPU(zero, mirror->device, on_gpu->state, (uint64_t)(on_gpu->rows - (char *)on_gpu->state), stream));
    if (!binding)
        return RLSHM_OK;
    if (binding->layout.capacity != on_gpu->capacity || binding->layout.stride != ring->table_stride ||
        (layout_spills(&binding->layout) && !mirror->is_fetched))
        return fail_made_anew();
    if (!mirror->is_fetched) {
        ring->segment = mapping_ref(binding->binding.segment);
        TRY(registration_acquire(mirror->device, ring->segment, false, &ring->registration));
    }
    ring->binding_number = binding->number;
    return RLSHM_OK;
}

/* After a clear(), a restore or a failure. */
static rlshm_result start_over(mirror_call *call, const table_binding *rows, const table_binding *frames,
                               waiter *wait) {
    rlshm_mirror *mirror = call->mirror;
    TRY(mirror_await(call, wait));
    call->has_queued = true;
    mirror->known = (known_row){0};
    memset(mirror->open_streams, 0, (mirror->rows.device.capacity / 64 + 1) * sizeof *mirror->open_streams);
    TRY(ring_attach(mirror, &mirror->rows, rows));
    return ring_attach(mirror, &mirror->frames, frames);
}

static rlshm_result add_pending(mirror_ring *ring, uint64_t id) {
    if (ring->pending_count == ring->pending_room) {
        size_t room = 2 * ring->pending_room + MAX_RUN;
        uint64_t *larger = realloc(ring->pending, room * sizeof *larger);
        if (!larger)
            return fail_memory();
        ring->pending = larger;
        ring->pending_room = room;
    }
    ring->pending[ring->pending_count++] = id;
    return RLSHM_OK;
}

/* Returns the id to copy from: the oldest pending one that is now committed, or else the first new one. Keeps
 * the ids below it that are still pending. */
static uint64_t find_start(mirror_ring *ring, const window *window) {
    uint64_t start = CLAMP(ring->end, window->first, window->first + window->count);
    size_t kept = 0;
    for (size_t i = 0; i < ring->pending_count && ring->pending[i] < start; i++) {
        uint64_t id = ring->pending[i];
        if (window_has(window, id) && binding_stores(window->binding, id))
            start = id;
        else if (window_has(window, id) && binding_may_yet_store(window->binding, id))
            ring->pending[kept++] = id;
    }
    ring->pending_count = kept;
    return start;
}

static void set_bit(uint64_t *bits, uint64_t index, bool value) {
    bits[index / 64] = (bits[index / 64] & ~((uint64_t)1 << index % 64)) | (uint64_t)value << index % 64;
}

/* Notes that a row is the last that is known of its stream, and that the row before it no longer is. */
static void note_stream(uint64_t *open_streams, const admit_arguments *piece, const row_header *row,
                        uint64_t id) {
    uint64_t capacity = piece->ring.capacity;
    uint32_t previous =
        slot_in(piece->window, capacity, atomic_load_explicit(&row->previous_id, memory_order_relaxed));
    if (previous != NO_SLOT)
        set_bit(open_streams, previous, false);
    set_bit(open_streams, slot_in(piece->window, capacity, id),
            atomic_load_explicit(&row->end_mark, memory_order_relaxed) != end_mark_of(id));
}

/* False if the piece has no room for another run. */
static bool skip_row(admit_arguments *piece, uint32_t index) {
    typeof(piece->skipped[0]) *last = piece->skipped_count ? &piece->skipped[piece->skipped_count - 1] : NULL;
    if (last && last->first + last->count == index)
        last->count++;
    else if (piece->skipped_count < MAX_SKIPPED_RUNS)
        piece->skipped[piece->skipped_count++] = (typeof(*last)){.first = index, .count = 1};
    else
        return false;
    return true;
}

/* Notes which of the piece's rows are committed. It may shorten the piece. `open_streams` may be NULL. */
static rlshm_result note_rows(mirror_ring *ring, const char *rows, uint64_t *open_streams,
                              admit_arguments *piece) {
    for (uint32_t i = 0; i < piece->count; i++, rows += piece->copied_stride) {
        const row_header *row = (const row_header *)rows;
        uint64_t id = piece->first_id + i;
        __builtin_prefetch(rows + HEADERS_AHEAD * piece->copied_stride);
        if (LIKELY(row_is_committed(row, id))) {
            if (open_streams)
                note_stream(open_streams, piece, row, id);
        } else if (!skip_row(piece, i)) {
            piece->count = i;
        } else if (row_may_yet_commit(row, id)) {
            TRY(add_pending(ring, id));
        }
    }
    return RLSHM_OK;
}

/* Queues up to `most_bytes` of rows from `ring->end` on. A piece wraps around neither ring. */
static rlshm_result copy_piece(const rlshm_mirror *mirror, mirror_ring *ring, const window *window,
                               uint64_t most_bytes) {
    const table_layout *layout = &window->binding->layout;
    uint64_t id = ring->end, capacity = layout->capacity;
    uint64_t count = MIN(window->first + window->count - id, MAX(most_bytes / layout->stride, 1));
    count = MIN(count, MIN(layout->slots - id % layout->slots, capacity - id % capacity));
    admit_arguments piece = {.ring = ring->device,
                             .window = {window->first, window->count, window->first % capacity},
                             .copied = mirror->copied,
                             .copied_stride = layout->stride,
                             .table_slots = layout->slots,
                             .first_id = id,
                             .lapped_below = ring->lapped_below,
                             .count = (uint32_t)count};
    const char *rows = (const char *)window_row(window, id);
    bool has_streams = ring == &mirror->rows && layout->has_episodes;
    TRY(note_rows(ring, rows, has_streams ? mirror->open_streams : NULL, &piece));
    fault_point("mirror.noted");
    int device = mirror->device;
    TRY(GPU(copy, device, mirror->copied, RLSHM_HOST, rows, piece.count * layout->stride,
            gpu_stream(device)));
    TRY(GPU(copy, device, &ring->device.state->head, RLSHM_HOST, (const void *)&window->binding->shared->head,
            sizeof(uint64_t), gpu_stream(device)));
    TRY(launch_admission(mirror, ring, layout, &piece));
    ring->end += piece.count;
    return RLSHM_OK;
}

/* The same for rows that the host fetches. They go straight to their slots, and their headers to the kernel.
 */
static rlshm_result fetch_piece(const rlshm_mirror *mirror, mirror_ring *ring, const window *window,
                                waiter *wait) {
    const table_layout *layout = &window->binding->layout;
    uint64_t id = ring->end, capacity = layout->capacity, stride = ring->device.stride;
    uint64_t count = MIN(window->first + window->count - id, capacity - id % capacity);
    count = MIN(count, FETCHED_PIECE_BYTES / (stride + sizeof(row_header)) + 1);
    ASSERT(count * sizeof(row_header) <= mirror->copied_bytes);
    int64_t sizes[] = {(int64_t)(count * sizeof(row_header)), (int64_t)(count * stride)};
    rlshm_array outputs[] = {
        {mirror->copied, RLSHM_UINT8, 1, &sizes[0], .device = mirror->device},
        {ring->device.rows + id % capacity * stride, RLSHM_UINT8, 1, &sizes[1], .device = mirror->device}};
    AUTO(upload_deinit) upload upload = {0};
    TRY(upload_open(outputs, COUNT_OF(outputs), wait, &upload));
    TRY(mirror_fetch_rows(mirror, window, id, count, upload.on_host[0].data, upload.on_host[1].data, wait));
    admit_arguments piece = {.ring = ring->device,
                             .window = {window->first, window->count, window->first % capacity},
                             .copied = mirror->copied,
                             .copied_stride = sizeof(row_header),
                             .table_slots = layout->slots,
                             .first_id = id,
                             .lapped_below = ring->lapped_below,
                             .count = (uint32_t)count};
    TRY(note_rows(ring, upload.on_host[0].data, layout->has_episodes ? mirror->open_streams : NULL, &piece));
    TRY(upload_send(&upload));
    TRY(launch_admission(mirror, ring, layout, &piece));
    ring->end += piece.count;
    return RLSHM_OK;
}

static rlshm_result ring_refresh(mirror_call *call, mirror_ring *ring, const table_binding *binding,
                                 waiter *wait) {
    window window = window_now(binding);
    uint64_t end = window.first + window.count;
    if (end < ring->end)
        return fail(RLSHM_E_CORRUPT, "its head has moved back");
    ring->end = find_start(ring, &window);
    ring->first = window.first;
    while (call->mirror->is_fetched && ring->end < end) {
        call->has_queued = true;
        TRY(fetch_piece(call->mirror, ring, &window, wait));
        if (ring->end < end)
            TRY(waiter_tick(wait, "the rows of table \"%s\" to be read for its mirror",
                            call->mirror->table->resource.name));
    }
    for (uint64_t bytes = FIRST_PIECE_BYTES; ring->end < end; bytes *= PIECE_GROWTH) {
        bytes = MIN(bytes, call->mirror->copied_bytes);
        call->has_queued = true;
        ring->oldest_unconfirmed = MIN(ring->oldest_unconfirmed, ring->end);
        TRY(copy_piece(call->mirror, ring, &window, bytes));
    }
    return RLSHM_OK;
}

/* Looks at the last row of each stream again, since end_episode() marks a row after it is committed. */
static rlshm_result copy_end_marks(mirror_call *call, const table_binding *binding) {
    const rlshm_mirror *mirror = call->mirror;
    const table_layout *layout = &binding->layout;
    uint64_t capacity = layout->capacity, first = mirror->rows.first;
    mark_arguments marks = {.ring = mirror->rows.device};
    for (uint64_t word = 0; word <= capacity / 64; word++)
        for (uint64_t bits = mirror->open_streams[word]; bits; bits &= bits - 1) {
            uint64_t slot = word * 64 + (uint64_t)__builtin_ctzll(bits);
            uint64_t id = first + (slot + capacity - first % capacity) % capacity;
            if (atomic_load(&layout_row(layout, binding->shared, id % layout->slots)->end_mark) !=
                end_mark_of(id))
                continue;
            set_bit(mirror->open_streams, slot, false);
            call->has_queued = true;
            marks.ids[marks.count++] = id;
            if (marks.count == MAX_MARKED_ROWS) {
                TRY(launch_marks(mirror, &marks));
                marks.count = 0;
            }
        }
    return marks.count ? launch_marks(mirror, &marks) : RLSHM_OK;
}

/* The frames come second: a row's frames are committed before the row is. */
static rlshm_result copy_changes(mirror_call *call, const table_binding *rows, const table_binding *frames,
                                 waiter *wait) {
    rlshm_mirror *mirror = call->mirror;
    uint64_t end_episode_calls = atomic_load(&rows->shared->end_episode_calls);
    TRY(ring_refresh(call, &mirror->rows, rows, wait));
    if (frames)
        TRY(ring_refresh(call, &mirror->frames, frames, wait));
    if (end_episode_calls != mirror->end_episode_calls)
        TRY(copy_end_marks(call, rows));
    mirror->end_episode_calls = end_episode_calls;
    return RLSHM_OK;
}

rlshm_result mirror_refresh(mirror_call *call, const table_binding *binding, waiter *wait) {
    rlshm_mirror *mirror = call->mirror;
    window window = {.binding = binding};
    if (binding && mirror->rows.binding_number != binding->number &&
        !has_same_frames(mirror, &binding->layout))
        return resource_add_context(&mirror->table->resource, fail_made_anew());
    if (binding && mirror->frame_id_count)
        TRY(window_add_frames(mirror->table, wait, &window));
    rlshm_result result = RLSHM_OK;
    if (!binding || mirror->rows.binding_number != binding->number ||
        (window.frames && mirror->frames.binding_number != window.frames->number))
        result = start_over(call, binding, window.frames, wait);
    if (result == RLSHM_OK && binding)
        result = copy_changes(call, binding, window.frames, wait);
    /* If a mapping was invalidated meanwhile, zeros may have been copied. */
    bool is_stale = binding && (!binding_is_live(&binding->binding) ||
                                (window.frames && !binding_is_live(&window.frames->binding)));
    if (result != RLSHM_OK || is_stale)
        mirror->rows.binding_number = 0;
    return is_stale && result != RLSHM_E_INTERRUPTED ? RESULT_STALE
                                                     : resource_add_context(&mirror->table->resource, result);
}

/* Writers must be three quarters of a lap away from every row whose copy the GPU may not have made yet. */
static bool is_at_risk(const mirror_ring *ring) {
    return ring->oldest_unconfirmed < ring->end &&
           ring->end - ring->oldest_unconfirmed > ring->device.capacity / 4;
}

rlshm_result mirror_confirm(mirror_call *call, waiter *wait) {
    const rlshm_mirror *mirror = call->mirror;
    if (LIKELY(!is_at_risk(&mirror->rows) && !is_at_risk(&mirror->frames)))
        return RLSHM_OK;
    return resource_add_context(&mirror->table->resource, mirror_await(call, wait));
}

rlshm_result mirror_check_report(rlshm_mirror *mirror) {
    if (LIKELY(!mirror->report->has_failed))
        return RLSHM_OK;
    mirror->report->has_failed = 0;
    return resource_add_context(
        &mirror->table->resource,
        fail(
            RLSHM_E_NOT_FOUND,
            "an earlier sample of its mirror found no row to draw, and gave zeros with the id -1: a graph "
            "was "
            "replayed before a refresh had brought any, or writers lapped the table while the GPU was busy"));
}

static rlshm_result try_refresh(rlshm_mirror *mirror, waiter *wait) {
    rlshm_table *table = mirror->table;
    table_binding *binding;
    TRY(table_acquire(table, UNDEFINED_PEEK, wait, &binding));
    AUTO(mirror_leave) mirror_call call = {0};
    TRY(mirror_enter(mirror, false, wait, &call));
    TRY(mirror_refresh(&call, binding, wait));
    TRY(mirror_confirm(&call, wait));
    if (binding && mirror->was_captured_with_steps)
        TRY(table_require_order(table, binding, mirror->rows.first));
    return mirror_check_report(mirror);
}

rlshm_result rlshm_mirror_refresh(rlshm_mirror *mirror, double timeout_s) {
    ENTER_TABLE(mirror->table);
    TRY(resource_add_context(&mirror->table->resource, gpu_refuse_capture(mirror->device)));
    for (waiter wait = waiter_start(timeout_s);;) {
        rlshm_result result = try_refresh(mirror, &wait);
        if (result != RESULT_STALE)
            return result;
    }
}
