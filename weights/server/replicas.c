/* Replicas: copies of a version on its readers' GPUs. They are only a cache. When the first reader on another
 * GPU asks for a version, that version is broadcast to all the GPUs that read the previous one. A reader
 * whose GPU cannot have a replica is sent to the version's own buffer. */
#include "base/error.h"
#include "shm/presence.h"
#include "weights/server/server.h"

#define MAX_REPLICAS (RLSHM_MAX_GPUS - 1)

/* A task that copies one version to its replicas. */
typedef struct {
    task task;
    server_resource *weights; /* NULL once the weights are removed */
    uint64_t version, bytes;
    size_t count; /* of buffers: the source, and then the replicas */
    gpu_memory memory[RLSHM_MAX_GPUS];
    segment_record *records[RLSHM_MAX_GPUS];
    int presence_fds[RLSHM_MAX_GPUS]; /* keep the buffers from being reused or freed */
    rlshm_result result;
    bool killed; /* a GPU helper was killed while it wrote the replicas */
    char error[ERROR_BYTES];
} broadcast;

typedef struct {
    gpu_uuid uuid;
    /* The latest version that a reader asked for on this GPU, and the last for which it could get no
     * replica. */
    uint64_t asked_for, refused;
} reader_gpu;

typedef struct {
    broadcast *under_way;
    uint64_t last_version; /* the last version that was broadcast */
    size_t count;
    reader_gpu gpus[MAX_REPLICAS];
} replica_state;

void replicas_close(server_resource *weights) {
    replica_state *state = TAKE(weights->running);
    if (state && state->under_way)
        state->under_way->weights = NULL;
    free(state);
}

static void broadcast_run(task *task) {
    broadcast *work = (broadcast *)task;
    work->result = supervisor_gpu_broadcast(work->memory, work->count, work->bytes, &work->killed);
    snprintf(work->error, sizeof work->error, "%s", rlshm_last_error());
    fault_point("replicas.filled");
}

static void broadcast_free(broadcast *work) {
    while (work && work->count > 0)
        close(work->presence_fds[--work->count]);
    free(work);
}

static void broadcast_free_at(broadcast **work) {
    broadcast_free(*work);
}

static void broadcast_done(task *task) {
    broadcast *work = (broadcast *)task;
    replica_state *state = work->weights ? work->weights->running : NULL;
    for (size_t i = 1; work->result == RLSHM_OK && i < work->count; i++) {
        atomic_store(&work->records[i]->attributes[ATTRIBUTE_TAINTED], work->killed);
        atomic_store(&work->records[i]->attributes[ATTRIBUTE_REPLICA_OF], work->version);
    }
    if (state && work->result != RLSHM_OK) {
        log_line("weights \"%s\" cannot be replicated: %s", work->weights->record->name, work->error);
        for (size_t i = 0; i < state->count; i++)
            state->gpus[i].refused = work->version;
    }
    if (state)
        state->under_way = NULL;
    broadcast_free(work);
    clients_wake();
}

static server_segment *ready_replica(const server_resource *weights, const gpu_uuid *gpu, uint64_t version) {
    server_segment *each = weights->segments;
    while (each && !(is_replica(weights, each) && gpu_uuid_equal(&each->record->gpu.uuid, gpu) &&
                     each->record->attributes[ATTRIBUTE_REPLICA_OF] == version))
        each = each->next;
    return each;
}

/* Returns an unused replica on `gpu` that suits `source`, or NULL, and retires the other unused replicas
 * there. If `source` is NULL, it retires them all. */
static server_segment *unused_replica(server_resource *weights, buffer_usage *usage, const gpu_uuid *gpu,
                                      const server_segment *source) {
    server_segment *kept = NULL;
    for (size_t slot = 1; slot < MAX_SLOTS; slot++) {
        server_segment *each = usage->buffers[slot];
        if (!each || usage->busy[slot] || !is_replica(weights, each) ||
            !gpu_uuid_equal(&each->record->gpu.uuid, gpu))
            continue;
        if (!kept && source && !each->record->attributes[ATTRIBUTE_TAINTED] &&
            size_suits(each->record->gpu.bytes, source->record->attributes[ATTRIBUTE_BYTES], HUGE_PAGE))
            kept = each;
        else
            resource_retire_segment(weights, TAKE(usage->buffers[slot]));
    }
    return kept;
}

static rlshm_result broadcast_add_buffer(broadcast *work, const server_segment *buffer) {
    ASSERT(work->count < RLSHM_MAX_GPUS);
    TRY(presence_open(buffer->segment.fd, PRESENCE_VIEWED, true, &work->presence_fds[work->count]));
    work->memory[work->count] = gpu_memory_of(buffer);
    work->records[work->count++] = buffer->record;
    return RLSHM_OK;
}

