/* What the files of the writer share. writer.c stores rows as they are given; slow_path_write.c does what
 * priorities, limits and shared frames need first. */
#pragma once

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
    bool has_env_axis;               /* false if it takes plain rows, as one stream */
    struct history *_Atomic history; /* a thread takes it out while it works on frames */
    lock lock;                       /* guards all below */
    /* The note and the streams belong to this binding. The pointer is valid only while the number is that of
     * a binding which the call has acquired. */
    const table_binding *binding;
    uint64_t binding_number;
    hazard_slot *hazard;
    mapping *hazard_area; /* keeps the note mapped */
    hand_overs hand_overs;
    uint64_t reserved_end; /* of its latest run */
    staging staging;
    stream streams[];
};

/* A place in a batch. Rows go in by step, and within a step by environment. */
typedef struct {
    int64_t step, env;
} position;

typedef struct {
    const rlshm_array *arrays, *priority;
    leading lead;
    int64_t steps;
    const uint8_t *mask;
    int64_t *ids;
    position next;
    int64_t left, stored; /* rows still to write, and those written */
    /* From slow_path_write.c, or NULL: the fields as they are to be stored, and each row's leaf. */
    const column *columns;
    const float *leaves;
    /* Ids that it has reserved and that a hold keeps it from using yet. */
    uint64_t reserved_first, reserved_count;
    bool found_no_slot;
    uint64_t thread; /* its number if the write goes to a table object's own stream, else 0 */
} batch;

/* Gives the indexes in the columns, and the environments, of the next rows from `at`. Returns the place
 * after. */
static inline position batch_pick(const batch *batch, int64_t writer_envs, position at, size_t count,
                                  int64_t *picks, int64_t *envs) {
    for (size_t i = 0; i < count;) {
        int64_t index = at.env * batch->steps + at.step;
        picks[i] = index;
        envs[i] = at.env;
        i += !batch->mask || batch->mask[index];
        if (++at.env == writer_envs)
            at = (position){at.step + 1, 0};
    }
    return at;
}

/* A whole write, from a thread that has entered the table. */
rlshm_result writer_write(rlshm_writer *writer, batch *batch, double timeout_s);

/* Both write all that is left of the batch, and give RESULT_STALE if the binding ceases to be live first. */
rlshm_result writer_store(rlshm_writer *writer, const table_binding *binding, batch *batch, waiter *wait);
rlshm_result slow_path_write(rlshm_writer *writer, table_binding *binding, batch *batch, waiter *wait);

/* ---- frame_writer.c ---- */

/* The most rows for one call of frames_store(). */
int64_t frames_piece(const table_layout *layout);
/* Stores the new frames of the batch's next `count` rows. `given` has the fields as the caller does, and each
 * column of `stored` that is a field's frame ids is filled in. */
rlshm_result frames_store(rlshm_writer *writer, const table_binding *binding, const batch *batch,
                          int64_t count, const column *given, const column *stored, waiter *wait);
void history_free(struct history *history);
