/* Chooses slices from the episode index, where a slice is identified by its first row. Rows or episodes are
 * drawn at random, and those that start no slice are rejected. Once the rejections have cost about as much as
 * a scan of every row, the starts are listed instead. So a rare slice is found, and so is the lack of any. */
#include "replay/sample/episode_index.h"
#include "replay/sample/sample.h"

/* Candidates are drawn this many at a time, so that their cache misses overlap. */
#define CANDIDATES 288
/* A small sample draws only this many more than it needs. */
#define FEW_MISSES 16

typedef struct {
    uint64_t id;
    double up_to; /* the sum of the chances so far */
    float leaf;
} start;

typedef struct {
    sample *sample;
    const window *window;
    const episode_index *episode_index;
    bool by_priority;
    /* Where episodes are drawn evenly, a leaf counts as a multiple of the mean of its episode's starts. This
     * is the mean of the last proposal, and otherwise 1. */
    double mean_leaf;
    uint64_t misses_left;
    int64_t candidates[CANDIDATES];
    size_t candidates_left;
    start *starts; /* once listed */
    size_t start_count;
} chooser;

static void chooser_deinit(chooser *chooser) {
    free(chooser->starts);
}

/* The number of the episode's first rows whose n steps have all been written. */
static uint32_t usable_rows(const chooser *chooser, const episode *episode) {
    uint32_t rows = episode->end - episode->begin,
             waiting = episode->ended ? 0 : (uint32_t)chooser->sample->horizon - 1;
    if (waiting > episode->last_step) /* in a stream, the rows of earlier episodes wait for nothing */
        waiting = episode->last_step + 1;
    return rows - MIN(rows, waiting);
}

/* The number of the episode's first rows that start a slice. */
static uint32_t starts_in(const chooser *chooser, episode *episode) {
    episode_update(chooser->episode_index, chooser->window, episode);
    uint32_t rows = usable_rows(chooser, episode), length = (uint32_t)chooser->sample->length;
    return rows >= length ? rows - length + 1 : rows > 0 && chooser->sample->options->pad;
}

static bool is_start(const chooser *chooser, int64_t id) {
    const episode_position *found = episode_index_find(chooser->episode_index, (uint64_t)id);
    uint32_t starts = found ? starts_in(chooser, found->episode) : 0;
    return starts > 0 && found->position - found->episode->begin < starts;
}

static double chance_of(const chooser *chooser, uint64_t id) {
    double leaf = chooser->by_priority ? priority_tree_leaf(binding_tree(chooser->window->binding), id) : 1;
    return leaf > 0 && leaf <= MAX_LEAF ? leaf : 0;
}

static double chance_in(const chooser *chooser, const episode *episode, uint32_t starts) {
    double sum = 0;
    for (uint32_t i = 0; i < starts; i++)
        sum += chance_of(chooser, episode_id(episode, episode->begin + i));
    return sum;
}

static double fraction(rng *random) {
    return (double)(random_next(random) >> 11) * 0x1p-53;
}

static int64_t propose_in_episode(chooser *chooser) {
    rng *random = &chooser->sample->random;
    episode *chosen =
        chooser->episode_index->episodes[random_below(random, chooser->episode_index->episode_count)];
    uint32_t starts = starts_in(chooser, chosen);
    if (!chooser->by_priority)
        return starts ? (int64_t)episode_id(chosen, chosen->begin + (uint32_t)random_below(random, starts))
                      : NO_ROW;
    chooser->misses_left -= MIN(chooser->misses_left, starts / 8);
    double sum = chance_in(chooser, chosen, starts), point = fraction(random) * sum;
    chooser->mean_leaf = sum > 0 ? sum / starts : 1;
    for (uint32_t i = 0; i < starts; i++)
        if ((point -= chance_of(chooser, episode_id(chosen, chosen->begin + i))) < 0)
            return (int64_t)episode_id(chosen, chosen->begin + i);
    return NO_ROW;
}

