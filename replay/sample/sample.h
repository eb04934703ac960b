/* Sampling: the state of one sample, and the strategies that draw it.
 *
 * sampler.c checks the options, picks the cheapest strategy that serves, and repeats it until the sample is
 * complete. Samplers take no lock on the ring, so a writer may overwrite a row between its choice and its
 * copy. That slice is then missing, and is drawn again. A single row is a slice of length 1.
 *
 * Each strategy makes one attempt at the missing slices, in one window. It clears `complete` if any row was
 * lost, and returns RESULT_AGAIN if there is nothing to draw.
 */
#pragma once

#include "base/random.h"
#include "replay/columns.h"
#include "replay/fetch.h"
#include "replay/sample/selection.h"

struct rlshm_epoch {
    uint64_t resource_id, lineage, origin; /* 0 if the table had no fields */
    uint64_t kept_end;                     /* a restore or clear() has replaced the rows from this id on */
    int64_t *ids;
    int64_t count, next;
};

typedef struct sample {
    rlshm_table *table;
    const rlshm_sample_options *options;
    size_t slices, length;
    size_t horizon;                   /* n_step, or 1 */
    const rlshm_selection *selection; /* or NULL */
    const rlshm_array *batch_fields;  /* the batch's arrays, in the selection's order */
    const rlshm_array *outputs;       /* one for each of the table's fields; NULL data if it is left out */
    /* A slice with any NO_ROW is missing. Padding repeats the last row's id until finish_padding(). */
    int64_t *ids;
    int64_t
        *future_ids; /* with a future in the selection: each row's later step, or NO_ROW until it has one */
    float *leaves;   /* of each slice, if the table is prioritized */
    int64_t *chains; /* with n_step: `horizon` ids from each row on, where the episode's last row repeats */
    float *discounts;
    const field *reward;
    const field_roles *roles; /* with n_step */
    rng random;
    bool complete;
    bool is_blank; /* no slice has been drawn yet, which saves looking for the missing ones */
    /* For a mirror, which has no `outputs` on the host: called in place of copying these rows. It sets the id
     * of each row that the mirror lacks to NO_ROW, and then clears `*whole`. */
    rlshm_result (*accept)(const struct sample *sample, const window *window, int64_t *ids, size_t count,
                           bool *whole);
    const rlshm_mirror *mirror;
    bool uploads_ids; /* the ids go to the GPU with the other labels */
} sample;

/* What a finished sample was charged, so that a mix can take the charge back. */
typedef struct {
    uint64_t binding_number;
    uint64_t counted, drawn; /* rows: for the rate limit, and for the status */
} sample_receipt;

/* ---- sampler.c: a whole sample, and its steps, which a mirror takes too ---- */

/* One attempt at a sample from a mirror, in mirror/draw.c. */
rlshm_result mirror_try_draw(rlshm_mirror *mirror, const rlshm_sample_options *options, rlshm_batch *batch,
                             waiter *wait, sample_receipt *receipt);
/* rlshm_table_draw(), or with a `mirror` of the table rlshm_mirror_draw(), for options that have been read.
 */
rlshm_result table_draw(rlshm_table *table, rlshm_mirror *mirror, const rlshm_sample_options *options,
                        rlshm_batch *batch, waiter *wait, sample_receipt *receipt);
/* Takes back the charge for a sample that the caller will not get. */
void sample_refund(rlshm_table *table, const sample_receipt *receipt);
/* Returns the random numbers for one sampling call. Seeds the table object first if this process has not. */
rng table_next_rng(rlshm_table *table);

/* Checks the options, and starts a sample. `roles` is room that must last as long as the sample. */
rlshm_result sample_init(rlshm_table *table, table_binding *binding, const rlshm_sample_options *options,
                         const rlshm_batch *batch, waiter *wait, field_roles *roles, sample *out);
/* Waits for the table's limits. Pass `*counted` to sample_settle(), with the result of the sample. */
rlshm_result sample_admit(const sample *sample, table_binding *binding, waiter *wait, uint64_t *counted);
sample_receipt sample_settle(const sample *sample, table_binding *binding, uint64_t counted,
                             rlshm_result result);
/* Draws the rows, and fills the batch or queues its upload. A sample with `accept` gives
 * RESULT_AGAIN rather than wait for rows. */
rlshm_result sample_draw(sample *sample, table_binding *binding, const rlshm_batch *batch, waiter *wait);
/* Fails if the window has rows of an unknown order (hand_over.h). Call it after the rows are copied, since a
 * writer raises `unordered_end` before it commits them. */
rlshm_result table_require_order(const rlshm_table *table, const table_binding *binding, uint64_t first_id);

static inline leading_axes sample_axes(const rlshm_sample_options *options) {
    return (leading_axes){options->slice_len ? 2 : 1, {options->count, options->slice_len}};
}

static inline bool slice_is_missing(const sample *sample, size_t slice) {
    for (size_t i = slice * sample->length; i < (slice + 1) * sample->length; i++)
        if (sample->ids[i] == NO_ROW)
            return true;
    return false;
}

/* Finds the next run of missing slices, from `*end` on. */
static inline bool next_missing(const sample *sample, size_t *first, size_t *end) {
    if (LIKELY(sample->is_blank)) {
        *first = *end;
        *end = sample->slices;
        return *first < *end;
    }
    for (*first = *end; *first < sample->slices && !slice_is_missing(sample, *first);)
        ++*first;
    for (*end = *first; *end < sample->slices && slice_is_missing(sample, *end);)
        ++*end;
    return *first < *end;
}

/* draw_rows.c: single rows, uniformly or by priority, with no check beforehand that they exist. */
rlshm_result draw_rows(sample *sample, const window *window);
/* draw_linked.c: whole slices uniformly, by their backward links, from a table with no shared frames. */
rlshm_result draw_linked(sample *sample, const window *window);
/* draw_episodes.c: any kind of sample, from the episode index; and the next rows of an epoch. */
rlshm_result draw_from_episodes(sample *sample, const window *window, waiter *wait);
rlshm_result draw_epoch(sample *sample, const window *window, waiter *wait);

/* sampler.c: draws the slices that are missing, until none is. */
rlshm_result sample_fill(sample *sample, table_binding *binding, waiter *wait);

/* cursor.c: replaces a complete sample's first slices with those that are ready at its cursor. */
rlshm_result cursor_take_fresh(sample *sample, table_binding *binding, waiter *wait);

/* future.c: copies the selection's future fields for each slice that is drawn and still lacks them. A slice
 * that writers have overwritten meanwhile becomes missing again, and `complete` is cleared. */
rlshm_result future_fetch(sample *sample, const window *window, waiter *wait);

/* ---- returns.c ---- */

/* Checks the n-step options, and sets `reward`. The sample must have its `roles`. */
rlshm_result returns_check(sample *sample, const table_layout *layout);
/* Copies the rows that were chosen for these slices, as n-step transitions if the sample has chains. */
rlshm_result sample_fetch(sample *sample, const window *window, size_t first, size_t end);
