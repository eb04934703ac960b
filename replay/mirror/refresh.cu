/* The kernels that keep a mirror's slots up to date. */
#include "replay/mirror/kernels.h"

PORTABLE bool was_skipped(const admit_arguments *rows, uint32_t index) {
    bool is_skipped = false;
    for (uint32_t run = 0; run < rows->skipped_count; run++)
        is_skipped |= index - rows->skipped[run].first < rows->skipped[run].count;
    return is_skipped;
}

/* Leaving out the lapped ids at the end saves the pick kernel a long search among void slots. */
PORTABLE void move_window(const admit_arguments *rows, uint64_t head) {
    ring_state *state = rows->ring.state;
    uint64_t end = rows->first_id + rows->count;
    if (head > rows->first_id + rows->table_slots)
        *rows->lapped_below = head - rows->table_slots;
    if (head < end + rows->table_slots)
        state->kept_end = end;
    state->window = rows->window;
    state->window.count = state->kept_end > rows->window.first ? state->kept_end - rows->window.first : 0;
}

/* Keeps each copied row that was committed before the copy, and that no writer had lapped by its end. Every
 * other slot of these ids becomes void. The bytes of one copy arrive in no order, so the stamp in the copy
 * itself proves nothing. */
KERNEL(mirror_admit, admit_arguments) {
    const device_ring *ring = &arguments->ring;
    uint32_t index = block * KERNEL_THREADS + thread;
    if (index >= arguments->count)
        return;
    uint64_t id = arguments->first_id + index, head = ring->state->head;
    bool is_lapped = head > id + arguments->table_slots;
    if (index == 0)
        move_window(arguments, head);
    mirror_slot *slot = &ring->slots[slot_in(arguments->window, ring->capacity, id)];
    if (is_lapped || was_skipped(arguments, index)) {
        slot->stamp = 0;
        return;
    }
    copied_header header = *(const copied_header *)(arguments->copied + index * arguments->copied_stride);
    slot->stamp = id << SLOT_FLAG_BITS | SLOT_HAS_ROW | (header.step == 0 ? SLOT_STARTS_EPISODE : 0) |
                  (header.end_mark == end_mark_of(id) ? SLOT_ENDS_EPISODE : 0);
    uint32_t previous = slot_in(arguments->window, ring->capacity, header.previous_id);
    if (header.previous_id < id && previous != NO_SLOT)
        ring->slots[previous].next_id = id;
}

KERNEL(mirror_mark, mark_arguments) {
    uint32_t index = block * KERNEL_THREADS + thread;
    if (index >= arguments->count)
        return;
    mirror_slot *slot = &arguments->ring.slots[arguments->ids[index] % arguments->ring.capacity];
    if (slot_has(*slot, arguments->ids[index]))
        slot->stamp |= SLOT_ENDS_EPISODE;
}
