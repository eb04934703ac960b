/* Settling which rank writes a block of a streamed version: the lowest that brings it. */
#include "weights/stream.h"

#define WRITTEN 1
#define BLOCKS_PER_SHARD 8
#define BYTES_PER_BLOCK (64 * KIB)
#define LEAST_BLOCKS 4096
#define MOST_BLOCKS ((uint64_t)1 << 22)
#define LOOK_AGAIN_NS (50 * MICROSECOND_NS)

/* The table is at most half full for the stated number of blocks. */
uint64_t claims_needed(const rlshm_tree *stored, int ranks) {
    uint64_t blocks = LEAST_BLOCKS + BLOCKS_PER_SHARD * stored->count * (uint64_t)ranks;
    for (size_t i = 0; i < stored->count; i++)
        if (stored->nodes[i].kind == RLSHM_ARRAY)
            blocks += array_bytes(&stored->nodes[i].array) / BYTES_PER_BLOCK;
    return 2 * MIN(blocks, MOST_BLOCKS);
}

static claim *find_slot(claim_table table, uint64_t block_id) {
    for (uint64_t step = 0; step < table.count; step++) {
        claim *slot = &table.slots[(block_id % table.count + step) % table.count];
        uint64_t found = 0;
        if (atomic_compare_exchange_strong(&slot->block_id, &found, block_id) || found == block_id)
            return slot;
    }
    return NULL;
}

rlshm_result claim_take(claim_table table, uint64_t block_id, const rlshm_group *group, waiter *wait,
                        claim **out) {
    uint64_t writing = 2 * ((uint64_t)group->rank + 1);
    claim *slot = find_slot(table, MAX(block_id, 1));
    *out = NULL;
    if (!slot)
        return fail(RLSHM_E_NO_SPACE, "the ranks have brought more than %" PRIu64 " shards: make them larger",
                    table.count);
    for (;;) {
        uint64_t owner = atomic_load(&slot->owner);
        if (owner && owner <= writing + WRITTEN)
            return RLSHM_OK;
        if (owner && !(owner & WRITTEN)) {
            TRY(group_check(group));
            TRY(waiter_pause(wait, LOOK_AGAIN_NS, "rank %" PRIu64 " to write a shard", owner / 2 - 1));
        } else if (atomic_compare_exchange_strong(&slot->owner, &owner, writing)) {
            *out = slot;
            return RLSHM_OK;
        }
    }
}

/* Pairs with the load in claim_take(): a lower rank's copy comes after this rank's. */
void claim_finish(claim *taken) {
    atomic_fetch_or(&taken->owner, WRITTEN);
}
