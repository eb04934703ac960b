/* The server side of weights and shared trees: what the files of weights/server/ share.
 *
 * Slot 0 of the resource is the control segment, and every other segment is a buffer. The segment attributes
 * below outlive the supervisor. kind.c copies what they say to the control segment for clients to read.
 */
#pragma once

#include "supervisor/kind.h"
#include "weights/protocol.h"

/* A buffer's segment attributes. The newest version is the highest ATTRIBUTE_VERSION of any buffer, and that
 * buffer is never granted, so a commit is the single store of ATTRIBUTE_VERSION. */
enum { ATTRIBUTE_VERSION, ATTRIBUTE_CLIENT, ATTRIBUTE_TICKET, ATTRIBUTE_BYTES, ATTRIBUTE_DIGEST };
/* On the control segment of a shared tree: other clients wait until this time for the client that was last
 * granted a buffer to write the first values. */
enum { ATTRIBUTE_FILLED_BY_NS = ATTRIBUTE_BYTES };
/* On a replica. The replica is ready once ATTRIBUTE_REPLICA_OF has a version. It is tainted while a GPU copy
 * may still be writing to it, and is then never reused. */
enum { ATTRIBUTE_REPLICA_OF = ATTRIBUTE_CLIENT, ATTRIBUTE_TAINTED = ATTRIBUTE_BYTES };

/* Weights never use hugetlb: a write through a view would need a page from the pool, or end in SIGBUS. */
static inline segment_spec control_segment_spec(uint64_t bytes) {
    return (segment_spec){.bytes = bytes, .backing = BACKING_MEMORY};
}

/* Reads the spec of either kind. Whatever the spec lacks is zero. */
static inline shared_options options_from_spec(const char *spec, size_t bytes) {
    shared_options options = {0};
    memcpy(&options, spec, MIN(bytes, sizeof options));
    return options;
}

static inline segment_spec buffer_spec(const shared_options *options, uint64_t bytes) {
    return (segment_spec){.bytes = bytes,
                          .backing = options->backing == BACKING_FILE ? BACKING_FILE : BACKING_MEMORY};
}

/* The newest version and its slot, packed by newest_of(), according to the catalogue. 0 if there is none. */
uint64_t newest_recorded(const server_resource *weights);

/* Returns NULL for weights in host memory. */
static inline const weights_options *gpu_options_of(const server_resource *weights) {
    const weights_options *options = (const weights_options *)weights->record->spec;
    return weights->record->spec_bytes && !gpu_uuid_equal(&options->gpu, &(gpu_uuid){0}) ? options : NULL;
}

static inline bool is_replica(const server_resource *weights, const server_segment *buffer) {
    return buffer->record->gpu.bytes &&
           !gpu_uuid_equal(&buffer->record->gpu.uuid, &gpu_options_of(weights)->gpu);
}

/* True if memory of `size` bytes suits a need for `bytes`: it is enough, and not much more. */
static inline bool size_suits(uint64_t size, uint64_t bytes, uint64_t unit) {
    return size >= bytes && size <= 2 * round_up(bytes, unit);
}

/* ---- buffers.c: which buffers are in use ---- */

typedef struct {
    server_segment *buffers[MAX_SLOTS]; /* by slot; NULL for an empty one */
    bool busy[MAX_SLOTS];               /* the buffer must not be reused or retired */
    bool is_being_filled;               /* a busy buffer has no version yet */
    bool has_kept;                      /* keep() holds a buffer */
    char holders[512];                  /* who keeps the buffers busy, for error messages */
} buffer_usage;

/* The buffer that was granted to `client` for `ticket`, or NULL. */
server_segment *granted_to(const server_resource *weights, const client_info *client, uint64_t ticket);
/* A buffer is busy if it has the newest or a kept version, is granted, pinned or viewed, or is a replica of a
 * busy buffer. */
void find_busy_buffers(const server_resource *weights, buffer_usage *usage);
/* Adds a buffer in a free slot, and records it in `usage`. For host memory, `gpu->bytes` is 0. */
rlshm_result add_buffer(server_resource *weights, const client_info *client, buffer_usage *usage,
                        uint64_t bytes, const gpu_handle *gpu, server_segment **out);
/* After a first version in host memory, begins to make the buffer that a second will need. Until it is used,
 * that buffer goes when memory is short or the publishers have left. */
void prepare_second_buffer(server_resource *weights);
uint64_t prepared_bytes(server_resource *weights);
bool drop_prepared_buffer(server_resource *weights);

/* ---- kept.c: versions that are kept under names ---- */

/* A name is in use once its version is stored. Only a checkpoint's copy has a size and a digest, and only if
 * neither the newest version nor an earlier name is that version. */
typedef struct {
    _Atomic uint64_t version;
    uint64_t bytes, digest;
    char name[RLSHM_MAX_NAME + 8];
} kept_version;

/* The spec of weights that have ever kept a version. */
typedef struct {
    shared_options options;
    kept_version kept[RLSHM_MAX_KEPT];
} weights_spec;
static_assert(sizeof(weights_spec) == 7464, "weights_spec is part of the format");

/* The RLSHM_MAX_KEPT names in a spec, or NULL if it has none. */
static inline kept_version *kept_in_spec(const char *spec, size_t bytes) {
    return bytes == sizeof(weights_spec) ? ((weights_spec *)spec)->kept : NULL;
}

static inline kept_version *kept_of(const server_resource *weights) {
    return kept_in_spec(weights->record->spec, weights->record->spec_bytes);
}

/* The buffer that has a version, or NULL. */
server_segment *buffer_of_version(const server_resource *weights, uint64_t version);
rlshm_result kept_serve_find(server_resource *weights, const server_call *call);
rlshm_result kept_serve_keep(server_resource *weights, const server_call *call);
rlshm_result kept_serve_release(server_resource *weights, const server_call *call);
rlshm_result kept_serve_list(server_resource *weights, const server_call *call);
/* A JSON object from each name to its version. */
json_t *kept_describe(const server_resource *weights);

/* ---- replicas.c ---- */

/* Answers OP_REPLICA. */
rlshm_result replica_serve(server_resource *weights, const server_call *call);
/* Frees the state of replication. A broadcast that is under way finishes by itself. */
void replicas_close(server_resource *weights);

/* ---- checkpoint.c ---- */

rlshm_result weights_snapshot(server_resource *weights, const manifest_entry *base, snapshot **out);
rlshm_result weights_load(const manifest_entry *entry, image **out);
