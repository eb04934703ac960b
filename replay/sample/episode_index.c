#include "replay/sample/episode_index.h"

#include <sys/mman.h>

#include "replay/fetch.h"

#define INDEXED_AT_ONCE 1024
/* One call of advance() indexes at most this many rows, and reads at most this many bytes from disk. */
#define ADVANCE_ROWS (256 * KIB)
#define ADVANCE_BYTES (64 * MIB)

static void episode_free(episode *gone) {
    free(gone->ids);
    free(gone);
}

/* A forked child leaks its parent's index, since a thread may have been in the middle of changing it. */
void episode_index_free(episode_index *episode_index) {
    if (!episode_index || episode_index->generation != process_generation)
        return;
    for (size_t i = 0; i < episode_index->episode_count; i++)
        episode_free(episode_index->episodes[i]);
    free(episode_index->episodes);
    free(episode_index->pending);
    free(episode_index->oldest_frames);
    free(episode_index->positions);
    free(episode_index);
}

static uint64_t lost_rows(const table_binding *binding) {
    return binding->index ? atomic_load(&binding->index->lost_rows) : 0;
}

/* Samples look rows up at random, and in small pages each lookup in a large table would miss the TLB too. */
static void *calloc_by_id(uint64_t capacity, size_t size) {
    char *made = calloc(capacity, size);
    if (made && capacity * size >= 4 * HUGE_PAGE)
        madvise(made + -(uintptr_t)made % HUGE_PAGE, capacity * size - HUGE_PAGE, MADV_HUGEPAGE);
    return made;
}

static rlshm_result episode_index_new(const window *window, bool is_of_streams, episode_index **out) {
    uint64_t capacity = window->binding->layout.capacity;
    episode_index *made = *out = malloc(sizeof *made);
    if (!made)
        return fail_memory();
    *made =
        (episode_index){.binding = window->binding,
                        .binding_number = window->binding->number,
                        .generation = process_generation,
                        .is_of_streams = is_of_streams,
                        .lost_rows = lost_rows(window->binding),
                        .first = window->first,
                        .end = window->first,
                        .capacity = capacity,
                        .lap_start = window->first - window->first % capacity,
                        .positions = calloc_by_id(capacity, sizeof(episode_position)),
                        .oldest_frames = window->frames ? calloc_by_id(capacity, sizeof(uint64_t)) : NULL};
    return made->positions && (made->oldest_frames || !window->frames) ? RLSHM_OK : fail_memory();
}

static episode_position *position_of(const episode_index *episode_index, uint64_t id) {
    return &episode_index->positions[episode_index_slot(episode_index, id)];
}

/* Grows a list of eight-byte items, if it is full. */
static rlshm_result make_room(void *list, size_t count, size_t *room) {
    if (count < *room)
        return RLSHM_OK;
    void *larger = realloc(*(void **)list, (2 * *room + 16) * sizeof(uint64_t));
    if (!larger)
        return fail_memory();
    *(void **)list = larger;
    *room = 2 * *room + 16;
    return RLSHM_OK;
}

static rlshm_result episode_new(episode_index *episode_index, episode **out) {
    TRY(make_room(&episode_index->episodes, episode_index->episode_count, &episode_index->episode_room));
    episode *made = malloc(sizeof *made);
    if (!made)
        return fail_memory();
    *made = (episode){.index = (uint32_t)episode_index->episode_count};
    *out = episode_index->episodes[episode_index->episode_count++] = made;
    return RLSHM_OK;
}

/* Lists the episode's ids in a new ring, with room for more. */
static rlshm_result episode_list_ids(episode *own) {
    uint32_t mask = UINT32_MAX >> __builtin_clz(own->end - own->begin);
    uint64_t *ids = malloc(((size_t)mask + 1) * sizeof *ids);
    if (!ids)
        return fail_memory();
    for (uint32_t at = own->begin; at != own->end; at++)
        ids[at & mask] = episode_id(own, at);
    free(own->ids);
    own->ids = ids;
    own->mask = mask;
    return RLSHM_OK;
}

static rlshm_result episode_push(episode *own, uint64_t id) {
    uint32_t rows = own->end - own->begin;
    if (!own->ids && rows <= 1) /* both ids are in the window, so their distance fits */
        own->spacing = (uint32_t)(id - own->last_id);
    else if (own->ids ? rows > own->mask : id - own->last_id != own->spacing)
        TRY(episode_list_ids(own));
    if (own->ids)
        own->ids[own->end & own->mask] = id;
    own->last_id = id;
    own->end++;
    return RLSHM_OK;
}

static void forget_below(episode_index *episode_index, uint64_t first) {
    for (; episode_index->first < first; episode_index->first++) {
        episode_position *old = position_of(episode_index, episode_index->first);
        episode *own = old->episode;
        if (own && old->position + 1 == own->end) {
            episode_index->episodes[own->index] = episode_index->episodes[--episode_index->episode_count];
            episode_index->episodes[own->index]->index = own->index;
            episode_free(own);
        } else if (own && old->position == own->begin) {
            own->begin++;
        }
        *old = (episode_position){0};
        if (episode_index->first + 1 == episode_index->lap_start + episode_index->capacity)
            episode_index->lap_start += episode_index->capacity;
    }
}

