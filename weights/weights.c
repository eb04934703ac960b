#include "weights/weights.h"

#include "base/options.h"
#include "gpu/import.h"

/* Unmaps the buffers that the supervisor has retired. If `shared` is NULL, unmaps them all. Returns whether
 * there were any. */
static bool sweep_cache(rlshm_weights *weights, const weights_shared *shared) {
    bool has_swept = false;
    lock_acquire(&weights->cache_lock);
    for (size_t slot = 0; slot < MAX_SLOTS; slot++) {
        mapping **cached = &weights->cache[slot].mapping;
        if (*cached && (!shared || shared->segment_ids[slot] != weights->cache[slot].segment_id)) {
            mapping_unref(TAKE(*cached));
            has_swept = true;
        }
    }
    lock_release(&weights->cache_lock);
    return has_swept;
}

static void unmap_extras(resource *resource) {
    sweep_cache((rlshm_weights *)resource, NULL);
}

rlshm_result weights_map(rlshm_weights *weights, const binding *binding, uint32_t slot, uint64_t segment_id,
                         mapping_mode mode, waiter *wait, mapping **out) {
    ASSERT(slot < MAX_SLOTS);
    bool as_view = mode != MAPPING_SHARED;
    lock_acquire(&weights->cache_lock);
    bool cached = !as_view && weights->cache[slot].mapping && !weights->cache[slot].mapping->is_invalidated &&
                  weights->cache[slot].segment_id == segment_id;
    *out = cached ? mapping_ref(weights->cache[slot].mapping) : NULL;
    lock_release(&weights->cache_lock);
    if (cached)
        return RLSHM_OK;

    rlshm_job *job = weights->resource.job;
    mapping_mode map_as = mode;
    if (job->connection.read_only)
        map_as = as_view ? MAPPING_VIEW : MAPPING_READ_ONLY;
    map_request wanted = {.segment_id = segment_id, .as_view = as_view};
    request map = {
        .op = OP_MAP, .subject = binding->resource_id, .fields = STRUCT_AT(&wanted), .map_as = map_as};
    AUTO(reply_deinit) reply mapped = {0};
    TRY(job_call(job, &map, &mapped, wait));
    /* A pin or a ticket in the hazard table of an attachment that was lost protects nothing. */
    if (!mapped.segment || mapped.area != binding->area)
        return RESULT_STALE;
    if (mode != MAPPING_SHARED_ACROSS_FORK) /* a process may use only a little of a shared tree */
        mapping_prefault(mapped.segment);
    TRY(gpu_import_add(mapped.segment,
                       mapped.payload_bytes == sizeof(gpu_handle) ? (gpu_handle *)mapped.payload : NULL));
    *out = TAKE(mapped.segment);
    if (!as_view) {
        lock_acquire(&weights->cache_lock);
        mapping_unref(weights->cache[slot].mapping);
        weights->cache[slot].mapping = mapping_ref(*out);
        weights->cache[slot].segment_id = segment_id;
        lock_release(&weights->cache_lock);
    }
    return RLSHM_OK;
}

static rlshm_result open_by_name(rlshm_weights *weights, open_flags flags, shared_options options,
                                 waiter *wait) {
    AUTO(reply_deinit) reply opened = {0};
    request open = {.open_flags = flags, .fields = STRUCT_AT(&options)};
    TRY(resource_open(&weights->resource, open, &opened, wait));
    binding *block = calloc(1, sizeof *block);
    return block ? resource_install(&weights->resource, &opened, block, sizeof(weights_shared))
                 : fail_memory();
}

rlshm_result weights_refresh(rlshm_weights *weights, waiter *wait) {
    TRY(open_by_name(weights, 0, (shared_options){0}, wait));
    return waiter_pause(wait, MILLISECOND_NS, "weights \"%s\"", weights->resource.name);
}

rlshm_result weights_acquire(rlshm_weights *weights, waiter *wait, binding **out) {
    for (bool again = false; UNLIKELY(!(*out = resource_live_binding(&weights->resource))); again = true)
        TRY(again ? weights_refresh(weights, wait) : open_by_name(weights, 0, (shared_options){0}, wait));
    const weights_shared *shared = weights_shared_of(*out);
    uint64_t changes = atomic_load(&shared->slot_changes);
    if (UNLIKELY(atomic_load(&weights->swept_at) != changes)) {
        atomic_store(&weights->swept_at, changes);
        if (sweep_cache(weights, shared))
            TRY(leftovers_release(wait));
    }
    return RLSHM_OK;
}

