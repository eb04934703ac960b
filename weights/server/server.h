/* What the files of the weights' owner side share. */
#pragma once

#include "supervisor/kind.h"
#include "weights/protocol.h"

/* A buffer's notes in the catalogue. The newest version is the highest there, and its buffer is never
 * granted, so a commit is the one store of ATTRIBUTE_VERSION. */
enum { ATTRIBUTE_VERSION, ATTRIBUTE_CLIENT, ATTRIBUTE_TICKET, ATTRIBUTE_BYTES, ATTRIBUTE_DIGEST };
/* The control segment of a shared tree has until when others leave the filling to the last to ask. */
enum { ATTRIBUTE_FILLED_BY_NS = ATTRIBUTE_BYTES };
/* A replica's are these. It is ready once it has a version, and tainted while its writer may be unaccounted
 * for. */
enum { ATTRIBUTE_REPLICA_OF = ATTRIBUTE_CLIENT, ATTRIBUTE_TAINTED = ATTRIBUTE_BYTES };

/* Never hugetlb: a write through a view would need a page from the pool, or end in SIGBUS. */
static inline segment_spec weights_spec(uint64_t bytes) {
    return (segment_spec){.bytes = bytes, .backing = BACKING_MEMORY};
}

static inline shared_options spec_of(const char *spec, size_t bytes) {
    shared_options options = {0};
    memcpy(&options, spec, MIN(bytes, sizeof options));
    return options;
}

static inline segment_spec buffer_spec(const shared_options *options, uint64_t bytes) {
    return (segment_spec){.bytes = bytes,
                          .backing = options->backing == BACKING_FILE ? BACKING_FILE : BACKING_MEMORY};
}

/* As `newest` in the control segment. */
uint64_t newest_recorded(const server_resource *weights);

/* NULL for weights in host memory. */
static inline const weights_options *options_of(const server_resource *weights) {
    const weights_options *options = (const weights_options *)weights->record->spec;
    return weights->record->spec_bytes && !gpu_uuid_equal(&options->gpu, &(gpu_uuid){0}) ? options : NULL;
}

static inline bool is_replica(const server_resource *weights, const server_segment *buffer) {
    return buffer->record->gpu.bytes && !gpu_uuid_equal(&buffer->record->gpu.uuid, &options_of(weights)->gpu);
}

/* Whether memory of `size` is right for `bytes`: enough, and not much more. */
static inline bool size_suits(uint64_t size, uint64_t bytes, uint64_t unit) {
    return size >= bytes && size <= 2 * round_up(bytes, unit);
}

/* ---- buffers.c: which buffers are in use ---- */

typedef struct {
    server_segment *buffers[MAX_SLOTS];
    bool busy[MAX_SLOTS];
    bool has_publisher;
    char holders[512];
} survey;

server_segment *granted_to(const server_resource *weights, const client_info *client, uint64_t ticket);
void survey_slots(const server_resource *weights, survey *slots);
/* `gpu` has no bytes for a buffer in host memory. */
rlshm_result add_buffer(server_resource *weights, const client_info *client, survey *slots, uint64_t bytes,
                        const gpu_handle *gpu, server_segment **out);

/* ---- replicas.c ---- */

/* Answers OP_REPLICA. */
rlshm_result replica_serve(server_resource *weights, const server_call *call);
void replicas_close(server_resource *weights);

/* ---- checkpoint.c ---- */

rlshm_result weights_snapshot(server_resource *weights, const manifest_entry *base, snapshot **out);
rlshm_result weights_load(const manifest_entry *entry, image **out);
