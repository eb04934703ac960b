#include "store/weights.h"

#include "gpu/import.h"
#include "shm/presence.h"

/* Unmaps the buffers that the supervisor has retired. With no control segment, that is all of them. */
static void sweep_cache(rlshm_weights *weights, const weights_shared *shared) {
    turn_take(&weights->cache_turn);
    for (size_t slot = 0; slot < MAX_SLOTS; slot++) {
        mapping **cached = &weights->cache[slot].mapping;
        if (*cached && (!shared || shared->segment_ids[slot] != weights->cache[slot].segment_id))
            mapping_unref(TAKE(*cached));
    }
    turn_give(&weights->cache_turn);
}

static void shed(thing *thing) {
    sweep_cache((rlshm_weights *)thing, NULL);
}

rlshm_result weights_map(rlshm_weights *weights, const grip *grip, uint32_t slot, uint64_t segment_id,
                         mapping_mode mode, waiter *wait, mapping **out) {
    bool as_view = mode != MAPPING_SHARED;
    turn_take(&weights->cache_turn);
    bool cached = !as_view && weights->cache[slot].mapping && !weights->cache[slot].mapping->severed &&
                  weights->cache[slot].segment_id == segment_id;
    *out = cached ? mapping_ref(weights->cache[slot].mapping) : NULL;
    turn_give(&weights->cache_turn);
    if (cached)
        return RLSHM_OK;

    rlshm_job *job = weights->thing.job;
    request map = {.head = {.op = OP_MAP,
                            .subject = grip->thing_id,
                            .values = {segment_id, as_view ? PRESENCE_VIEWED : PRESENCE_MAPPED}},
                   .map_as = !job->line.read_only ? mode
                             : as_view            ? MAPPING_VIEW
                                                  : MAPPING_READ_ONLY};
    AUTO(reply_deinit) reply mapped = {0};
    TRY(job_call(job, &map, &mapped, wait));
    /* A pin or a ticket in the ledger of an attachment that was lost protects nothing. */
    if (!mapped.segment || mapped.area != grip->area)
        return RESULT_STALE;
    if (mode != MAPPING_KEPT) /* of which a process may use only a little */
        mapping_prefault(mapped.segment);
    if (mapped.head.payload_bytes == sizeof(gpu_handle)) {
        mapped.segment->release_annex = gpu_import_free;
        TRY(gpu_import_new((gpu_handle *)mapped.payload,
                           map.map_as == MAPPING_SHARED || map.map_as == MAPPING_KEPT,
                           (gpu_import **)&mapped.segment->annex));
    }
    *out = TAKE(mapped.segment);
    if (!as_view) {
        turn_take(&weights->cache_turn);
        mapping_unref(weights->cache[slot].mapping);
        weights->cache[slot].mapping = mapping_ref(*out);
        weights->cache[slot].segment_id = segment_id;
        turn_give(&weights->cache_turn);
    }
    return RLSHM_OK;
}

const gpu_handle *buffer_gpu(const mapping *buffer) {
    return buffer->annex ? &((gpu_import *)buffer->annex)->handle : NULL;
}

static rlshm_result ask_gpu(rlshm_weights *weights, const grip *grip, uint64_t segment_id, waiter *wait,
                            reply *out) {
    request ask = {.head = {.op = OP_MAP_GPU, .subject = grip->thing_id, .values = {segment_id}},
                   .keeps_fd = true};
    return job_call(weights->thing.job, &ask, out, wait);
}

rlshm_result buffer_data(rlshm_weights *weights, const grip *grip, uint64_t segment_id, mapping *buffer,
                         waiter *wait, object_data *out) {
    gpu_import *import = buffer->annex;
    *out = (object_data){buffer->base + OBJECT_OFFSET, buffer->bytes - OBJECT_OFFSET, RLSHM_HOST};
    if (!import)
        return RLSHM_OK;
    if (!import->address) {
        AUTO(reply_deinit) reply memory = {0};
        TRY(ask_gpu(weights, grip, segment_id, wait, &memory));
        rlshm_result result = gpu_import_map(import, memory.has_fd ? memory.fd : -1);
        if (result != RLSHM_OK) {
            TRY(buffer_confirm(weights, grip, segment_id, buffer, wait));
            return thing_blame(&weights->thing, result);
        }
    }
    *out = (object_data){import->address, import->handle.bytes, import->device};
    return RLSHM_OK;
}

rlshm_result buffer_confirm(rlshm_weights *weights, const grip *grip, uint64_t segment_id,
                            const mapping *buffer, waiter *wait) {
    const gpu_handle *handle = buffer_gpu(buffer);
    return handle && handle->is_legacy ? ask_gpu(weights, grip, segment_id, wait, NULL) : RLSHM_OK;
}

static rlshm_result open_by_name(rlshm_weights *weights, open_flags flags, const void *options, size_t size,
                                 waiter *wait) {
    AUTO(reply_deinit) reply opened = {0};
    TRY(thing_open(&weights->thing, flags, options, size, &opened, wait));
    grip *block = calloc(1, sizeof *block);
    return block ? thing_install(&weights->thing, &opened, block, sizeof(weights_shared)) : fail_memory();
}

rlshm_result weights_refresh(rlshm_weights *weights, waiter *wait) {
    TRY(open_by_name(weights, 0, NULL, 0, wait));
    return waiter_pause(wait, MILLISECOND_NS, "weights \"%s\"", weights->thing.name);
}

