#include "replay/priority/priority_tree.h"

#ifdef __SSE__
#include <xmmintrin.h>
#endif

/* Ids are handled in blocks of this many. A block's cache misses overlap, and its common ancestors are
 * refreshed once. */
#define BLOCK 256
#define NODES_AT_ONCE 32

typedef float floats __attribute__((vector_size(16), may_alias));
typedef int32_t words __attribute__((vector_size(16), may_alias));

/* The lanes of a node. The least value is stored as MIRROR minus its bits. A maximum then finds it, and 0
 * means none, so zeroed memory is an empty tree. */
enum { SUM, MOST, MIRRORED_LEAST, COUNTER };
#define MIRROR 0x7f7fffff

typedef union {
    floats lanes;
    words bits;
    __uint128_t whole;
} node;

#define IS_DEFAULT 1

typedef union {
    struct {
        float value;
        uint32_t lap; /* in steps of 2, from 2, plus IS_DEFAULT */
    };
    uint64_t whole;
} leaf;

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

static const floats *children_of(priority_tree tree, int level, uint64_t index) {
    return level == 0 ? (floats *)leaf_at(tree, index * FAN_OUT)
                      : (floats *)node_at(tree, level - 1, index * FAN_OUT);
}

static uint32_t lap_in(leaf leaf) {
    return leaf.lap & ~(uint32_t)IS_DEFAULT;
}

