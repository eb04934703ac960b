/* Checks the options that a user gives for a table, and encodes them as a spec. */
#include "gpu/gpu.h"
#include "replay/spec.h"

static rlshm_result encode_backing(const char *name, table_options *options) {
    options->backing_given = true;
    for (options->backing = 0; options->backing < BACKING_COUNT; options->backing++)
        if (strcmp(name, backing_name(options->backing)) == 0)
            return RLSHM_OK;
    return fail(RLSHM_E_SCHEMA, "backing=\"%s\" is not \"auto\", \"hugetlb\", \"memory\" or \"file\"", name);
}

/* An ordinal means something only in this process, so the supervisor gets the PCI address. */
static rlshm_result encode_gpu(table_options *options) {
    char *end = options->numa + strlen("cuda");
    long ordinal = *end == ':' && end[1] ? strtol(end + 1, &end, 10) : 0;
    if (*end || ordinal < 0 || ordinal >= RLSHM_MAX_GPUS)
        return fail(RLSHM_E_SCHEMA, "numa=\"%s\" is not a GPU, such as \"cuda:0\"", options->numa);
    gpu_identity gpu;
    TRY(GPU(identify, RLSHM_CUDA((int)ordinal), &gpu));
    strncpy(options->numa, gpu.pci_address, sizeof options->numa);
    return RLSHM_OK;
}

static rlshm_result encode_stacks(const rlshm_table_options *options, table_options *head, char *out) {
    size_t used = 0, count = 0;
    memset(out, 0, MAX_STACKS_BYTES);
    for (const rlshm_frame_stack *stack = options->frame_stacks; stack && stack->field; stack++) {
        if (stack->frames < 0 || stack->frames > MAX_FRAMES || !*stack->field)
            return fail(RLSHM_E_SCHEMA, "frame_stack= names fields, each with 1 to %d frames", MAX_FRAMES);
        used += 1 + (size_t)snprintf(out + used, MAX_STACKS_BYTES - used, "%s%c%d%c%s", stack->field, 0,
                                     MAX(stack->frames, 1), 0, stack->next ? stack->next : "");
        if (++count > MAX_STACKS || used > MAX_STACKS_BYTES)
            return fail(RLSHM_E_SCHEMA, "frame_stack= and next_of= name more than %d fields, or %zu bytes",
                        MAX_STACKS, MAX_STACKS_BYTES);
    }
    if (options->frame_axis && (count == 0 || abs(options->frame_axis) > RLSHM_MAX_DIMS))
        return fail(RLSHM_E_SCHEMA,
                    "frame_axis=%d is not an axis of a field in frame_stack=", options->frame_axis);
    head->frame_axis = (int8_t)options->frame_axis;
    head->stacks_bytes = (uint16_t)round_up(used, 8);
    return RLSHM_OK;
}

static rlshm_result encode_paths(const char *const *paths, const char *option, char *out, size_t room,
                                 size_t *used) {
    for (; paths && *paths; paths++)
        if (!**paths || !texts_append(out, used, room, *paths))
            return fail(RLSHM_E_SCHEMA, "%s has an empty name, or more than %zu bytes", option, room);
    return RLSHM_OK;
}

static rlshm_result encode_extras(const char *const *paths, const char *key, char *list, size_t *used) {
    for (; paths && *paths; paths++)
        TRY(texts_append_extra(list, used, key, *paths));
    return RLSHM_OK;
}

static rlshm_result encode_choices(const rlshm_table_options *options, table_options *head) {
    if ((unsigned)options->end_rule > RLSHM_END_ALL)
        return fail(RLSHM_E_SCHEMA, "end_rule is not an rlshm_end_rule");
    if (options->absent >= 2 * RLSHM_ALPHA ||
        options->absent & spec_options_present(&options->limits, options->prioritized))
        return fail(RLSHM_E_SCHEMA, "absent has an unknown bit, or that of an option which is set");
    head->end_rule = (uint8_t)options->end_rule;
    head->absent = (uint8_t)options->absent;
    head->named = (options->terminated ? NAMED_TERMINATED : 0) | (options->truncated ? NAMED_TRUNCATED : 0) |
                  (options->next_fields ? NAMED_NEXT_FIELDS : 0);
    head->named_in_time = head->named;
    head->knows_all_names = true;
    return RLSHM_OK;
}

rlshm_result spec_encode_options(const rlshm_table_options *options, char *out, size_t *size) {
    table_options head = {.capacity = options->capacity,
                          .memory_bytes = options->memory_bytes,
                          .ends_given = options->episode_end != NULL,
                          .prioritized = options->prioritized,
                          .alpha = options->alpha,
                          .first_limits = options->limits,
                          .limits = options->limits};
    TRY(spec_check_numbers(&head));
    if (head.alpha != 0 && !head.prioritized)
        return fail(RLSHM_E_SCHEMA, "alpha means nothing unless the table is prioritized");
    if (options->backing)
        TRY(encode_backing(options->backing, &head));
    if (options->numa && snprintf(head.numa, sizeof head.numa, "%s", options->numa) >= (int)sizeof head.numa)
        return fail(RLSHM_E_SCHEMA, "numa=\"%s\" is not a node, \"interleave\" or a PCI address",
                    options->numa);
    if (strncmp(head.numa, "cuda", strlen("cuda")) == 0)
        TRY(encode_gpu(&head));
    if (head.numa[0] && head.backing == BACKING_FILE)
        return fail(RLSHM_E_SCHEMA, "numa= cannot place a file, whose pages come and go");
    if (head.memory_bytes && head.backing == BACKING_FILE)
        return fail(RLSHM_E_SCHEMA, "memory= spills from memory, so it does not go with backing=\"file\"");
    TRY(encode_choices(options, &head));
    char ends[MAX_ENDS_BYTES] = {0}, stacks[MAX_STACKS_BYTES], nexts[MAX_NAMES_BYTES];
    size_t ends_bytes = 0, nexts_bytes = 0;
    TRY(encode_paths(options->episode_end, "episode_end=", ends, sizeof ends, &ends_bytes));
    TRY(encode_paths(options->next_fields, "next_fields=", nexts, sizeof nexts, &nexts_bytes));
    head.ends_bytes = (uint16_t)round_up(ends_bytes, 8);
    TRY(encode_stacks(options, &head, stacks));
    char extras[MAX_EXTRAS_BYTES];
    size_t extras_bytes = 0;
    TRY(encode_extras(options->mutable_fields, EXTRA_MUTABLE, extras, &extras_bytes));
    if (extras_bytes && head.memory_bytes)
        return fail(RLSHM_E_SCHEMA, "mutable= does not go with memory=, since a spilled row cannot change");
    TRY(encode_extras(options->compressed_fields, EXTRA_COMPRESS, extras, &extras_bytes));
    TRY(encode_extras(options->ragged_fields, EXTRA_RAGGED, extras, &extras_bytes));
    table_spec spec = {.options = head,
                       .ends = ends,
                       .encoded_stacks = stacks,
                       .terminated = options->terminated ? options->terminated : "",
                       .truncated = options->truncated ? options->truncated : "",
                       .next_fields = {nexts, nexts_bytes},
                       .extras = {extras, extras_bytes}};
    return spec_encode(&spec, out, size);
}
