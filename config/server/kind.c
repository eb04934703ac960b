/* The server side of a job's config: a resource whose spec is the object that a client gave. The supervisor
 * never looks inside that object. */
#include "supervisor/kind.h"
#include "base/error.h"
#include "config/protocol.h"

static rlshm_result serve_get(server_resource *config, const server_call *call) {
    call->reply->payload_bytes = config->record->spec_bytes;
    memcpy(call->reply->payload, config->record->spec, call->reply->payload_bytes);
    return RLSHM_OK;
}

static rlshm_result serve_set(server_resource *config, const server_call *call) {
    const config_set_request *request = call->fields;
    if (request->keeps_older && config->record->spec_bytes)
        return serve_get(config, call);
    return resource_replace(config, call->payload, call->payload_bytes);
}

static rlshm_result config_snapshot(server_resource *config, const manifest_entry *base, snapshot **out) {
    (void)base;
    if (config->record->spec_bytes == 0)
        return RLSHM_OK;
    *out = calloc(1, sizeof **out);
    return *out ? snapshot_copy_spec(*out, config) : fail_memory();
}

static rlshm_result config_load(const manifest_entry *entry, image **out) {
    if (entry->head.chunk_count)
        return fail(RLSHM_E_CORRUPT, "a config has no chunks");
    *out = calloc(1, sizeof **out);
    return *out ? RLSHM_OK : fail_memory();
}

static const request_handler handlers[] = {{.rule = {.op = OP_CONFIG_GET}, .serve = serve_get},
                                           {.rule = {.op = OP_CONFIG_SET,
                                                     .request_bytes = sizeof(config_set_request),
                                                     .has_payload = true,
                                                     .writes = true},
                                            .serve = serve_set},
                                           {{0}}};

const resource_kind config_kind = {.number = KIND_CONFIG,
                                   .name = CONFIG_KIND_NAME,
                                   .fixed_name = CONFIG_NAME,
                                   .handlers = handlers,
                                   .snapshot = config_snapshot,
                                   .load = config_load};
