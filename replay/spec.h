/* A table's options and fields, as they travel in OP_OPEN and lie in the catalogue and in manifests. */
#pragma once

#include "ipc/protocol.h"
#include "shm/segment.h"

/* Followed by the paths in `episode_end`, then by the frame stacks, and then by one row as an encoded tree,
 * if the fields are known. Each list is texts with their NULs, together padded to 8 bytes. A stack is three
 * texts: its path, its number of frames, and the path of its next value or nothing. */
typedef struct {
    uint64_t capacity;     /* 0: not given */
    uint64_t memory_bytes; /* 0: not given */
    char numa[PLACEMENT_TEXT];
    uint16_t ends_bytes;
    uint8_t backing;
    uint8_t backing_given, ends_given;
    uint8_t await_fields; /* in a request: answer only when the table has fields */
    uint8_t prioritized;
    int8_t frame_axis;
    double alpha;
    rlshm_limits first_limits; /* as it was created */
    rlshm_limits limits;       /* now. These change while the table has its ring */
    uint16_t stacks_bytes;
    uint8_t reserved[14]; /* zero */
} table_options;
static_assert(sizeof(table_options) == 128, "table_options is part of the format");

#define MAX_ENDS_BYTES (4 * KIB)
#define MAX_STACKS_BYTES (4 * KIB)
#define MAX_OPTIONS_BYTES (sizeof(table_options) + MAX_ENDS_BYTES + MAX_STACKS_BYTES)
#define MAX_STACKS 16
#define MAX_FRAMES 256 /* in a stack */

enum {
    OP_SPILL_DIRECTORY = OP_KIND, /* Reply: the directory, and its path */
    OP_LIMITS,                    /* payload: new rlshm_limits, or none. Reply: those in force */
};

typedef struct {
    table_options options;
    const char *ends;
    size_t stack_count;
    rlshm_frame_stack stacks[MAX_STACKS];
    size_t options_bytes; /* all that comes before the tree */
    const char *tree;
    size_t tree_bytes; /* 0 if there is none */
} table_spec;

/* `out` has room for MAX_OPTIONS_BYTES. */
rlshm_result spec_encode_options(const rlshm_table_options *options, char *out, size_t *size);
/* Trusts nothing. The result points into `bytes`. */
rlshm_result spec_parse(const char *bytes, size_t size, table_spec *out);
rlshm_result limits_check(const rlshm_limits *limits, uint64_t capacity);
bool limits_equal(const rlshm_limits *a, const rlshm_limits *b);
/* Whether each option in `given` is the one in `stored`. */
rlshm_result spec_agrees(const table_spec *given, const table_spec *stored);

/* The path after `path` in `episode_end`; NULL gives the first, and ends the list. */
const char *spec_next_end(const table_spec *spec, const char *path);
