/* Copying chosen rows out, and making n-step transitions of them. */
#include "replay/sample.h"

#define MAX_HORIZON 65536

rlshm_result returns_check(sample *sample, const table_layout *layout) {
    const rlshm_sample_options *options = sample->options;
    if (options->n_step < 1 || options->n_step > MAX_HORIZON || !(options->gamma >= 0 && options->gamma <= 1))
        return fail(RLSHM_E_SCHEMA, "n_step= is 1 to %d and gamma= 0 to 1, not %" PRId64 " and %g",
                    MAX_HORIZON, options->n_step, options->gamma);
    sample->reward = options->reward ? layout_find(layout, options->reward) : NULL;
    for (size_t f = 0; !options->reward && f < layout->field_count; f++)
        sample->reward = layout->fields[f].is_reward ? &layout->fields[f] : sample->reward;
    if (!sample->reward)
        return fail(RLSHM_E_SCHEMA, "there is no field %s to sum over n_step=: name one with reward=",
                    options->reward ? options->reward : "next.reward or reward");
    if (!dtype_is_float(sample->reward->like.dtype) || sample->reward->frames)
        return fail(
            RLSHM_E_SCHEMA,
            "field %s is %s, and n_step= needs a reward of floating-point numbers that shares no frames",
            PATH_TEXT(layout->schema, sample->reward->node), ARRAY_TEXT(&sample->reward->like));
    return RLSHM_OK;
}

/* Some rows of a sample, with n_step. */
typedef struct {
    sample *sample;
    const window *window;
    size_t count;
    int64_t *ids;
    const int64_t *chains;
    char *columns[RLSHM_MAX_FIELDS];
    float *discounts;
} transitions;

/* Fetches `each` ids for each row. A row is lost if any of those is. */
static rlshm_result fetch_for(transitions *rows, int64_t *ids, size_t each, char *const *columns) {
    bool whole = true;
    TRY(table_fetch(rows->sample->table, rows->window, ids, rows->count * each, columns, &whole));
    for (size_t i = 0; !whole && i < rows->count * each; i++)
        if (ids[i] == NO_ROW)
            rows->ids[i / each] = NO_ROW;
    rows->sample->complete &= whole;
    return RLSHM_OK;
}

static rlshm_result fetch_step(transitions *rows, bool is_next, int64_t *scratch) {
    const table_layout *layout = &rows->window->grip->layout;
    size_t horizon = rows->sample->horizon;
    char *columns[RLSHM_MAX_FIELDS];
    for (size_t f = 0; f < layout->field_count; f++)
        columns[f] = layout->fields[f].is_next == is_next ? rows->columns[f] : NULL;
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

static rlshm_result sum_rewards(transitions *rows, int64_t *scratch) {
    const table_layout *layout = &rows->window->grip->layout;
    const field *reward = rows->sample->reward;
    size_t horizon = rows->sample->horizon, all = rows->count * horizon,
           width = array_elements(&reward->like);
    AUTO_FREE double *values = calloc(all + 1, width * sizeof(double) + reward->bytes + 1);
    if (!values)
        return fail_memory();
    char *columns[RLSHM_MAX_FIELDS] = {0},
         *stored = columns[reward - layout->fields] = (char *)(values + all * width);
    lane wide = {(char *)values, sizeof(double), RLSHM_FLOAT64};
    int64_t size = (int64_t)rlshm_dtype_size(reward->like.dtype);
    TRY(fetch_for(rows, memcpy(scratch, rows->chains, all * sizeof *scratch), horizon, columns));
    dtype_convert(wide, (lane){stored, size, reward->like.dtype}, all * width);
    for (size_t i = 0; i < rows->count; i++) {
        double gamma = rows->sample->options->gamma, discount = gamma, *sum = values + i * width;
        memmove(sum, values + i * horizon * width, width * sizeof *sum);
        for (size_t k = 1, steps = steps_of(rows, i); k < steps; k++, discount *= gamma)
            for (size_t j = 0; j < width; j++)
                sum[j] += discount * values[(i * horizon + k) * width + j];
        if (rows->discounts)
            rows->discounts[i] = (float)discount;
    }
    dtype_convert((lane){rows->columns[reward - layout->fields], size, reward->like.dtype}, wide,
                  rows->count * width);
    return RLSHM_OK;
}

/* Without a field that says so, an episode that a field ends has terminated unless it is truncated. */
static bool has_terminated(const transitions *rows, size_t row) {
    const table_layout *layout = &rows->window->grip->layout;
    bool ended = false, truncated = false;
    for (size_t f = 0; f < layout->field_count; f++) {
        const field *flag = &layout->fields[f];
        if (!flag->ends_episode && !flag->is_terminated && !flag->is_truncated)
            continue;
        bool set = flag->bytes &&
                   dtype_any_nonzero(flag->like.dtype, rows->columns[f] + row * flag->bytes, flag->bytes);
        if (flag->is_terminated)
            return set;
        ended |= set && flag->ends_episode;
        truncated |= set && flag->is_truncated;
    }
    return ended && !truncated;
}

static rlshm_result fetch_transitions(transitions *rows) {
    AUTO_FREE int64_t *scratch = malloc(rows->count * rows->sample->horizon * sizeof *scratch);
    if (!scratch)
        return fail_memory();
    TRY(fetch_step(rows, false, scratch));
    TRY(fetch_step(rows, true, scratch));
    TRY(sum_rewards(rows, scratch));
    for (size_t i = 0; rows->discounts && i < rows->count; i++)
        if (has_terminated(rows, i))
            rows->discounts[i] = 0;
    return RLSHM_OK;
}

rlshm_result sample_fetch(sample *sample, const window *window, size_t first, size_t end) {
    size_t from = first * sample->length;
    transitions rows;
    rows.count = (end - first) * sample->length;
    rows.ids = sample->ids + from;
    columns_at(&window->grip->layout, sample->outputs, from, rows.columns);
    if (!sample->chains)
        return thing_blame(&sample->table->thing, table_fetch(sample->table, window, rows.ids, rows.count,
                                                              rows.columns, &sample->complete));
    rows.sample = sample;
    rows.window = window;
    rows.chains = sample->chains + from * sample->horizon;
    rows.discounts = sample->discounts ? sample->discounts + from : NULL;
    return thing_blame(&sample->table->thing, fetch_transitions(&rows));
}
