#include "replay/spec.h"

#include "base/error.h"
#include "base/text.h"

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

unsigned spec_options_present(const rlshm_limits *limits, bool prioritized) {
    return (limits->min_size ? RLSHM_MIN_SIZE : 0) |
           (limits->samples_per_insert > 0 ? RLSHM_SAMPLES_PER_INSERT : 0) |
           (limits->tolerance > 0 ? RLSHM_TOLERANCE : 0) | (prioritized ? RLSHM_ALPHA : 0);
}

rlshm_result spec_check_numbers(const table_options *options) {
    if (!(options->alpha >= 0 && options->alpha <= MAX_ALPHA))
        return fail(RLSHM_E_SCHEMA, "alpha= is from 0 to %d, not %g", MAX_ALPHA, options->alpha);
    return limits_check(&options->limits, options->capacity);
}

bool texts_append(char *list, size_t *used, size_t room, const char *text) {
    size_t bytes = strlen(text) + 1;
    if (bytes > room - *used)
        return false;
    memcpy(list + *used, text, bytes);
    *used += bytes;
    return true;
}

rlshm_result texts_append_extra(char *list, size_t *used, const char *key, const char *value) {
    size_t room = MAX_EXTRAS_BYTES - *used,
           bytes = (size_t)snprintf(list + *used, room, "%s%s", key, value) + 1;
    if (!*value || bytes > room)
        return fail(RLSHM_E_SCHEMA, "%s has an empty name, or more than %zu bytes", key, MAX_EXTRAS_BYTES);
    *used += bytes;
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
    bool fits = !head.named || (texts_append(names, &used, MAX_NAMES_BYTES, spec->terminated) &&
                                texts_append(names, &used, MAX_NAMES_BYTES, spec->truncated));
    for (const char *path = NULL; fits && (path = texts_next(spec->next_fields, path));)
        fits = texts_append(names, &used, MAX_NAMES_BYTES, path);
    if (!fits)
        return fail(RLSHM_E_SCHEMA, "terminated=, truncated= and next_fields= have more than %zu bytes",
                    MAX_NAMES_BYTES);
    head.names_bytes = (uint16_t)round_up(used, 8);
    memcpy(out, &head, sizeof head);
    *size = (size_t)(names - out) + head.names_bytes;
    return RLSHM_OK;
}

rlshm_result spec_encode_resized(const table_spec *spec, uint64_t capacity, char *out, size_t *size) {
    char extras[MAX_EXTRAS_BYTES], first[24];
    size_t used = 0;
    for (const char *text = NULL; (text = texts_next(spec->extras, text));)
        texts_append(extras, &used, sizeof extras, text);
    snprintf(first, sizeof first, "%" PRIu64, spec->options.capacity);
    if (!spec_next_extra(spec, EXTRA_FIRST_CAPACITY, NULL))
        TRY(texts_append_extra(extras, &used, EXTRA_FIRST_CAPACITY, first));
    table_spec resized = *spec;
    resized.options.capacity = capacity;
    resized.extras = (texts){extras, used};
    TRY(spec_check_numbers(&resized.options));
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
        head->end_rule > RLSHM_END_ALL || head->staged_bytes || spec_check_numbers(head) != RLSHM_OK)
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

const char *spec_next_end(const table_spec *spec, const char *path) {
    return texts_next((texts){spec->ends, spec->options.ends_bytes}, path);
}

const char *spec_next_extra(const table_spec *spec, const char *key, const char *value) {
    const char *text = texts_next(spec->extras, value);
    while (text && !has_key(text, key))
        text = texts_next(spec->extras, text);
    return text ? text + strlen(key) : NULL;
}
