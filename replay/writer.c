/* Writes rows: the writer's half of the protocol in rows.h. writer.h lists the steps. */
#include "replay/writer.h"
#include "base/error.h"
#include "base/pool.h"
#include "gpu/transfer.h"
#include "replay/fields/cells.h"
#include "replay/resize.h"
#include "tensor/copy.h"

#define MAX_ENVS (1 << 20)
#define CLOSE_TIMEOUT_S 30
/* A field this large will have left the cache before anyone samples it. */
#define NONTEMPORAL_FIELD_BYTES (4 * KIB)

/* The slots that a writer holds, and the rows that go into them. */
typedef struct {
    const table_layout *layout;
    const column *columns;
    size_t count;
    char *rows[MAX_RUN];
    uint64_t ids[MAX_RUN];
    int64_t picks[MAX_RUN]; /* each row's index in the columns */
    int64_t envs[MAX_RUN];
} run;

static bool claim(row_header *row, uint64_t id) {
    uint64_t stamp = atomic_load_explicit(&row->stamp, memory_order_relaxed);
    do
        if (stamp_is_held(stamp) || stamp_id(stamp) > id)
            return false;
    while (!atomic_compare_exchange_weak(&row->stamp, &stamp, stamp_of(id, ROW_CLAIMED)));
    return true;
}

/* The first id that must wait for a checkpoint. A dead supervisor's hold is ignored, since its checkpoint is
 * over. The next supervisor marks the client's area as served again before it sets a hold. */
static uint64_t checkpoint_limit(const table_binding *binding) {
    uint64_t limit = hold_limit(&binding->shared->checkpoint_hold);
    return UNLIKELY(limit != UINT64_MAX) && area_lost_supervisor((client_area *)binding->binding.area->base)
               ? UINT64_MAX
               : limit;
}

static uint64_t id_limit(const table_binding *binding) {
    /* Load the spill's hold first. If the second load sees no checkpoint, then the spill allowed these ids
     * before any checkpoint that is now starting. */
    uint64_t spill = hold_limit(&binding->shared->spill_hold), checkpoint = checkpoint_limit(binding);
    return MIN(spill, checkpoint);
}

/* The fence pairs with the one in find_needed_id(): the finder sees the filled rows, or this writer sees that
 * their blocks are given up. */
static __attribute__((noinline)) bool guard_holds(write_guard *guard) {
    atomic_thread_fence(memory_order_seq_cst);
    guard->has_failed |= guard->watched && atomic_load(guard->watched) > guard->most_watched;
    return !guard->has_failed;
}

static __attribute__((noinline)) bool reserve_guarded(table_shared *shared, write_guard *guard,
                                                      uint64_t count, uint64_t *first) {
    if (!guard_holds(guard))
        return false;
    *first = atomic_load(&shared->head);
    do
        guard->has_failed = guard->most_head && *first + count > guard->most_head;
    while (!guard->has_failed && !atomic_compare_exchange_weak(&shared->head, first, *first + count));
    return !guard->has_failed;
}

/* Reserves a run of ids, unless the write has one already. Returns false while a hold is in the way or the
 * segment is not live, and if the write's guard fails.
 *
 * Both are checked after the fetch-add. The supervisor sets them and then reads the head, so either it counts
 * these ids or this writer sees its change. The check before the fetch-add only keeps a writer that times out
 * from leaving a gap. */
static bool reserve(rlshm_writer *writer, pending_write *pending) {
    table_shared *shared = writer->binding->shared;
    /* Drop a waiting reservation if another thread has used this writer since: ids must grow along a
     * stream. */
    if (pending->reserved_count &&
        (pending->reserved_first + pending->reserved_count != writer->reserved_end ||
         pending->reserved_count > (uint64_t)pending->left))
        pending->reserved_count = 0;
    if (LIKELY(pending->reserved_count == 0)) {
        uint64_t wanted = MIN((uint64_t)pending->left, writer->binding->layout.run),
                 limit = id_limit(writer->binding);
        if (!segment_is_live(shared) || (limit != UINT64_MAX && atomic_load(&shared->head) + wanted > limit))
            return false;
        if (LIKELY(!pending->guard))
            pending->reserved_first = atomic_fetch_add(&shared->head, wanted);
        else if (!reserve_guarded(shared, pending->guard, wanted, &pending->reserved_first))
            return false;
        pending->reserved_count = wanted;
        writer->reserved_end = pending->reserved_first + wanted;
        fault_point("table.reserved");
    }
    return writer->reserved_end <= id_limit(writer->binding) && segment_is_live(shared);
}

