/* Which fields share frames or are packed, and how many frames a table keeps. */
#include "replay/layout.h"

/* A row brings one new frame, and an episode's first row one or a few more. For those, the frames table has
 * one spare row for every SPARE_SHARE rows, and up to SPARE_BYTES more, which matters in a small table. */
#define SPARE_SHARE 32
#define SPARE_BYTES (4 * MIB)
/* A ring of blocks starts at about this size, and grows as it is filled. */
#define FIRST_BLOCKS 15000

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

/* A packed field that shares no frames is a stack of one frame. */
static rlshm_result mark_packed(table_layout *layout, field *field) {
    frames_layout *plan = &layout->frames;
    plan->is_packed = true;
    if (field->frames)
        return RLSHM_OK;
    if (plan->stacks == MAX_STACKS)
        return fail(RLSHM_E_SCHEMA, "at most %d fields can share frames, be compressed or vary in length",
                    MAX_STACKS);
    field->frames = 1;
    field->outer = 1;
    field->stack = (uint8_t)plan->stacks++;
    field->stored_bytes = sizeof(int64_t);
    plan->frame_bytes[field->stack] = field->bytes;
    plan->most_per_row = MAX(plan->most_per_row, 1);
    return RLSHM_OK;
}

static rlshm_result mark_compressed(table_layout *layout, field *field) {
    if (field->bytes == 0)
        return RLSHM_OK;
    TRY(mark_packed(layout, field));
    layout->frames.is_compressed[field->stack] = true;
    return RLSHM_OK;
}

static rlshm_result mark_if_variable(table_layout *layout, field *field) {
    const rlshm_node *node = &layout->schema->nodes[field->node];
    if (!RLSHM_IS_VARIABLE(node))
        return RLSHM_OK;
    rlshm_array item = {NULL, node->array.dtype, node->array.ndim - 1, node->array.shape + 1};
    if (field->frames || array_bytes(&item) == 0)
        return fail(
            RLSHM_E_SCHEMA, "field %s varies in length, so %s", PATH_TEXT(layout->schema, field->node),
            field->frames ? "it cannot be in frame_stack= or next_of=" : "only its first axis can be empty");
    TRY(mark_packed(layout, field));
    layout->frames.item_bytes[field->stack] = array_bytes(&item);
    layout->frames.has_variable_fields = true;
    return RLSHM_OK;
}

uint64_t frames_capacity_for(const frames_layout *frames, uint64_t rows) {
    rows = MIN(rows, MAX_CAPACITY);
    uint64_t few =
        MIN(2 * frames->most_per_row * rows, SPARE_BYTES / (frames->row_bytes + sizeof(row_header)));
    return MIN(rows + rows / SPARE_SHARE + few + 2 * frames->most_per_row, MAX_CAPACITY);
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
        plan->most_per_row = MAX(plan->most_per_row, (uint64_t)first->frames * (next ? 2 : 1));
    }
    for (field *each = layout->fields; each < layout->fields + layout->field_count; each++)
        TRY(mark_if_variable(layout, each));
    TRY(layout_mark_named(spec, EXTRA_RAGGED, layout, mark_packed));
    TRY(layout_mark_named(spec, EXTRA_COMPRESS, layout, mark_compressed));
    for (size_t i = 0; i < plan->stacks; i++) {
        plan->row_bytes += plan->frame_bytes[i];
        plan->largest_bytes = MAX(plan->largest_bytes, plan->frame_bytes[i]);
    }
    if (plan->is_packed && plan->largest_bytes > RLSHM_MAX_VALUE_BYTES)
        return fail(RLSHM_E_SCHEMA, "with compress=, a field or one of its frames has at most %d MiB",
                    RLSHM_MAX_VALUE_BYTES >> 20);
    if (plan->is_packed)
        plan->capacity = FIRST_BLOCKS;
    else if (plan->stacks)
        plan->capacity = frames_capacity_for(plan, spec->options.capacity);
    return RLSHM_OK;
}
