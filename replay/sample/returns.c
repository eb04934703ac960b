/* Copying chosen rows out, and making n-step transitions of them. */
#include "replay/sample/sample.h"

#define MAX_HORIZON 65536

rlshm_result returns_check(sample *sample, const table_layout *layout) {
    const rlshm_sample_options *options = sample->options;
    if (options->n_step < 1 || options->n_step > MAX_HORIZON || !(options->gamma >= 0 && options->gamma <= 1))
        return fail(RLSHM_E_SCHEMA, "n_step= is 1 to %d and gamma= 0 to 1, not %" PRId64 " and %g",
                    MAX_HORIZON, options->n_step, options->gamma);
    sample->reward = options->reward ? layout_find(layout, options->reward) : NULL;
    if (!options->reward && sample->roles->reward != NO_FIELD)
        sample->reward = &layout->fields[sample->roles->reward];
    if (!sample->reward)
        return fail(RLSHM_E_SCHEMA, "there is no field %s to sum over n_step=: name one with reward=",
                    options->reward ? options->reward : "next.reward or reward");
    if (sample->reward->frames)
        return fail(
            RLSHM_E_SCHEMA,
            "field %s is the reward of n_step=, so it cannot share frames, be compressed or vary in length",
            PATH_TEXT(layout->schema, sample->reward->node));
    if (!dtype_is_float(sample->reward->like.dtype) || !sample->reward->bytes)
        return fail(RLSHM_E_SCHEMA, "field %s is %s, and n_step= needs a reward of floating-point numbers",
                    PATH_TEXT(layout->schema, sample->reward->node), ARRAY_TEXT(&sample->reward->like));
    return roles_require_returns(sample->roles, layout);
}

/* A range of a sample's rows, on their way to becoming n-step transitions. */
typedef struct {
    sample *sample;
    const window *window;
    size_t count;
    int64_t *ids;
    int64_t *chains;
    char *columns[RLSHM_MAX_FIELDS];
    float *discounts;
} transitions;

/* Fetches `each` ids for every row. A row is lost if any of its ids is. */
static rlshm_result fetch_for(transitions *rows, int64_t *ids, size_t each, char *const *columns) {
    bool whole = true;
    TRY(table_fetch(rows->sample->table, rows->window, ids, rows->count * each, columns, &whole));
    for (size_t i = 0; !whole && i < rows->count * each; i++)
        if (ids[i] == NO_ROW)
            rows->ids[i / each] = NO_ROW;
    rows->sample->complete &= whole;
    return RLSHM_OK;
}

/* Copies the ROLE_NEXT fields from the last step if `is_next`, and otherwise the other fields from the first
 * step. The reward is left out. */
static rlshm_result fetch_step(transitions *rows, bool is_next, int64_t *scratch) {
    const table_layout *layout = &rows->window->binding->layout;
    size_t horizon = rows->sample->horizon;
    char *columns[RLSHM_MAX_FIELDS];
    for (size_t f = 0; f < layout->field_count; f++)
        columns[f] = ((rows->sample->roles->of[f] & ROLE_NEXT) != 0) == is_next ? rows->columns[f] : NULL;
    columns[rows->sample->reward - layout->fields] = NULL;
    for (size_t i = 0; i < rows->count; i++)
        scratch[i] = rows->chains[i * horizon + (is_next ? horizon - 1 : 0)];
    return fetch_for(rows, scratch, 1, columns);
}

static size_t steps_of(const transitions *rows, size_t row) {
    const int64_t *chain = rows->chains + row * rows->sample->horizon;
    size_t steps = 1;
    while (steps < rows->sample->horizon && chain[steps] != chain[steps - 1])
        steps++;
    return steps;
}

/* Lists the fields that have any of `roles`, in `room`. */
static flag_set flags_in(const transitions *rows, unsigned roles, char *const *columns, flag_column *room) {
    const table_layout *layout = &rows->window->binding->layout;
    const field_roles *known = rows->sample->roles;
    flag_set flags = {.columns = room, .rule = known->end_rule};
    for (size_t f = 0; f < layout->field_count; f++)
        if (known->of[f] & roles)
            room[flags.count++] =
                flag_column_of(&layout->fields[f], columns[f], layout->fields[f].bytes, known->of[f]);
    return flags;
}

/* Adds a column of `count` rows, in `*block`, for each field that has any of `wanted` roles and no column. */
static rlshm_result add_flag_columns(const transitions *rows, unsigned wanted, size_t count, char **columns,
                                     char **block) {
    const table_layout *layout = &rows->window->binding->layout;
    const uint8_t *roles = rows->sample->roles->of;
    size_t bytes = 0;
    for (size_t f = 0; f < layout->field_count; f++)
        bytes += roles[f] & wanted ? round_up(count * layout->fields[f].bytes, 8) : 0;
    char *next = *block = calloc(bytes + 1, 1);
    if (!next)
        return fail_memory();
    for (size_t f = 0; f < layout->field_count; f++)
        if (roles[f] & wanted && !columns[f]) {
            columns[f] = next;
            next += round_up(count * layout->fields[f].bytes, 8);
        }
    return RLSHM_OK;
}

