/* Versions that are kept under names. The names are in the resource's spec, so they outlive the supervisor.
 */
#include "base/error.h"
#include "base/text.h"
#include "weights/server/server.h"

server_segment *buffer_of_version(const server_resource *weights, uint64_t version) {
    server_segment *each = version ? weights->segments : NULL;
    while (each && (each->record->slot == 0 || each->record->attributes[ATTRIBUTE_VERSION] != version))
        each = each->next;
    return each;
}

static kept_version *find_name(const server_resource *weights, const char *name) {
    kept_version *kept = kept_of(weights);
    for (size_t i = 0; kept && i < RLSHM_MAX_KEPT; i++)
        if (kept[i].version && strcmp(kept[i].name, name) == 0)
            return &kept[i];
    return NULL;
}

static rlshm_result check_name(const weights_name_request *request) {
    if (request->kept.name[RLSHM_MAX_NAME])
        return fail(RLSHM_E_SCHEMA, "the request has no name");
    return name_check("kept version", request->kept.name, "");
}

static rlshm_result require_name(const server_resource *weights, const weights_name_request *request,
                                 kept_version **out) {
    TRY(check_name(request));
    *out = find_name(weights, request->kept.name);
    return *out ? RLSHM_OK : fail(RLSHM_E_NOT_FOUND, "no version is kept as \"%s\"", request->kept.name);
}

/* A spare buffer may still have an old version, but only by chance, so it does not count. */
static rlshm_result require_version(const server_resource *weights, uint64_t version, server_segment **out) {
    buffer_usage usage;
    find_busy_buffers(weights, &usage);
    *out = buffer_of_version(weights, version);
    if (*out && usage.busy[(*out)->record->slot])
        return RLSHM_OK;
    uint64_t newest = newest_version(newest_recorded(weights));
    if (newest == 0)
        return fail(RLSHM_E_NOT_FOUND, "there is no version yet: publish one first");
    return fail(RLSHM_E_NOT_FOUND,
                "version %" PRIu64 " is not in memory: the newest is %" PRIu64
                ", and only keep() saves an earlier one",
                version, newest);
}

rlshm_result kept_serve_find(server_resource *weights, const server_call *call) {
    const weights_name_request *request = call->fields;
    kept_version *named = NULL;
    server_segment *buffer;
    if (!request->kept.version)
        TRY(require_name(weights, request, &named));
    uint64_t version = named ? named->version : request->kept.version;
    if (named && !buffer_of_version(weights, version))
        return fail(RLSHM_E_GONE, "\"%s\" was shared by legacy CUDA IPC, and was lost: release it",
                    named->name);
    TRY(require_version(weights, version, &buffer));
    ((weights_find_reply *)call->reply->fields)->pin = newest_of(version, buffer->record->slot);
    return RLSHM_OK;
}

static rlshm_result add_name(server_resource *weights, const char *name, kept_version **out) {
    resource_record *record = weights->record;
    if (!kept_of(weights)) {
        memset(record->spec + record->spec_bytes, 0, sizeof(weights_spec) - record->spec_bytes);
        atomic_store(&record->spec_bytes, sizeof(weights_spec));
    }
    kept_version *kept = ((weights_spec *)record->spec)->kept;
    for (*out = kept; *out < kept + RLSHM_MAX_KEPT; ++*out)
        if (!(*out)->version) {
            memcpy((*out)->name, name, sizeof kept->name);
            return RLSHM_OK;
        }
    return fail(RLSHM_E_NO_SPACE, "%d versions are kept already: release one", RLSHM_MAX_KEPT);
}

rlshm_result kept_serve_keep(server_resource *weights, const server_call *call) {
    const weights_name_request *request = call->fields;
    uint64_t version =
        request->kept.version ? request->kept.version : newest_version(newest_recorded(weights));
    if (weights->record->kind != KIND_WEIGHTS)
        return fail(RLSHM_E_SCHEMA, "it has no versions to keep");
    TRY(check_name(request));
    TRY(require_version(weights, version, &(server_segment *){NULL}));
    kept_version *named = find_name(weights, request->kept.name);
    if (named && named->version != version && !request->replaces)
        return fail(RLSHM_E_SCHEMA,
                    "version %" PRIu64 " is kept as \"%s\" already: pass replace=True to let it go",
                    (uint64_t)named->version, named->name);
    if (!named)
        TRY(add_name(weights, request->kept.name, &named));
    atomic_store(&named->version, version);
    fault_point("supervisor.kept");
    ((weights_commit_reply *)call->reply->fields)->version = version;
    return RLSHM_OK;
}

rlshm_result kept_serve_release(server_resource *weights, const server_call *call) {
    kept_version *named;
    rlshm_result result = require_name(weights, call->fields, &named);
    if (result != RLSHM_OK)
        return call->intent[INTENT_BEGUN] ? RLSHM_OK : result;
    call->intent[INTENT_BEGUN] = true;
    atomic_store(&named->version, 0);
    fault_point("supervisor.kept");
    return RLSHM_OK;
}

rlshm_result kept_serve_list(server_resource *weights, const server_call *call) {
    const kept_version *kept = kept_of(weights);
    for (size_t i = 0; kept && i < RLSHM_MAX_KEPT; i++) {
        if (!kept[i].version)
            continue;
        rlshm_kept *listed = (rlshm_kept *)(call->reply->payload + call->reply->payload_bytes);
        listed->version = kept[i].version;
        memcpy(listed->name, kept[i].name, sizeof listed->name);
        call->reply->payload_bytes += sizeof *listed;
    }
    return RLSHM_OK;
}

json_t *kept_describe(const server_resource *weights) {
    json_t *names = json_object();
    const kept_version *kept = kept_of(weights);
    for (size_t i = 0; kept && i < RLSHM_MAX_KEPT; i++)
        if (kept[i].version)
            json_object_set_new(names, kept[i].name, json_integer((json_int_t)kept[i].version));
    return names;
}
