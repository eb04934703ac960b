/* Publishing a version: the publisher's half of the protocol in protocol.h. */
#include "base/options.h"
#include "base/random.h"
#include "weights/weights.h"

#define UNMAP_WAIT_NS SECOND_NS
#define ASK_AGAIN_NS (5 * MILLISECOND_NS)

void draft_deinit(draft *draft) {
    mapping_unref(TAKE(draft->buffer));
    hazard_slot_release(TAKE(draft->hazard));
}

/* True if a buffer other than the newest version's exists. After a grant has failed, such a buffer is one
 * that a reader or another publisher holds, or that is kept, since the supervisor retires the unused ones
 * first. */
static bool has_older_buffers(const weights_shared *shared) {
    uint32_t newest = newest_slot(atomic_load(&shared->newest));
    for (uint32_t slot = 1; slot < MAX_SLOTS; slot++)
        if (slot != newest && atomic_load(&shared->segment_ids[slot]))
            return true;
    return false;
}

/* Asks for a buffer, and retries a refusal for lack of memory while either of two things may free some:
 *
 * - Retired buffers are freed once this process and the readers have unmapped them. Each process does so at
 *   its next call, or at once if it is waiting.
 * - Readers may release old versions. Only a call with a time limit waits for that, because the reader may
 *   be the caller itself.
 *
 * The wait ends before the time is up, so that the caller gets the refusal, which names the readers.
 */
static rlshm_result ask_for_buffer(rlshm_weights *weights, const binding *held, const request *ask,
                                   waiter *wait) {
    const weights_shared *shared = weights_shared_of(held);
    uint64_t changes = atomic_load(&shared->slot_changes);
    for (int64_t changed_ns = 0;;) {
        rlshm_result result = job_call(weights->resource.job, ask, NULL, wait);
        if (result != RLSHM_E_NO_SPACE)
            return result;
        uint64_t changes_now = atomic_load(&shared->slot_changes);
        if (changes_now != changes)
            changed_ns = clock_ns();
        changes = changes_now;
        bool awaits_unmap = changed_ns && clock_ns() - changed_ns <= UNMAP_WAIT_NS;
        bool awaits_readers = wait->timeout_s < RLSHM_FOREVER && has_older_buffers(shared);
        if (!(awaits_unmap || awaits_readers) || waiter_left_ns(wait) < 4 * ASK_AGAIN_NS)
            return result;
        TRY(weights_acquire(weights, wait, &(binding *){NULL}));
        TRY(waiter_pause(wait, ASK_AGAIN_NS, "readers of weights \"%s\" to let go of old versions",
                         weights->resource.name));
    }
}

rlshm_result draft_map(rlshm_weights *weights, draft *draft, waiter *wait) {
    ASSERT(draft->hazard && !draft->buffer);
    return weights_map(weights, draft->binding, draft->slot % MAX_SLOTS, draft->segment_id, MAPPING_SHARED,
                       wait, &draft->buffer);
}

rlshm_result draft_reach(rlshm_weights *weights, draft *draft, int user, waiter *wait) {
    held_buffer buffer = {weights, draft->binding, draft->segment_id, draft->buffer};
    TRY(buffer_data(&buffer, user, wait, &draft->data));
    return draft->data.device && draft->data.device != user ? gpu_await_stream(draft->data.device, wait)
                                                            : RLSHM_OK;
}

rlshm_result draft_begin(rlshm_weights *weights, const object_plan *plan, draft_needs needs, waiter *wait,
                         draft *out) {
    ASSERT(!out->hazard);
    TRY(leftovers_release(wait));
    TRY(weights_acquire(weights, wait, &out->binding));
    TRY(binding_take_hazard(out->binding, &out->hazard));
    out->ticket = TICKET_BIT | random_entropy() % TICKET_BY_GPU;
    if (needs.may_use_gpu || tree_first_gpu(plan->source))
        out->ticket |= TICKET_BY_GPU;
    atomic_store(&out->hazard->value, out->ticket);
    weights_grant_request wanted = {.ticket = out->ticket,
                                    .bytes = OBJECT_OFFSET + plan->bytes,
                                    .head_bytes = OBJECT_OFFSET + object_head_bytes(plan),
                                    .version = needs.version,
                                    .scratch_bytes = needs.scratch_bytes};
    weights_buffer_reply granted;
    request ask = {.op = OP_GRANT,
                   .subject = out->binding->resource_id,
                   .fields = STRUCT_AT(&wanted),
                   .reply_fields = STRUCT_AT(&granted)};
    TRY(ask_for_buffer(weights, out->binding, &ask, wait));
    fault_point("weights.granted");
    out->slot = granted.slot;
    out->segment_id = granted.segment_id;
    TRY(draft_map(weights, out, wait));
    TRY(draft_reach(weights, out, tree_first_gpu(plan->source), wait));
    if (out->data.bytes < plan->bytes || out->buffer->bytes < wanted.head_bytes + needs.scratch_bytes)
        return resource_add_context(&weights->resource,
                                    fail(RLSHM_E_CORRUPT, "the buffer is smaller than was asked for"));
    return RLSHM_OK;
}

rlshm_result draft_commit(rlshm_weights *weights, const draft *draft, const uint64_t *digest,
                          uint64_t *version, waiter *wait) {
    ASSERT(draft->hazard && (draft->ticket & TICKET_BIT));
    weights_commit_request commit = {
        .ticket = draft->ticket, .digest = digest ? MAX(*digest, 1) : 0, .version = *version};
    weights_commit_reply committed;
    request ask = {.op = OP_COMMIT,
                   .subject = draft->binding->resource_id,
                   .fields = STRUCT_AT(&commit),
                   .reply_fields = STRUCT_AT(&committed)};
    fault_point("weights.filled");
    TRY(job_call(weights->resource.job, &ask, NULL, wait));
    fault_point("weights.committed");
    *version = committed.version;
    return RLSHM_OK;
}