/* Ends each chain at its first step that has a stop. That step repeats, as an episode's last one does. */
static void cut_chains(transitions *rows, char *const *columns) {
    size_t horizon = rows->sample->horizon;
    flag_column room[RLSHM_MAX_FIELDS];
    flag_set stops = flags_in(rows, ROLE_CUTS, columns, room);
    for (size_t first = 0; first < rows->count * horizon; first += horizon) {
        size_t last = first;
        while (last + 1 < first + horizon && !flags_are_set(stops, ROLE_CUTS, last))
            last++;
        for (size_t later = last + 1; later < first + horizon; later++)
            rows->chains[later] = rows->chains[last];
    }
}

/* Writes the discounted sums of rewards. This also cuts the chains, since the stop flags lie in the same
 * cache lines as the rewards. */
static rlshm_result sum_rewards(transitions *rows, int64_t *scratch) {
    const table_layout *layout = &rows->window->binding->layout;
    const field *reward = rows->sample->reward;
    size_t horizon = rows->sample->horizon, all = rows->count * horizon,
           width = array_elements(&reward->like);
    AUTO_FREE double *values = calloc(all + 1, width * sizeof(double) + reward->bytes + 1);
    if (!values)
        return fail_memory();
    char *columns[RLSHM_MAX_FIELDS] = {0},
         *stored = columns[reward - layout->fields] = (char *)(values + all * width);
    strided_run wide = {(char *)values, sizeof(double), RLSHM_FLOAT64};
    int64_t size = (int64_t)rlshm_dtype_size(reward->like.dtype);
    AUTO_FREE char *stops = NULL;
    if (rows->sample->roles->has_cuts)
        TRY(add_flag_columns(rows, ROLE_CUTS, all, columns, &stops));
    TRY(fetch_for(rows, memcpy(scratch, rows->chains, all * sizeof *scratch), horizon, columns));
    if (stops)
        cut_chains(rows, columns);
    dtype_convert(wide, (strided_run){stored, size, reward->like.dtype}, all * width);
    for (size_t i = 0; i < rows->count; i++) {
        double gamma = rows->sample->options->gamma;
        const double *rewards = values + i * horizon * width;
        size_t steps = steps_of(rows, i);
        for (size_t j = 0; j < width; j++) {
            discounted so_far = discounted_start(rewards[j], gamma);
            for (size_t k = 1; k < steps; k++)
                so_far = discounted_add(so_far, rewards[k * width + j], gamma);
            values[i * width + j] = so_far.sum;
            if (rows->discounts)
                rows->discounts[i] = (float)so_far.discount;
        }
    }
    if (rows->columns[reward - layout->fields])
        dtype_convert((strided_run){rows->columns[reward - layout->fields], size, reward->like.dtype}, wide,
                      rows->count * width);
    return RLSHM_OK;
}

static void zero_terminated(transitions *rows) {
    termination how = rows->sample->roles->termination;
    flag_column room[RLSHM_MAX_FIELDS];
    flag_set flags = flags_in(rows, roles_of_termination(how), rows->columns, room);
    for (size_t i = 0; i < rows->count; i++)
        if (is_terminated(flags, how, i))
            rows->discounts[i] = 0;
}

static rlshm_result fetch_transitions(transitions *rows) {
    AUTO_FREE int64_t *scratch = malloc(rows->count * rows->sample->horizon * sizeof *scratch);
    if (!scratch)
        return fail_memory();
    /* The discounts depend on flags that the selection may leave out. */
    AUTO_FREE char *flags = NULL;
    if (rows->sample->selection && rows->discounts)
        TRY(add_flag_columns(rows, roles_of_termination(rows->sample->roles->termination), rows->count,
                             rows->columns, &flags));
    TRY(fetch_step(rows, false, scratch));
    TRY(sum_rewards(rows, scratch));
    TRY(fetch_step(rows, true, scratch));
    if (rows->discounts)
        zero_terminated(rows);
    return RLSHM_OK;
}

/* Offers a mirror these rows with all their steps. A row is lost if any of its steps is. */
static rlshm_result offer_rows(sample *sample, const window *window, size_t from, size_t count) {
    if (!sample->chains)
        return sample->accept(sample, window, sample->ids + from, count, &sample->complete);
    int64_t *chains = sample->chains + from * sample->horizon;
    bool whole = true;
    TRY(sample->accept(sample, window, chains, count * sample->horizon, &whole));
    for (size_t i = 0; !whole && i < count * sample->horizon; i++)
        if (chains[i] == NO_ROW)
            sample->ids[from + i / sample->horizon] = NO_ROW;
    sample->complete &= whole;
    return RLSHM_OK;
}

rlshm_result sample_fetch(sample *sample, const window *window, size_t first, size_t end) {
    if (UNLIKELY(sample->accept))
        return offer_rows(sample, window, first * sample->length, (end - first) * sample->length);
    size_t from = first * sample->length;
    transitions rows;
    rows.count = (end - first) * sample->length;
    rows.ids = sample->ids + from;
    columns_at(&window->binding->layout, sample->outputs, from, rows.columns);
    if (!sample->chains)
        return resource_add_context(&sample->table->resource,
                                    table_fetch_selected(sample->table, window, rows.ids, rows.count,
                                                         rows.columns, &sample->complete));
    rows.sample = sample;
    rows.window = window;
    rows.chains = sample->chains + from * sample->horizon;
    rows.discounts = sample->discounts ? sample->discounts + from : NULL;
    return resource_add_context(&sample->table->resource, fetch_transitions(&rows));
}
