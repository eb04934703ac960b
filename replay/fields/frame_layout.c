/* Which fields share frames, and how many frames a table keeps. */
#include "replay/layout.h"

/* A row brings one new frame, and an episode's first row one or a few more. For those, the frames table has
 * one spare row for every SPARE_SHARE rows, and up to SPARE_BYTES more, which matters in a small table. */
#define SPARE_SHARE 32
#define SPARE_BYTES (4 * MIB)

static rlshm_result mark(table_layout *layout, const char *path, size_t stack, int frames, int axis,
                         field **out) {
    field *found = *out = layout_find(layout, path);
    if (!found)
        return fail(RLSHM_E_SCHEMA, "frame_stack= or next_of= names %s, which is not a field", path);
    if (found->frames || found->bytes == 0)
        return fail(RLSHM_E_SCHEMA,
                    "field %s is empty, or is named twice in frame_stack= and next_of=", path);
    const rlshm_array *like = &found->like;
    int at = axis < 0 ? axis + like->ndim : axis;
    if (frames > 1 && (at < 0 || at >= like->ndim || like->shape[at] % frames != 0))
        return fail(RLSHM_E_SCHEMA,
                    "field %s is %s, which is not %d frames along axis %d: see frame_axis=", path,
                    ARRAY_TEXT(like), frames, axis);
    found->outer = 1;
    for (int before = 0; frames > 1 && before < at; before++)
        found->outer *= (uint64_t)like->shape[before];
    found->frames = (uint16_t)frames;
    found->stack = (uint8_t)stack;
    found->stored_bytes = (uint64_t)frames * sizeof(int64_t);
    return RLSHM_OK;
}

rlshm_result frames_plan(const table_spec *spec, table_layout *layout) {
    frames_layout *plan = &layout->frames;
    *plan = (frames_layout){.stacks = spec->stack_count};
    for (size_t i = 0; i < spec->stack_count; i++) {
        const rlshm_frame_stack *stack = &spec->stacks[i];
        field *first, *next = NULL;
        TRY(mark(layout, stack->field, i, stack->frames, spec->options.frame_axis, &first));
        if (*stack->next)
            TRY(mark(layout, stack->next, i, stack->frames, spec->options.frame_axis, &next));
        if (next && (next->like.dtype != first->like.dtype || !array_has_shape(&next->like, 0, &first->like)))
            return fail(RLSHM_E_SCHEMA, "field %s is %s, so it is not the next value of %s, which is %s",
                        stack->next, ARRAY_TEXT(&next->like), stack->field, ARRAY_TEXT(&first->like));
        if (next)
            next->is_successor = true;
        plan->frame_bytes[i] = first->bytes / first->frames;
        plan->row_bytes += plan->frame_bytes[i];
        plan->most_per_row = MAX(plan->most_per_row, (uint64_t)first->frames * (next ? 2 : 1));
    }
    if (plan->stacks == 0)
        return RLSHM_OK;
    uint64_t rows = MIN(spec->options.capacity, MAX_CAPACITY);
    uint64_t few = MIN(2 * plan->most_per_row * rows, SPARE_BYTES / (plan->row_bytes + sizeof(row_header)));
    plan->capacity = MIN(rows + rows / SPARE_SHARE + few + 2 * plan->most_per_row, MAX_CAPACITY);
    return RLSHM_OK;
}