static void propose_rows(chooser *chooser) {
    const episode_index *episode_index = chooser->episode_index;
    rng *random = &chooser->sample->random;
    int64_t *ids = chooser->candidates;
    size_t count = MIN(CANDIDATES, chooser->sample->slices + FEW_MISSES);
    if (chooser->by_priority)
        priority_tree_draw(binding_tree(episode_index->binding), episode_index->end, random, count, ids,
                           (float[CANDIDATES]){0});
    for (size_t i = 0; i < count; i++) {
        if (!chooser->by_priority)
            ids[i] = (int64_t)(episode_index->first +
                               random_below(random, episode_index->end - episode_index->first));
        episode_index_prefetch(episode_index, (uint64_t)ids[i]);
    }
    const episode_position *found[CANDIDATES];
    uint32_t to_last = (uint32_t)(chooser->sample->length + chooser->sample->horizon - 2);
    for (size_t i = 0; i < count; i++)
        if ((found[i] = episode_index_find(episode_index, (uint64_t)ids[i])))
            episode_prefetch(found[i]->episode);
    for (size_t i = 0; i < count; i++)
        if (found[i]) {
            episode_prefetch_id(found[i]->episode, found[i]->position);
            episode_prefetch_id(found[i]->episode, found[i]->position + to_last);
        }
    chooser->candidates_left = count;
    fault_point("sample.proposed");
}

static int64_t propose(chooser *chooser) {
    if (chooser->sample->options->by_episode)
        return propose_in_episode(chooser);
    if (chooser->candidates_left == 0)
        propose_rows(chooser);
    return chooser->candidates[--chooser->candidates_left];
}

static rlshm_result list_starts(chooser *chooser) {
    const episode_index *episode_index = chooser->episode_index;
    will_block();
    chooser->starts = calloc(episode_index->end - episode_index->first + 1, sizeof(start));
    if (!chooser->starts)
        return fail_memory();
    double sum = 0;
    for (episode **each = episode_index->episodes;
         each < episode_index->episodes + episode_index->episode_count; each++) {
        uint32_t starts = starts_in(chooser, *each);
        bool by_episode = chooser->sample->options->by_episode;
        double whole = by_episode ? chance_in(chooser, *each, starts) : 1, multiple = by_episode ? starts : 1;
        for (uint32_t i = 0; whole > 0 && i < starts; i++) {
            uint64_t id = episode_id(*each, (*each)->begin + i);
            double chance = chance_of(chooser, id) / whole;
            if (chance > 0)
                chooser->starts[chooser->start_count++] =
                    (start){id, sum += chance, (float)(chance * multiple)};
        }
    }
    return RLSHM_OK;
}

/* Gives the start's leaf too. A row can be read for a while after a newer one has taken its leaf. */
static rlshm_result choose(chooser *chooser, int64_t *id, float *leaf) {
    for (; chooser->misses_left > 0; chooser->misses_left -= chooser->misses_left > 0) {
        *id = propose(chooser);
        *leaf = is_start(chooser, *id) ? (float)(chance_of(chooser, (uint64_t)*id) / chooser->mean_leaf) : 0;
        if (*leaf > 0)
            return RLSHM_OK;
    }
    if (!chooser->starts)
        TRY(list_starts(chooser));
    if (chooser->start_count == 0)
        return RESULT_AGAIN;
    double point = fraction(&chooser->sample->random) * chooser->starts[chooser->start_count - 1].up_to;
    size_t low = 0;
    for (size_t high = chooser->start_count - 1; low < high;) {
        size_t middle = (low + high) / 2;
        if (chooser->starts[middle].up_to > point)
            high = middle;
        else
            low = middle + 1;
    }
    *id = (int64_t)chooser->starts[low].id;
    *leaf = chooser->starts[low].leaf;
    return RLSHM_OK;
}

/* Fills up a list of `length` ids by repeating the last of its first `count`. */
static void repeat_last(int64_t *ids, size_t count, size_t length) {
    for (size_t i = count; UNLIKELY(i < length); i++)
        ids[i] = ids[count - 1];
}

/* Writes the ids of the slice that starts at a row. */
static void set_slice_ids(const chooser *chooser, size_t slice, int64_t id) {
    sample *sample = chooser->sample;
    const episode_index *episode_index = chooser->episode_index;
    episode_position start = *episode_index_find(episode_index, (uint64_t)id);
    size_t length = sample->length, horizon = sample->horizon;
    size_t usable = usable_rows(chooser, start.episode) - (start.position - start.episode->begin);
    int64_t *ids = sample->ids + slice * length;
    size_t rows = episode_walk(episode_index, &start, MIN(length, usable), false, ids);
    repeat_last(ids, rows, length);
    for (size_t i = 0; sample->chains && i < length; i++) {
        episode_position step = {.episode = start.episode,
                                 .position = start.position + (uint32_t)MIN(i, rows - 1)};
        int64_t *chain = sample->chains + (slice * length + i) * horizon;
        repeat_last(chain, episode_walk(episode_index, &step, horizon, true, chain), horizon);
    }
}