static void void_run(const run *run, size_t first) {
    for (size_t i = first; i < run->count; i++)
        row_void((row_header *)run->rows[i], run->ids[i]);
}

static void claim_run(rlshm_writer *writer, uint64_t first, uint64_t wanted, run *run) {
    const table_layout *layout = run->layout;
    table_shared *shared = writer->binding->shared;
    uint64_t slot = first % layout->slots;
    /* Record the run before any claim. Otherwise a death could leave a claim that the supervisor cannot
     * find. */
    atomic_store_explicit(&writer->hazard->value, run_hazard(first, wanted), memory_order_release);
    fault_point("table.recorded");
    size_t count = 0;
    for (uint64_t id = first; id != first + wanted; id++, slot = slot + 1 == layout->slots ? 0 : slot + 1) {
        row_header *row = layout_row(layout, shared, slot);
        __builtin_prefetch((char *)row + 16 * layout->stride, 1);
        __builtin_prefetch((char *)row + 16 * layout->stride + CACHE_LINE, 1);
        if (LIKELY(claim(row, id))) {
            run->rows[count] = (char *)row;
            run->ids[count++] = id;
            fault_point("table.claimed");
        }
    }
    run->count = count;
    /* Pairs with close_past(): the supervisor sees these claims, or this writer sees the mark. If another
     * thread has mapped zeros over a replaced ring, the mark is gone, and the claims have all succeeded. */
    if (UNLIKELY(first < atomic_load(&shared->closed) || !segment_is_live(shared))) {
        void_run(run, 0);
        run->count = 0;
    }
    /* Pairs with the fence in gather_block(): a reader that sees any new byte also sees the claim. */
    atomic_thread_fence(memory_order_release);
}

static void fill_large_row(void *context, size_t i) {
    const run *run = context;
    for (size_t f = 0; f < run->layout->field_count; f++) {
        const field *field = &run->layout->fields[f];
        const char *from = run->columns[f].data + run->picks[i] * run->columns[f].stride;
        if (field->stored_bytes >= NONTEMPORAL_FIELD_BYTES)
            copy_nontemporal(run->rows[i] + field->offset, from, field->stored_bytes);
        else if (field->stored_bytes > 0)
            memcpy(run->rows[i] + field->offset, from, field->stored_bytes);
        fault_point("table.filling");
    }
}

static void fill_run(run *run) {
    const table_layout *layout = run->layout;
    if (layout->stride >= NONTEMPORAL_FIELD_BYTES) {
        pool_run(fill_large_row, run, run->count, run->count * layout->stride);
        return;
    }
    int64_t first = run->count ? run->picks[0] : 0, out_of_order = 0;
    for (size_t i = 0; i < run->count; i++)
        out_of_order |= run->picks[i] ^ (first + (int64_t)i);
    for (size_t f = 0; f < layout->field_count; f++) {
        const column *from = &run->columns[f];
        copy_scatter(run->rows, layout->fields[f].offset,
                     out_of_order ? from->data : from->data + first * from->stride, from->stride,
                     out_of_order ? run->picks : NULL, layout->fields[f].stored_bytes, run->count);
        fault_point("table.filling");
    }
}

typedef struct {
    const run *run;
    cell_pool pool;
} cell_run;

static void fill_cell(void *context, size_t i) {
    const cell_run *cells = context;
    const run *run = cells->run;
    char *cell = cell_claim(&cells->pool, run->ids[i] % run->layout->slots);
    for (size_t f = 0; f < run->layout->field_count; f++) {
        const field *field = &run->layout->fields[f];
        if (field->is_mutable && field->bytes > 0)
            copy_either_way(cell + field->cell_offset,
                            run->columns[f].data + run->picks[i] * run->columns[f].stride, field->bytes,
                            field->bytes >= NONTEMPORAL_FIELD_BYTES);
    }
}

/* Kept out of line, since tables without cells would pay for its registers. */
static __attribute__((noinline)) void fill_cells(const run *run, table_shared *shared) {
    pool_run(fill_cell, &(cell_run){run, cells_of(run->layout, shared)}, run->count,
             run->count * run->layout->cell_bytes);
}

