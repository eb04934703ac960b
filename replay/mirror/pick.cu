/* The kernel that chooses a sample's rows, and computes their n-step returns. */
#include "replay/mirror/kernels.h"

/* A thread tries this many random ids, and one for every few in the window, before it scans them all. */
#define LEAST_ATTEMPTS 64
#define IDS_PER_ATTEMPT 4

/* A bijection that spreads each bit over all the others. */
PORTABLE uint64_t scramble(uint64_t bits) {
    bits = (bits ^ bits >> 32) * 0xd6e8feb86659fd93ULL;
    bits = (bits ^ bits >> 32) * 0xd6e8feb86659fd93ULL;
    return bits ^ bits >> 32;
}

PORTABLE uint64_t draw_below(uint64_t *counter, uint64_t bound) {
    *counter += 0x9e3779b97f4a7c15ULL;
    return (uint64_t)((__uint128_t)scramble(*counter) * bound >> 64);
}

/* A row of the mirror. */
typedef struct {
    uint64_t id;
    uint32_t slot; /* NO_SLOT if the mirror has no such row */
    mirror_slot held;
} found_row;

PORTABLE found_row find_row(const device_ring *ring, mirror_window window, uint64_t id) {
    found_row row = {id, slot_in(window, ring->capacity, id), {0, 0}};
    if (row.slot != NO_SLOT)
        row.held = ring->slots[row.slot];
    if (!slot_has(row.held, id))
        row.slot = NO_SLOT;
    return row;
}

PORTABLE const char *data_of(const pick_arguments *pick, found_row row) {
    return pick->ring.rows + row.slot * pick->ring.stride;
}

PORTABLE bool has_its_frames(const pick_arguments *pick, found_row row) {
    bool has_all = true;
    for (uint32_t i = 0; i < pick->frame_id_count; i++) {
        uint64_t id = ((const uint64_t *)data_of(pick, row))[i];
        has_all &= find_row(&pick->frames, pick->frames.state->window, id).slot != NO_SLOT;
    }
    return has_all;
}

typedef enum { STEPPED, EPISODE_ENDED, NOT_YET_WRITTEN } step_outcome;

/* Moves to the next row of the episode, if there is one. */
PORTABLE step_outcome step_forward(const pick_arguments *pick, mirror_window window, found_row *row) {
    if (row->held.stamp & SLOT_ENDS_EPISODE)
        return EPISODE_ENDED;
    if (row->held.next_id <= row->id)
        return NOT_YET_WRITTEN;
    found_row next = find_row(&pick->ring, window, row->held.next_id);
    if (next.slot == NO_SLOT)
        return NOT_YET_WRITTEN;
    if (next.held.stamp & SLOT_STARTS_EPISODE)
        return EPISODE_ENDED;
    *row = next;
    return STEPPED;
}

/* A row can be drawn once all its steps are written. The host has seen to that for a row that it chose, and
 * may know of an episode's end that the mirror does not. */
PORTABLE bool can_draw(const pick_arguments *pick, mirror_window window, found_row row) {
    step_outcome outcome = STEPPED;
    bool is_whole = row.slot != NO_SLOT && has_its_frames(pick, row);
    for (uint32_t steps = 1; is_whole && outcome == STEPPED && steps < pick->horizon; steps++) {
        outcome = step_forward(pick, window, &row);
        is_whole =
            outcome == STEPPED ? has_its_frames(pick, row) : outcome == EPISODE_ENDED || pick->are_given;
    }
    return is_whole;
}

/* Chooses uniformly. Nearly every id can be drawn, so a thread draws until it meets one. Once that has cost
 * about as much as a scan, it scans, so that it ends even if there is none. The nth row found replaces the
 * choice with a chance of 1/n. */
PORTABLE found_row choose_row(const pick_arguments *pick, mirror_window window, uint64_t counter) {
    uint64_t attempts = window.count ? LEAST_ATTEMPTS + window.count / IDS_PER_ATTEMPT : 0, drawable = 0;
    for (; attempts > 0; attempts--) {
        found_row row = find_row(&pick->ring, window, window.first + draw_below(&counter, window.count));
        if (can_draw(pick, window, row))
            return row;
    }
    found_row chosen = {0, NO_SLOT, {0, 0}};
    for (uint64_t id = window.first; id < window.first + window.count; id++) {
        found_row row = find_row(&pick->ring, window, id);
        if (can_draw(pick, window, row) && draw_below(&counter, ++drawable) == 0)
            chosen = row;
    }
    return chosen;
}

PORTABLE double reward_at(const pick_arguments *pick, found_row row, uint32_t element) {
    const char *reward = data_of(pick, row) + pick->reward_offset + (uint64_t)element * pick->reward_size;
    word64 value;
    value.bits =
        element_cast(element_load(reward, pick->reward_size), RLSHM_FLOAT64, (rlshm_dtype)pick->reward_dtype);
    return value.real;
}

/* Writes a row's return and discount, and returns the slot of its last step. */
PORTABLE uint32_t sum_rewards(const pick_arguments *pick, mirror_window window, found_row first,
                              uint32_t index) {
    flag_set flags = {pick->flags, pick->flag_count, (rlshm_end_rule)pick->end_rule};
    discounted so_far = {0, 0};
    found_row row = first;
    for (uint32_t element = 0; element < pick->reward_elements; element++) {
        row = first;
        if (row.slot != NO_SLOT)
            so_far = discounted_start(reward_at(pick, row, element), pick->gamma);
        for (uint32_t steps = 1; row.slot != NO_SLOT && steps < pick->horizon; steps++) {
            if (flags_are_set(flags, ROLE_CUTS, row.slot) || step_forward(pick, window, &row) != STEPPED)
                break;
            so_far = discounted_add(so_far, reward_at(pick, row, element), pick->gamma);
        }
        word64 sum = {so_far.sum};
        if (pick->returns)
            element_store(
                pick->returns + ((uint64_t)index * pick->reward_elements + element) * pick->reward_size,
                element_cast(sum.bits, (rlshm_dtype)pick->reward_dtype, RLSHM_FLOAT64), pick->reward_size);
    }
    if (pick->discounts) {
        bool goes_on = row.slot != NO_SLOT && !is_terminated(flags, (termination)pick->termination, row.slot);
        pick->discounts[index] = goes_on ? (float)so_far.discount : 0;
    }
    return row.slot;
}

/* With no row to give, a thread gives the id -1 and zeros, and tells the host. A given id of -1 is padding.
 */
KERNEL(mirror_pick, pick_arguments) {
    uint32_t index = block * KERNEL_THREADS + thread;
    if (index >= arguments->count)
        return;
    mirror_window window = arguments->ring.state->window;
    bool is_padding = arguments->are_given && arguments->ids[index] < 0;
    found_row row;
    if (arguments->are_given) {
        row = find_row(&arguments->ring, window, (uint64_t)arguments->ids[index]);
        if (!can_draw(arguments, window, row))
            row.slot = NO_SLOT;
    } else {
        uint64_t call = scramble(arguments->seed + (arguments->replays ? *arguments->replays : 0));
        row = choose_row(arguments, window, scramble(call + index));
    }
    if (row.slot == NO_SLOT && !is_padding)
        *arguments->has_failed = 1;
    arguments->ids[index] = row.slot == NO_SLOT ? -1 : (int64_t)row.id;
    picked_row picked = {
        {row.slot, arguments->reward_elements ? sum_rewards(arguments, window, row, index) : row.slot}};
    arguments->picked[index] = picked;
}
