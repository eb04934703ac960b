#include "replay/hand_over.h"

/* False if there is no memory to remember the thread. */
static bool mark_cut_off(hand_overs *seen, uint64_t thread) {
    if (thread / 8 >= seen->cut_off_bytes) {
        size_t bytes = 2 * (thread / 8 + 1);
        uint8_t *larger = realloc(seen->cut_off, bytes);
        if (!larger)
            return false;
        memset(larger + seen->cut_off_bytes, 0, bytes - seen->cut_off_bytes);
        seen->cut_off = larger;
        seen->cut_off_bytes = bytes;
    }
    seen->cut_off[thread / 8] |= 1U << thread % 8;
    return true;
}

/* Says whether the thread was cut off since its last write, and forgets that. */
static bool take_cut_off(hand_overs *seen, uint64_t thread) {
    if (thread / 8 >= seen->cut_off_bytes || !(seen->cut_off[thread / 8] & 1U << thread % 8))
        return false;
    seen->cut_off[thread / 8] &= ~(1U << thread % 8);
    return true;
}

void hand_overs_record(hand_overs *seen, uint64_t thread, bool is_mid_episode) {
    if (!is_mid_episode)
        hand_overs_end_episode(seen);
    if (thread == seen->thread)
        return;
    bool has_returned = take_cut_off(seen, thread);
    bool is_remembered = !is_mid_episode || mark_cut_off(seen, seen->thread);
    seen->is_unordered |= has_returned || seen->has_happened || !is_remembered;
    seen->has_happened = is_mid_episode || has_returned;
    seen->thread = thread;
}

void hand_overs_reset(hand_overs *seen) {
    free(seen->cut_off);
    *seen = (hand_overs){0};
}