rlshm_result weights_acquire(rlshm_weights *weights, waiter *wait, grip **out) {
    for (bool again = false; UNLIKELY(!(*out = thing_live_grip(&weights->thing))); again = true)
        TRY(again ? weights_refresh(weights, wait) : open_by_name(weights, 0, NULL, 0, wait));
    const weights_shared *shared = weights_shared_of(*out);
    uint64_t changes = atomic_load(&shared->slot_changes);
    if (UNLIKELY(atomic_load(&weights->swept_at) != changes)) {
        atomic_store(&weights->swept_at, changes);
        sweep_cache(weights, shared);
    }
    return RLSHM_OK;
}

void rlshm_weights_close(rlshm_weights *weights) {
    if (weights)
        thing_deinit(&weights->thing);
    free(weights);
}

static void weights_close_at(rlshm_weights **weights) {
    rlshm_weights_close(*weights);
}

rlshm_result weights_init(rlshm_weights *weights, rlshm_job *job, thing_kind kind, const char *name,
                          open_flags flags, const void *options, size_t size, waiter *wait) {
    weights->thing.shed = shed;
    TRY(thing_init(&weights->thing, job, kind, name));
    return open_by_name(weights, flags, options, options ? size : 0, wait);
}

rlshm_result weights_place(int device, bool legacy_ipc, weights_options *out) {
    gpu_identity gpu;
    *out = (weights_options){0};
    if (device == RLSHM_HOST)
        return legacy_ipc ? fail(RLSHM_E_SCHEMA, "legacy_ipc= needs a device=") : RLSHM_OK;
    TRY(GPU(identify, device, &gpu));
    *out = (weights_options){gpu.uuid, legacy_ipc || !gpu.shares_by_fd};
    return RLSHM_OK;
}

rlshm_result rlshm_weights_open(rlshm_job *job, const char *name, const rlshm_weights_options *options,
                                rlshm_weights **weights, double timeout_s) {
    AUTO(weights_close_at) rlshm_weights *made = calloc(1, sizeof *made);
    if (!made)
        return fail_memory();
    waiter wait = waiter_start(timeout_s);
    rlshm_weights_options chosen = options ? *options : (rlshm_weights_options){0};
    weights_options wanted;
    rlshm_result result = weights_place(chosen.device, chosen.legacy_ipc, &wanted);
    if (result != RLSHM_OK)
        return fail_within(result, "weights \"%s\"", name);
    TRY(weights_init(made, job, KIND_WEIGHTS, name, OPEN_CREATE | OPEN_AWAIT, chosen.device ? &wanted : NULL,
                     sizeof wanted, &wait));
    *weights = TAKE(made);
    return RLSHM_OK;
}

const char *rlshm_weights_name(const rlshm_weights *weights) {
    return weights->thing.name;
}

const char *rlshm_weights_handle(const rlshm_weights *weights) {
    return weights->thing.handle;
}

rlshm_result weights_await(rlshm_weights *weights, uint64_t version, waiter *wait, grip **grip,
                           uint64_t *newest) {
    for (;;) {
        TRY(weights_acquire(weights, wait, grip));
        weights_shared *shared = weights_shared_of(*grip);
        *newest = atomic_load(&shared->newest);
        if (LIKELY(newest_version(*newest) >= version))
            return RLSHM_OK;
        TRY(job_require_supervisor(weights->thing.job, wait));
        TRY(waiter_sleep(wait, &shared->published, "version %" PRIu64 " of %s \"%s\"", version,
                         thing_kind_name(weights->thing.kind), weights->thing.name));
    }
}

rlshm_result rlshm_weights_wait(rlshm_weights *weights, uint64_t version, uint64_t *newest,
                                double timeout_s) {
    waiter wait = waiter_start(timeout_s);
    grip *grip;
    uint64_t seen;
    TRY(weights_await(weights, version, &wait, &grip, &seen));
    if (newest)
        *newest = newest_version(seen);
    return RLSHM_OK;
}

rlshm_result rlshm_weights_version(rlshm_weights *weights, uint64_t *version, double timeout_s) {
    return rlshm_weights_wait(weights, 0, version, timeout_s);
}

rlshm_result rlshm_weights_wait_adopted(rlshm_weights *weights, uint64_t version, int readers,
                                        double timeout_s) {
    if (readers < 0 || readers > MAX_CLIENTS)
        return fail(RLSHM_E_SCHEMA, "readers= is 0 to %d, not %d", MAX_CLIENTS, readers);
    for (waiter wait = waiter_start(timeout_s);;) {
        grip *grip;
        TRY(weights_acquire(weights, &wait, &grip));
        weights_shared *shared = weights_shared_of(grip);
        int have = 0;
        for (size_t client = 0; client < MAX_CLIENTS; client++) {
            _Atomic uint64_t *taken = client == grip->client_slot ? shared->loaded_by : shared->adopted_by;
            have += atomic_load(&taken[client]) >= MAX(version, 1);
        }
        if (have >= readers)
            return RLSHM_OK;
        TRY(job_require_supervisor(weights->thing.job, &wait));
        TRY(waiter_sleep(&wait, &shared->adopted,
                         "%d readers to take version %" PRIu64 " of weights \"%s\" (%d have)", readers,
                         version, weights->thing.name, have));
    }
}
