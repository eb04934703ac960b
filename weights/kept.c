/* Keeping versions under names, finding an earlier version, and publishing one again. */
#include "base/text.h"
#include "weights/weights.h"

static rlshm_result name_request_of(const char *name, uint64_t version, weights_name_request *out) {
    *out = (weights_name_request){.kept.version = version};
    if (name) {
        TRY(name_check("kept version", name, ""));
        memcpy(out->kept.name, name, strlen(name));
    }
    return RLSHM_OK;
}

/* Sends a request to the weights as they are now, also after a restore. */
static rlshm_result ask_weights(rlshm_weights *weights, request ask, reply *out, waiter *wait) {
    for (;;) {
        binding *binding;
        TRY(weights_acquire(weights, wait, &binding));
        ask.subject = binding->resource_id;
        rlshm_result result = job_call(weights->resource.job, &ask, out, wait);
        if (result != RESULT_STALE)
            return result;
        if (out)
            reply_deinit(out);
        TRY(weights_refresh(weights, wait));
    }
}

rlshm_result pin_chosen_version(rlshm_weights *weights, const binding *binding,
                                const rlshm_pull_options *options, hazard_slot *pin, waiter *wait) {
    weights_name_request wanted;
    weights_find_reply found;
    TRY(name_request_of(options->kept, options->version, &wanted));
    request ask = {.op = OP_FIND_VERSION,
                   .subject = binding->resource_id,
                   .fields = STRUCT_AT(&wanted),
                   .reply_fields = STRUCT_AT(&found),
                   .is_query = true};
    do {
        TRY(job_call(weights->resource.job, &ask, NULL, wait));
        fault_point("weights.chosen");
    } while (atomic_exchange(&pin->value, found.pin) != found.pin);
    return RLSHM_OK;
}

rlshm_result rlshm_weights_keep(rlshm_weights *weights, const char *name, uint64_t *version, bool replaces,
                                double timeout_s) {
    waiter wait = waiter_start(timeout_s);
    weights_name_request wanted;
    weights_commit_reply kept;
    TRY(name_request_of(name ? name : "", *version, &wanted));
    wanted.replaces = replaces;
    request ask = {.op = OP_KEEP, .fields = STRUCT_AT(&wanted), .reply_fields = STRUCT_AT(&kept)};
    TRY(ask_weights(weights, ask, NULL, &wait));
    *version = kept.version;
    return RLSHM_OK;
}

rlshm_result rlshm_weights_release(rlshm_weights *weights, const char *name, double timeout_s) {
    waiter wait = waiter_start(timeout_s);
    weights_name_request wanted;
    TRY(name_request_of(name ? name : "", 0, &wanted));
    TRY(ask_weights(weights, (request){.op = OP_STOP_KEEPING, .fields = STRUCT_AT(&wanted)}, NULL, &wait));
    weights_acquire(weights, &wait, &(binding *){NULL}); /* unmaps the version, if that was freed */
    return RLSHM_OK;
}

rlshm_result rlshm_weights_kept(rlshm_weights *weights, rlshm_kept kept[RLSHM_MAX_KEPT], size_t *count,
                                double timeout_s) {
    waiter wait = waiter_start(timeout_s);
    AUTO(reply_deinit) reply listed = {0};
    TRY(ask_weights(weights, (request){.op = OP_LIST_KEPT, .is_query = true}, &listed, &wait));
    *count = MIN(listed.payload_bytes / sizeof *kept, RLSHM_MAX_KEPT);
    for (size_t i = 0; i < *count; i++) {
        memcpy(&kept[i], listed.payload + i * sizeof *kept, sizeof *kept);
        kept[i].name[RLSHM_MAX_NAME] = '\0';
    }
    return RLSHM_OK;
}

rlshm_result rlshm_weights_rollback(rlshm_weights *weights, const char *name, uint64_t *version,
                                    double timeout_s) {
    waiter wait = waiter_start(timeout_s);
    AUTO_VIEW *earlier = NULL;
    uint64_t newest;
    TRY(job_require_writable(weights->resource.job));
    TRY(rlshm_weights_version(weights, &newest, timeout_s));
    if (!name && (*version == 0 || *version > newest))
        return resource_add_context(&weights->resource,
                                    fail(RLSHM_E_NOT_FOUND, "there is no version %" PRIu64 " yet", *version));
    TRY(weights_borrow(weights, (rlshm_pull_options){.kept = name, .version = name ? 0 : *version}, &wait,
                       &earlier));
    return rlshm_weights_publish_with(weights, earlier->stored, NULL, version, waiter_left_s(&wait));
}
