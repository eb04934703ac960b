#include "replay/priority/priority_tree.h"

#include "replay/priority/nodes.h"

/* Ids are handled in blocks of this many. A block's cache misses overlap, and its common ancestors are
 * refreshed once. */
#define BLOCK 256
#define NODES_AT_ONCE 32

tree_layout priority_tree_layout_for(uint64_t capacity) {
    tree_layout made = {.capacity = capacity,
                        .bytes = round_up(round_up(capacity, FAN_OUT) * sizeof(leaf), TREE_ALIGNMENT)};
    uint64_t below = capacity;
    do {
        below = made.nodes[made.levels] = round_up(below, FAN_OUT) / FAN_OUT;
        made.offsets[made.levels++] = made.bytes;
        made.bytes += round_up(below, FAN_OUT) * sizeof(node);
    } while (below > 1);
    return made;
}

static _Atomic uint64_t *leaf_at(priority_tree tree, uint64_t index) {
    return (_Atomic uint64_t *)tree.base + index;
}

static node *node_at(priority_tree tree, int level, uint64_t index) {
    return (node *)(tree.base + tree.layout->offsets[level]) + index;
}

/* Below the leaves, a level has no base. */
static child_level children_of(priority_tree tree, int level) {
    if (level < 0)
        return (child_level){.are_leaves = true};
    return (child_level){.base = level == 0 ? tree.base : (const char *)node_at(tree, level - 1, 0),
                         .are_leaves = level == 0,
                         .parents = tree.layout->nodes[level]};
}

static uint32_t lap_in(leaf leaf) {
    return leaf.lap & ~(uint32_t)IS_DEFAULT;
}

static uint32_t lap_of(priority_tree tree, uint64_t id) {
    return 2 * (uint32_t)(id / tree.layout->capacity + 1);
}

/* Recomputes some nodes. Returns how many another client had changed meanwhile, and lists those in `lost`. A
 * CAS stalls the core, so all are computed before the first. */
static size_t try_refresh(priority_tree tree, int level, const uint32_t *indexes, size_t count,
                          uint32_t *lost) {
    node seen[NODES_AT_ONCE], fresh[NODES_AT_ONCE], *nodes = node_at(tree, level, 0);
    size_t lost_count = 0;
    for (size_t i = 0; i < count; i++)
        seen[i].bits = *(volatile words *)&nodes[indexes[i]];
    atomic_thread_fence(memory_order_acquire); /* the children are read after the node */
    nodes_total(children_of(tree, level), indexes, count, fresh);
    /* The counter passes through the vector sums as a float, so its bits are kept those of a normal number.
     */
    for (size_t i = 0; i < count; i++)
        fresh[i].bits[COUNTER] = (int32_t)(((uint32_t)seen[i].bits[COUNTER] + 1) % (1U << 29) | 1U << 29);
    for (size_t i = 0; i < count; i++) {
        fault_point("priorities.summed");
        if (UNLIKELY(!__sync_bool_compare_and_swap(&nodes[indexes[i]].whole, seen[i].whole, fresh[i].whole)))
            lost[lost_count++] = indexes[i];
    }
    return lost_count;
}

static void refresh(priority_tree tree, int level, const uint32_t *indexes, size_t count) {
    uint32_t lost[NODES_AT_ONCE];
    for (size_t at = 0; at < count; at += NODES_AT_ONCE) {
        size_t lost_count = try_refresh(tree, level, indexes + at, MIN(NODES_AT_ONCE, count - at), lost);
        if (UNLIKELY(lost_count))
            try_refresh(tree, level, lost, lost_count, lost);
    }
}

tree_totals priority_tree_root(priority_tree tree) {
    node root = {.bits = *(volatile words *)node_at(tree, tree.layout->levels - 1, 0)};
    root.bits[FLIPPED_LEAST] = root.bits[FLIPPED_LEAST] > 0 ? LARGEST_BITS - root.bits[FLIPPED_LEAST] : 0;
    return (tree_totals){root.lanes[SUM], root.lanes[MOST], root.lanes[FLIPPED_LEAST]};
}

static leaf leaf_of(priority_tree tree, uint64_t id) {
    leaf found = {.whole = atomic_load(leaf_at(tree, id % tree.layout->capacity))};
    return lap_in(found) == lap_of(tree, id) ? found : (leaf){.whole = 0};
}

float priority_tree_leaf(priority_tree tree, uint64_t id) {
    return leaf_of(tree, id).value;
}

float priority_tree_signed_leaf(priority_tree tree, uint64_t id) {
    leaf found = leaf_of(tree, id);
    return found.lap & IS_DEFAULT ? -found.value : found.value;
}

void priority_tree_claim(priority_tree tree, uint64_t id, float value, bool is_default) {
    _Atomic uint64_t *word = leaf_at(tree, id % tree.layout->capacity);
    leaf seen = {.whole = atomic_load(word)}, fresh = {{value, lap_of(tree, id) + is_default}};
    while ((seen.whole == 0 || (int32_t)(fresh.lap - lap_in(seen)) >= 0) &&
           !atomic_compare_exchange_weak(word, &seen.whole, fresh.whole))
        continue;
}

