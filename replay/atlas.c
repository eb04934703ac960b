#include "replay/atlas.h"

#include "replay/fetch.h"

#define SURVEYED_AT_ONCE 1024
/* One advance looks at no more rows than this, nor reads more from disk. */
#define ADVANCE_ROWS (256 * KIB)
#define ADVANCE_BYTES (64 * MIB)

static void episode_free(episode *gone) {
    free(gone->ids);
    free(gone);
}

/* A forked child leaves its parent's alone, as a thread may have been in the middle of changing it. */
void atlas_free(atlas *atlas) {
    if (!atlas || atlas->generation != process_generation)
        return;
    for (size_t i = 0; i < atlas->episode_count; i++)
        episode_free(atlas->episodes[i]);
    free(atlas->episodes);
    free(atlas->pending);
    free(atlas->oldest_frames);
    free(atlas->places);
    free(atlas);
}

static uint64_t lost_rows(const table_grip *grip) {
    return grip->index ? atomic_load(&grip->index->lost_rows) : 0;
}

static rlshm_result atlas_new(const window *window, atlas **out) {
    uint64_t capacity = window->grip->layout.capacity;
    atlas *made = *out = malloc(sizeof *made);
    if (!made)
        return fail_memory();
    *made = (atlas){window->grip,
                    window->grip->number,
                    process_generation,
                    lost_rows(window->grip),
                    window->first,
                    window->first,
                    calloc(capacity, sizeof(place)),
                    window->frames ? calloc(capacity, sizeof(uint64_t)) : NULL};
    return made->places && (made->oldest_frames || !window->frames) ? RLSHM_OK : fail_memory();
}

static place *place_of(const atlas *atlas, uint64_t id) {
    return &atlas->places[id % atlas->grip->layout.capacity];
}

/* For a list of eight-byte items. */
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

static rlshm_result episode_new(atlas *atlas, episode **out) {
    TRY(make_room(&atlas->episodes, atlas->episode_count, &atlas->episode_room));
    AUTO_FREE episode *made = malloc(sizeof *made);
    if (!made)
        return fail_memory();
    *made = (episode){malloc(2 * sizeof(uint64_t)), 1, .index = (uint32_t)atlas->episode_count};
    if (!made->ids)
        return fail_memory();
    *out = atlas->episodes[atlas->episode_count++] = TAKE(made);
    return RLSHM_OK;
}

static rlshm_result episode_push(episode *own, uint64_t id) {
    if (own->end - own->begin > own->mask) {
        uint32_t mask = 2 * own->mask + 1;
        uint64_t *ids = malloc(((size_t)mask + 1) * sizeof *ids);
        if (!ids)
            return fail_memory();
        for (uint32_t at = own->begin; at != own->end; at++)
            ids[at & mask] = episode_id(own, at);
        free(own->ids);
        own->ids = ids;
        own->mask = mask;
    }
    own->ids[own->end++ & own->mask] = id;
    return RLSHM_OK;
}

static void forget_below(atlas *atlas, uint64_t first) {
    for (; atlas->first < first; atlas->first++) {
        place *old = place_of(atlas, atlas->first);
        episode *own = old->episode;
        if (own && old->position + 1 == own->end) {
            atlas->episodes[own->index] = atlas->episodes[--atlas->episode_count];
            atlas->episodes[own->index]->index = own->index;
            episode_free(own);
        } else if (own && old->position == own->begin) {
            own->begin++;
        }
        *old = (place){0};
    }
}

static bool may_yet_come(const window *window, uint64_t id) {
    const table_grip *grip = window->grip;
    uint64_t stamp = atomic_load(&layout_row(&grip->layout, grip->shared, id % grip->layout.slots)->stamp);
    if (stamp_id(stamp) <= id && stamp != stamp_of(id, ROW_VOID))
        return true;
    return grip->index && spill_stores(grip, id); /* it came, and was spilled, since it was looked for */
}

