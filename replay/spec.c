#include "replay/spec.h"

#include "base/text.h"
#include "gpu/gpu.h"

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

#define MAX_ALPHA 4 /* above this, 1e-8 ^ alpha would underflow a float */
#define MAX_RATE 1e12

rlshm_result limits_check(const rlshm_limits *limits, uint64_t capacity) {
    double ratio = limits->samples_per_insert, tolerance = limits->tolerance;
    if (!(ratio >= 0 && ratio <= MAX_RATE && tolerance >= 0 && tolerance <= MAX_RATE))
        return fail(RLSHM_E_SCHEMA,
                    "samples_per_insert= and tolerance= are above 0 and at most %g, not %g and %g", MAX_RATE,
                    ratio, tolerance);
    if (capacity && limits->min_size > capacity)
        return fail(RLSHM_E_SCHEMA, "min_size=%" PRIu64 " is more than the %" PRIu64 " rows that it holds",
                    limits->min_size, capacity);
    if (capacity && tolerance > 0 && ratio == 0)
        return fail(RLSHM_E_SCHEMA, "tolerance= means nothing without samples_per_insert=");
    if (tolerance > 0 && tolerance < MAX(ratio, 1))
        return fail(RLSHM_E_SCHEMA,
                    "tolerance=%g is too narrow for a write and a sample to take turns: make it at least %g",
                    tolerance, MAX(ratio, 1));
    return RLSHM_OK;
}

bool limits_equal(const rlshm_limits *a, const rlshm_limits *b) {
    return a->min_size == b->min_size && a->samples_per_insert == b->samples_per_insert &&
           a->tolerance == b->tolerance;
}

