/* A manifest: a job's part of the catalogue, on disk. docs/format.md specifies the bytes. */
#pragma once

#include "disk/chunk.h"

#define FORMAT_VERSION 2
#define MANIFEST_NAME "manifest"
#define NAME_FIELD 208

/* Has its own checksum, so that checkpoints can be listed without reading more. */
typedef struct {
    char magic[8];
    uint32_t format;
    uint32_t automatic;     /* 1 if the supervisor took it by itself, and may delete it */
    uint64_t head_checksum; /* of the rest of the head */
    uint64_t body_checksum, body_bytes;
    uint64_t entry_count;
    uint64_t time_ns;    /* of the cut, since 1970 */
    uint64_t data_bytes; /* of all its chunks */
    uint64_t generation; /* checkpoints of one generation continue one another */
    uint64_t token;      /* of the request that asked for it */
    char job[NAME_FIELD], name[NAME_FIELD];
} manifest_head;
static_assert(sizeof(manifest_head) == 496, "manifest_head is part of the format");

/* On disk it is followed by its spec, padded to 8 bytes, and its chunks. */
typedef struct {
    uint32_t kind, spec_bytes;
    uint64_t chunk_count;
    uint64_t lineage;   /* stays with a resource through checkpoints and restores */
    uint64_t values[4]; /* the kind's */
    char name[NAME_FIELD];
} entry_head;
static_assert(sizeof(entry_head) == 264, "entry_head is part of the format");

typedef struct {
    entry_head head;
    char *spec;
    chunk *chunks;
} manifest_entry;

typedef struct {
    manifest_head head;
    manifest_entry *entries;
    char *file; /* that the entries point into, if it was read */
} manifest;

/* Fills in the magic number, the format, the sizes and the checksums. The file is synced. */
rlshm_result manifest_write(const directory *checkpoint, manifest *manifest);

rlshm_result manifest_read_head(const directory *checkpoint, manifest_head *out);
/* `out` starts zeroed. */
rlshm_result manifest_read(const directory *checkpoint, manifest *out);
void manifest_deinit(manifest *manifest);
