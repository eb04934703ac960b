#include "replay/limits.h"

/* Slack for rounding errors, since the credit is a difference of large doubles. */
#define ROUNDING 1e-3
/* The most rows that one write may add beyond the tolerance, for a sampler that has nothing to draw. */
#define STARVED_ROWS 1024
#define ALL_LIMITS (RLSHM_MIN_SIZE | RLSHM_SAMPLES_PER_INSERT | RLSHM_TOLERANCE)

/* Gives the number of rows that the table lacks of its min_size. Once the ring has wrapped, gaps count as
 * rows. */
static rlshm_result shortfall(rlshm_table *table, table_binding *binding, uint64_t min_size, waiter *wait,
                              uint64_t *out) {
    *out = 0;
    if (min_size <= binding->size_reached)
        return RLSHM_OK;
    window window;
    TRY(window_open(table, binding, wait, &window));
    int64_t size = (int64_t)window.count;
    if (window.count >= min_size && window.first == 0)
        TRY(window_size(table, &window, &size));
    *out = min_size - MIN((uint64_t)size, min_size);
    if (*out == 0)
        binding->size_reached = min_size;
    return RLSHM_OK;
}

static int64_t rows_allowed(table_shared *shared, const rate_rule *rule, int64_t rows) {
    double ratio = rule->limits.samples_per_insert;
    uint64_t largest = atomic_load(&shared->rate.largest_sample),
             sampled = atomic_load(&shared->rate.sampled);
    double tolerance = rate_tolerance(&rule->limits, largest);
    double room =
        floor((tolerance + ROUNDING - rate_credit(rule, atomic_load(&shared->head), sampled)) / ratio);
    /* There is room for at least this many rows whenever the largest sample has to wait. */
    double certain = fmax(floor((2 * tolerance - (double)MAX(largest, 1)) / ratio), 1);
    return !(room < (double)rows) ? rows : room >= certain ? (int64_t)room : 0;
}

/* For preloading: cancels the credit that these rows would give samplers, by counting it as sampled. */
static void write_off(table_shared *shared, const rate_rule *rule, int64_t rows) {
    double owed = rate_credit(rule, atomic_load(&shared->head) + (uint64_t)rows, shared->rate.sampled);
    atomic_fetch_add(&shared->rate.sampled,
                     (uint64_t)fmax(fmin(owed, (double)rows * rule->limits.samples_per_insert), 0));
}

rlshm_result limits_admit_write(rlshm_table *table, table_binding *binding, int64_t rows, waiter *wait,
                                int64_t *admitted) {
    for (table_shared *shared = binding->shared; binding_is_live(&binding->binding);) {
        rate_rule rule = rate_rule_now(&shared->rate);
        uint64_t lacking = 0;
        bool is_free = rule.limits.samples_per_insert == 0 || table->is_preloading;
        *admitted = is_free ? rows : rows_allowed(shared, &rule, rows);
        if (table->is_preloading)
            write_off(shared, &rule, rows);
        if (*admitted == 0)
            TRY(shortfall(table, binding, rule.limits.min_size, wait, &lacking));
        *admitted += (int64_t)MIN(lacking, (uint64_t)rows);
        if (*admitted == 0 && atomic_load(&shared->head) < atomic_load(&shared->rate.starved_head))
            *admitted = MIN(rows, STARVED_ROWS);
        if (*admitted > 0)
            return RLSHM_OK;
        table_release_old_bindings(table, binding);
        TRY(waiter_sleep(wait, &shared->room,
                         "samplers of table \"%s\" to catch up with samples_per_insert=%g",
                         table->resource.name, rule.limits.samples_per_insert));
    }
    return RESULT_STALE;
}

static bool take_credit(table_shared *shared, const rate_rule *rule, uint64_t rows) {
    uint64_t largest = atomic_load(&shared->rate.largest_sample),
             sampled = atomic_load(&shared->rate.sampled);
    while (largest < rows && !atomic_compare_exchange_weak(&shared->rate.largest_sample, &largest, rows))
        continue;
    double least = (double)rows - rate_tolerance(&rule->limits, MAX(largest, rows)) - ROUNDING;
    bool allowed;
    while ((allowed = !(rate_credit(rule, atomic_load(&shared->head), sampled) < least)) &&
           !atomic_compare_exchange_weak(&shared->rate.sampled, &sampled, sampled + rows))
        continue;
    if (allowed || largest < rows)
        event_signal(&shared->room);
    return allowed;
}

rlshm_result limits_admit_sample(rlshm_table *table, table_binding *binding, uint64_t rows, waiter *wait,
                                 uint64_t *counted) {
    for (table_shared *shared = binding->shared; binding_is_live(&binding->binding);) {
        rate_rule rule = rate_rule_now(&shared->rate);
        const rlshm_limits *limits = &rule.limits;
        uint64_t lacking;
        uint64_t counts =
            limits->samples_per_insert > 0 && !table->resource.job->connection.read_only ? rows : 0;
        if (counts && limits->tolerance > 0 &&
            (double)rows + limits->samples_per_insert > 2 * limits->tolerance)
            return resource_add_context(
                &table->resource,
                fail(RLSHM_E_SCHEMA,
                     "tolerance=%g is too narrow for a sample of %" PRIu64 " rows: make it at least %g",
                     limits->tolerance, rows, ceil(((double)rows + limits->samples_per_insert) / 2)));
        TRY(shortfall(table, binding, limits->min_size, wait, &lacking));
        if (!lacking && (!counts || take_credit(shared, &rule, counts))) {
            *counted = counts;
            return RLSHM_OK;
        }
        table_release_old_bindings(table, binding);
        if (lacking)
            TRY(waiter_sleep(wait, &shared->committed, "table \"%s\" to have min_size=%" PRIu64 " rows",
                             table->resource.name, limits->min_size));
        else
            TRY(waiter_sleep(wait, &shared->committed,
                             "writers of table \"%s\" to catch up with samples_per_insert=%g",
                             table->resource.name, limits->samples_per_insert));
    }
    return RESULT_STALE;
}

void limits_refund(const table_binding *binding, uint64_t rows) {
    atomic_fetch_sub(&binding->shared->rate.sampled, rows);
    event_signal(&binding->shared->committed);
}

void limits_report_starved(const rlshm_table *table, const table_binding *binding) {
    table_shared *shared = binding->shared;
    if (!atomic_load(&shared->rate.generation) || table->resource.job->connection.read_only)
        return;
    atomic_store(&shared->rate.starved_head, atomic_load(&shared->head) + 1);
    event_signal(&shared->room);
}

rlshm_result rlshm_table_limits(rlshm_table *table, rlshm_limits *limits, double timeout_s) {
    request ask = {.op = OP_GET_LIMITS, .reply_fields = STRUCT_AT(limits), .is_query = true};
    return table_request(table, ask, timeout_s);
}

rlshm_result rlshm_table_change_limits(rlshm_table *table, const rlshm_limits *limits, unsigned which,
                                       double timeout_s) {
    TRY(job_require_writable(table->resource.job));
    if (which & ~ALL_LIMITS)
        return resource_add_context(&table->resource, fail(RLSHM_E_SCHEMA, "only its limits can be changed"));
    limits_request wanted = {.limits = *limits, .which = which};
    return table_request(table, (request){.op = OP_SET_LIMITS, .fields = STRUCT_AT(&wanted)}, timeout_s);
}

rlshm_result rlshm_table_set_limits(rlshm_table *table, const rlshm_limits *limits, double timeout_s) {
    return rlshm_table_change_limits(table, limits, ALL_LIMITS, timeout_s);
}