static bool ends_by_rule(const table_layout *layout, const char *row) {
    flag_column columns[RLSHM_MAX_FIELDS];
    flag_set flags = {.columns = columns, .rule = RLSHM_END_ALL};
    for (const field *each = layout->fields; each < layout->fields + layout->field_count; each++)
        if (each->ends_episode)
            columns[flags.count++] = flag_column_of(each, row + each->offset, 0, ROLE_STOPS);
    return flags_are_set(flags, ROLE_STOPS, 0);
}

static void find_ends(const run *run, uint8_t *ends) {
    memset(ends, 0, MAX_RUN);
    if (UNLIKELY(run->layout->ends_need_all)) {
        for (size_t i = 0; i < run->count; i++)
            ends[i] = ends_by_rule(run->layout, run->rows[i]);
        return;
    }
    for (size_t f = 0; f < run->layout->field_count; f++) {
        const field *field = &run->layout->fields[f];
        if (!field->ends_episode)
            continue;
        if (field->like.dtype == RLSHM_BOOL && field->bytes == 1) {
            for (size_t i = 0, count = run->count, offset = field->offset; i < count; i++)
                ends[i] |= (uint8_t)run->rows[i][offset];
            continue;
        }
        flag_column flag = flag_column_of(field, NULL, 0, ROLE_STOPS);
        for (size_t i = 0; i < run->count; i++) {
            flag.first = run->rows[i] + field->offset;
            ends[i] |= any_flag_is_set((flag_set){.columns = &flag, .count = 1}, ROLE_STOPS, 0);
        }
    }
}

/* Links and commits the rows in order, so that a row's predecessor is committed before it. Stops at a revoked
 * claim, and returns the number of rows committed. */
static size_t commit_run(rlshm_writer *writer, const pending_write *pending, const run *run) {
    uint8_t ends[MAX_RUN];
    find_ends(run, ends);
    /* The compiler would load these again after each CAS. */
    size_t count = run->count;
    int64_t *ids = pending->ids;
    for (size_t i = 0; i < count; i++) {
        row_header *row = (row_header *)run->rows[i];
        stream *own = &writer->streams[run->envs[i]];
        uint64_t id = run->ids[i], claimed = stamp_of(id, ROW_CLAIMED);
        atomic_store_explicit(&row->previous_id, own->has_previous ? own->previous_id : id,
                              memory_order_relaxed);
        atomic_store_explicit(&row->end_mark, ends[i] ? end_mark_of(id) : 0, memory_order_relaxed);
        atomic_store_explicit(&row->step, own->step, memory_order_relaxed);
        fault_point("table.filled");
        /* Pairs with row_is_committed(). It is also ordered before event_signal()'s check for sleepers. */
        if (UNLIKELY(!atomic_compare_exchange_strong(&row->stamp, &claimed, stamp_of(id, ROW_COMMITTED))))
            return i;
        *own = (stream){id, ends[i] ? 0 : own->step + (own->step < UINT32_MAX), true};
        if (ids)
            ids[run->picks[i]] = (int64_t)id;
        fault_point("table.committed");
    }
    return count;
}

/* Raises `unordered_end` before the commit, so a sampler that has copied one of these rows sees the new
 * value. */
static size_t commit_after_hand_over(rlshm_writer *writer, const pending_write *pending, const run *run) {
    hand_overs *seen = &writer->hand_overs;
    uint64_t step = writer->streams[0].step;
    if (run->count == 0)
        return 0;
    hand_overs_record(seen, pending->thread, step > 0);
    if (seen->is_unordered) {
        _Atomic uint64_t *mark = &writer->binding->shared->unordered_end;
        uint64_t end = run->ids[run->count - 1] + 1, marked = atomic_load(mark);
        while (marked < end && !atomic_compare_exchange_weak(mark, &marked, end))
            continue;
    }
    size_t stored = commit_run(writer, pending, run);
    if (writer->streams[0].step < MIN(step + stored, UINT32_MAX))
        hand_overs_end_episode(seen);
    return stored;
}

static void set_priorities(priority_tree tree, const pending_write *pending, const run *run) {
    float most = priority_tree_root(tree).most, usual = most > 0 && most <= MAX_LEAF ? most : 1;
    for (size_t i = 0; i < run->count; i++)
        priority_tree_claim(tree, run->ids[i], pending->leaves ? pending->leaves[run->picks[i]] : usual,
                            !pending->leaves);
}

/* Clears the leaf of each reserved id that got no row, since that id still pushes an old row out of the
 * table. Then refreshes the nodes above the run. */
