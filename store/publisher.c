/* Publishing a version: the publisher's half of the protocol in versions.h. */
#include "shm/error.h"
#include "store/object.h"
#include "store/weights.h"

#define UNMAP_PATIENCE_NS SECOND_NS

static _Atomic uint64_t tickets;

static rlshm_result ask(rlshm_weights *weights, const grip *grip, uint32_t op, uint64_t ticket,
                        const object_plan *plan, reply *out, waiter *wait) {
    request asking = {
        .head = {.op = op,
                 .subject = grip->thing_id,
                 .values = {ticket, OBJECT_OFFSET + plan->bytes, OBJECT_OFFSET + object_head_bytes(plan)}}};
    return job_call(weights->thing.job, &asking, out, wait);
}

/* The supervisor may have retired buffers to make room. Their memory is free only once this process and
 * the readers have unmapped them, which each does at its next call, or at once if it is waiting. */
static rlshm_result ask_for_buffer(rlshm_weights *weights, grip *held, uint64_t ticket,
                                   const object_plan *plan, reply *out, waiter *wait) {
    uint64_t changes = atomic_load(&weights_shared_of(held)->slot_changes);
    for (int64_t asked_ns = clock_ns();; reply_deinit(out)) {
        rlshm_result result = ask(weights, held, OP_GRANT, ticket, plan, out, wait);
        if (result != RLSHM_E_NO_SPACE || atomic_load(&weights_shared_of(held)->slot_changes) == changes ||
            clock_ns() - asked_ns > UNMAP_PATIENCE_NS)
            return result;
        TRY(weights_acquire(weights, wait, &(grip *){NULL}));
        TRY(waiter_pause(wait, 5 * MILLISECOND_NS, "readers of weights \"%s\" to unmap old buffers",
                         weights->thing.name));
    }
}

static rlshm_result try_publish(rlshm_weights *weights, const object_plan *plan, uint64_t *version,
                                waiter *wait) {
    grip *grip;
    AUTO(note_release_at) note *note = NULL;
    TRY(weights_acquire(weights, wait, &grip));
    TRY(grip_take_note(grip, &note));
    uint64_t ticket = TICKET_BIT | atomic_fetch_add(&tickets, 1);
    atomic_store(&note->value, ticket);

    AUTO(reply_deinit) reply granted = {0}, committed = {0};
    AUTO(mapping_unref_at) mapping *buffer = NULL;
    TRY(ask_for_buffer(weights, grip, ticket, plan, &granted, wait));
    fault_point("weights.granted");
    TRY(weights_map(weights, grip, granted.head.values[0] % MAX_SLOTS, granted.head.values[1], false, wait,
                    &buffer));
    object_data data;
    TRY(buffer_data(weights, grip, granted.head.values[1], buffer, wait, &data));
    if (data.bytes < plan->bytes || buffer->bytes < OBJECT_OFFSET + object_head_bytes(plan))
        return thing_blame(&weights->thing,
                           fail(RLSHM_E_CORRUPT, "the buffer is smaller than was asked for"));
    TRY(thing_blame(&weights->thing, object_write(plan, buffer->base + OBJECT_OFFSET, data)));
    fault_point("weights.filled");
    TRY(ask(weights, grip, OP_COMMIT, ticket, plan, &committed, wait));
    fault_point("weights.committed");
    if (version)
        *version = committed.head.values[0];
    return RLSHM_OK;
}

rlshm_result rlshm_weights_publish(rlshm_weights *weights, const rlshm_tree *tree, rlshm_dtype dtype,
                                   uint64_t *version, double timeout_s) {
    TRY(job_require_writable(weights->thing.job));
    AUTO(object_plan_deinit) object_plan plan = {0};
    TRY(thing_blame(&weights->thing, object_plan_init(&plan, tree, dtype)));
    if (!kind_is_container(tree->nodes[0].kind))
        return thing_blame(&weights->thing, fail(RLSHM_E_SCHEMA, "a version is a dict, list or tuple, not %s",
                                                 kind_name(tree->nodes[0].kind)));
    waiter wait = waiter_start(timeout_s);
    rlshm_result result;
    while ((result = try_publish(weights, &plan, version, &wait)) == RESULT_STALE)
        TRY(weights_refresh(weights, &wait));
    return result;
}
