#include "replay/server/options.h"

#include "base/error.h"

static table_options *options_of(const server_resource *table) {
    return (table_options *)table->record->spec;
}

static char *staging_of(const server_resource *table, size_t bytes) {
    return table->record->spec + sizeof table->record->spec - bytes;
}

/* rewrite() keeps a whole copy of the new spec at the end of the record until `staged_bytes` is zero again,
 * so this copy can be repeated after a supervisor's death. */
void options_finish_rewrite(const server_resource *table) {
    size_t bytes = table->record->spec_bytes ? options_of(table)->staged_bytes : 0;
    if (bytes == 0)
        return;
    memcpy(table->record->spec, staging_of(table, bytes), bytes);
    fault_point("supervisor.spec_copied");
    atomic_store(&table->record->spec_bytes, bytes);
    atomic_signal_fence(memory_order_seq_cst);
    options_of(table)->staged_bytes = 0;
}

static rlshm_result rewrite(server_resource *table, const table_spec *spec) {
    _Alignas(8) char options[MAX_OPTIONS_BYTES];
    size_t options_bytes;
    TRY(spec_encode(spec, options, &options_bytes));
    size_t bytes = options_bytes + spec->tree_bytes;
    if (bytes + MAX(bytes, table->record->spec_bytes) > sizeof table->record->spec)
        return fail(RLSHM_E_SCHEMA, "its fields' names and shapes are too long for it to take more options: "
                                    "give them when it is created");
    ((table_options *)options)->staged_bytes = (uint32_t)bytes;
    memcpy(staging_of(table, bytes), options, options_bytes);
    memcpy(staging_of(table, bytes) + options_bytes, spec->tree, spec->tree_bytes);
    atomic_signal_fence(memory_order_seq_cst);
    options_of(table)->staged_bytes = (uint32_t)bytes;
    atomic_signal_fence(memory_order_seq_cst);
    fault_point("supervisor.spec_staged");
    options_finish_rewrite(table);
    return RLSHM_OK;
}

/* Fails if the new names would end episodes elsewhere. Writers have already linked the stored rows into
 * episodes, and they keep using the layout that they have. */
static rlshm_result check_same_episodes(const table_spec *stored, const table_spec *named) {
    table_layout before, after;
    TRY(layout_measure(stored, &before));
    TRY(layout_measure(named, &after));
    bool same = before.ends_need_all == after.ends_need_all;
    for (size_t f = 0; f < before.field_count; f++)
        same &= before.fields[f].ends_episode == after.fields[f].ends_episode;
    if (same)
        return RLSHM_OK;
    return fail(RLSHM_E_SCHEMA, "its rows are divided into episodes by another episode_end=: list the same "
                                "fields with \"any\", or clear() it first");
}

rlshm_result options_add_names(server_resource *table, const table_spec *given, bool read_only) {
    table_spec stored;
    TRY(stored_spec(table, &stored));
    table_spec named = stored;
    if (!spec_add_names(&named, given))
        return RLSHM_OK;
    TRY(resize_await_none(table));
    if (ring_of(table))
        TRY(check_same_episodes(&stored, &named));
    else
        named.options.named_in_time = named.options.named;
    return read_only ? RLSHM_OK : rewrite(table, &named);
}

void options_publish(const server_resource *table) {
    table_shared *shared = ring_of(table);
    table_spec spec;
    if (!shared || stored_spec(table, &spec) != RLSHM_OK)
        return;
    atomic_store(&shared->names_version, spec_names_version(&spec));
    rate_rule old = rate_rule_now(&shared->rate);
    if (limits_equal(&old.limits, &spec.options.limits))
        return;
    uint64_t head = atomic_load(&shared->head);
    rate_set(&shared->rate, &spec.options.limits, head, credit_now(shared));
    event_signal(&shared->room);
    event_signal(&shared->committed);
}

static rlshm_limits limits_changed(rlshm_limits limits, const limits_request *request) {
    if (request->which & RLSHM_MIN_SIZE)
        limits.min_size = request->limits.min_size;
    if (request->which & RLSHM_SAMPLES_PER_INSERT)
        limits.samples_per_insert = request->limits.samples_per_insert;
    if (request->which & RLSHM_TOLERANCE)
        limits.tolerance = request->limits.tolerance;
    else if (limits.samples_per_insert == 0)
        limits.tolerance = 0;
    return limits;
}

/* The spec is valid after each store, and a limit that stays is never touched. So the request can run again
 * after a death, and gives the same result. */
static void store_limits(volatile rlshm_limits *stored, const rlshm_limits *wanted) {
    if (stored->tolerance != wanted->tolerance)
        stored->tolerance = 0;
    fault_point("supervisor.setting_limits");
    stored->min_size = wanted->min_size;
    fault_point("supervisor.setting_limits");
    stored->samples_per_insert = wanted->samples_per_insert;
    fault_point("supervisor.setting_limits");
    stored->tolerance = wanted->tolerance;
}

rlshm_result options_serve_get_limits(server_resource *table, const server_call *call) {
    *(rlshm_limits *)call->reply->fields = options_of(table)->limits;
    return RLSHM_OK;
}

rlshm_result options_serve_set_limits(server_resource *table, const server_call *call) {
    table_options *stored = options_of(table);
    TRY(resize_await_none(table));
    rlshm_limits wanted = limits_changed(stored->limits, call->fields);
    TRY(limits_check(&wanted, stored->capacity));
    store_limits(&stored->limits, &wanted);
    options_publish(table);
    return RLSHM_OK;
}
