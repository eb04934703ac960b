/* What the files of the weights' owner side share. */
#pragma once

#include "ipc/owner.h"
#include "store/versions.h"

/* A buffer's notes in the catalogue. The newest version is the highest there, and its buffer is never
 * granted, so a commit is the one store of NOTE_VERSION. */
enum { NOTE_VERSION, NOTE_CLIENT, NOTE_TICKET, NOTE_BYTES, NOTE_DIGEST };
/* The control segment of a shared tree has until when others leave the filling to the last to ask. */
enum { NOTE_FILLED_BY_NS = NOTE_BYTES };
/* A replica's are these. It is ready once it has a version, and tainted while its writer may be unaccounted
 * for. */
enum { NOTE_REPLICA_OF = NOTE_CLIENT, NOTE_TAINTED = NOTE_BYTES };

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
uint64_t newest_recorded(const owned_thing *weights);

/* NULL for weights in host memory. */
static inline const weights_options *options_of(const owned_thing *weights) {
    const weights_options *options = (const weights_options *)weights->record->spec;
    return weights->record->spec_bytes && !gpu_uuid_equal(&options->gpu, &(gpu_uuid){0}) ? options : NULL;
}

static inline bool is_replica(const owned_thing *weights, const owned_segment *buffer) {
    return buffer->record->gpu.bytes && !gpu_uuid_equal(&buffer->record->gpu.uuid, &options_of(weights)->gpu);
}

/* Whether memory of `size` is right for `bytes`: enough, and not much more. */
static inline bool size_suits(uint64_t size, uint64_t bytes, uint64_t unit) {
    return size >= bytes && size <= 2 * round_up(bytes, unit);
}

/* ---- owner_survey.c: which buffers are in use ---- */

typedef struct {
    owned_segment *buffers[MAX_SLOTS];
    bool busy[MAX_SLOTS];
    bool has_publisher;
    char holders[512];
} survey;

owned_segment *granted_to(const owned_thing *weights, const holder *client, uint64_t ticket);
void survey_slots(const owned_thing *weights, survey *slots);
/* `gpu` has no bytes for a buffer in host memory. */
rlshm_result add_buffer(owned_thing *weights, const holder *client, survey *slots, uint64_t bytes,
                        const gpu_handle *gpu, owned_segment **out);

/* ---- owner_replicas.c ---- */

/* Answers OP_REPLICA. */
rlshm_result replica_serve(owned_thing *weights, const owner_call *call);
void replicas_close(owned_thing *weights);

/* ---- owner_disk.c ---- */

rlshm_result weights_snapshot(owned_thing *weights, const manifest_entry *base, snapshot **out);
rlshm_result weights_load(const manifest_entry *entry, image **out);
