/* The writer: how rows get from a caller's arrays into the ring.
 *
 * Every append and extend becomes a pending_write, and takes these steps in writer.c:
 *
 *   write_from_caller()         enters the table, and reports a write that was only partly stored
 *   writer_write()              acquires a binding, and starts again if the binding goes stale
 *   writer_store_in_binding()   takes the writer's lock, and sleeps if a hold or a full ring is in the way
 *   write_available()           converts the arrays to columns, and repeats the next two steps
 *   reserve()                   takes a run of up to MAX_RUN ids
 *   write_run()                 claims, fills and commits the run's slots, as rows.h describes
 *
 * write_run() then wakes the samplers and, once a chunk is full, the spiller (server/spiller.h).
 *
 * A write with priorities, or to a table with limits or shared frames, goes through slow_path_write.c after
 * writer_write(). Rows on a GPU are fetched by gpu_write.c, which also keeps the writes that are deferred.
 *
 * A writer has one stream for each environment. Each row links back to the one before it in its stream, which
 * is how samplers find an episode among the interleaved rows of many writers.
 */
#pragma once

#include "gpu/download.h"
#include "replay/columns.h"
#include "replay/hand_over.h"
#include "replay/table.h"

/* What the next row of one environment links back to. */
typedef struct {
    uint64_t previous_id;
    uint32_t step;
    bool has_previous;
} stream;

struct rlshm_writer {
    rlshm_table *table;
    int64_t envs;
    bool has_env_axis;                     /* false if the writer takes plain rows, as one stream */
    struct frame_history *_Atomic history; /* NULL while a thread is using it in frames_store() */
    lock lock;                             /* guards all below */
    /* The hazard slot and the streams belong to this binding. The pointer is valid only while
     * `binding_number` is that of a binding which the current call has acquired. */
    const table_binding *binding;
    uint64_t binding_number;
    /* Which ring that was, so that the streams can go on after a resize. */
    uint64_t resource_id, lineage, origin;
    uint32_t process_generation;
    hazard_slot *hazard;
    mapping *hazard_area; /* keeps the hazard slot mapped */
    hand_overs hand_overs;
    uint64_t reserved_end; /* the id after the latest run */
    staging staging;
    struct deferred_write *_Atomic deferred; /* a list, oldest first */
    stream streams[];
};

/* A position in a write. Rows are stored step by step, and within a step by environment. */
typedef struct {
    int64_t step, env;
} write_position;

/* A condition on a write, which stops with RESULT_AGAIN once that fails. */
typedef struct {
    /* If not 0, the write never raises the head above this. That keeps blocks from overwriting needed ones.
     */
    uint64_t most_head;
    /* If not NULL, a row is committed only if `*watched` is at most `most_watched` once the row is filled.
     * That keeps out a row whose frames have been given up. */
    const _Atomic uint64_t *watched;
    uint64_t most_watched;
    bool has_failed;
} write_guard;

/* One append or extend: the caller's arguments, and how far the write has come. */
typedef struct {
    const rlshm_array *arrays, *priority;
    leading_axes lead;
    int64_t steps;
    const uint8_t *mask;
    int64_t *ids;
    write_position next;
    int64_t left, stored; /* rows still to write, and those written */
    /* Set by slow_path_write.c, or NULL: the fields as they are to be stored, and each row's priority
     * leaf. */
    const column *columns;
    const float *leaves;
    write_guard *guard; /* NULL unless the write is of blocks, or of rows that have frames */
    /* Ids that this write has reserved, but cannot use until a hold is lifted. */
    uint64_t reserved_first, reserved_count;
    bool found_no_slot;
    uint64_t thread; /* the thread's number if the write uses the table's own writer, else 0 */
} pending_write;

/* For the next `count` unmasked rows from `at`, writes each row's index in the columns to `picks`, and its
 * environment to `envs`. Returns the position after those rows. */
static inline write_position pending_write_pick(const pending_write *pending, int64_t writer_envs,
                                                write_position at, size_t count, int64_t *picks,
                                                int64_t *envs) {
    if (writer_envs == 1 && !pending->mask) { /* this loop is vectorised */
        for (size_t i = 0; i < count; i++) {
            picks[i] = at.step + (int64_t)i;
            envs[i] = 0;
        }
        return (write_position){at.step + (int64_t)count, 0};
    }
    for (size_t i = 0; i < count;) {
        int64_t index = at.env * pending->steps + at.step;
        picks[i] = index;
        envs[i] = at.env;
        i += !pending->mask || pending->mask[index];
        if (++at.env == writer_envs)
            at = (write_position){at.step + 1, 0};
    }
    return at;
}

/* A write of one step, or of `steps` if `has_time`. */
static inline pending_write pending_write_of(const rlshm_writer *writer, const rlshm_array *fields,
                                             bool has_time, int64_t steps) {
    return (pending_write){
        .arrays = fields,
        .steps = has_time ? steps : 1,
        .lead = {writer->has_env_axis + has_time, {writer->has_env_axis ? writer->envs : steps, steps}}};
}

/* Performs a whole write, and leaves the deferred ones alone. */
rlshm_result write_from_caller(rlshm_writer *writer, pending_write *pending, double timeout_s);
/* Performs a whole write. The thread must be inside ENTER_TABLE(). */
rlshm_result writer_write(rlshm_writer *writer, pending_write *pending, double timeout_s);

/* Moves the writer to a new binding, as after a fork, clear() or a restore. Its streams start again, unless
 * the ring was only resized. The caller holds the writer's lock. */
rlshm_result writer_follow_binding(rlshm_writer *writer, const table_binding *binding);

/* These two store the rows that are left. They return RESULT_STALE if the binding stops being live first. */
rlshm_result writer_store_in_binding(rlshm_writer *writer, const table_binding *binding,
                                     pending_write *pending, waiter *wait);
rlshm_result slow_path_write(rlshm_writer *writer, table_binding *binding, pending_write *pending,
                             waiter *wait);

/* ---- gpu_write.c ---- */

/* Replaces the write's arrays and priority with copies on the host, which last as long as `download`. */
rlshm_result write_fetch(pending_write *pending, size_t field_count, waiter *wait, download *download);
/* Frees the deferred writes, without storing them. */
void writer_drop_deferred(rlshm_writer *writer);

/* ---- fields/frame_writer.c ---- */

/* A row needs its oldest frame for as long as it is stored. So a frame below this id of the frames table is
 * stored again, not shared. */
static inline uint64_t frames_oldest_usable(const frames_layout *layout, const window *frames) {
    uint64_t reach =
        layout->is_packed ? frames->binding->layout.slots / 16 : frames->binding->layout.capacity / 8;
    return frames->first + frames->count - MIN(reach, frames->count);
}

/* The most rows for one call of frames_store(). */
int64_t frames_piece_rows(const table_layout *layout);
/* Writes the new frames of the next `count` rows to the frames table. `given` has the caller's fields. For
 * each field that shares frames, the column in `stored` gets the frame ids. Store the rows under `*guard`. */
rlshm_result frames_store(rlshm_writer *writer, const table_binding *binding, const pending_write *pending,
                          int64_t count, const column *given, const column *stored, waiter *wait,
                          write_guard *guard);
void frame_history_free(struct frame_history *history);
