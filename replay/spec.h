/* A table's options and fields, as they travel in OP_OPEN and lie in the catalogue and in manifests. */
#pragma once

#include "ipc/protocol.h"
#include "shm/segment.h"

enum { NAMED_TERMINATED = 1, NAMED_TRUNCATED = 2, NAMED_NEXT_FIELDS = 4 };

/* Followed by the paths in `episode_end`, the frame stacks, the named fields, and then one row as an encoded
 * tree, if the fields are known. Each list is texts with their NULs, together padded to 8 bytes. A stack is
 * three texts: its path, its number of frames, and the path of its next value or nothing. The named fields
 * are the paths of `terminated` and `truncated`, either of which may be empty, and then those of
 * `next_fields`. */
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
    /* The rest is zero in format 1. */
    uint16_t names_bytes;
    uint8_t named;         /* NAMED_ bits: the options that were given */
    uint8_t named_in_time; /* those of them that came before the fields were fixed, and so can end episodes */
    uint8_t end_rule;      /* an rlshm_end_rule */
    uint8_t absent;        /* rlshm_table_option bits: the options that were switched off outright */
    uint8_t knows_all_names; /* by default, every name in ends.c ends an episode */
    uint8_t reserved[3];     /* zero */
    uint32_t staged_bytes;   /* zero, except in the catalogue during options_add_names() */
} table_options;
static_assert(sizeof(table_options) == 128, "table_options is part of the format");

#define MAX_ENDS_BYTES (4 * KIB)
#define MAX_STACKS_BYTES (4 * KIB)
#define MAX_NAMES_BYTES (4 * KIB)
#define MAX_OPTIONS_BYTES (sizeof(table_options) + MAX_ENDS_BYTES + MAX_STACKS_BYTES + MAX_NAMES_BYTES)
#define MAX_STACKS 16
#define MAX_FRAMES 256 /* in a stack */

#define KIND_TABLE 1
#define TABLE_KIND_NAME "table"
#define KIND_FRAMES 3 /* the part of a table that has its shared frames */
#define FRAMES_KIND_NAME "frames of table"

/* OP_OPEN has a spec as the payload both ways, and a table_open_reply. */
enum {
    OP_SPILL_DIRECTORY = OP_KIND, /* Reply: the directory's descriptor, and its path as the payload */
    OP_GET_LIMITS,                /* -> rlshm_limits */
    OP_SET_LIMITS,                /* limits_request */
    OP_CLEAR,                     /* replaces the table with an empty one of the same spec */
};

typedef struct {
    uint64_t index_segment_id; /* 0 unless the table spills */
    uint64_t lineage;
} table_open_reply;

typedef struct {
    rlshm_limits limits;
    uint64_t which; /* rlshm_table_option bits */
} limits_request;

/* Texts with their NULs, and then any number of zeros. */
typedef struct {
    const char *first;
    size_t bytes;
} texts;

/* The text after `text`; NULL gives the first, and ends the list. */
const char *texts_next(texts list, const char *text);

typedef struct {
    table_options options;
    const char *ends, *encoded_stacks;
    const char *terminated, *truncated; /* empty if there is none */
    texts next_fields;
    size_t stack_count;
    rlshm_frame_stack stacks[MAX_STACKS];
    size_t options_bytes; /* all that comes before the tree */
    const char *tree;
    size_t tree_bytes; /* 0 if there is none */
} table_spec;

/* `out` has room for MAX_OPTIONS_BYTES. */
rlshm_result spec_encode_options(const rlshm_table_options *options, char *out, size_t *size);
/* The same for a spec that was parsed, without its tree. */
rlshm_result spec_encode(const table_spec *spec, char *out, size_t *size);
/* Trusts nothing. The result points into `bytes`. */
rlshm_result spec_parse(const char *bytes, size_t size, table_spec *out);
rlshm_result limits_check(const rlshm_limits *limits, uint64_t capacity);
bool limits_equal(const rlshm_limits *a, const rlshm_limits *b);
/* Whether each option in `given` is the one in `stored`, or one that spec_add_names() would add. */
rlshm_result spec_agrees(const table_spec *given, const table_spec *stored);

/* Takes over the named fields and the end rule that `spec` lacks. Returns whether there were any. */
bool spec_add_names(table_spec *spec, const table_spec *given);

/* A number that changes whenever spec_add_names() adds something. */
static inline uint32_t spec_naming(const table_spec *spec) {
    return (uint32_t)spec->options.end_rule << 8 | spec->options.named;
}

/* The path after `path` in `episode_end`; NULL gives the first, and ends the list. */
const char *spec_next_end(const table_spec *spec, const char *path);
