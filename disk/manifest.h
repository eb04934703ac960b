/* A manifest lists what a checkpoint holds: a head, and then one entry for each resource, with its spec and
 * its chunks. docs/format.md specifies the bytes. */
#pragma once

#include "disk/chunk.h"

#define FORMAT_VERSION 2
#define MANIFEST_NAME "manifest"
#define NAME_FIELD 208

/* The head has its own checksum, so that checkpoints can be listed without reading their entries. */
typedef struct {
    char magic[8];
    uint32_t format;
    uint32_t automatic;     /* 1 if the supervisor took it by itself, and may delete it */
    uint64_t head_checksum; /* of the rest of the head */
    uint64_t body_checksum, body_bytes;
    uint64_t entry_count;
    uint64_t time_ns;    /* when the snapshot was taken, since 1970 */
    uint64_t data_bytes; /* of all its chunks */
    uint64_t generation; /* checkpoints of one generation continue one another, and can share chunks */
    uint64_t token;      /* of the request that asked for it */
    char job[NAME_FIELD], name[NAME_FIELD];
} manifest_head;
static_assert(sizeof(manifest_head) == 496, "manifest_head is part of the format");

/* On disk, an entry's head is followed by its spec, padded to 8 bytes, and then by its chunks. */
typedef struct {
    uint32_t kind, spec_bytes;
    uint64_t chunk_count;
    uint64_t lineage;   /* a random id that a resource keeps through checkpoints and restores */
    uint64_t values[4]; /* their meaning depends on the kind */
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
    char *file; /* the bytes that the entries point into, if the manifest was read from disk */
} manifest;

/* Fills in the head's magic number, format, sizes and checksums, and then writes and syncs the file. */
rlshm_result manifest_write(const directory *checkpoint, manifest *manifest);

rlshm_result manifest_read_head(const directory *checkpoint, manifest_head *out);
/* Reads and checks a whole manifest. `*out` must be zeroed, and needs manifest_deinit() even after a
 * failure. */
rlshm_result manifest_read(const directory *checkpoint, manifest *out);
void manifest_deinit(manifest *manifest);
