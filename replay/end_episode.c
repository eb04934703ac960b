/* Ending an episode after its last row was written. */
#include "base/error.h"
#include "replay/resize.h"
#include "replay/writer.h"

/* Ends a stream's episode. The end mark on its last row tells n-step samplers at once. If that row is only on
 * disk by now, they learn it from the next row, whose step is 0.
 *
 * Another row may take the slot at any moment. The CAS never replaces that row's own mark, and if that row
 * has none, a mark with another id is ignored. */
static void end_episode_of_stream(const table_binding *binding, stream *own) {
    row_header *row = layout_row(&binding->layout, binding->shared, own->previous_id % binding->layout.slots);
    uint32_t mark = atomic_load(&row->end_mark);
    while (own->has_previous && row_is_committed(row, own->previous_id)) {
        fault_point("table.ending");
        if (atomic_compare_exchange_strong(&row->end_mark, &mark, end_mark_of(own->previous_id))) {
            late_marks_note(&binding->shared->late_marks, own->previous_id);
            break;
        }
    }
    own->step = 0;
}

static rlshm_result try_end_episodes(rlshm_writer *writer, int64_t env, waiter *wait) {
    table_binding *binding;
    TRY(table_acquire(writer->table, UNDEFINED_PEEK, wait, &binding));
    if (!binding)
        return RLSHM_OK;
    TRY(table_require_episodes(writer->table, binding));
    bool all = env == RLSHM_ALL_ENVS;
    lock_acquire(&writer->lock);
    bool has_streams =
        writer->binding_number == binding->number || writer_follow_binding(writer, binding) == RLSHM_OK;
    for (int64_t each = all ? 0 : env; has_streams && each < (all ? writer->envs : env + 1); each++)
        end_episode_of_stream(binding, &writer->streams[each]);
    lock_release(&writer->lock);
    atomic_fetch_add(&binding->shared->end_episode_calls, 1);
    event_signal(&binding->shared->committed);
    return resize_check_missed(writer->table, binding, wait);
}

rlshm_result rlshm_writer_end_episode(rlshm_writer *writer, int64_t env, double timeout_s) {
    rlshm_table *table = writer->table;
    waiter wait = waiter_start(timeout_s);
    if (writer->deferred)
        TRY(rlshm_writer_flush(writer, waiter_left_s(&wait)));
    ENTER_TABLE(table);
    TRY(job_require_writable(table->resource.job));
    if (env < RLSHM_ALL_ENVS || env >= writer->envs)
        return fail(RLSHM_E_SCHEMA, "env=%" PRId64 " is not one of this writer's %" PRId64, env,
                    writer->envs);
    rlshm_result result;
    do
        result = try_end_episodes(writer, env, &wait);
    while (result == RESULT_STALE);
    return result;
}

rlshm_result rlshm_table_end_episode(rlshm_table *table, double timeout_s) {
    return rlshm_writer_end_episode(table->own_writer, 0, timeout_s);
}
