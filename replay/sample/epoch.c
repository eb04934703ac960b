/* An epoch is a shuffled list of a table's ids. draw_episodes.c takes its next rows. */
#include "replay/limits.h"
#include "replay/sample/sample.h"

rlshm_result rlshm_table_epoch(rlshm_table *table, rlshm_epoch **epoch, double timeout_s) {
    ENTER_TABLE(table);
    waiter wait = waiter_start(timeout_s);
    AUTO_FREE rlshm_epoch *made = calloc(1, sizeof *made);
    table_binding *binding;
    rlshm_result result;
    if (!made)
        return fail_memory();
    do {
        TRY(table_acquire(table, UNDEFINED_PEEK, &wait, &binding));
        if (!binding && table->min_size > 0)
            TRY(table_acquire(table, UNDEFINED_AWAIT, &wait, &binding));
        result = binding ? limits_admit_sample(table, binding, 0, &wait, &(uint64_t){0}) : RLSHM_OK;
    } while (result == RESULT_STALE);
    TRY(result);
    if (binding)
        TRY(rlshm_table_ids(table, &made->ids, &made->count, waiter_left_s(&wait)));
    rng random = table_next_rng(table);
    for (int64_t i = 1; i < made->count; i++) {
        int64_t *other = &made->ids[random_below(&random, (uint64_t)i + 1)], id = *other;
        *other = made->ids[i];
        made->ids[i] = id;
    }
    made->resource_id = binding ? binding->binding.resource_id : 0;
    made->lineage = binding ? binding->lineage : 0;
    made->origin = binding ? binding->origin : 0;
    made->kept_end = INT64_MAX;
    *epoch = TAKE(made);
    return RLSHM_OK;
}

int64_t rlshm_epoch_left(const rlshm_epoch *epoch) {
    return epoch->count - epoch->next;
}

void rlshm_epoch_close(rlshm_epoch *epoch) {
    if (epoch)
        free(epoch->ids);
    free(epoch);
}
