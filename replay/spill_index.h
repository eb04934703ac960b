/* The spill index says which file holds each spilled row. It is a segment of its own, which the spiller
 * (server/spiller.h) writes and clients (spill_reader.h) can only read.
 *
 * Chunk number k has the ids from k * chunk_rows on. The spiller writes a chunk's file, its entry and its gap
 * bits, and then raises `spilled`. Only after that may writers overwrite those rows in the ring, so a row
 * that has left the ring is always found here. The entries and the bits are rings too: the spiller raises
 * `oldest` before it reuses them, and a reader checks `oldest` after it has read them.
 */
#pragma once

#include "disk/chunk.h"
#include "ipc/protocol.h"

typedef struct {
    uint64_t chunk_rows;
    uint64_t entries, gap_bits;
    uint64_t bytes;
} spill_layout;

typedef struct {
    segment_header header;
    _Atomic uint64_t spilled;   /* every lower id has been written, as a row or as a gap */
    _Atomic uint64_t oldest;    /* the number of the first chunk that is still there */
    _Atomic uint64_t lost_rows; /* rows lost to damaged chunks */
    _Atomic uint64_t words[];   /* each entry's chunk id, and then a bit for each id: set for a gap */
} spill_index;

static inline chunk spill_chunk(const spill_index *index, const spill_layout *layout, uint64_t stride,
                                uint64_t number) {
    return (chunk){.id = atomic_load(&index->words[number % layout->entries]),
                   .first = number * layout->chunk_rows,
                   .count = layout->chunk_rows,
                   .record_bytes = stride};
}

static inline size_t gap_word(const spill_layout *layout, uint64_t id) {
    return layout->entries + id % layout->gap_bits / 64;
}

static inline void spill_mark_gap(spill_index *index, const spill_layout *layout, uint64_t id, bool is_gap) {
    _Atomic uint64_t *word = &index->words[gap_word(layout, id)];
    if ((atomic_load_explicit(word, memory_order_relaxed) >> id % 64 & 1) != is_gap)
        atomic_fetch_xor(word, (uint64_t)1 << id % 64);
}

static inline bool spill_has_row(const spill_index *index, const spill_layout *layout, uint64_t id) {
    return id < atomic_load(&index->spilled) &&
           !(atomic_load(&index->words[gap_word(layout, id)]) >> id % 64 & 1) &&
           id / layout->chunk_rows >= atomic_load(&index->oldest);
}
