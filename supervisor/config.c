/* A job's config, as a thing whose spec is the object that a client gave. The supervisor never looks inside.
 */
#include "shm/random.h"
#include "supervisor/state.h"

rlshm_result config_serve(const job_record *job, const owner_call *call) {
    config_action action = (config_action)call->head->values[0];
    owned_thing *config = thing_single(job, KIND_CONFIG);
    if (action != CONFIG_GET && call->client->read_only)
        return fail(RLSHM_E_DENIED, "a read-only attachment cannot change anything");
    if (action == CONFIG_SET || (action == CONFIG_SET_IF_NONE && !config)) {
        manifest_entry given = {{KIND_CONFIG, call->head->payload_bytes, .lineage = random_entropy()},
                                (char *)call->payload};
        snprintf(given.head.name, sizeof given.head.name, "%s", thing_kind_name(KIND_CONFIG));
        return thing_add(job, job->edition, &given, catalogue_next_id(), config, &config);
    }
    if (config) {
        call->reply->head.payload_bytes = (uint32_t)config->record->spec_bytes;
        memcpy(call->reply->body, config->record->spec, call->reply->head.payload_bytes);
    }
    return RLSHM_OK;
}

static uint64_t config_reap(owned_thing *config, const holder *client) {
    (void)config, (void)client;
    return 0;
}

static rlshm_result config_snapshot(owned_thing *config, const manifest_entry *base, snapshot **out) {
    (void)base;
    *out = calloc(1, sizeof **out);
    return *out ? snapshot_copy_spec(*out, config) : fail_memory();
}

static rlshm_result config_load(const manifest_entry *entry, image **out) {
    if (entry->head.chunk_count)
        return fail(RLSHM_E_CORRUPT, "a config has no chunks");
    *out = calloc(1, sizeof **out);
    return *out ? RLSHM_OK : fail_memory();
}

const owner config_owner = {.reap = config_reap, .snapshot = config_snapshot, .load = config_load};
