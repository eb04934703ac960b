/* Hindsight: gives each row of a sample some fields from a later step of its episode.
 *
 * This runs after any strategy has copied its rows, so it changes nothing about which rows are drawn. A row's
 * later step is chosen uniformly from the row itself to the last of its episode that is stored so far. */
#include "replay/sample/episode_index.h"
#include "replay/sample/sample.h"

/* Rows are looked up this many at a time, so that their cache misses overlap. */
#define BLOCK 64

/* Chooses a later step whose id is below `end_id`. It has no episode if there is none. */
static episode_position choose_step(const episode_position *from, uint64_t end_id, rng *random) {
    uint32_t steps = from ? episode_rows_from(from) : 0;
    while (end_id != UINT64_MAX && steps > 0 &&
           episode_id(from->episode, from->position + steps - 1) >= end_id)
        steps--;
    if (steps == 0)
        return (episode_position){0};
    uint32_t position = from->position + (uint32_t)random_below(random, steps);
    episode_prefetch_id(from->episode, position);
    return (episode_position){.episode = from->episode, .position = position};
}

/* Sets `future_ids` for the rows from `first` to `end`, to steps below `end_id`. */
static rlshm_result choose_steps(sample *sample, const window *window, size_t first, size_t end,
                                 uint64_t end_id, waiter *wait) {
    AUTO(episode_index_leave) lock *held = NULL;
    TRY(episode_index_enter(sample->table, window, wait, &held));
    const episode_index *index = sample->table->episode_index;
    for (; first < end; first += BLOCK) {
        const int64_t *ids = sample->ids + first;
        const episode_position *found[BLOCK];
        episode_position chosen[BLOCK];
        size_t count = MIN(end - first, BLOCK);
        for (size_t i = 0; i < count; i++)
            episode_index_prefetch(index, (uint64_t)ids[i]);
        for (size_t i = 0; i < count; i++) {
            found[i] = episode_index_find(index, (uint64_t)ids[i]);
            if (found[i])
                episode_prefetch(found[i]->episode);
        }
        for (size_t i = 0; i < count; i++)
            chosen[i] = choose_step(found[i], end_id, &sample->random);
        for (size_t i = 0; i < count; i++)
            sample->future_ids[first + i] =
                chosen[i].episode ? (int64_t)episode_id(chosen[i].episode, chosen[i].position) : NO_ROW;
    }
    return RLSHM_OK;
}

/* Copies the chosen steps' fields. The id of a step that cannot be had becomes NO_ROW. */
static rlshm_result copy_steps(sample *sample, const window *window, size_t first, size_t end) {
    const rlshm_selection *selection = sample->selection;
    const table_layout *outputs = &selection->outputs;
    int64_t *ids = sample->future_ids + first;
    bool whole = true;
    if (sample->accept)
        return sample->accept(sample, window, ids, end - first, &whole);
    char *to[RLSHM_MAX_FIELDS], *columns[RLSHM_MAX_FIELDS];
    columns_at(outputs, sample->batch_fields, first, to);
    memset((void *)columns, 0, window->binding->layout.field_count * sizeof *columns);
    for (size_t i = selection->own_count; i < outputs->field_count; i++)
        columns[selection->sources[i]] = to[i];
    TRY(resource_add_context(&sample->table->resource,
                             table_fetch(sample->table, window, ids, end - first, columns, &whole)));
    /* Several outputs may name one field, which was fetched into the last of them. */
    for (size_t i = selection->own_count; i < outputs->field_count; i++)
        if (columns[selection->sources[i]] != to[i] && outputs->fields[i].bytes)
            memcpy(to[i], columns[selection->sources[i]], (end - first) * outputs->fields[i].bytes);
    return RLSHM_OK;
}

/* A step that cannot be copied is replaced by an earlier one, which is how a mirror that lacks the newest
 * rows still serves every row that it has. If writers have lapped the row itself, no step is left. */
static rlshm_result fetch_steps(sample *sample, const window *window, size_t first, size_t end,
                                waiter *wait) {
    AUTO_FREE int64_t *tried = calloc(end - first + 1, sizeof *tried);
    if (!tried)
        return fail_memory();
    TRY(choose_steps(sample, window, first, end, UINT64_MAX, wait));
    memcpy(tried, sample->future_ids + first, (end - first) * sizeof *tried);
    fault_point("table.future_chosen");
    TRY(copy_steps(sample, window, first, end));
    for (size_t row = first; row < end; row++)
        for (int64_t failed = tried[row - first]; sample->future_ids[row] == NO_ROW && failed != NO_ROW;) {
            TRY(choose_steps(sample, window, row, row + 1, (uint64_t)failed, wait));
            failed = sample->future_ids[row];
            TRY(copy_steps(sample, window, row, row + 1));
        }
    return RLSHM_OK;
}

static bool awaits_future(const sample *sample, size_t slice) {
    return sample->future_ids[slice * sample->length] == NO_ROW && !slice_is_missing(sample, slice);
}

/* Every id goes, since a strategy may write a part of a slice and then give up on it. */
static void lose_slice(sample *sample, size_t slice) {
    memset(sample->ids + slice * sample->length, NO_ROW, sample->length * sizeof *sample->ids);
    sample->future_ids[slice * sample->length] = NO_ROW;
    sample->complete = false;
}

rlshm_result future_fetch(sample *sample, const window *window, waiter *wait) {
    size_t length = sample->length;
    if (sample->options->epoch) /* each round of an epoch moves its rows, and copies them all again */
        memset(sample->future_ids, NO_ROW, sample->slices * sizeof *sample->future_ids);
    for (size_t first = 0, end; first < sample->slices; first = end + 1) {
        for (end = first; end < sample->slices && awaits_future(sample, end);)
            end++;
        if (end > first)
            TRY(fetch_steps(sample, window, first * length, end * length, wait));
        for (size_t row = first * length; row < end * length; row++)
            if (UNLIKELY(sample->future_ids[row] == NO_ROW))
                lose_slice(sample, row / length);
    }
    return RLSHM_OK;
}