static void refresh_run_leaves(priority_tree tree, uint64_t first, uint64_t count, const run *run,
                               size_t stored) {
    for (uint64_t id = first, i = 0; stored < count && id < first + count; id++)
        if (i < stored && run->ids[i] == id)
            i++;
        else
            priority_tree_claim(tree, id, 0, false);
    priority_tree_refresh_run(tree, first, count);
}

/* Claims, fills and commits one reserved run. Returns how many rows were stored. The rest of the rows stay
 * pending, and are written again under new ids. */
static size_t write_run(rlshm_writer *writer, pending_write *pending, run *run) {
    uint64_t reserved = pending->reserved_count;
    claim_run(writer, pending->reserved_first, reserved, run);
    pending->reserved_count = 0;
    pending->next =
        pending_write_pick(pending, writer->envs, pending->next, run->count, run->picks, run->envs);
    fill_run(run);
    if (UNLIKELY(run->layout->cell_bytes))
        fill_cells(run, writer->binding->shared);
    if (layout_is_prioritized(run->layout))
        set_priorities(binding_tree(writer->binding), pending, run);
    bool is_handed_over = pending->thread != writer->hand_overs.thread || writer->hand_overs.has_happened;
    size_t stored = 0;
    if (LIKELY(!pending->guard) || guard_holds(pending->guard))
        stored = UNLIKELY(is_handed_over) ? commit_after_hand_over(writer, pending, run)
                                          : commit_run(writer, pending, run);
    if (layout_is_prioritized(run->layout))
        refresh_run_leaves(binding_tree(writer->binding), pending->reserved_first, reserved, run, stored);
    if (UNLIKELY(stored < run->count)) {
        void_run(run, stored);
        pending->next = (write_position){run->picks[stored] % pending->steps, run->envs[stored]};
    }
    pending->left -= (int64_t)stored;
    pending->stored += (int64_t)stored;
    table_shared *shared = writer->binding->shared;
    event_signal(&shared->committed);
    if (layout_spills(run->layout) && writer->reserved_end >= atomic_load(&shared->spill_due))
        event_signal(&shared->spill_wanted);
    return stored;
}

static void release_hazard(rlshm_writer *writer) {
    hazard_slot_release(TAKE(writer->hazard));
    mapping_unref(TAKE(writer->hazard_area));
}

__attribute__((noinline)) rlshm_result writer_follow_binding(rlshm_writer *writer,
                                                             const table_binding *binding) {
    bool was_resized = writer->resource_id != binding->binding.resource_id &&
                       writer->lineage == binding->lineage && writer->origin == binding->origin &&
                       writer->process_generation == process_generation;
    release_hazard(writer);
    writer->binding_number = 0;
    writer->reserved_end = 0;
    TRY(binding_take_hazard(&binding->binding, &writer->hazard));
    if (!was_resized) {
        hand_overs_reset(&writer->hand_overs);
        memset(writer->streams, 0, (size_t)writer->envs * sizeof writer->streams[0]);
    }
    writer->resource_id = binding->binding.resource_id;
    writer->lineage = binding->lineage;
    writer->origin = binding->origin;
    writer->process_generation = process_generation;
    writer->hazard_area = mapping_ref(binding->binding.area);
    writer->binding = binding;
    writer->binding_number = binding->number;
    return RLSHM_OK;
}

/* Writes until no row is left, a hold is in the way, or a whole lap of the ring has had no free slot. */
static rlshm_result write_available(rlshm_writer *writer, const table_binding *binding,
                                    pending_write *pending) {
    const table_layout *layout = &binding->layout;
    column columns[RLSHM_MAX_FIELDS];
    run run;
    run.layout = layout;
    run.columns = pending->columns ? pending->columns : columns;
    if (UNLIKELY(writer->binding_number != binding->number))
        TRY(writer_follow_binding(writer, binding));
    if ((uint64_t)pending->left * (layout->stride + layout->cell_bytes) >= LONG_COPY_BYTES)
        will_block();
    if (!pending->columns)
        TRY(columns_for_write(layout, pending->arrays, &pending->lead, &writer->staging, columns));
    uint64_t passed = 0;
    while (pending->left > 0 && passed < layout->slots && reserve(writer, pending)) {
        uint64_t wanted = pending->reserved_count;
        passed = write_run(writer, pending, &run) ? 0 : passed + wanted;
    }
    if (pending->stored > 0)
        given_ids_add(&writer->table->given, writer->reserved_end, 1);
    pending->found_no_slot = passed >= layout->slots;
    if (pending->left == 0)
        staging_trim(&writer->staging);
    return RLSHM_OK;
}