void rlshm_weights_close(rlshm_weights *weights) {
    if (weights)
        resource_deinit(&weights->resource);
    free(weights);
}

static void weights_close_at(rlshm_weights **weights) {
    rlshm_weights_close(*weights);
}

rlshm_result weights_init(rlshm_weights *weights, rlshm_job *job, uint32_t kind, const char *name,
                          open_flags flags, shared_options options, waiter *wait) {
    weights->resource.unmap_extras = unmap_extras;
    TRY(resource_init(&weights->resource, job, kind,
                      kind == KIND_SHARED ? SHARED_KIND_NAME : WEIGHTS_KIND_NAME, name));
    return open_by_name(weights, flags, options, wait);
}

rlshm_result weights_choose_device(int device, bool legacy_ipc, weights_options *out) {
    gpu_identity gpu;
    *out = (weights_options){0};
    if (device == RLSHM_HOST)
        return legacy_ipc ? fail(RLSHM_E_SCHEMA, "legacy_ipc= needs a device=") : RLSHM_OK;
    TRY(GPU(identify, device, &gpu));
    *out = (weights_options){.gpu = gpu.uuid, .legacy_ipc = legacy_ipc || !gpu.shares_by_fd};
    return RLSHM_OK;
}

rlshm_result rlshm_weights_open(rlshm_job *job, const char *name, const rlshm_weights_options *options,
                                rlshm_weights **weights, double timeout_s) {
    AUTO(weights_close_at) rlshm_weights *made = calloc(1, sizeof *made);
    if (!made)
        return fail_memory();
    waiter wait = waiter_start(timeout_s);
    rlshm_weights_options chosen;
    TRY(OPTIONS_READ(&chosen, options));
    weights_options wanted;
    rlshm_result result = weights_choose_device(chosen.device, chosen.legacy_ipc, &wanted);
    if (result != RLSHM_OK)
        return fail_within(result, "weights \"%s\"", name);
    TRY(weights_init(made, job, KIND_WEIGHTS, name, OPEN_CREATE | OPEN_AWAIT,
                     (shared_options){.placement = wanted}, &wait));
    *weights = TAKE(made);
    return RLSHM_OK;
}

const char *rlshm_weights_name(const rlshm_weights *weights) {
    return weights->resource.name;
}

const char *rlshm_weights_handle(const rlshm_weights *weights) {
    return weights->resource.handle;
}

rlshm_result weights_await(rlshm_weights *weights, uint64_t version, waiter *wait, binding **binding,
                           uint64_t *newest) {
    for (;;) {
        TRY(weights_acquire(weights, wait, binding));
        weights_shared *shared = weights_shared_of(*binding);
        *newest = atomic_load(&shared->newest);
        if (LIKELY(newest_version(*newest) >= version))
            return RLSHM_OK;
        TRY(job_require_supervisor(weights->resource.job, wait));
        TRY(leftovers_release(wait)); /* the publisher may need the memory of a view that was dropped */
        TRY(waiter_sleep(wait, &shared->published, "version %" PRIu64 " of %s \"%s\"", version,
                         weights->resource.kind_name, weights->resource.name));
    }
}

rlshm_result rlshm_weights_wait(rlshm_weights *weights, uint64_t version, uint64_t *newest,
                                double timeout_s) {
    waiter wait = waiter_start(timeout_s);
    binding *binding;
    uint64_t seen;
    TRY(weights_await(weights, version, &wait, &binding, &seen));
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
        binding *binding;
        TRY(weights_acquire(weights, &wait, &binding));
        weights_shared *shared = weights_shared_of(binding);
        int have = 0;
        for (size_t client = 0; client < MAX_CLIENTS; client++) {
            _Atomic uint64_t *taken = client == binding->client_slot ? shared->loaded_by : shared->adopted_by;
            have += atomic_load(&taken[client]) >= MAX(version, 1);
        }
        if (have >= readers)
            return RLSHM_OK;
        TRY(job_require_supervisor(weights->resource.job, &wait));
        TRY(waiter_sleep(&wait, &shared->adopted,
                         "%d readers to take version %" PRIu64 " of weights \"%s\" (%d have)", readers,
                         version, weights->resource.name, have));
    }
}