rlshm_result weights_digest(rlshm_weights *weights, const binding *binding, uint64_t buffer_id, waiter *wait,
                            uint64_t *digest) {
    weights_digest_request buffer = {.segment_id = buffer_id};
    weights_digest_reply answer;
    request ask = {.op = OP_DIGEST,
                   .subject = binding->resource_id,
                   .fields = STRUCT_AT(&buffer),
                   .reply_fields = STRUCT_AT(&answer)};
    TRY(job_call(weights->resource.job, &ask, NULL, wait));
    *digest = answer.digest;
    return RLSHM_OK;
}

/* Implements `merges_repeats` in rlshm.h. Each commit asks for the version after the one that was compared.
 * So when several ranks commit at once, only one succeeds, and the others compare again. */
static rlshm_result commit_unless_repeated(rlshm_weights *weights, const draft *draft, uint64_t digest,
                                           uint64_t *version, waiter *wait) {
    const weights_shared *shared = weights_shared_of(draft->binding);
    for (;;) {
        uint64_t newest = atomic_load(&shared->newest), number = newest_version(newest), found = 0;
        if (newest_slot(newest) != 0 && number > atomic_load(own_published(draft->binding)))
            TRY(weights_digest(weights, draft->binding,
                               atomic_load(&shared->segment_ids[newest_slot(newest)]), wait, &found));
        if (atomic_load(&shared->newest) != newest)
            continue;
        rlshm_result result = RLSHM_OK;
        if (found != MAX(digest, 1)) {
            number++;
            result = draft_commit(weights, draft, &digest, &number, wait);
        }
        if (result == RLSHM_OK)
            *version = number;
        if (result != RLSHM_E_SCHEMA || atomic_load(&shared->newest) == newest)
            return result;
    }
}

rlshm_result draft_commit_alone(rlshm_weights *weights, const draft *draft, const uint64_t *digest,
                                const rlshm_publish_options *options, uint64_t *version, waiter *wait) {
    if (options->merges_repeats && digest && *version == 0)
        TRY(commit_unless_repeated(weights, draft, *digest, version, wait));
    else
        TRY(draft_commit(weights, draft, digest, version, wait));
    version_raise(own_published(draft->binding), *version);
    return RLSHM_OK;
}

static rlshm_result try_publish(rlshm_weights *weights, const object_plan *plan,
                                const rlshm_publish_options *options, uint64_t *version, waiter *wait) {
    AUTO(draft_deinit) draft draft = {0};
    TRY(draft_begin(weights, plan, (draft_needs){.version = *version}, wait, &draft));
    uint64_t sum, *digest = wants_digest(options->digest, &draft) ? &sum : NULL;
    TRY(resource_add_context(&weights->resource,
                             object_write(plan, draft.buffer->base + OBJECT_OFFSET, draft.data, digest)));
    return draft_commit_alone(weights, &draft, digest, options, version, wait);
}

rlshm_result weights_publish_plan(rlshm_weights *weights, const object_plan *plan,
                                  const rlshm_publish_options *options, uint64_t *version, waiter *wait) {
    rlshm_result result;
    while ((result = try_publish(weights, plan, options, version, wait)) == RESULT_STALE)
        TRY(weights_refresh(weights, wait));
    return result;
}

static rlshm_result plan_version(rlshm_weights *weights, const rlshm_tree *tree,
                                 const rlshm_publish_options *options, waiter *wait, object_plan *plan) {
    TRY(job_require_writable(weights->resource.job));
    TRY(resource_add_context(&weights->resource, version_plan_init(plan, tree, options, false)));
    if (!kind_is_container(tree->nodes[0].kind))
        return resource_add_context(&weights->resource,
                                    fail(RLSHM_E_SCHEMA, "a version is a dict, list or tuple, not %s",
                                         kind_name(tree->nodes[0].kind)));
    for (size_t i = 0; options->shards && !options->group && i < tree->count; i++)
        if (tree->nodes[i].kind == RLSHM_ARRAY &&
            !array_has_shape(&tree->nodes[i].array, 0, &plan->stored.nodes[i].array))
            return resource_add_context(
                &weights->resource,
                fail(RLSHM_E_SCHEMA, "%s is a shard, so group= must name the ranks that have the rest",
                     PATH_TEXT(tree, i)));
    return resource_add_context(&weights->resource, gpu_await_tree(tree, wait));
}

rlshm_result rlshm_weights_publish_with(rlshm_weights *weights, const rlshm_tree *tree,
                                        const rlshm_publish_options *options, uint64_t *version,
                                        double timeout_s) {
    rlshm_publish_options chosen;
    TRY(OPTIONS_READ(&chosen, options));
    AUTO(object_plan_deinit) object_plan plan = {0};
    waiter wait = waiter_start(timeout_s);
    uint64_t number = chosen.version;
    rlshm_result planned = plan_version(weights, tree, &chosen, &wait, &plan);
    if (!chosen.group)
        TRY(planned);
    TRY(chosen.group ? publish_shards(weights, &plan, planned, &chosen, &number, &wait)
                     : weights_publish_plan(weights, &plan, &chosen, &number, &wait));
    if (version)
        *version = number;
    return RLSHM_OK;
}

rlshm_result rlshm_weights_publish(rlshm_weights *weights, const rlshm_tree *tree, rlshm_dtype dtype,
                                   uint64_t *version, double timeout_s) {
    return rlshm_weights_publish_with(weights, tree, &(rlshm_publish_options){.dtype = dtype}, version,
                                      timeout_s);
}
