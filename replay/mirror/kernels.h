/* A mirror as it lies in GPU memory, and the arguments of its kernels. mirror.h has the overview. */
#pragma once

#include "gpu/kernel.h"
#include "replay/fields/flags.h"

/* The ids that a ring had at its last refresh. A row's slot is its id modulo the capacity. */
typedef struct {
    uint64_t first, count, first_slot;
} mirror_window;

/* What changes from one replay of a CUDA graph to the next is here, and not among the arguments. */
typedef struct {
    mirror_window window;
    uint64_t head;     /* the table's, as it was after the latest copy of rows */
    uint64_t kept_end; /* every later id was lapped, so the window stops here */
} ring_state;

enum { SLOT_HAS_ROW = 1, SLOT_ENDS_EPISODE = 2, SLOT_STARTS_EPISODE = 4, SLOT_FLAG_BITS = 3 };

typedef struct __attribute__((aligned(16))) {
    uint64_t stamp; /* a row's id, above the SLOT_ flags */
    /* The next row of its stream, which that row's own admission writes, and nothing clears. A link from an
     * earlier lap is never above the slot's id. */
    uint64_t next_id;
} mirror_slot;

/* A table's rows, or its shared frames. A row has the wanted fields, each aligned for the widest load that
 * its size allows. The ids of its frames come first. */
typedef struct {
    ring_state *state;
    mirror_slot *slots;
    char *rows;
    uint64_t capacity, stride;
} device_ring;

#define NO_SLOT UINT32_MAX

PORTABLE uint32_t slot_in(mirror_window window, uint64_t capacity, uint64_t id) {
    uint64_t slot = window.first_slot + (id - window.first);
    if (id - window.first >= window.count)
        return NO_SLOT;
    return (uint32_t)(slot >= capacity ? slot - capacity : slot);
}

PORTABLE bool slot_has(mirror_slot slot, uint64_t id) {
    return slot.stamp >> SLOT_FLAG_BITS == id && slot.stamp & SLOT_HAS_ROW;
}

/* ---- refresh.cu ---- */

/* A row_header, as a copy of the table has it. */
typedef struct {
    uint64_t stamp, previous_id;
    uint32_t step, end_mark;
} copied_header;

#define MAX_SKIPPED_RUNS 32

/* Consecutive rows that have been copied from the table. One thread takes each. */
typedef struct {
    device_ring ring;
    mirror_window window; /* once these rows are in it */
    const char *copied;
    uint64_t copied_stride, table_slots, first_id;
    volatile uint64_t *lapped_below; /* on the host */
    uint32_t count, skipped_count;
    struct {
        uint32_t first, count;
    } skipped[MAX_SKIPPED_RUNS]; /* the rows that were not committed before the copy was queued */
} admit_arguments;

#define MAX_MARKED_ROWS KERNEL_THREADS

/* Rows that end_episode() has marked since they were copied. */
typedef struct {
    device_ring ring;
    uint32_t count;
    uint64_t ids[MAX_MARKED_ROWS];
} mark_arguments;

/* ---- pick.cu ---- */

/* The slots of a transition's first and last steps, or NO_SLOT for a row of zeros. */
typedef struct {
    uint32_t slots[2];
} picked_row;

#define MAX_FLAG_FIELDS 16

/* One thread takes each row of the sample. */
typedef struct {
    device_ring ring, frames;
    uint32_t frame_id_count; /* in a row */
    uint32_t count, horizon;
    bool are_given;          /* the host has chosen the rows, and `ids` has them already */
    const uint64_t *replays; /* NULL outside a capture; the random numbers depend on it too */
    uint64_t seed;
    int64_t *ids;
    picked_row *picked;
    volatile uint32_t *has_failed; /* on the host */
    /* The rest is for n-step returns, and is zero without them. */
    char *returns;    /* may be NULL */
    float *discounts; /* may be NULL */
    double gamma;
    uint32_t reward_offset, reward_elements;
    uint8_t reward_dtype, reward_size, termination, end_rule;
    uint32_t flag_count;
    flag_column flags[MAX_FLAG_FIELDS];
} pick_arguments;

/* ---- gather.cu ---- */

/* One field of every row, moved in units of 1 to 16 bytes. */
typedef struct {
    char *to;
    uint32_t first_block;
    uint32_t offset, units; /* in a row; with shared frames, the offset of their ids */
    /* With shared frames, the units lie as [outer, frames, inner_units]. */
    uint32_t frame_offset, inner_units;
    uint16_t frames;
    uint8_t unit_bytes;
    bool joins_words; /* the units are 4 bytes, and a thread stores four of them at once */
    uint8_t step;     /* which of a picked_row's slots */
} gather_field;

#define MAX_GATHERED_FIELDS 64
#define GATHER_BLOCK_UNITS (KERNEL_THREADS * LOADS_AT_ONCE)

typedef struct {
    const char *rows;
    uint64_t stride;
    const picked_row *picked; /* NULL to take the rows in order */
    uint64_t to_stride;       /* 0 for dense columns */
    device_ring frames;
    uint64_t *replays; /* counted here, once the picks no longer read it; NULL outside a capture */
    uint32_t count, field_count;
    gather_field fields[MAX_GATHERED_FIELDS];
} gather_arguments;
