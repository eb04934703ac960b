/* Digests of objects, which object.h defines. Arrays are checksummed while they are copied. */
#include "base/checksum.h"
#include "base/pool.h"
#include "gpu/transfer.h"
#include "ipc/object.h"

/* A block is small enough to be still in the cache when it is checksummed, after its copy. */
#define DIGEST_BLOCK (32 * KIB)
#define LEAST_GROUP_BYTES (32 * MIB)
static_assert(POOL_SERIES_PIECE_BYTES % DIGEST_BLOCK == 0, "a piece is whole blocks");

typedef struct {
    const array_pair *pairs; /* a pair with no source is only checksummed */
    const uint32_t *nodes;
    uint64_t share, shares;
    _Atomic uint64_t sum;
} digest_work;

static void digest_piece(void *context, size_t index, uint64_t first, uint64_t end, bool bypasses_cache) {
    digest_work *work = context;
    const array_pair *pair = &work->pairs[index];
    uint64_t size = rlshm_dtype_size(pair->to.dtype), sum = 0;
    if ((work->nodes[index] + first * size / POOL_PIECE_BYTES) % work->shares != work->share)
        return;
    bool is_plain = pair->from.data && pair->from.dtype == pair->to.dtype && array_is_dense(&pair->from);
    for (uint64_t at = first, count; at < end; at += count) {
        count = MIN(DIGEST_BLOCK / size, end - at);
        if (pair->from.data)
            array_copy_range(&pair->to, &pair->from, at, at + count, bypasses_cache && is_plain);
        const char *block = (char *)(is_plain ? pair->from.data : pair->to.data) + at * size;
        sum += checksum(block, count * size, ((uint64_t)work->nodes[index] << 43) + at * size);
    }
    work->sum += sum;
}

static rlshm_result digest_pairs(digest_work *work, size_t count, uint64_t *sum) {
    TRY(array_each_piece(work->pairs, count, digest_piece, work));
    *sum += work->sum;
    return RLSHM_OK;
}

/* Checksums arrays that need no copy. Arrays on a GPU are fetched one at a time, so that the host needs room
 * only for the largest. */
static rlshm_result digest_in_place(const array_pair *pairs, const uint32_t *nodes, size_t count, int share,
                                    int shares, uint64_t *sum) {
    if (count == 0 || !pairs[0].to.device) {
        digest_work work = {
            .pairs = pairs, .nodes = nodes, .share = (uint64_t)share, .shares = (uint64_t)shares};
        return digest_pairs(&work, count, sum);
    }
    for (size_t i = 0; i < count; i++) {
        AUTO_FREE rlshm_array *fetched = NULL;
        TRY(fetch_to_host(&pairs[i].to, 1, &fetched));
        TRY(digest_in_place(&(array_pair){*fetched}, &nodes[i], 1, share, shares, sum));
    }
    return RLSHM_OK;
}

/* Arrays that have been copied, and are still to be checksummed. */
typedef struct {
    array_pair *pairs;
    const uint32_t *nodes;
    size_t count;
    uint64_t *sum;
} copied_arrays;

static rlshm_result digest_copied(void *context) {
    const copied_arrays *copied = context;
    for (size_t i = 0; i < copied->count; i++)
        copied->pairs[i].from.data = NULL;
    return digest_in_place(copied->pairs, copied->nodes, copied->count, 0, 1, copied->sum);
}

/* Checksums each group of arrays while a GPU copies the next. The checksum is a little faster than the bus,
 * so the groups can shrink, which leaves little to do after the last copy. */
static rlshm_result digest_behind_copies(array_pair *pairs, const uint32_t *nodes, size_t count,
                                         uint64_t *sum) {
    copied_arrays copied = {.pairs = pairs, .nodes = nodes, .sum = sum};
    uint64_t bytes = 0;
    for (size_t first = 0, end; first < count; first = end) {
        uint64_t wanted = MAX(bytes / 4 * 3, LEAST_GROUP_BYTES);
        for (end = first, bytes = 0; end < count && bytes < wanted; end++)
            bytes += array_bytes(&pairs[end].to);
        TRY(transfer_all_while(pairs + first, end - first, (host_work){digest_copied, &copied}));
        copied =
            (copied_arrays){.pairs = pairs + first, .nodes = nodes + first, .count = end - first, .sum = sum};
    }
    return digest_copied(&copied);
}

rlshm_result digest_copy(array_pair *pairs, const uint32_t *nodes, size_t count, uint64_t *sum) {
    int devices = RLSHM_HOST;
    for (size_t i = 0; i < count; i++)
        devices |= pairs[i].to.device | pairs[i].from.device;
    if (devices == RLSHM_HOST)
        return digest_pairs(&(digest_work){.pairs = pairs, .nodes = nodes, .shares = 1}, count, sum);
    return digest_behind_copies(pairs, nodes, count, sum);
}

uint64_t digest_of_head(const char *extent, uint64_t bytes) {
    uint64_t tree_bytes;
    memcpy(&tree_bytes, extent, sizeof tree_bytes);
    return checksum(extent + sizeof tree_bytes, MIN(tree_bytes, bytes - sizeof tree_bytes), 0);
}

rlshm_result digest_object(const char *extent, uint64_t bytes, const rlshm_tree *stored, int share,
                           int shares, uint64_t *sum) {
    AUTO_FREE array_pair *pairs = malloc(stored->count * sizeof *pairs);
    AUTO_FREE uint32_t *nodes = malloc(stored->count * sizeof *nodes);
    size_t count = 0;
    if (!pairs || !nodes)
        return fail_memory();
    TRY(tree_find_ties(stored, nodes));
    for (uint32_t i = 0; i < stored->count; i++)
        if (stored->nodes[i].kind == RLSHM_ARRAY && nodes[i] == i) {
            pairs[count] = (array_pair){stored->nodes[i].array};
            nodes[count++] = i;
        }
    *sum = share == 0 ? digest_of_head(extent, bytes) : 0;
    return digest_in_place(pairs, nodes, count, share, shares, sum);
}