/* Adds a row to its episode. If the row's predecessor is still pending, the row is pending too. */
static rlshm_result add_row(episode_index *episode_index, const window *window, const wanted_row *row) {
    episode_position *own = position_of(episode_index, row->id);
    bool linked = row->stored && row->previous_id >= episode_index->first && row->previous_id < row->id;
    const episode_position *before =
        linked ? position_of(episode_index, row->previous_id) : &(episode_position){0};
    own->pending = row->stored ? before->pending : binding_may_yet_store(window->binding, row->id);
    if (own->pending) {
        TRY(make_room(&episode_index->pending, episode_index->pending_count, &episode_index->pending_room));
        episode_index->pending[episode_index->pending_count++] = row->id;
    }
    if (own->pending || !row->stored)
        return RLSHM_OK;
    episode *home = before->episode && before->position + 1 == before->episode->end ? before->episode : NULL;
    bool starts_anew = row->step == 0 && !episode_index->is_of_streams;
    if (home && starts_anew)
        home->ended = true;
    if (!home || starts_anew)
        TRY(episode_new(episode_index, &home));
    TRY(episode_push(home, row->id));
    *own = (episode_position){.episode = home, .position = home->end - 1, .follows_reset = row->step == 0};
    home->last_step = row->step;
    home->ended = row->ends;
    if (episode_index->oldest_frames)
        episode_index->oldest_frames[own - episode_index->positions] = row->oldest_frame;
    return RLSHM_OK;
}

static rlshm_result add_rows(rlshm_table *table, episode_index *episode_index, const window *window,
                             wanted_row *rows, size_t count) {
    TRY(table_read_headers(table, window, rows, count));
    for (size_t i = 0; i < count; i++)
        TRY(add_row(episode_index, window, &rows[i]));
    return RLSHM_OK;
}

/* Retries the pending ids. Any that are still pending go back into the same list, behind the read
 * position. */
static rlshm_result add_pending(rlshm_table *table, episode_index *episode_index, const window *window,
                                wanted_row *rows) {
    size_t listed = episode_index->pending_count;
    episode_index->pending_count = 0;
    for (size_t next = 0; next < listed;) {
        size_t count = 0;
        for (; next < listed && count < INDEXED_AT_ONCE; next++)
            if (episode_index->pending[next] >= episode_index->first)
                rows[count++] = (wanted_row){.id = episode_index->pending[next]};
        TRY(add_rows(table, episode_index, window, rows, count));
    }
    return RLSHM_OK;
}

static rlshm_result advance(rlshm_table *table, episode_index **kept, const window *window) {
    episode_index *old = *kept;
    if (old && (old->binding_number != window->binding->number ||
                old->lost_rows != lost_rows(window->binding) || old->end < window->first))
        episode_index_free(TAKE(*kept));
    if (!*kept)
        TRY(episode_index_new(window, kept == &table->stream_index, kept));
    episode_index *episode_index = *kept;
    uint64_t most = window->binding->index
                        ? CLAMP(ADVANCE_BYTES / window->binding->layout.stride, 1, ADVANCE_ROWS)
                        : ADVANCE_ROWS;
    uint64_t end = MIN(window->first + window->count, episode_index->end + most);
    wanted_row rows[INDEXED_AT_ONCE];
    if (end > episode_index->end + 4 * INDEXED_AT_ONCE)
        will_block();
    forget_below(episode_index, window->first);
    TRY(add_pending(table, episode_index, window, rows));
    while (episode_index->end < end) {
        size_t count = MIN(end - episode_index->end, INDEXED_AT_ONCE);
        for (size_t i = 0; i < count; i++)
            rows[i] = (wanted_row){.id = episode_index->end++};
        TRY(add_rows(table, episode_index, window, rows, count));
    }
    return RLSHM_OK;
}

void episode_index_leave(lock **held) {
    if (*held)
        lock_release(TAKE(*held));
}

/* `kept` is the member of the table that has the index. */
static rlshm_result enter(rlshm_table *table, episode_index **kept, const window *window, waiter *wait,
                          lock **held) {
    for (;;) {
        *held = &table->episode_index_lock;
        lock_acquire(*held);
        rlshm_result result = resource_add_context(&table->resource, advance(table, kept, window));
        if (result != RLSHM_OK)
            episode_index_free(TAKE(*kept));
        if (!*kept || (*kept)->end >= window->first + window->count)
            return result;
        episode_index_leave(held);
        TRY(waiter_tick(wait, "the episodes of table \"%s\" to be indexed", table->resource.name));
    }
}

rlshm_result episode_index_enter(rlshm_table *table, const window *window, waiter *wait, lock **held) {
    return enter(table, &table->episode_index, window, wait, held);
}

rlshm_result stream_index_enter(rlshm_table *table, const window *window, waiter *wait, lock **held) {
    return enter(table, &table->stream_index, window, wait, held);
}

void episode_update(const episode_index *episode_index, const window *window, episode *episode) {
    const table_layout *layout = &episode_index->binding->layout;
    while (
        episode_index->oldest_frames && episode->begin != episode->end &&
        episode_index->oldest_frames[episode_index_slot(episode_index, episode_id(episode, episode->begin))] <
            window->first_frame)
        episode->begin++;
    if (episode->ended || episode->begin == episode->end)
        return;
    uint64_t last = episode->last_id;
    const row_header *row = layout_row(layout, episode_index->binding->shared, last % layout->slots);
    episode->ended = atomic_load(&row->end_mark) == end_mark_of(last);
}
