/* A table's options and fields, as they travel in OP_OPEN and lie in the catalogue and in manifests. */
#pragma once

#include "ipc/protocol.h"
#include "shm/segment.h"

/* Followed by the paths in `episode_end`, each with its NUL and together padded to 8 bytes, and then by
 * one row as an encoded tree, if the fields are known. */
typedef struct {
    uint64_t capacity;     /* 0: not given */
    uint64_t memory_bytes; /* 0: not given */
    char numa[PLACEMENT_TEXT];
    uint16_t ends_bytes;
    uint8_t backing;
    uint8_t backing_given, ends_given;
    uint8_t await_fields; /* in a request: answer only when the table has fields */
    uint8_t reserved[74]; /* zero */
} table_options;
static_assert(sizeof(table_options) == 128, "table_options is part of the format");

#define MAX_ENDS_BYTES (4 * KIB)

typedef struct {
    table_options options;
    const char *ends;
    size_t options_bytes; /* all that comes before the tree */
    const char *tree;
    size_t tree_bytes; /* 0 if there is none */
} table_spec;

/* `out` has room for the options and MAX_ENDS_BYTES. */
rlshm_result spec_encode_options(const rlshm_table_options *options, char *out, size_t *size);
/* Trusts nothing. The result points into `bytes`. */
rlshm_result spec_parse(const char *bytes, size_t size, table_spec *out);
/* Whether each option in `given` is the one in `stored`. */
rlshm_result spec_agrees(const table_spec *given, const table_spec *stored);

/* The path after `path` in `episode_end`; NULL gives the first, and ends the list. */
const char *spec_next_end(const table_spec *spec, const char *path);
