/* Serves OP_RESIZE, for a table or for its frames. The rows keep their ids. snapshot.c and load.c move them.
 */
#include "replay/server/server.h"

rlshm_result resize_await_none(const server_resource *table) {
    return ring_of(table) && atomic_load(&ring_of(table)->is_moving)
               ? fail(RESULT_AGAIN, "table \"%s\" to be resized", table->record->name)
               : RLSHM_OK;
}

rlshm_result resize_serve(server_resource *table, const server_call *call) {
    const resize_request *request = call->fields;
    uint64_t capacity = request->capacity;
    table_spec spec;
    TRY(stored_spec(table, &spec));
    if (capacity == spec.options.capacity || (request->only_grows && capacity < spec.options.capacity))
        return RLSHM_OK;
    if (capacity == 0 || capacity > MAX_CAPACITY)
        return fail(RLSHM_E_NO_SPACE, "a table holds 1 to %u rows, not %" PRIu64, MAX_CAPACITY, capacity);
    if (spec.options.memory_bytes)
        return fail(RLSHM_E_SCHEMA, "resize() does not go with memory=: copy its rows to a new table");
    AUTO_FREE char *resized = malloc(MAX_OPTIONS_BYTES + spec.tree_bytes);
    if (!resized)
        return fail_memory();
    move_plan plan = {.spec = resized,
                      .advice = "the old rows stay until they are copied, so remove something, or start the "
                                "supervisor with more --memory",
                      .snapshot = table_snapshot_to_move,
                      .carry_over = table_carry_over};
    TRY(spec_encode_resized(&spec, capacity, resized, &plan.spec_bytes));
    if (!ring_of(table))
        return resource_replace(table, resized, plan.spec_bytes);
    memcpy(resized + plan.spec_bytes, spec.tree, spec.tree_bytes);
    plan.spec_bytes += spec.tree_bytes;
    if (plan.spec_bytes > MAX_PAYLOAD)
        return fail(RLSHM_E_SCHEMA, "its fields' names and shapes are too long for it to be resized");
    table_layout layout;
    TRY(spec_parse(resized, plan.spec_bytes, &spec));
    TRY(layout_measure(&spec, &layout));
    plan.bytes = spec.options.backing == BACKING_FILE ? 0 : segment_size(layout.bytes);
    return resource_move(table, call, &plan);
}