static rlshm_result await_spill(rlshm_table *table, table_shared *shared, waiter *wait) {
    uint32_t result = atomic_load(&shared->spill_result);
    if (result != RLSHM_OK)
        return resource_add_context(&table->resource,
                                    fail(MIN(result, RLSHM_E_SYSTEM), "its memory is full, and it %.*s",
                                         ERROR_BYTES - 1, shared->spill_error));
    /* The writer that filled the chunk may have died before it woke the spiller. */
    event_signal(&shared->spill_wanted);
    TRY(job_require_supervisor(table->resource.job, wait));
    return waiter_sleep(wait, &shared->room, "the oldest rows of table \"%s\" to reach the disk",
                        table->resource.name);
}

static rlshm_result await_room(rlshm_table *table, const table_binding *binding, pending_write *pending,
                               waiter *wait) {
    table_shared *shared = binding->shared;
    uint64_t end = pending->reserved_count
                       ? pending->reserved_first + pending->reserved_count
                       : atomic_load(&shared->head) + MIN((uint64_t)pending->left, binding->layout.run);
    if (end > hold_limit(&shared->spill_hold))
        return await_spill(table, shared, wait);
    if (end > checkpoint_limit(binding))
        return waiter_sleep(wait, &shared->room, "a checkpoint to copy the oldest rows of table \"%s\"",
                            table->resource.name);
    if (!pending->found_no_slot)
        return RLSHM_OK;
    return waiter_pause(wait, MILLISECOND_NS, "a slot in table \"%s\", where other writers hold all",
                        table->resource.name);
}

rlshm_result writer_store_in_binding(rlshm_writer *writer, const table_binding *binding,
                                     pending_write *pending, waiter *wait) {
    for (;;) {
        lock_acquire(&writer->lock);
        rlshm_result result = write_available(writer, binding, pending);
        lock_release(&writer->lock);
        if (LIKELY(result != RLSHM_OK || pending->left == 0))
            return resource_add_context(&writer->table->resource, result);
        if (pending->guard && pending->guard->has_failed && binding_is_live(&binding->binding))
            return RESULT_AGAIN;
        if (binding_is_live(&binding->binding))
            TRY(await_room(writer->table, binding, pending, wait));
        if (!binding_is_live(&binding->binding))
            return RESULT_STALE;
    }
}

rlshm_result writer_write(rlshm_writer *writer, pending_write *pending, double timeout_s) {
    rlshm_table *table = writer->table;
    TRY(job_require_writable(table->resource.job));
    int64_t rows = pending->left = leading_rows(&pending->lead);
    for (int64_t i = 0; pending->mask && i < rows; i++) {
        pending->left -= !pending->mask[i];
        if (pending->ids)
            pending->ids[i] = -1;
    }
    AUTO(download_deinit) download fetched = {0};
    for (waiter wait = waiter_start(timeout_s);;) {
        table_binding *binding;
        TRY(table_acquire(table, UNDEFINED_WRITE, &wait, &binding));
        if (UNLIKELY(any_on_gpu(pending->arrays, binding->layout.field_count) ||
                     (pending->priority && pending->priority->device)))
            TRY(resource_add_context(&table->resource,
                                     write_fetch(pending, binding->layout.field_count, &wait, &fetched)));
        bool is_plain = !pending->priority && !binding->layout.frames.stacks &&
                        !atomic_load(&binding->shared->rate.generation);
        rlshm_result result = LIKELY(is_plain) ? writer_store_in_binding(writer, binding, pending, &wait)
                                               : slow_path_write(writer, binding, pending, &wait);
        if (LIKELY(result != RESULT_STALE))
            return result;
    }
}

/* Sets the id of each row that a failed write did not store to -1. */
static void mark_unstored(const rlshm_writer *writer, const pending_write *pending) {
    for (write_position at = pending->next; at.step < pending->steps; at = (write_position){at.step + 1, 0})
        for (; at.env < writer->envs; at.env++)
            pending->ids[at.env * pending->steps + at.step] = -1;
}

