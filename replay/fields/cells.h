/* Mutable fields. A committed row never changes, so their values lie beside the ring, in a pool of cells.
 *
 * A cell holds all the mutable fields of one row. Each slot has one cell, which the slot's word names. Each
 * of the CELL_SEATS seats has one more, its spare.
 *
 * - An updater takes a free seat, fills the spare, and swaps it into the word by CAS. The cell that it has
 *   replaced becomes the seat's spare. So a stopped updater delays nobody.
 * - A writer that has claimed the slot counts a change in the word, which fails any swap that is under way,
 *   and fills the slot's cell in place.
 * - A reader keeps a copy if the word was the same before and after it, and the row is still committed.
 *
 * An updater may die between its swap and the change of its seat's spare. Whoever is about to swap the same
 * word finishes that change first, and so does the seat's next owner. The supervisor only frees the seat.
 *
 * tests/models/cells.pml checks this protocol with Spin.
 */
#pragma once

#include "replay/layout.h"

/* The hazard value of a client that holds seats. No run has this count. */
#define SEAT_HAZARD 0xfe

typedef struct {
    _Alignas(CACHE_LINE) _Atomic uint32_t owner; /* one more than a client's slot, or 0 if the seat is free */
    _Atomic uint64_t spare;                      /* a serial number, and in the low half the cell */
    _Atomic uint64_t slot, replaced;             /* of the latest swap that was tried */
} cell_seat;

/* The cells of a ring, as this process maps them. */
typedef struct {
    const table_layout *layout;
    table_shared *shared;
    cell_seat *seats;
    _Atomic uint64_t *words;
    char *cells;
} cell_pool;

/* Marks the mutable fields, and sets their offsets in a cell. */
rlshm_result cells_plan(const table_spec *spec, table_layout *layout);
/* The bytes that the pool adds to the ring's segment. */
uint64_t cells_segment_bytes(const table_layout *layout);

cell_pool cells_of(const table_layout *layout, table_shared *shared);

/* For the writer that has claimed `slot`: returns the cell to fill. */
char *cell_claim(const cell_pool *pool, uint64_t slot);

/* Prefetches the start of each page of a row's cell, where a copy would stall. */
void cell_prefetch(const cell_pool *pool, uint64_t id);

/* Calls copy() with a row's cell until it has had a whole one. False if the row is not stored. */
typedef void cell_reader(void *context, const char *cell);
bool cell_read(const cell_pool *pool, uint64_t id, cell_reader *copy, void *context);

/* Takes a free seat for a client, or returns NULL. */
cell_seat *seat_take(const cell_pool *pool, uint32_t client_slot);
void seat_release(cell_seat *seat);
/* Frees the seats of a dead client, and returns their number. */
uint64_t seats_reap(const cell_pool *pool, uint32_t client_slot);

/* Gives a row a new cell, which fill() makes. It may be called more than once, and may copy from `old`. False
 * if the row is not stored. */
typedef void cell_filler(void *context, char *cell, const char *old);
bool cell_replace(const cell_pool *pool, cell_seat *seat, uint64_t id, cell_filler *fill, void *context);