static uint32_t lap_of(priority_tree tree, uint64_t id) {
    return 2 * (uint32_t)(id / tree.layout->capacity + 1);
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
        words laps = (words)(floats){leaves[i][1], leaves[i][3], leaves[i + 1][1], leaves[i + 1][3]};
        most = larger(most, (floats)((words)values & ((laps & IS_DEFAULT) - 1)));
        mirrored = larger(mirrored, (floats)((MIRROR - ((words)values & INT32_MAX)) & (values > 0)));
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

typedef struct {
    node seen, fresh;
} attempt;

ALWAYS_INLINE attempt attempt_prepare(priority_tree tree, int level, uint64_t index) {
    const floats *children = children_of(tree, level, index);
    attempt made = {{.bits = *(volatile words *)node_at(tree, level, index)}};
    atomic_thread_fence(memory_order_acquire); /* the children are read after the node */
    made.fresh.lanes = level == 0 ? total_of_leaves(children) : total_of_nodes(children);
    /* The counter passes through the vector sums as a float, so its bits are kept those of a normal
     * number. */
    made.fresh.bits[COUNTER] = (int32_t)(((uint32_t)made.seen.bits[COUNTER] + 1) % (1U << 29) | 1U << 29);
    return made;
}

ALWAYS_INLINE bool attempt_make(priority_tree tree, int level, uint64_t index, const attempt *prepared) {
    fault_point("priorities.summed");
    return __sync_bool_compare_and_swap(&node_at(tree, level, index)->whole, prepared->seen.whole,
                                        prepared->fresh.whole);
}

/* A CAS stalls the core, so several nodes are computed before the first CAS. */
VECTORISED static void refresh(priority_tree tree, int level, const uint32_t *indexes, size_t count) {
    attempt attempts[NODES_AT_ONCE];
    for (size_t at = 0; at < count; at += NODES_AT_ONCE) {
        size_t size = MIN(NODES_AT_ONCE, count - at);
        for (size_t i = 0; i < size; i++)
            attempts[i] = attempt_prepare(tree, level, indexes[at + i]);
        for (size_t i = 0; i < size; i++)
            if (UNLIKELY(!attempt_make(tree, level, indexes[at + i], &attempts[i]))) {
                attempts[i] = attempt_prepare(tree, level, indexes[at + i]);
                attempt_make(tree, level, indexes[at + i], &attempts[i]);
            }
    }
}

tree_totals priority_tree_root(priority_tree tree) {
    node root = {.bits = *(volatile words *)node_at(tree, tree.layout->levels - 1, 0)};
    root.bits[MIRRORED_LEAST] = root.bits[MIRRORED_LEAST] > 0 ? MIRROR - root.bits[MIRRORED_LEAST] : 0;
    return (tree_totals){root.lanes[SUM], root.lanes[MOST], root.lanes[MIRRORED_LEAST]};
}

float priority_tree_leaf(priority_tree tree, uint64_t id) {
    leaf found = {.whole = atomic_load(leaf_at(tree, id % tree.layout->capacity))};
    return lap_in(found) == lap_of(tree, id) ? found.value : 0;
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

/* The running sums of a node's children, as a 4 x 4 matrix whose sums run down each column in turn. */
typedef struct {
    floats up_to[4];
} prefix_sums;

ALWAYS_INLINE prefix_sums prefix_sums_of(const floats *children, bool are_leaves) {
    floats down[4];
    for (int i = 0; i < 4; i++) {
        down[i] = are_leaves ? evens(children[2 * i], children[2 * i + 1])
                             : evens(evens(children[4 * i], children[4 * i + 1]),
                                     evens(children[4 * i + 2], children[4 * i + 3]));
        if (i > 0)
            down[i] += down[i - 1];
    }
    float one = down[3][0], two = one + down[3][1], three = two + down[3][2];
    floats before = {0, one, two, three};
    return (prefix_sums){{before + down[0], before + down[1], before + down[2], before + down[3]}};
}

/* Picks a child in proportion to its weight, or returns FAN_OUT if none has any. Each level uses new random
 * bits, because what is left of one number after a few levels has too few digits. */
ALWAYS_INLINE uint32_t choose(const prefix_sums *steps, float fraction) {
    float point = fraction * steps->up_to[3][3];
    words passed = (steps->up_to[0] <= point) + (steps->up_to[1] <= point) + (steps->up_to[2] <= point) +
                   (steps->up_to[3] <= point);
    passed += (words){passed[2], passed[3], passed[0], passed[1]};
    passed += (words){passed[1], passed[0], passed[3], passed[2]};
    static const uint8_t children[] = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15, FAN_OUT};
    return children[-passed[0]];
}

/* A block of draws. They go down one level at a time, so that their cache misses overlap. */
typedef struct {
    size_t count;
    uint32_t indexes[BLOCK];
    bool lost[BLOCK];
    float fractions[BLOCK];
} descent;

ALWAYS_INLINE void draw_fractions(descent *draws, rng *random) {
    for (size_t i = 0; i < draws->count; i += 2) {
        uint64_t bits = random_next(random);
        draws->fractions[i] = (float)(int32_t)(bits >> 40) * 0x1p-24F;
        draws->fractions[i + 1] = (float)(int32_t)(bits & 0xffffff) * 0x1p-24F;
    }
}

/* Moves each draw down one level. `known` has the prefix sums of every node of this level, or is NULL. */
ALWAYS_INLINE void descend(priority_tree tree, int level, bool are_leaves, const prefix_sums *known,
                           descent *draws) {
    uint64_t limit = are_leaves ? tree.layout->capacity : tree.layout->nodes[level - 1];
    const char *here = (const char *)children_of(tree, level, 0),
               *next = are_leaves ? NULL : (const char *)children_of(tree, level - 1, 0);
    size_t here_bytes = FAN_OUT * (are_leaves ? sizeof(leaf) : sizeof(node)),
           next_bytes = FAN_OUT * (level == 1 ? sizeof(leaf) : sizeof(node));
    for (size_t i = 0; i < draws->count; i++) {
        prefix_sums steps =
            known ? known[draws->indexes[i]]
                  : prefix_sums_of((const floats *)(here + draws->indexes[i] * here_bytes), are_leaves);
        uint32_t child = choose(&steps, draws->fractions[i]);
        uint64_t below = (uint64_t)draws->indexes[i] * FAN_OUT + child;
        if (UNLIKELY(child == FAN_OUT || below >= limit)) {
            draws->lost[i] = true;
            below = 0;
        }
        draws->indexes[i] = (uint32_t)below;
        for (size_t offset = 0; !known && !are_leaves && offset < next_bytes; offset += CACHE_LINE)
            __builtin_prefetch(next + below * next_bytes + offset, 0, 2);
    }
}

VECTORISED static void descend_all(priority_tree tree, rng *random, descent *draws) {
    for (int level = tree.layout->levels - 1; level > 0; level--) {
        prefix_sums known[FAN_OUT];
        bool few = tree.layout->nodes[level] <= MIN(FAN_OUT, draws->count);
        for (uint64_t i = 0; few && i < tree.layout->nodes[level]; i++)
            known[i] = prefix_sums_of(children_of(tree, level, i), false);
        draw_fractions(draws, random);
        if (few)
            descend(tree, level, false, known, draws);
        else
            descend(tree, level, false, NULL, draws);
    }
    draw_fractions(draws, random);
    descend(tree, 0, true, NULL, draws);
}

void priority_tree_draw(priority_tree tree, uint64_t head, rng *random, size_t count, int64_t *ids,
                        float *values) {
    uint64_t capacity = tree.layout->capacity, lap = head / capacity;
    rng own = *random;
    for (size_t at = 0; at < count; at += BLOCK) {
        descent draws = {MIN(BLOCK, count - at)};
        descend_all(tree, &own, &draws);
        for (size_t i = 0; i < draws.count; i++) {
            leaf found = {.whole =
                              atomic_load_explicit(leaf_at(tree, draws.indexes[i]), memory_order_relaxed)};
            int64_t id =
                (int64_t)((lap + (uint64_t)((int32_t)(lap_in(found) - 2 * (uint32_t)(lap + 1)) / 2)) *
                              capacity +
                          draws.indexes[i]);
            values[at + i] = found.value;
            ids[at + i] = !draws.lost[i] && found.value > 0 && id >= 0 ? id : -1;
        }
    }
    *random = own;
}
