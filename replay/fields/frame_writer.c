/* Finds which frames of a row are new, and writes those to the frames table before the row refers to them.
 *
 * A frame is shared only if its bytes equal those of the frame that it should continue, or (as after a reset)
 * those of the new frame just before it. So no reset, wrapper or mistake changes what is read back. Each
 * row's newest frame is always stored, so no frame is needed for more steps than a stack is long.
 */
#include "replay/fields/packed.h"
#include "tensor/copy.h"

#define PIECE_BYTES MIB
#define MAX_PIECE 256

/* Until a new frame is stored, its id is -1 minus its index among the new frames. NO_FRAME is no frame at
 * all. */
#define NO_FRAME INT64_MIN

typedef struct {
    const field *field, *successor; /* the second may be NULL */
    size_t frame_bytes;
    char *last; /* for each environment, the frames that its next row should start from */
    int64_t *last_ids;
    char *fresh;         /* the new frames of a piece */
    int64_t *fresh_envs; /* the environment of each, or -1 where another stack of the row has more */
    int64_t *written;    /* the reference of each, once it is stored */
    char *by_frame;      /* a row's two fields, if their frames are not the first axis */
} stack;

typedef struct frame_history {
    uint64_t binding_number;
    packer *packer; /* NULL unless the frames are packed */
    size_t count;
    stack stacks[MAX_STACKS];
} frame_history;

void frame_history_free(frame_history *history) {
    for (size_t i = 0; history && i < history->count; i++) {
        free(history->stacks[i].last);
        free(history->stacks[i].last_ids);
        free(history->stacks[i].fresh);
        free(history->stacks[i].fresh_envs);
        free(history->stacks[i].written);
        free(history->stacks[i].by_frame);
    }
    if (history)
        packer_free(history->packer);
    free(history);
}

static void frame_history_free_at(frame_history **history) {
    frame_history_free(*history);
}

int64_t frames_piece_rows(const table_layout *layout) {
    uint64_t row_bytes =
        layout->frames.row_bytes * (layout->frames.is_packed ? 2 * layout->frames.most_per_row : 1);
    return (int64_t)CLAMP(PIECE_BYTES / row_bytes, 1, MIN(MAX_PIECE, layout->capacity));
}

static rlshm_result frame_history_new(rlshm_table *table, const table_binding *binding, size_t envs,
                                      frame_history **out) {
    const table_layout *layout = &binding->layout;
    frame_history *made = *out = calloc(1, sizeof *made);
    if (!made)
        return fail_memory();
    *made = (frame_history){.count = layout->frames.stacks};
    size_t most_fresh = (size_t)frames_piece_rows(layout) * layout->frames.most_per_row;
    for (const field *each = layout->fields; each < layout->fields + layout->field_count; each++) {
        stack *own = &made->stacks[each->stack];
        if (each->is_successor)
            own->successor = each;
        if (!each->frames || each->is_successor)
            continue;
        own->field = each;
        own->frame_bytes = each->bytes / each->frames;
        own->last = calloc(envs, each->bytes);
        own->last_ids = calloc(envs * each->frames, sizeof(int64_t));
        own->fresh = calloc(most_fresh, own->frame_bytes);
        own->fresh_envs = calloc(most_fresh, sizeof *own->fresh_envs);
        own->written = calloc(most_fresh, sizeof *own->written);
        own->by_frame = calloc(2, each->bytes);
        if (!own->last || !own->last_ids || !own->fresh || !own->fresh_envs || !own->written ||
            !own->by_frame)
            return fail_memory();
        for (size_t i = 0; i < envs * each->frames; i++)
            own->last_ids[i] = NO_FRAME;
    }
    for (size_t i = 0; i < made->count; i++)
        if (!made->stacks[i].field)
            return fail(RLSHM_E_CORRUPT, "a stack has no field");
    return layout->frames.is_packed ? packer_new(table, layout, envs, &made->packer) : RLSHM_OK;
}

/* One row of a piece. */
typedef struct {
    const field *fields;
    const column *given, *stored;
    int64_t pick, env;
    size_t first_fresh;
    uint64_t oldest_usable;
} row;

static int64_t *ids_of(const row *row, const field *field) {
    const column *ids = &row->stored[field - row->fields];
    return (int64_t *)(ids->data + row->pick * ids->stride);
}

