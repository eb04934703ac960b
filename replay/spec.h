/* A table's spec: its options and its fields, encoded as they travel in OP_OPEN and as the catalogue and
 * manifests store them. This header also has a table's other messages. */
#pragma once

#include "ipc/protocol.h"
#include "shm/segment.h"

enum { NAMED_TERMINATED = 1, NAMED_TRUNCATED = 2, NAMED_NEXT_FIELDS = 4 };

/* The fixed head of an encoded spec. It is followed by four lists (the paths in `episode_end`, the frame
 * stacks, the extras and the named fields) and then, if the fields are known, by one row as an encoded tree.
 *
 * Each list is NUL-terminated texts, together padded to 8 bytes. A stack is three texts: its path, its number
 * of frames, and the path of its next value, which may be empty. The named fields are the paths of
 * `terminated` and `truncated`, either of which may be empty, and then the paths of `next_fields`. An extra
 * is one of the EXTRA_ keys and then a value. */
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
    rlshm_limits first_limits; /* the limits that the table was created with */
    rlshm_limits limits;       /* the current limits, which set_limits() changes in place */
    uint16_t stacks_bytes;
    /* The rest is zero in format 1. */
    uint16_t names_bytes;
    uint8_t named; /* NAMED_ bits: the options that were given */
    /* The `named` bits that were set before the fields were fixed; only those options can end episodes. */
    uint8_t named_in_time;
    uint8_t end_rule;        /* an rlshm_end_rule */
    uint8_t absent;          /* rlshm_table_option bits: the options that were switched off outright */
    uint8_t knows_all_names; /* 0 in format 1, where fewer of the names in fields/ends.c end an episode */
    uint8_t holds_blocks;    /* set in a frames table of packed values (fields/packed.h) */
    uint16_t extras_bytes;
    uint32_t staged_bytes; /* zero, except in the catalogue during options_add_names() */
} table_options;
static_assert(sizeof(table_options) == 128, "table_options is part of the format");

#define MAX_ENDS_BYTES (4 * KIB)
#define MAX_STACKS_BYTES (4 * KIB)
#define MAX_NAMES_BYTES (4 * KIB)
#define MAX_EXTRAS_BYTES (4 * KIB)
#define MAX_OPTIONS_BYTES                                                                                    \
    (sizeof(table_options) + MAX_ENDS_BYTES + MAX_STACKS_BYTES + MAX_EXTRAS_BYTES + MAX_NAMES_BYTES)
#define MAX_STACKS 16
#define MAX_FRAMES 256 /* in a stack */

#define EXTRA_MUTABLE "mutable="               /* the path of a field, or of a branch */
#define EXTRA_COMPRESS "compress="             /* the same */
#define EXTRA_RAGGED "ragged="                 /* the same */
#define EXTRA_FIRST_CAPACITY "first_capacity=" /* of a table that has been resized, in decimal */

#define KIND_TABLE 1
#define TABLE_KIND_NAME "table"
#define KIND_FRAMES 3 /* the frames table */
#define FRAMES_KIND_NAME "frames of table"

/* OP_OPEN has a spec as the payload both ways, and a table_open_reply. */
enum {
    OP_SPILL_DIRECTORY = OP_KIND, /* Reply: the directory's descriptor, and its path as the payload */
    OP_GET_LIMITS,                /* -> rlshm_limits */
    OP_SET_LIMITS,                /* limits_request */
    OP_CLEAR,                     /* replaces the table with an empty one of the same spec */
    OP_RESIZE,                    /* token, resize_request */
    OP_CURSOR_GET,    /* name, cursor_request, a first state -> cursor_reply, the cursor's state */
    OP_CURSOR_SET,    /* name, cursor_request, and a new state as the payload -> cursor_reply */
    OP_CURSOR_REMOVE, /* name */
};

typedef struct {
    uint64_t capacity;
    uint64_t only_grows;   /* if not 0, a larger table stays as it is */
    uint64_t is_of_parent; /* if not 0, a frames table is to suit a main table of that capacity */
} resize_request;

typedef struct {
    /* For OP_CURSOR_GET. Unless it is 0, a missing cursor is made, with the payload as its state. */
    uint64_t slice_len;
    uint64_t version; /* for OP_CURSOR_SET: of the state that the new one follows */
} cursor_request;

typedef struct {
    uint64_t slice_len;
    uint64_t version; /* of the state; after OP_CURSOR_SET, 0 if another client has moved the cursor first */
} cursor_reply;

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

/* Returns the text after `text`, or the first if `text` is NULL. Returns NULL at the end of the list. */
const char *texts_next(texts list, const char *text);
/* False if the text does not fit in `room` bytes. */
bool texts_append(char *list, size_t *used, size_t room, const char *text);
/* Appends an EXTRA_ key with its value, to a list that has room for MAX_EXTRAS_BYTES. */
rlshm_result texts_append_extra(char *list, size_t *used, const char *key, const char *value);

/* A parsed spec. */
typedef struct {
    table_options options;
    const char *ends, *encoded_stacks;
    const char *terminated, *truncated; /* empty if there is none */
    texts next_fields, extras;
    size_t stack_count;
    rlshm_frame_stack stacks[MAX_STACKS];
    size_t options_bytes; /* all that comes before the tree */
    const char *tree;
    size_t tree_bytes; /* 0 if there is none */
} table_spec;

/* Checks and encodes a user's options. `out` has room for MAX_OPTIONS_BYTES. */
rlshm_result spec_encode_options(const rlshm_table_options *options, char *out, size_t *size);
/* Encodes a parsed spec, without its tree. `out` has room for MAX_OPTIONS_BYTES. */
rlshm_result spec_encode(const table_spec *spec, char *out, size_t *size);
/* Validates and parses an encoded spec. The result points into `bytes`. */
rlshm_result spec_parse(const char *bytes, size_t size, table_spec *out);
rlshm_result spec_check_numbers(const table_options *options);
/* Returns the rlshm_table_option bits of the options that are set. */
unsigned spec_options_present(const rlshm_limits *limits, bool prioritized);
rlshm_result limits_check(const rlshm_limits *limits, uint64_t capacity);
bool limits_equal(const rlshm_limits *a, const rlshm_limits *b);
/* Fails unless each option in `given` equals the one in `stored`, or is one that spec_add_names() would
 * add. */
rlshm_result spec_agrees(const table_spec *given, const table_spec *stored);

/* Copies from `given` the named fields and the end rule that `spec` lacks. Returns whether there were any. */
bool spec_add_names(table_spec *spec, const table_spec *given);

/* A number that changes whenever spec_add_names() adds something. */
static inline uint32_t spec_names_version(const table_spec *spec) {
    return (uint32_t)spec->options.end_rule << 8 | spec->options.named;
}

/* texts_next() for the paths in `episode_end`. */
const char *spec_next_end(const table_spec *spec, const char *path);
/* Returns the next value of an EXTRA_ key after `value`, or the first if that is NULL; NULL after the last.
 */
const char *spec_next_extra(const table_spec *spec, const char *key, const char *value);

/* Encodes `spec`, without its tree, with another capacity. `out` has room for MAX_OPTIONS_BYTES. */
rlshm_result spec_encode_resized(const table_spec *spec, uint64_t capacity, char *out, size_t *size);
