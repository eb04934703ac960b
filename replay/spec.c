#include "replay/spec.h"

#include "gpu/gpu.h"
#include "shm/text.h"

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

rlshm_result spec_encode_options(const rlshm_table_options *options, char *out, size_t *size) {
    table_options head = {.capacity = options->capacity,
                          .memory_bytes = options->memory_bytes,
                          .ends_given = options->episode_end != NULL};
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
    char *ends = memset(out + sizeof head, 0, MAX_ENDS_BYTES);
    size_t used = 0;
    for (const char *const *path = options->episode_end; path && *path; path++) {
        size_t bytes = strlen(*path) + 1;
        if (bytes == 1 || bytes > MAX_ENDS_BYTES - used)
            return fail(RLSHM_E_SCHEMA, "episode_end= has an empty name, or more than %zu bytes",
                        MAX_ENDS_BYTES);
        memcpy(ends + used, *path, bytes);
        used += bytes;
    }
    head.ends_bytes = (uint16_t)round_up(used, 8);
    memcpy(out, &head, sizeof head);
    *size = sizeof head + head.ends_bytes;
    return RLSHM_OK;
}

rlshm_result spec_parse(const char *bytes, size_t size, table_spec *out) {
    const table_options *head = &out->options;
    if (size < sizeof *head)
        return fail(RLSHM_E_CORRUPT, "its options are damaged");
    memcpy(&out->options, bytes, sizeof *head);
    out->ends = bytes + sizeof *head;
    out->options_bytes = sizeof *head + head->ends_bytes;
    if (out->options_bytes > size || head->ends_bytes % 8 || head->ends_bytes > MAX_ENDS_BYTES ||
        head->backing >= BACKING_COUNT || head->numa[sizeof head->numa - 1] ||
        (head->ends_bytes && out->ends[head->ends_bytes - 1]))
        return fail(RLSHM_E_CORRUPT, "its options are damaged");
    out->tree = bytes + out->options_bytes;
    out->tree_bytes = size - out->options_bytes;
    return RLSHM_OK;
}

const char *spec_next_end(const table_spec *spec, const char *path) {
    path = path ? path + strlen(path) + 1 : spec->ends;
    return path < spec->ends + spec->options.ends_bytes && *path ? path : NULL;
}

static bool ends_within(const table_spec *some, const table_spec *all) {
    for (const char *path = NULL; (path = spec_next_end(some, path));) {
        const char *other = spec_next_end(all, NULL);
        while (other && strcmp(other, path) != 0)
            other = spec_next_end(all, other);
        if (!other)
            return false;
    }
    return true;
}

/* ("next", "done") is "next.done". */
static bool ends_spell_alike(const table_spec *a, const table_spec *b) {
    size_t bytes = a->options.ends_bytes;
    for (size_t i = 0; bytes == b->options.ends_bytes && i < bytes; i++)
        if ((a->ends[i] ? a->ends[i] : '.') != (b->ends[i] ? b->ends[i] : '.'))
            return false;
    return bytes == b->options.ends_bytes;
}

#define WAY_OUT ": open it with the same options or none, or remove it first"

rlshm_result spec_agrees(const table_spec *given, const table_spec *stored) {
    const table_options *a = &given->options, *b = &stored->options;
    if (a->capacity && a->capacity != b->capacity)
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
    bool same_ends =
        ends_spell_alike(given, stored) || (ends_within(given, stored) && ends_within(stored, given));
    if (a->ends_given && !(b->ends_given && same_ends))
        return fail(RLSHM_E_SCHEMA, "it exists with another episode_end=" WAY_OUT);
    return RLSHM_OK;
}
