#include "replay/resize.h"

#include "base/random.h"

rlshm_result ring_resize(rlshm_table *table, resize_request wanted, waiter *wait) {
    request ask = {.op = OP_RESIZE,
                   .kind = table->resource.kind,
                   .name = table->resource.name,
                   .fields = STRUCT_AT(&wanted),
                   .token = random_entropy() | 1};
    rlshm_result result;
    do
        result = job_call_with_ticket(table->resource.job, &ask, NULL, wait);
    while (result == RESULT_STALE);
    return result;
}

rlshm_result resize_check_missed(rlshm_table *table, const table_binding *binding, waiter *wait) {
    /* Pairs with the store in table_snapshot_to_move(). */
    atomic_thread_fence(memory_order_seq_cst);
    if (LIKELY(!atomic_load(&binding->shared->is_moving) && segment_is_live(binding->shared)))
        return RLSHM_OK;
    while (atomic_load(&binding->shared->is_moving) && binding_is_live(&binding->binding)) {
        TRY(job_require_supervisor(table->resource.job, wait));
        TRY(waiter_sleep(wait, &binding->shared->room, "table \"%s\" to be resized", table->resource.name));
    }
    return RESULT_STALE;
}

/* Returns `failure`, with its message. A resize that was only given up on may yet finish, and need the
 * frames. */
static rlshm_result shrink_frames_back(rlshm_table *table, rlshm_result failure) {
    if (failure != RLSHM_E_NO_SPACE && failure != RLSHM_E_SCHEMA && failure != RLSHM_E_CORRUPT &&
        failure != RLSHM_E_SYSTEM)
        return failure;
    char reason[ERROR_BYTES];
    snprintf(reason, sizeof reason, "%s", rlshm_last_error());
    waiter wait = waiter_committed();
    table_binding *binding;
    if (table_acquire(table, UNDEFINED_PEEK, &wait, &binding) == RLSHM_OK && binding)
        ring_resize(table->frames,
                    (resize_request){.capacity = binding->layout.capacity, .is_of_parent = true}, &wait);
    resources_unmap_retired(table->resource.job);
    return fail(failure, "%s", reason);
}

/* Whole frames have a ring that is sized by the table's. It grows first and shrinks last, so that no row is
 * ever without its frames. Packed frames have one that grows by itself. With memory=, either kind gets
 * what the rows leave. */
rlshm_result rlshm_table_resize(rlshm_table *table, uint64_t capacity, double timeout_s) {
    ENTER_TABLE(table);
    waiter wait = waiter_start(timeout_s);
    table_binding *binding;
    TRY(job_require_writable(table->resource.job));
    TRY(table_acquire(table, UNDEFINED_PEEK, &wait, &binding));
    bool has_frames = binding && binding->layout.frames.stacks;
    resize_request frames = {.capacity = capacity, .only_grows = true, .is_of_parent = true};
    if (has_frames)
        TRY(ring_resize(table->frames, frames, &wait));
    rlshm_result result = ring_resize(table, (resize_request){.capacity = capacity}, &wait);
    if (result != RLSHM_OK)
        return has_frames ? shrink_frames_back(table, result) : result;
    wait = waiter_committed();
    frames.only_grows = false;
    if (has_frames)
        TRY(ring_resize(table->frames, frames, &wait));
    resources_unmap_retired(table->resource.job);
    return table_acquire(table, UNDEFINED_PEEK, &wait, &binding);
}