static const char *frames_of(const row *row, const stack *own, const field *field) {
    const column *values = &row->given[field - row->fields];
    const char *from = values->data + row->pick * values->stride;
    if (field->outer == 1)
        return from;
    char *to = own->by_frame + field->is_successor * field->bytes;
    copy_transposed(to, from, field->outer, field->frames, own->frame_bytes / field->outer);
    return to;
}

/* Some frames that follow one another, and their ids. */
typedef struct {
    const char *frames;
    const int64_t *ids;
    size_t count;
} sequence;

/* Gives each frame of a field an id: that of the `expected` frame if the bytes match, or else that of a new
 * frame. `*fresh` counts the row's new frames. */
static sequence match(const row *row, const stack *own, const field *field, sequence expected,
                      size_t *fresh) {
    const char *frames = frames_of(row, own, field), *frame = frames;
    int64_t *ids = ids_of(row, field);
    size_t bytes = own->frame_bytes;
    for (size_t i = 0; i < field->frames; i++, frame += bytes) {
        size_t fresh_index = row->first_fresh + *fresh;
        int64_t id = i < expected.count ? expected.ids[i] : NO_FRAME;
        if (id != NO_FRAME && (id < 0 || reference_oldest((uint64_t)id) >= row->oldest_usable) &&
            memcmp(frame, expected.frames + i * bytes, bytes) == 0) {
            ids[i] = id;
        } else if (*fresh > 0 && memcmp(frame, own->fresh + (fresh_index - 1) * bytes, bytes) == 0) {
            ids[i] = -(int64_t)fresh_index;
        } else {
            memcpy(own->fresh + fresh_index * bytes, frame, bytes);
            own->fresh_envs[fresh_index] = row->env;
            ids[i] = -1 - (int64_t)fresh_index;
            ++*fresh;
        }
    }
    return (sequence){frames, ids, field->frames};
}

static sequence shifted(sequence frames, size_t frame_bytes) {
    return (sequence){frames.frames + frame_bytes, frames.ids + 1, frames.count - 1};
}

/* Returns how many frames are new. */
static size_t match_stack(const row *row, const stack *own) {
    const field *first = own->field;
    char *last = own->last + (size_t)row->env * first->bytes;
    int64_t *last_ids = own->last_ids + row->env * first->frames;
    sequence before = {last, last_ids, first->frames};
    size_t fresh = 0;
    sequence newest =
        match(row, own, first, own->successor ? before : shifted(before, own->frame_bytes), &fresh);
    if (own->successor)
        newest = match(row, own, own->successor, shifted(newest, own->frame_bytes), &fresh);
    memcpy(last, newest.frames, first->bytes);
    memcpy(last_ids, newest.ids, first->stored_bytes);
    return fresh;
}

/* Replaces the provisional, negative ids with those that the new frames got. Returns the oldest row of the
 * frames table that any of the frames needs. */
static uint64_t resolve(int64_t *ids, size_t count, const int64_t *written) {
    uint64_t oldest = UINT64_MAX;
    for (size_t i = 0; i < count; i++) {
        ids[i] = ids[i] < 0 ? written[-1 - ids[i]] : ids[i];
        oldest = MIN(oldest, reference_oldest((uint64_t)ids[i]));
    }
    return oldest;
}

static rlshm_result write_whole(rlshm_table *frames, const frame_history *known, int64_t count,
                                waiter *wait) {
    rlshm_array arrays[MAX_STACKS];
    int64_t shapes[MAX_STACKS][2], *ids = known->stacks[0].written;
    for (size_t i = 0; i < known->count; i++) {
        shapes[i][0] = count;
        shapes[i][1] = (int64_t)known->stacks[i].frame_bytes;
        arrays[i] = (rlshm_array){known->stacks[i].fresh, RLSHM_UINT8, 2, shapes[i]};
    }
    pending_write fresh = {.arrays = arrays, .lead = {1, {count}}, .steps = count, .ids = ids};
    TRY(writer_write(frames->own_writer, &fresh, waiter_left_s(wait)));
    for (size_t i = 1; i < known->count; i++)
        memcpy(known->stacks[i].written, ids, (size_t)count * sizeof *ids);
    return RLSHM_OK;
}