static rlshm_result chooser_start(sample *sample, const window *window, waiter *wait, lock **held,
                                  chooser *out) {
    rlshm_table *table = sample->table;
    bool crosses_episodes = sample->options->cross_episodes;
    TRY((crosses_episodes ? stream_index_enter : episode_index_enter)(table, window, wait, held));
    const episode_index *episode_index = crosses_episodes ? table->stream_index : table->episode_index;
    *out = (chooser){
        .sample = sample,
        .window = window,
        .episode_index = episode_index,
        .by_priority = layout_is_prioritized(&window->binding->layout) && !sample->options->epoch,
        .mean_leaf = 1,
        .misses_left = episode_index->episode_count ? 64 + 4 * sample->slices + window->count / 8 : 0};
    return RLSHM_OK;
}

static rlshm_result choose_missing(sample *sample, const window *window, waiter *wait, bool *chosen) {
    AUTO(episode_index_leave) lock *held = NULL;
    AUTO(chooser_deinit) chooser chooser = {0};
    TRY(chooser_start(sample, window, wait, &held, &chooser));
    for (size_t slice = 0; slice < sample->slices; slice++) {
        int64_t id;
        float leaf;
        if (slice_is_missing(sample, slice)) {
            TRY(choose(&chooser, &id, &leaf));
            if (chooser.by_priority)
                sample->leaves[slice] = leaf;
            set_slice_ids(&chooser, slice, id);
            chosen[slice] = true;
        }
    }
    return RLSHM_OK;
}

/* The slices that were chosen are fetched even if the starts then ran out. */
rlshm_result draw_from_episodes(sample *sample, const window *window, waiter *wait) {
    AUTO_FREE bool *chosen = calloc(sample->slices + 1, sizeof *chosen);
    if (!chosen)
        return fail_memory();
    rlshm_result result = choose_missing(sample, window, wait, chosen);
    for (size_t first = 0, end; first < sample->slices && (result == RLSHM_OK || result == RESULT_AGAIN);
         first = end + 1) {
        for (end = first; chosen[end];)
            end++;
        if (end > first)
            TRY(sample_fetch(sample, window, first, end));
    }
    return result;
}

/* Keeps the sample's rows that still exist, and fills it up from the epoch. Returns the number of rows. */
static size_t fill_from_epoch(sample *sample, const chooser *chooser) {
    rlshm_epoch *epoch = sample->options->epoch;
    size_t kept = 0;
    for (size_t i = 0; kept < sample->slices && (i < sample->slices || epoch->next < epoch->count); i++) {
        int64_t id = i < sample->slices ? sample->ids[i] : epoch->ids[epoch->next++];
        if ((uint64_t)id >= epoch->kept_end)
            continue;
        if (!sample->chains && window_has(chooser->window, (uint64_t)id))
            sample->ids[kept++] = id;
        else if (sample->chains && is_start(chooser, id))
            set_slice_ids(chooser, kept++, id);
    }
    return kept;
}

rlshm_result draw_epoch(sample *sample, const window *window, waiter *wait) {
    rlshm_epoch *epoch = sample->options->epoch;
    AUTO(episode_index_leave) lock *held = NULL;
    chooser chooser = {sample, window};
    if (epoch->resource_id != window->binding->binding.resource_id) {
        epoch->kept_end =
            MIN(epoch->kept_end, binding_kept_end(window->binding, epoch->lineage, epoch->origin));
        epoch->resource_id = window->binding->binding.resource_id;
    }
    if (sample->chains)
        TRY(chooser_start(sample, window, wait, &held, &chooser));
    sample->slices = fill_from_epoch(sample, &chooser);
    episode_index_leave(&held);
    return sample->slices ? sample_fetch(sample, window, 0, sample->slices) : RLSHM_OK;
}