rlshm_result write_from_caller(rlshm_writer *writer, pending_write *pending, double timeout_s) {
    ENTER_TABLE(writer->table);
    TRY(leading_check(&pending->lead));
    pending->thread = writer == writer->table->own_writer ? call.thread->number : 0;
    rlshm_result result = writer_write(writer, pending, timeout_s);
    if (LIKELY(result == RLSHM_OK))
        return RLSHM_OK;
    if (pending->ids)
        mark_unstored(writer, pending);
    if (pending->stored > 0)
        error_prefix("only the first %" PRId64 " rows of the write were stored", pending->stored);
    return result;
}

/* The deferred writes and this one share the timeout. */
static __attribute__((noinline)) rlshm_result write_after_flush(rlshm_writer *writer, pending_write *pending,
                                                                double timeout_s) {
    waiter wait = waiter_start(timeout_s);
    rlshm_result flushed = rlshm_writer_flush(writer, waiter_left_s(&wait));
    if (flushed == RLSHM_OK)
        return write_from_caller(writer, pending, waiter_left_s(&wait));
    if (pending->ids && leading_check(&pending->lead) == RLSHM_OK)
        mark_unstored(writer, pending);
    return flushed;
}

ALWAYS_INLINE rlshm_result write_now(rlshm_writer *writer, pending_write pending, const uint8_t *mask,
                                     const rlshm_array *priority, int64_t *ids, double timeout_s) {
    pending.mask = mask;
    pending.priority = priority;
    pending.ids = ids;
    return UNLIKELY(writer->deferred) ? write_after_flush(writer, &pending, timeout_s)
                                      : write_from_caller(writer, &pending, timeout_s);
}

rlshm_result rlshm_writer_append(rlshm_writer *writer, const rlshm_array *fields, const uint8_t *mask,
                                 const rlshm_array *priority, int64_t *ids, double timeout_s) {
    return write_now(writer, pending_write_of(writer, fields, false, 1), mask, priority, ids, timeout_s);
}

rlshm_result rlshm_writer_extend(rlshm_writer *writer, const rlshm_array *fields, int64_t steps,
                                 const uint8_t *mask, const rlshm_array *priority, int64_t *ids,
                                 double timeout_s) {
    return write_now(writer, pending_write_of(writer, fields, true, steps), mask, priority, ids, timeout_s);
}

rlshm_result rlshm_table_append(rlshm_table *table, const rlshm_array *fields, const rlshm_array *priority,
                                int64_t *id, double timeout_s) {
    return rlshm_writer_append(table->own_writer, fields, NULL, priority, id, timeout_s);
}

rlshm_result rlshm_table_extend(rlshm_table *table, const rlshm_array *fields, int64_t steps,
                                const rlshm_array *priority, int64_t *ids, double timeout_s) {
    return rlshm_writer_extend(table->own_writer, fields, steps, NULL, priority, ids, timeout_s);
}

rlshm_result writer_new(rlshm_table *table, int64_t envs, rlshm_writer **out) {
    bool has_env_axis = envs != RLSHM_PLAIN_ROWS;
    envs = has_env_axis ? envs : 1;
    if (envs < 1 || envs > MAX_ENVS)
        return fail(RLSHM_E_SCHEMA, "a writer has 1 to %d environments, not %" PRId64, MAX_ENVS, envs);
    rlshm_writer *writer = calloc(1, sizeof *writer + (size_t)envs * sizeof writer->streams[0]);
    if (!writer)
        return fail_memory();
    writer->table = table;
    writer->envs = envs;
    writer->has_env_axis = has_env_axis;
    *out = writer;
    return RLSHM_OK;
}

void writer_free(rlshm_writer *writer) {
    if (!writer)
        return;
    writer_drop_deferred(writer);
    release_hazard(writer);
    hand_overs_reset(&writer->hand_overs);
    frame_history_free(writer->history);
    free(writer->staging.bytes);
    free(writer);
}

rlshm_result rlshm_table_writer(rlshm_table *table, int64_t envs, rlshm_writer **writer) {
    TRY(job_require_writable(table->resource.job));
    TRY(writer_new(table, envs, writer));
    atomic_fetch_add(&table->references, 1);
    return RLSHM_OK;
}

void rlshm_writer_close(rlshm_writer *writer) {
    rlshm_table *table = writer ? writer->table : NULL;
    if (writer && rlshm_writer_flush(writer, CLOSE_TIMEOUT_S) != RLSHM_OK)
        log_to_caller("a writer was closed, and its last rows are lost: %s", rlshm_last_error());
    writer_free(writer);
    rlshm_table_close(table);
}
