#include "replay/priority_tree.h"

#ifdef __SSE__
#include <xmmintrin.h>
#endif

/* Ids whose cache misses overlap, and whose common ancestors are refreshed once. */
#define BLOCK 256

typedef float floats __attribute__((vector_size(16), may_alias));
typedef int32_t words __attribute__((vector_size(16), may_alias));

/* Zeroed memory is an empty tree, so the least value is kept mirrored, where less is more and 0 is none. */
enum { SUM, MOST, MIRRORED_LEAST, COUNTER };
#define MIRROR 0x7f7fffff

typedef union {
    floats lanes;
    words bits;
    __uint128_t whole;
} node;

typedef union {
    struct {
        float value;
        uint32_t lap; /* from 1 */
    };
    uint64_t whole;
} leaf;

tree_layout tree_layout_for(uint64_t capacity) {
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

static const floats *children_of(priority_tree tree, int level, uint64_t index) {
    return level == 0 ? (floats *)leaf_at(tree, index * FAN_OUT)
                      : (floats *)node_at(tree, level - 1, index * FAN_OUT);
}

static uint32_t lap_of(priority_tree tree, uint64_t id) {
    return (uint32_t)(id / tree.layout->capacity + 1);
}

ALWAYS_INLINE floats larger(floats a, floats b) {
#ifdef __SSE__
    return _mm_max_ps(a, b);
#else
    return (floats)(((words)a & (a > b)) | ((words)b & ~(a > b)));
#endif
}

ALWAYS_INLINE floats evens(floats a, floats b) {
    return (floats){a[0], a[2], b[0], b[2]};
}

ALWAYS_INLINE float largest(floats lanes) {
    lanes = larger(lanes, (floats){lanes[2], lanes[3], lanes[0], lanes[1]});
    return larger(lanes, (floats){lanes[1], lanes[0], lanes[3], lanes[2]})[0];
}

ALWAYS_INLINE floats total_of_leaves(const floats *leaves) {
    floats sum = {0}, most = {0}, mirrored = {0};
    for (int i = 0; i < FAN_OUT / 2; i += 2) {
        floats values = evens(leaves[i], leaves[i + 1]);
        sum += values;
        most = larger(most, values);
        mirrored = larger(mirrored, (floats)((MIRROR - (words)values) & (values > 0)));
    }
    return (floats){(sum[0] + sum[2]) + (sum[1] + sum[3]), largest(most), largest(mirrored)};
}

ALWAYS_INLINE floats total_of_nodes(const floats *nodes) {
    floats sums[4] = {0}, most[4] = {0};
    for (int i = 0; i < FAN_OUT; i++) {
        sums[i % 4] += nodes[i];
        most[i % 4] = larger(most[i % 4], nodes[i]);
    }
    floats total = larger(larger(most[0], most[1]), larger(most[2], most[3]));
    total[SUM] = ((sums[0] + sums[1]) + (sums[2] + sums[3]))[SUM];
    return total;
}

ALWAYS_INLINE void refresh(priority_tree tree, int level, uint64_t index) {
    node *own = node_at(tree, level, index);
    const floats *children = children_of(tree, level, index);
    for (int attempt = 0; attempt < 2; attempt++) {
        node seen = {.bits = *(volatile words *)own}, fresh;
        atomic_thread_fence(memory_order_acquire); /* the children are read after it */
        fresh.lanes = level == 0 ? total_of_leaves(children) : total_of_nodes(children);
        /* It goes through the sums above as a float, so it stays an ordinary one. */
        fresh.bits[COUNTER] = (int32_t)(((uint32_t)seen.bits[COUNTER] + 1) % (1U << 29) | 1U << 29);
        fault_point("priorities.summed");
        if (LIKELY(__sync_bool_compare_and_swap(&own->whole, seen.whole, fresh.whole)))
            return;
    }
}

tree_totals tree_root(priority_tree tree) {
    node root = {.bits = *(volatile words *)node_at(tree, tree.layout->levels - 1, 0)};
    root.bits[MIRRORED_LEAST] = root.bits[MIRRORED_LEAST] > 0 ? MIRROR - root.bits[MIRRORED_LEAST] : 0;
    return (tree_totals){root.lanes[SUM], root.lanes[MOST], root.lanes[MIRRORED_LEAST]};
}

float tree_leaf(priority_tree tree, uint64_t id) {
    leaf found = {.whole = atomic_load(leaf_at(tree, id % tree.layout->capacity))};
    return found.lap == lap_of(tree, id) ? found.value : 0;
}

void tree_claim(priority_tree tree, uint64_t id, float value) {
    _Atomic uint64_t *word = leaf_at(tree, id % tree.layout->capacity);
    leaf seen = {.whole = atomic_load(word)}, fresh = {{value, lap_of(tree, id)}};
    while ((seen.whole == 0 || (int32_t)(fresh.lap - seen.lap) >= 0) &&
           !atomic_compare_exchange_weak(word, &seen.whole, fresh.whole))
        continue;
}

void tree_change(priority_tree tree, const int64_t *ids, const float *values, size_t count) {
    for (size_t at = 0; at < count; at += BLOCK) {
        uint32_t places[BLOCK], laps[BLOCK];
        size_t size = MIN(BLOCK, count - at);
        for (size_t i = 0; i < size; i++) {
            places[i] = (uint32_t)((uint64_t)ids[at + i] % tree.layout->capacity);
            laps[i] = lap_of(tree, (uint64_t)ids[at + i]);
            __builtin_prefetch(leaf_at(tree, places[i]), 1);
            __builtin_prefetch(leaf_at(tree, places[i] ^ FAN_OUT / 2));
        }
        for (size_t i = 0; i < size; i++) {
            _Atomic uint64_t *word = leaf_at(tree, places[i]);
            leaf seen = {.whole = atomic_load(word)}, fresh = {{values[at + i], laps[i]}};
            while (ids[at + i] >= 0 && seen.lap == fresh.lap && seen.value != 0 &&
                   !atomic_compare_exchange_weak(word, &seen.whole, fresh.whole))
                continue;
            fault_point("priorities.changed");
        }
    }
}

/* Turns each index into its parent's, and drops most repeats. */
static size_t move_up(uint32_t *indexes, size_t count) {
    uint32_t seen[2 * BLOCK];
    size_t kept = 0;
    memset(seen, 0xff, sizeof seen);
    for (size_t i = 0; i < count; i++) {
        uint32_t parent = indexes[kept] = indexes[i] / FAN_OUT;
        kept += seen[parent % COUNT_OF(seen)] != parent;
        seen[parent % COUNT_OF(seen)] = parent;
    }
    return kept;
}

void tree_refresh_ids(priority_tree tree, const int64_t *ids, size_t count) {
    for (size_t at = 0; at < count; at += BLOCK) {
        uint32_t indexes[BLOCK];
        size_t size = MIN(BLOCK, count - at);
        for (size_t i = 0; i < size; i++)
            indexes[i] = (uint32_t)((uint64_t)ids[at + i] % tree.layout->capacity);
        for (int level = 0; level < tree.layout->levels; level++) {
            size = move_up(indexes, size);
            for (size_t i = 0; level == 0 && i < size; i++)
                __builtin_prefetch(node_at(tree, 0, indexes[i]), 1);
            for (size_t i = 0; i < size; i++)
                refresh(tree, level, indexes[i]);
        }
    }
}

static void refresh_between(priority_tree tree, uint64_t first, uint64_t last) {
    for (int level = 0; level < tree.layout->levels; level++) {
        first /= FAN_OUT, last /= FAN_OUT;
        for (uint64_t index = first; index <= last; index++)
            refresh(tree, level, index);
    }
}

void tree_refresh_run(priority_tree tree, uint64_t first, uint64_t count) {
    uint64_t capacity = tree.layout->capacity, from = first % capacity, end = from + MIN(count, capacity);
    if (count > 0)
        refresh_between(tree, from, MIN(end, capacity) - 1);
    if (end > capacity)
        refresh_between(tree, 0, end - capacity - 1);
}

/* One of 16 children, in proportion to its weight; -1 if none has any. Each level has a random number of its
 * own, since what is left of one number after a few levels has too few digits. The children count down the
 * columns. */
ALWAYS_INLINE int choose(const floats weights[4], generator *random) {
    floats down[4] = {weights[0]};
    for (int i = 1; i < 4; i++)
        down[i] = down[i - 1] + weights[i];
    float one = down[3][0], two = one + down[3][1], three = two + down[3][2], total = three + down[3][3];
    float point = (float)(int32_t)(random_next(random) >> 40) * 0x1p-24F * total;
    floats before = {0, one, two, three};
    words passed = (before + down[0] <= point) + (before + down[1] <= point) + (before + down[2] <= point) +
                   (before + down[3] <= point);
    int place = -(passed[0] + passed[1] + passed[2] + passed[3]);
    return place < FAN_OUT ? place % 4 * 4 + place / 4 : -1;
}

ALWAYS_INLINE int choose_child(const floats *children, bool are_leaves, generator *random) {
    floats weights[4];
    for (int i = 0; i < 4; i++)
        weights[i] = are_leaves ? evens(children[2 * i], children[2 * i + 1])
                                : evens(evens(children[4 * i], children[4 * i + 1]),
                                        evens(children[4 * i + 2], children[4 * i + 3]));
    return choose(weights, random);
}

/* A block goes down one level at a time, so that its cache misses overlap. */
ALWAYS_INLINE void descend(priority_tree tree, int level, generator *random, int64_t *places, size_t count) {
    uint64_t limit = level == 0 ? tree.layout->capacity : tree.layout->nodes[level - 1];
    for (size_t i = 0; i < count; i++) {
        int child = places[i] < 0
                        ? -1
                        : choose_child(children_of(tree, level, (uint64_t)places[i]), level == 0, random);
        uint64_t below = (uint64_t)places[i] * FAN_OUT + (uint64_t)child;
        places[i] = child < 0 || below >= limit ? -1 : (int64_t)below;
        for (int line = 0; places[i] >= 0 && (level == 1 || level == 2) && line < 2 * level; line++)
            __builtin_prefetch((const char *)children_of(tree, level - 1, below) + line * CACHE_LINE, 0, 2);
    }
}

void tree_draw(priority_tree tree, uint64_t head, generator *random, size_t count, int64_t *ids,
               float *values) {
    uint64_t capacity = tree.layout->capacity, lap = head / capacity;
    generator own = *random;
    memset(ids, 0, count * sizeof *ids);
    for (size_t at = 0; at < count; at += BLOCK) {
        for (int level = tree.layout->levels - 1; level > 0; level--)
            descend(tree, level, &own, ids + at, MIN(BLOCK, count - at));
        descend(tree, 0, &own, ids + at, MIN(BLOCK, count - at));
    }
    for (size_t i = 0; i < count; i++) {
        leaf found = {
            .whole =
                ids[i] < 0 ? 0 : atomic_load_explicit(leaf_at(tree, (uint64_t)ids[i]), memory_order_relaxed)};
        int64_t id = (int64_t)((lap + (uint64_t)(int32_t)(found.lap - (uint32_t)(lap + 1))) * capacity +
                               (uint64_t)ids[i]);
        values[i] = found.value;
        ids[i] = found.value > 0 && id >= 0 ? id : -1;
    }
    *random = own;
}
