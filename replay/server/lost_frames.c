/* Tells which rows a salvage must give up, because it has lost one of their frames or blocks. */
#include "replay/fields/packed.h"
#include "replay/server/server.h"

typedef struct {
    row_header header;
    packed_head head; /* in a value's first block */
    char rest[PACKED_BLOCK_BYTES - sizeof(packed_head)];
} block_record;

/* The blocks of several writers are interleaved, so only the links tell which are this value's. */
static bool value_is_lost(salvaged_part *blocks, uint64_t reference, bool may_have_key) {
    uint64_t id = reference_id(reference);
    if (!salvaged_part_has_lost(blocks, reference_oldest(reference), id))
        return false;
    for (uint64_t i = 0, count = 1; i < count; i++) {
        block_record block;
        if (salvaged_part_has_lost(blocks, id, id) ||
            !salvaged_part_read(blocks, id, (char *)&block, sizeof block))
            return true;
        if (i == 0) {
            count = packed_blocks(block.head.stored_bytes);
            if (may_have_key && block.head.key && value_is_lost(blocks, block.head.key - 1, false))
                return true;
        }
        if (i + 1 < count && block.header.previous_id >= id)
            return true;
        id = block.header.previous_id;
    }
    return false;
}

bool record_has_lost_frames(const table_layout *layout, salvaged_part *frames, const char *record) {
    for (const field *each = layout->fields; each < layout->fields + layout->field_count; each++)
        for (size_t i = 0; i < each->frames; i++) {
            uint64_t reference = ((const uint64_t *)(record + each->offset))[i];
            if (layout->frames.is_packed
                    ? value_is_lost(frames, reference, !layout->frames.item_bytes[each->stack])
                    : salvaged_part_has_lost(frames, reference, reference))
                return true;
        }
    return false;
}