void priority_tree_change(priority_tree tree, const int64_t *ids, const float *values, size_t count) {
    for (size_t at = 0; at < count; at += BLOCK) {
        uint32_t indexes[BLOCK], laps[BLOCK];
        size_t size = MIN(BLOCK, count - at);
        for (size_t i = 0; i < size; i++) {
            indexes[i] = (uint32_t)((uint64_t)ids[at + i] % tree.layout->capacity);
            laps[i] = lap_of(tree, (uint64_t)ids[at + i]);
            __builtin_prefetch(leaf_at(tree, indexes[i]), 1);
            __builtin_prefetch(leaf_at(tree, indexes[i] ^ FAN_OUT / 2));
            __builtin_prefetch(node_at(tree, 0, indexes[i] / FAN_OUT), 1);
        }
        for (size_t i = 0; i < size; i++) {
            _Atomic uint64_t *word = leaf_at(tree, indexes[i]);
            leaf seen = {.whole = atomic_load(word)}, fresh = {{values[at + i], laps[i]}};
            while (ids[at + i] >= 0 && lap_in(seen) == fresh.lap && seen.value != 0 &&
                   !atomic_compare_exchange_weak(word, &seen.whole, fresh.whole))
                continue;
            fault_point("priorities.changed");
        }
    }
}

/* Turns each index into its parent's, and drops most repeats. */
static size_t move_up(uint32_t *restrict indexes, size_t count, uint64_t parents) {
    uint32_t seen[2 * BLOCK], moved[BLOCK];
    size_t kept = 0;
    if (parents > 8 * count) { /* repeats are too rare to look for */
        for (size_t i = 0; i < count; i++)
            indexes[i] /= FAN_OUT;
        return count;
    }
    memset(seen, 0xff, MIN(parents, COUNT_OF(seen)) * sizeof *seen);
    for (size_t i = 0; i < count; i++) {
        uint32_t parent = moved[kept] = indexes[i] / FAN_OUT;
        kept += seen[parent % COUNT_OF(seen)] != parent;
        seen[parent % COUNT_OF(seen)] = parent;
    }
    memcpy(indexes, moved, kept * sizeof *moved);
    return kept;
}

void priority_tree_refresh_ids(priority_tree tree, const int64_t *ids, size_t count) {
    for (size_t at = 0; at < count; at += BLOCK) {
        uint32_t indexes[BLOCK];
        size_t size = MIN(BLOCK, count - at);
        for (size_t i = 0; i < size; i++)
            indexes[i] = (uint32_t)((uint64_t)ids[at + i] % tree.layout->capacity);
        for (int level = 0; level < tree.layout->levels; level++) {
            size = move_up(indexes, size, tree.layout->nodes[level]);
            refresh(tree, level, indexes, size);
        }
    }
}

static void refresh_between(priority_tree tree, uint64_t first, uint64_t last) {
    for (int level = 0; level < tree.layout->levels; level++) {
        first /= FAN_OUT;
        last /= FAN_OUT;
        for (uint64_t index = first; index <= last; index++)
            refresh(tree, level, &(uint32_t){(uint32_t)index}, 1);
    }
}

void priority_tree_refresh_run(priority_tree tree, uint64_t first, uint64_t count) {
    uint64_t capacity = tree.layout->capacity, from = first % capacity, end = from + MIN(count, capacity);
    if (count > 0)
        refresh_between(tree, from, MIN(end, capacity) - 1);
    if (end > capacity)
        refresh_between(tree, 0, end - capacity - 1);
}

/* Draws go down one level at a time, so that their cache misses overlap. Each level uses new random bits,
 * because what is left of one number after a few levels has too few digits. */
static void descend(priority_tree tree, rng *random, size_t count, uint32_t *indexes) {
    float fractions[BLOCK];
    for (int level = tree.layout->levels - 1; level >= 0; level--) {
        uint64_t limit = level ? tree.layout->nodes[level - 1] : tree.layout->capacity;
        for (size_t i = 0; i < count; i += 2) {
            uint64_t bits = random_next(random);
            fractions[i] = (float)(int32_t)(bits >> 40) * 0x1p-24F;
            fractions[i + 1] = (float)(int32_t)(bits & 0xffffff) * 0x1p-24F;
        }
        nodes_choose(children_of(tree, level), children_of(tree, level - 1), fractions, count, indexes);
        for (size_t i = 0; i < count; i++)
            indexes[i] = indexes[i] < (uint32_t)MIN(limit, NO_CHILD) ? indexes[i] : NO_CHILD;
    }
}

void priority_tree_draw(priority_tree tree, uint64_t head, rng *random, size_t count, int64_t *ids,
                        float *values) {
    uint64_t capacity = tree.layout->capacity, lap = head / capacity;
    rng own = *random;
    for (size_t at = 0; at < count; at += BLOCK) {
        uint32_t indexes[BLOCK] = {0};
        size_t size = MIN(BLOCK, count - at);
        descend(tree, &own, size, indexes);
        for (size_t i = 0; i < size; i++) {
            leaf found = {.whole = indexes[i] == NO_CHILD ? 0
                                                          : atomic_load_explicit(leaf_at(tree, indexes[i]),
                                                                                 memory_order_relaxed)};
            int64_t laps_ahead = (int32_t)(lap_in(found) - 2 * (uint32_t)(lap + 1)) / 2;
            int64_t id = (int64_t)((lap + (uint64_t)laps_ahead) * capacity + indexes[i]);
            values[at + i] = found.value;
            ids[at + i] = found.value > 0 && id >= 0 ? id : -1;
        }
    }
    *random = own;
}