static rlshm_result write_packed(const table_binding *binding, const frame_history *known, const row *piece,
                                 waiter *wait) {
    for (const stack *own = known->stacks; own < known->stacks + known->count; own++)
        for (size_t i = 0; i < piece->first_fresh; i++)
            if (own->fresh_envs[i] >= 0)
                TRY(packer_write(known->packer, binding, (size_t)(own - known->stacks),
                                 (size_t)own->fresh_envs[i], own->fresh + i * own->frame_bytes,
                                 piece->oldest_usable, wait, &own->written[i]));
    return RLSHM_OK;
}

/* Finds the new frames of one row, and counts them in `row->first_fresh`. */
static void match_row(row *row, const frame_history *known, size_t most_per_row) {
    size_t most = 0;
    for (const stack *own = known->stacks; own < known->stacks + known->count; own++) {
        memset(own->fresh_envs + row->first_fresh, -1, most_per_row * sizeof *own->fresh_envs);
        size_t fresh = match_stack(row, own);
        most = MAX(most, fresh);
    }
    row->first_fresh += most;
}

/* Takes the writer's history, or makes one. A history points into its binding's layout. */
static rlshm_result take_history(rlshm_writer *writer, const table_binding *binding, frame_history **out) {
    frame_history *known = *out = atomic_exchange(&writer->history, NULL);
    if (known && known->binding_number != binding->number)
        frame_history_free(TAKE(*out));
    if (!*out)
        TRY(frame_history_new(writer->table, binding, (size_t)writer->envs, out));
    (*out)->binding_number = binding->number;
    return RLSHM_OK;
}

rlshm_result frames_store(rlshm_writer *writer, const table_binding *binding, const pending_write *pending,
                          int64_t count, const column *given, const column *stored, waiter *wait,
                          write_guard *guard) {
    const frames_layout *layout = &binding->layout.frames;
    window rows = window_now(binding);
    TRY(window_add_frames(writer->table, wait, &rows));
    AUTO(frame_history_free_at) frame_history *known = NULL;
    TRY(take_history(writer, binding, &known));
    if (layout->is_packed || (uint64_t)count * layout->row_bytes >= LONG_COPY_BYTES)
        will_block();

    int64_t picks[MAX_PIECE] = {0}, envs[MAX_PIECE] = {0};
    window frames = window_now(rows.frames);
    row each = {.fields = binding->layout.fields,
                .given = given,
                .stored = stored,
                .oldest_usable = frames_oldest_usable(layout, &frames)};
    if (layout->is_packed)
        each.oldest_usable = MAX(each.oldest_usable, atomic_load(&binding->shared->usable_from));
    pending_write_pick(pending, writer->envs, pending->next, (size_t)count, picks, envs);
    for (int64_t i = 0; i < count; i++) {
        each.pick = picks[i];
        each.env = envs[i];
        match_row(&each, known, layout->most_per_row);
    }
    TRY(stale_if_cleared(binding->shared, layout->is_packed ? write_packed(binding, known, &each, wait)
                                                            : write_whole(writer->table->frames, known,
                                                                          (int64_t)each.first_fresh, wait)));
    fault_point("frames.written");
    uint64_t oldest = UINT64_MAX;
    for (int64_t i = 0; i < count; i++) {
        each.pick = picks[i];
        for (const stack *own = known->stacks; own < known->stacks + known->count; own++) {
            uint64_t needed = resolve(ids_of(&each, own->field), own->field->frames, own->written);
            oldest = MIN(oldest, needed);
            resolve(own->last_ids + envs[i] * own->field->frames, own->field->frames, own->written);
            if (own->successor)
                needed = resolve(ids_of(&each, own->successor), own->field->frames, own->written);
            oldest = MIN(oldest, needed);
        }
    }
    /* Whole frames go by their age, so the rows would leave early if theirs had aged much before them. */
    uint64_t aged_head = frames.first + frames.count + each.first_fresh + frames.binding->layout.capacity / 4;
    *guard = layout->is_packed
                 ? (write_guard){.watched = &binding->shared->usable_from, .most_watched = oldest}
                 : (write_guard){.watched = &frames.binding->shared->head, .most_watched = aged_head};
    frame_history_free(atomic_exchange(&writer->history, TAKE(known)));
    return RLSHM_OK;
}