static rlshm_result check_numbers(const table_options *options) {
    if (!(options->alpha >= 0 && options->alpha <= MAX_ALPHA))
        return fail(RLSHM_E_SCHEMA, "alpha= is from 0 to %d, not %g", MAX_ALPHA, options->alpha);
    return limits_check(&options->limits, options->capacity);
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

/* False if the text does not fit in `room` bytes. */
static bool append_text(char *list, size_t *used, size_t room, const char *text) {
    size_t bytes = strlen(text) + 1;
    if (bytes > room - *used)
        return false;
    memcpy(list + *used, text, bytes);
    *used += bytes;
    return true;
}

static rlshm_result encode_paths(const char *const *paths, const char *option, char *out, size_t room,
                                 size_t *used) {
    for (; paths && *paths; paths++)
        if (!**paths || !append_text(out, used, room, *paths))
            return fail(RLSHM_E_SCHEMA, "%s has an empty name, or more than %zu bytes", option, room);
    return RLSHM_OK;
}

static rlshm_result append_extra(char *list, size_t *used, const char *key, const char *value) {
    size_t room = MAX_EXTRAS_BYTES - *used,
           bytes = (size_t)snprintf(list + *used, room, "%s%s", key, value) + 1;
    if (!*value || bytes > room)
        return fail(RLSHM_E_SCHEMA, "%s has an empty name, or more than %zu bytes", key, MAX_EXTRAS_BYTES);
    *used += bytes;
    return RLSHM_OK;
}

static rlshm_result encode_extras(const char *const *paths, const char *key, char *list, size_t *used) {
    for (; paths && *paths; paths++)
        TRY(append_extra(list, used, key, *paths));
    return RLSHM_OK;
}

rlshm_result spec_encode(const table_spec *spec, char *out, size_t *size) {
    table_options head = spec->options;
    char *stacks = mempcpy(out + sizeof head, spec->ends, head.ends_bytes);
    char *extras = mempcpy(stacks, spec->encoded_stacks, head.stacks_bytes);
    head.extras_bytes = (uint16_t)round_up(spec->extras.bytes, 8);
    memcpy(memset(extras, 0, head.extras_bytes), spec->extras.first, spec->extras.bytes);
    char *names = extras + head.extras_bytes;
    size_t used = 0;
    memset(names, 0, MAX_NAMES_BYTES);
    bool fits = !head.named || (append_text(names, &used, MAX_NAMES_BYTES, spec->terminated) &&
                                append_text(names, &used, MAX_NAMES_BYTES, spec->truncated));
    for (const char *path = NULL; fits && (path = texts_next(spec->next_fields, path));)
        fits = append_text(names, &used, MAX_NAMES_BYTES, path);
    if (!fits)
        return fail(RLSHM_E_SCHEMA, "terminated=, truncated= and next_fields= have more than %zu bytes",
                    MAX_NAMES_BYTES);
    head.names_bytes = (uint16_t)round_up(used, 8);
    memcpy(out, &head, sizeof head);
    *size = (size_t)(names - out) + head.names_bytes;
    return RLSHM_OK;
}

static unsigned options_present(const rlshm_limits *limits, bool prioritized) {
    return (limits->min_size ? RLSHM_MIN_SIZE : 0) |
           (limits->samples_per_insert > 0 ? RLSHM_SAMPLES_PER_INSERT : 0) |
           (limits->tolerance > 0 ? RLSHM_TOLERANCE : 0) | (prioritized ? RLSHM_ALPHA : 0);
}

static rlshm_result encode_choices(const rlshm_table_options *options, table_options *head) {
    if ((unsigned)options->end_rule > RLSHM_END_ALL)
        return fail(RLSHM_E_SCHEMA, "end_rule is not an rlshm_end_rule");
    if (options->absent >= 2 * RLSHM_ALPHA ||
        options->absent & options_present(&options->limits, options->prioritized))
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
    TRY(check_numbers(&head));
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

rlshm_result spec_encode_resized(const table_spec *spec, uint64_t capacity, char *out, size_t *size) {
    char extras[MAX_EXTRAS_BYTES], first[24];
    size_t used = 0;
    for (const char *text = NULL; (text = texts_next(spec->extras, text));)
        append_text(extras, &used, sizeof extras, text);
    snprintf(first, sizeof first, "%" PRIu64, spec->options.capacity);
    if (!spec_next_extra(spec, EXTRA_FIRST_CAPACITY, NULL))
        TRY(append_extra(extras, &used, EXTRA_FIRST_CAPACITY, first));
    table_spec resized = *spec;
    resized.options.capacity = capacity;
    resized.extras = (texts){extras, used};
    TRY(check_numbers(&resized.options));
    return spec_encode(&resized, out, size);
}

static bool has_key(const char *text, const char *key) {
    return strncmp(text, key, strlen(key)) == 0;
}

static bool parse_extras(const char *text, size_t bytes, table_spec *out) {
    if (bytes % 8 || bytes > MAX_EXTRAS_BYTES || (bytes && text[bytes - 1]))
        return false;
    out->extras = (texts){text, bytes};
    for (text = NULL; (text = texts_next(out->extras, text));)
        if (!has_key(text, EXTRA_FIRST_CAPACITY) && !has_key(text, EXTRA_MUTABLE) &&
            !has_key(text, EXTRA_COMPRESS) && !has_key(text, EXTRA_RAGGED))
            return false;
    return !out->options.memory_bytes || !spec_next_extra(out, EXTRA_MUTABLE, NULL);
}

static bool parse_names(const char *text, size_t bytes, table_spec *out) {
    const char *end = text + bytes;
    out->terminated = out->truncated = "";
    out->next_fields = (texts){end, 0};
    if (bytes == 0)
        return true;
    if (bytes % 8 || bytes > MAX_NAMES_BYTES || end[-1])
        return false;
    out->terminated = text;
    out->truncated = text + strlen(text) + 1;
    if (out->truncated == end)
        return false;
    const char *rest = out->truncated + strlen(out->truncated) + 1;
    out->next_fields = (texts){rest, (size_t)(end - rest)};
    return true;
}

static bool parse_stacks(const char *text, size_t bytes, table_spec *out) {
    const char *end = text + bytes;
    if (bytes % 8 || bytes > MAX_STACKS_BYTES || (bytes && end[-1]))
        return false;
    for (out->stack_count = 0; text < end && *text; out->stack_count++) {
        const char *parts[3];
        for (size_t i = 0; i < COUNT_OF(parts); i++, text += strlen(text) + 1)
            if ((parts[i] = text) >= end)
                return false;
        long frames = strtol(parts[1], NULL, 10);
        if (out->stack_count == MAX_STACKS || frames < 1 || frames > MAX_FRAMES)
            return false;
        out->stacks[out->stack_count] = (rlshm_frame_stack){parts[0], (int)frames, parts[2]};
    }
    return true;
}

rlshm_result spec_parse(const char *bytes, size_t size, table_spec *out) {
    const table_options *head = &out->options;
    if (size < sizeof *head)
        return fail(RLSHM_E_CORRUPT, "its options are damaged");
    memcpy(&out->options, bytes, sizeof *head);
    out->ends = bytes + sizeof *head;
    out->options_bytes =
        sizeof *head + head->ends_bytes + head->stacks_bytes + head->extras_bytes + head->names_bytes;
    if (out->options_bytes > size || head->ends_bytes % 8 || head->ends_bytes > MAX_ENDS_BYTES ||
        head->backing >= BACKING_COUNT || head->numa[sizeof head->numa - 1] ||
        (head->ends_bytes && out->ends[head->ends_bytes - 1]) ||
        !parse_stacks(out->ends + head->ends_bytes, head->stacks_bytes, out) ||
        !parse_extras(out->ends + head->ends_bytes + head->stacks_bytes, head->extras_bytes, out) ||
        !parse_names(bytes + out->options_bytes - head->names_bytes, head->names_bytes, out) ||
        head->end_rule > RLSHM_END_ALL || head->staged_bytes || check_numbers(head) != RLSHM_OK)
        return fail(RLSHM_E_CORRUPT, "its options are damaged");
    out->encoded_stacks = out->ends + head->ends_bytes;
    out->tree = bytes + out->options_bytes;
    out->tree_bytes = size - out->options_bytes;
    return RLSHM_OK;
}

const char *texts_next(texts list, const char *text) {
    text = text ? text + strlen(text) + 1 : list.first;
    return text < list.first + list.bytes && *text ? text : NULL;
}

static texts ends_of(const table_spec *spec) {
    return (texts){spec->ends, spec->options.ends_bytes};
}

const char *spec_next_end(const table_spec *spec, const char *path) {
    return texts_next(ends_of(spec), path);
}

const char *spec_next_extra(const table_spec *spec, const char *key, const char *value) {
    const char *text = texts_next(spec->extras, value);
    while (text && !has_key(text, key))
        text = texts_next(spec->extras, text);
    return text ? text + strlen(key) : NULL;
}

static bool texts_within(texts some, texts all) {
    for (const char *text = NULL; (text = texts_next(some, text));) {
        const char *other = texts_next(all, NULL);
        while (other && strcmp(other, text) != 0)
            other = texts_next(all, other);
        if (!other)
            return false;
    }
    return true;
}

static bool texts_alike(texts a, texts b) {
    return texts_within(a, b) && texts_within(b, a);
}

bool spec_add_names(table_spec *spec, const table_spec *given) {
    table_options *own = &spec->options;
    unsigned added = given->options.named & ~own->named;
    bool adds_rule = given->options.end_rule && !own->end_rule;
    if (added & NAMED_TERMINATED)
        spec->terminated = given->terminated;
    if (added & NAMED_TRUNCATED)
        spec->truncated = given->truncated;
    if (added & NAMED_NEXT_FIELDS)
        spec->next_fields = given->next_fields;
    own->named |= added;
    if (adds_rule)
        own->end_rule = given->options.end_rule;
    if (adds_rule && !own->ends_given) {
        spec->ends = given->ends;
        own->ends_bytes = given->options.ends_bytes;
        own->ends_given = given->options.ends_given;
    }
    return added || adds_rule;
}

/* Compares two `episode_end` lists, taking ("next", "done") and "next.done" to be the same. */
static bool ends_spell_alike(const table_spec *a, const table_spec *b) {
    size_t bytes = a->options.ends_bytes;
    for (size_t i = 0; bytes == b->options.ends_bytes && i < bytes; i++)
        if ((a->ends[i] ? a->ends[i] : '.') != (b->ends[i] ? b->ends[i] : '.'))
            return false;
    return bytes == b->options.ends_bytes;
}

static bool stacks_alike(const table_spec *a, const table_spec *b) {
    size_t matched = 0;
    for (const rlshm_frame_stack *x = a->stacks; x < a->stacks + a->stack_count; x++)
        for (const rlshm_frame_stack *y = b->stacks; y < b->stacks + b->stack_count; y++)
            matched +=
                x->frames == y->frames && strcmp(x->field, y->field) == 0 && strcmp(x->next, y->next) == 0;
    return matched == a->stack_count && matched == b->stack_count &&
           a->options.frame_axis == b->options.frame_axis;
}

static bool extras_within(const table_spec *some, const table_spec *all, const char *key) {
    for (const char *value = NULL; (value = spec_next_extra(some, key, value));)
        if (!texts_within((texts){value - strlen(key), strlen(key) + strlen(value) + 1}, all->extras))
            return false;
    return true;
}

/* The capacity may be the current one or the first, so that the program which created a table can still open
 * it after a resize. */
static bool capacity_agrees(uint64_t given, const table_spec *stored) {
    const char *first = spec_next_extra(stored, EXTRA_FIRST_CAPACITY, NULL);
    return given == stored->options.capacity || (first && given == strtoull(first, NULL, 10));
}

static bool limits_within(const rlshm_limits *some, const rlshm_limits *all) {
    return (!some->min_size || some->min_size == all->min_size) &&
           (some->samples_per_insert == 0 || some->samples_per_insert == all->samples_per_insert) &&
           (some->tolerance == 0 || some->tolerance == all->tolerance);
}

#define WAY_OUT ": open it with the same options or none, or remove it first"

static rlshm_result extras_agree(const table_spec *given, const table_spec *stored, const char *key) {
    if (!spec_next_extra(given, key, NULL) ||
        (extras_within(given, stored, key) && extras_within(stored, given, key)))
        return RLSHM_OK;
    return fail(RLSHM_E_SCHEMA, "it exists with another %s" WAY_OUT, key);
}

static rlshm_result flag_agrees(const char *option, const char *given, const char *stored) {
    if (strcmp(given, stored) == 0)
        return RLSHM_OK;
    return fail(RLSHM_E_SCHEMA, "it exists with %s%s, not %s" WAY_OUT, option, *stored ? stored : "None",
                *given ? given : "None");
}

static rlshm_result episodes_agree(const table_spec *given, const table_spec *stored) {
    table_spec named = *stored;
    spec_add_names(&named, given);
    const table_options *a = &given->options, *b = &named.options;
    bool same_ends = ends_spell_alike(given, &named) || texts_alike(ends_of(given), ends_of(&named));
    if ((a->ends_given && !(b->ends_given && same_ends)) || (a->end_rule && a->end_rule != b->end_rule))
        return fail(RLSHM_E_SCHEMA, "it exists with another episode_end=" WAY_OUT);
    if (a->named & NAMED_TERMINATED)
        TRY(flag_agrees("terminated=", given->terminated, named.terminated));
    if (a->named & NAMED_TRUNCATED)
        TRY(flag_agrees("truncated=", given->truncated, named.truncated));
    if (a->named & NAMED_NEXT_FIELDS && !texts_alike(given->next_fields, named.next_fields))
        return fail(RLSHM_E_SCHEMA, "it exists with another next_fields=" WAY_OUT);
    return RLSHM_OK;
}

/* The given limits may match the current ones or the first ones, so that the program which created a table
 * can still open it after set_limits(). */
static bool limits_agree(const table_options *given, const table_options *stored) {
    unsigned absent = given->absent & ~RLSHM_ALPHA;
    return (limits_within(&given->limits, &stored->limits) &&
            !(absent & options_present(&stored->limits, false))) ||
           (limits_within(&given->limits, &stored->first_limits) && !(absent & ~stored->absent));
}

rlshm_result spec_agrees(const table_spec *given, const table_spec *stored) {
    const table_options *a = &given->options, *b = &stored->options;
    if (a->capacity && !capacity_agrees(a->capacity, stored))
        return fail(RLSHM_E_SCHEMA, "it exists with capacity=%" PRIu64 ", not %" PRIu64 WAY_OUT, b->capacity,
                    a->capacity);
    if (a->memory_bytes && a->memory_bytes != b->memory_bytes)
        return fail(RLSHM_E_SCHEMA, "it exists with memory=%s, not %s" WAY_OUT,
                    b->memory_bytes ? SIZE_TEXT(b->memory_bytes) : "None", SIZE_TEXT(a->memory_bytes));
    if (a->backing_given && a->backing != b->backing)
        return fail(RLSHM_E_SCHEMA, "it exists with backing=\"%s\", not \"%s\"" WAY_OUT,
                    backing_name(b->backing), backing_name(a->backing));
    if (a->numa[0] && strcmp(a->numa, b->numa) != 0)
        return fail(RLSHM_E_SCHEMA, "it exists with numa=\"%s\", not \"%s\"" WAY_OUT, b->numa, a->numa);
    TRY(episodes_agree(given, stored));
    if (a->absent & RLSHM_ALPHA && b->prioritized)
        return fail(RLSHM_E_SCHEMA, "it exists with alpha=%g, not None" WAY_OUT, b->alpha);
    if (a->prioritized && !b->prioritized)
        return fail(RLSHM_E_SCHEMA, "it exists with no alpha=" WAY_OUT);
    if (a->prioritized && a->alpha != b->alpha)
        return fail(RLSHM_E_SCHEMA, "it exists with alpha=%g, not %g" WAY_OUT, b->alpha, a->alpha);
    if (given->stack_count && !stacks_alike(given, stored))
        return fail(RLSHM_E_SCHEMA, "it exists with another frame_stack=, next_of= or frame_axis=" WAY_OUT);
    TRY(extras_agree(given, stored, EXTRA_MUTABLE));
    TRY(extras_agree(given, stored, EXTRA_COMPRESS));
    TRY(extras_agree(given, stored, EXTRA_RAGGED));
    if (!limits_agree(a, b))
        return fail(
            RLSHM_E_SCHEMA,
            "it exists with min_size=%" PRIu64
            ", samples_per_insert=%g and tolerance=%g: open it with those or none, and call set_limits()",
            b->limits.min_size, b->limits.samples_per_insert, b->limits.tolerance);
    return RLSHM_OK;
}