/* A row that was committed after the look at the one before it waits for that one. */
static rlshm_result add_row(atlas *atlas, const window *window, const wanted_row *row) {
    place *own = place_of(atlas, row->id);
    bool linked = row->stored && row->previous_id >= atlas->first && row->previous_id < row->id;
    const place *before = linked ? place_of(atlas, row->previous_id) : &(place){0};
    own->pending = row->stored ? before->pending : may_yet_come(window, row->id);
    if (own->pending) {
        TRY(make_room(&atlas->pending, atlas->pending_count, &atlas->pending_room));
        atlas->pending[atlas->pending_count++] = row->id;
    }
    if (own->pending || !row->stored)
        return RLSHM_OK;
    episode *home = before->episode && before->position + 1 == before->episode->end ? before->episode : NULL;
    if (home && row->step == 0)
        home->ended = true;
    if (!home || row->step == 0)
        TRY(episode_new(atlas, &home));
    TRY(episode_push(home, row->id));
    *own = (place){home, home->end - 1};
    home->ended = row->ends;
    if (atlas->oldest_frames)
        atlas->oldest_frames[own - atlas->places] = row->oldest_frame;
    return RLSHM_OK;
}

static rlshm_result add_rows(rlshm_table *table, const window *window, wanted_row *rows, size_t count) {
    TRY(table_survey(table, window, rows, count));
    for (size_t i = 0; i < count; i++)
        TRY(add_row(table->atlas, window, &rows[i]));
    return RLSHM_OK;
}

/* Those that are still pending go back into the list, never ahead of where it is being read. */
static rlshm_result add_pending(rlshm_table *table, const window *window, wanted_row *rows) {
    atlas *atlas = table->atlas;
    size_t listed = atlas->pending_count;
    atlas->pending_count = 0;
    for (size_t next = 0; next < listed;) {
        size_t count = 0;
        for (; next < listed && count < SURVEYED_AT_ONCE; next++)
            if (atlas->pending[next] >= atlas->first)
                rows[count++] = (wanted_row){.id = atlas->pending[next]};
        TRY(add_rows(table, window, rows, count));
    }
    return RLSHM_OK;
}

static rlshm_result advance(rlshm_table *table, const window *window) {
    atlas *old = table->atlas;
    if (old && (old->grip_number != window->grip->number || old->lost_rows != lost_rows(window->grip) ||
                old->end < window->first))
        atlas_free(TAKE(table->atlas));
    if (!table->atlas)
        TRY(atlas_new(window, &table->atlas));
    atlas *atlas = table->atlas;
    uint64_t most = window->grip->index ? CLAMP(ADVANCE_BYTES / window->grip->layout.stride, 1, ADVANCE_ROWS)
                                        : ADVANCE_ROWS;
    uint64_t end = MIN(window->first + window->count, atlas->end + most);
    wanted_row rows[SURVEYED_AT_ONCE];
    if (end > atlas->end + 4 * SURVEYED_AT_ONCE)
        will_block();
    forget_below(atlas, window->first);
    TRY(add_pending(table, window, rows));
    while (atlas->end < end) {
        size_t count = MIN(end - atlas->end, SURVEYED_AT_ONCE);
        for (size_t i = 0; i < count; i++)
            rows[i] = (wanted_row){.id = atlas->end++};
        TRY(add_rows(table, window, rows, count));
    }
    return RLSHM_OK;
}

void atlas_leave(turn **held) {
    if (*held)
        turn_give(TAKE(*held));
}

rlshm_result atlas_enter(rlshm_table *table, const window *window, waiter *wait, turn **held) {
    for (;;) {
        turn_take(*held = &table->atlas_turn);
        rlshm_result result = thing_blame(&table->thing, advance(table, window));
        if (result != RLSHM_OK)
            atlas_free(TAKE(table->atlas));
        if (!table->atlas || table->atlas->end >= window->first + window->count)
            return result;
        atlas_leave(held);
        TRY(waiter_tick(wait, "the episodes of table \"%s\" to be indexed", table->thing.name));
    }
}

void episode_update(const atlas *atlas, const window *window, episode *episode) {
    const table_layout *layout = &atlas->grip->layout;
    while (atlas->oldest_frames && episode->begin != episode->end &&
           atlas->oldest_frames[episode_id(episode, episode->begin) % layout->capacity] < window->first_frame)
        episode->begin++;
    if (episode->ended || episode->begin == episode->end)
        return;
    uint64_t last = episode_id(episode, episode->end - 1);
    const row_header *row = layout_row(layout, atlas->grip->shared, last % layout->slots);
    episode->ended = atomic_load(&row->end_mark) == end_mark_of(last);
}
