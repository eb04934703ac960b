/* Where a mirror's fields lie in its rows. */
#include "base/text.h"
#include "replay/mirror/mirror.h"

/* The kernels count the units of a field in 32 bits. */
#define MAX_FIELD_BYTES GIB

static uint64_t alignment_of(const field *field) {
    return 1U << __builtin_ctzll(field->stored_bytes | sizeof(wide));
}

rlshm_result field_require_mirrorable(const table_layout *layout, const field *field) {
    if (field_can_be_mirrored(layout, field))
        return RLSHM_OK;
    return fail(
        RLSHM_E_SCHEMA,
        "field %s is %s, and a mirror holds no such field: leave it out with fields=, or call the table's "
        "sample(device=)",
        PATH_TEXT(layout->schema, field->node), field->is_mutable ? "in mutable=" : "text, bytes or ragged");
}

/* Places the frame ids first, and then the other fields, widest alignment first. */
static rlshm_result lay_out(const table_layout *layout, const bool *wanted, mirror_ring *ring) {
    uint64_t end = 0;
    for (size_t f = 0; f < layout->field_count; f++) {
        const field *each = &layout->fields[f];
        if (wanted[f] && each->bytes > MAX_FIELD_BYTES)
            return fail(RLSHM_E_SCHEMA, "field %s has %s in each row, and a mirror takes up to %s",
                        PATH_TEXT(layout->schema, each->node), SIZE_TEXT(each->bytes),
                        SIZE_TEXT(MAX_FIELD_BYTES));
        ring->offsets[f] = wanted[f] && each->frames ? (uint32_t)end : NOT_MIRRORED;
        end += wanted[f] && each->frames ? each->stored_bytes : 0;
    }
    for (uint64_t alignment = sizeof(wide); alignment > 0; alignment /= 2)
        for (size_t f = 0; f < layout->field_count; f++)
            if (wanted[f] && !layout->fields[f].frames && alignment_of(&layout->fields[f]) == alignment) {
                end = round_up(end, alignment);
                ring->offsets[f] = (uint32_t)end;
                end += layout->fields[f].stored_bytes;
            }
    if (MAX(layout->stride, end) >= NOT_MIRRORED)
        return fail(RLSHM_E_SCHEMA, "a row has %s, and a mirror takes less than 4 GiB",
                    SIZE_TEXT(MAX(layout->stride, end)));
    /* A GPU reads memory in sectors of 32 bytes. */
    ring->device.stride = round_up(end, end > 4 * CACHE_LINE ? 32 : sizeof(wide));
    ring->device.capacity = layout->capacity;
    ring->table_stride = layout->stride;
    return RLSHM_OK;
}

static rlshm_result lay_out_whole(const table_layout *layout, const bool *wanted, mirror_ring *ring) {
    table_layout whole = *layout;
    for (field *each = whole.fields; each < whole.fields + whole.field_count; each++) {
        each->frames = 0;
        each->stored_bytes = each->bytes;
    }
    return lay_out(&whole, wanted, ring);
}

rlshm_result mirror_lay_out(rlshm_mirror *mirror, const table_layout *layout, const table_layout *frames,
                            const field_roles *roles) {
    bool wanted[RLSHM_MAX_FIELDS] = {0}, wanted_stacks[RLSHM_MAX_FIELDS] = {0};
    for (size_t i = 0; i < mirror->selection->own_count; i++)
        wanted[mirror->selection->sources[i]] = true;
    mirror->is_fetched = layout_spills(layout);
    for (size_t f = 0; f < layout->field_count; f++) {
        const field *each = &layout->fields[f];
        /* n-step returns read the flags */
        wanted[f] |= (roles->of[f] & ~ROLE_NEXT) != 0 && field_can_be_mirrored(layout, each);
        mirror->is_fetched |=
            wanted[f] && each->frames && (layout->frames.is_packed || layout_spills(frames));
    }
    if (mirror->is_fetched)
        return lay_out_whole(layout, wanted, &mirror->rows);
    for (size_t f = 0; f < layout->field_count; f++) {
        const field *each = &layout->fields[f];
        if (wanted[f] && each->frames) {
            wanted_stacks[each->stack] = true;
            mirror->frame_id_count += each->frames;
        }
    }
    TRY(lay_out(layout, wanted, &mirror->rows));
    return frames && mirror->frame_id_count ? lay_out(frames, wanted_stacks, &mirror->frames) : RLSHM_OK;
}
