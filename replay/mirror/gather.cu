/* The kernel that copies the fields of rows: from a mirror to a batch, and from a copy of the table to a
 * mirror. Each block takes a part of one field, so neighbouring threads store to neighbouring addresses. */
#include "replay/mirror/kernels.h"

/* Returns the address of a unit of a row's field, or NULL for a row of zeros. */
PORTABLE const char *find_unit(const gather_arguments *gather, const gather_field *field, uint32_t row,
                               uint32_t unit, uint32_t bytes) {
    uint32_t slot = gather->picked ? gather->picked[row].slots[field->step] : row;
    if (slot == NO_SLOT)
        return NULL;
    const char *stored = gather->rows + slot * gather->stride + field->offset;
    if (!field->frames)
        return stored + (uint64_t)unit * bytes;
    const device_ring *frames = &gather->frames;
    uint32_t run = unit / field->inner_units, within = unit % field->inner_units;
    uint64_t frame_id = ((const uint64_t *)stored)[run % field->frames];
    uint64_t in_frame = (uint64_t)(run / field->frames * field->inner_units + within) * bytes;
    return frames->rows + slot_in(frames->state->window, frames->capacity, frame_id) * frames->stride +
           field->frame_offset + in_frame;
}

PORTABLE wide load_unit(const char *from, uint32_t bytes) {
    if (bytes == sizeof(wide))
        return *(const wide *)from;
    uint64_t bits = element_load(from, (int)bytes);
    wide value = {{(uint32_t)bits, (uint32_t)(bits >> 32), 0, 0}};
    return value;
}

PORTABLE void store_unit(char *to, wide value, uint32_t bytes) {
    if (bytes == sizeof(wide))
        *(wide *)to = value;
    else
        element_store(to, (uint64_t)value.words[1] << 32 | value.words[0], (int)bytes);
}

/* `bytes` is a constant wherever this is inlined. */
PORTABLE void copy_units(const gather_arguments *gather, const gather_field *field, uint32_t first,
                         uint32_t bytes) {
    uint64_t to_stride = gather->to_stride ? gather->to_stride : (uint64_t)field->units * bytes;
    const wide zeros = {{0, 0, 0, 0}};
    const char *from[LOADS_AT_ONCE];
    char *to[LOADS_AT_ONCE];
    wide values[LOADS_AT_ONCE];
    UNROLLED
    for (uint32_t i = 0; i < LOADS_AT_ONCE; i++) {
        uint32_t at = first + i * KERNEL_THREADS, row = at / field->units, unit = at - row * field->units;
        from[i] = row < gather->count ? find_unit(gather, field, row, unit, bytes) : NULL;
        to[i] = row < gather->count ? field->to + row * to_stride + (uint64_t)unit * bytes : NULL;
    }
    UNROLLED
    for (uint32_t i = 0; i < LOADS_AT_ONCE; i++)
        values[i] = from[i] ? load_unit(from[i], bytes) : zeros;
    UNROLLED
    for (uint32_t i = 0; i < LOADS_AT_ONCE; i++)
        if (to[i])
            store_unit(to[i], values[i], bytes);
}

/* For a field of at least four words whose size is no multiple of 16 bytes. Its column is still aligned as a
 * whole, so a thread takes 16 bytes of the column, from one row or two. */
PORTABLE void join_words(const gather_arguments *gather, const gather_field *field, uint32_t first) {
    uint32_t words = gather->count * field->units;
    wide values[LOADS_AT_ONCE];
    UNROLLED
    for (uint32_t i = 0; i < LOADS_AT_ONCE; i++) {
        uint32_t at = 4 * (first + i * KERNEL_THREADS), row = at / field->units,
                 unit = at - row * field->units;
        uint32_t left = field->units - unit;
        const char *here = at < words ? find_unit(gather, field, row, unit, 4) : NULL;
        const char *next = left < 4 && at + left < words ? find_unit(gather, field, row + 1, 0, 4) : NULL;
        UNROLLED
        for (uint32_t word = 0; word < 4; word++) {
            const uint32_t *from = (const uint32_t *)(word < left ? here : next);
            values[i].words[word] = from ? from[word < left ? word : word - left] : 0;
        }
    }
    UNROLLED
    for (uint32_t i = 0; i < LOADS_AT_ONCE; i++) {
        uint32_t at = 4 * (first + i * KERNEL_THREADS);
        if (at + 4 <= words) {
            ((wide *)field->to)[at / 4] = values[i];
            continue;
        }
        UNROLLED
        for (uint32_t word = 0; word < 3; word++)
            if (at + word < words)
                ((uint32_t *)field->to)[at + word] = values[i].words[word];
    }
}

KERNEL(mirror_gather, gather_arguments) {
    if (arguments->replays && block == 0 && thread == 0)
        ++*arguments->replays;
    if (arguments->field_count == 0)
        return;
    const gather_field *field = &arguments->fields[arguments->field_count - 1];
    while (field->first_block > block)
        field--;
    uint32_t first = (block - field->first_block) * GATHER_BLOCK_UNITS + thread;
    if (field->joins_words)
        join_words(arguments, field, first);
    else if (field->unit_bytes == 16)
        copy_units(arguments, field, first, 16);
    else if (field->unit_bytes == 8)
        copy_units(arguments, field, first, 8);
    else if (field->unit_bytes == 4)
        copy_units(arguments, field, first, 4);
    else if (field->unit_bytes == 2)
        copy_units(arguments, field, first, 2);
    else
        copy_units(arguments, field, first, 1);
}