/* Adds to the broadcast a replica for each GPU that still reads the weights. A GPU that cannot have a replica
 * is left out. */
static rlshm_result gather_replicas(server_resource *weights, const client_info *client,
                                    const server_segment *source, broadcast *work) {
    replica_state *state = weights->running;
    buffer_usage usage;
    find_busy_buffers(weights, &usage);
    for (reader_gpu *gpu = state->gpus; gpu < state->gpus + state->count; gpu++) {
        bool wants_replica =
            gpu->asked_for >= MIN(state->last_version, work->version) && gpu->refused != work->version;
        if (wants_replica && ready_replica(weights, &gpu->uuid, work->version))
            continue;
        server_segment *replica = unused_replica(weights, &usage, &gpu->uuid, wants_replica ? source : NULL);
        gpu_handle wanted = {
            .uuid = gpu->uuid, .bytes = work->bytes, .is_legacy = source->record->gpu.is_legacy};
        rlshm_result result = wants_replica && !replica
                                  ? add_buffer(weights, client, &usage, OBJECT_OFFSET, &wanted, &replica)
                                  : RLSHM_OK;
        if (result == RESULT_AGAIN)
            return result;
        if (result != RLSHM_OK) {
            if (!gpu->refused)
                log_line("weights \"%s\" get no replica: %s", weights->record->name, rlshm_last_error());
            gpu->refused = work->version;
        } else if (replica) {
            TRY(broadcast_add_buffer(work, replica));
        }
    }
    return RLSHM_OK;
}

static rlshm_result start_broadcast(server_resource *weights, const client_info *client,
                                    const server_segment *source) {
    replica_state *state = weights->running;
    ASSERT(!state->under_way);
    AUTO(broadcast_free_at) broadcast *work = malloc(sizeof *work);
    if (!work)
        return fail_memory();
    *work = (broadcast){.task = {.run = broadcast_run, .done = broadcast_done},
                        .weights = weights,
                        .version = source->record->attributes[ATTRIBUTE_VERSION],
                        .bytes = source->record->attributes[ATTRIBUTE_BYTES]};
    TRY(broadcast_add_buffer(work, source));
    TRY(gather_replicas(weights, client, source, work));
    if (work->count == 1)
        return RLSHM_OK;
    for (size_t i = 1; i < work->count; i++) {
        atomic_store(&work->records[i]->attributes[ATTRIBUTE_REPLICA_OF], 0);
        atomic_store(&work->records[i]->attributes[ATTRIBUTE_TAINTED], true);
    }
    TRY(task_start(&work->task));
    state->last_version = work->version;
    state->under_way = TAKE(work);
    return RLSHM_OK;
}

static rlshm_result find_or_add_reader_gpu(server_resource *weights, const gpu_uuid *uuid, reader_gpu **out) {
    if (!weights->running)
        weights->running = calloc(1, sizeof(replica_state));
    replica_state *state = weights->running;
    if (!state)
        return fail_memory();
    for (*out = state->gpus; *out < state->gpus + state->count; ++*out)
        if (gpu_uuid_equal(&(*out)->uuid, uuid))
            return RLSHM_OK;
    if (state->count == MAX_REPLICAS)
        return fail(RLSHM_E_NO_SPACE, "they are read on more than %d GPUs", RLSHM_MAX_GPUS);
    state->gpus[state->count++].uuid = *uuid;
    return RLSHM_OK;
}

rlshm_result replica_serve(server_resource *weights, const server_call *call) {
    const weights_replica_request *request = call->fields;
    weights_buffer_reply *chosen = call->reply->fields;
    uint64_t version = newest_version(request->pinned);
    const server_segment *source = resource_segment_at(weights, newest_slot(request->pinned));
    gpu_uuid uuid = request->gpu;
    reader_gpu *gpu;
    if (!source || version == 0 || source->record->attributes[ATTRIBUTE_VERSION] != version ||
        !source->record->gpu.bytes || gpu_uuid_equal(&uuid, &source->record->gpu.uuid))
        return fail(RESULT_STALE, "that version is gone");
    TRY(find_or_add_reader_gpu(weights, &uuid, &gpu));
    gpu->asked_for = MAX(gpu->asked_for, version);
    const replica_state *state = weights->running;
    const server_segment *answer = ready_replica(weights, &uuid, version);
    if (!answer && gpu->refused != version && !state->under_way)
        TRY(start_broadcast(weights, call->client, source));
    if (!answer && gpu->refused != version)
        return fail(RESULT_AGAIN, "version %" PRIu64 " of weights \"%s\" to reach this GPU", version,
                    weights->record->name);
    chosen->slot = (answer ? answer : source)->record->slot;
    chosen->segment_id = (answer ? answer : source)->record->id;
    return RLSHM_OK;
}
