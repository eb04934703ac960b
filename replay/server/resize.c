/* Serves OP_RESIZE, for a table or for its frames. The rows keep their ids. snapshot.c and load.c move them.
 */
#include "replay/server/server.h"

rlshm_result resize_await_none(const server_resource *table) {
    return ring_of(table) && atomic_load(&ring_of(table)->is_moving)
               ? fail(RESULT_AGAIN, "table \"%s\" to be resized", table->record->name)
               : RLSHM_OK;
}

typedef struct {
    uint64_t capacity, memory_bytes;
} ring_size;

/* Changes `size` to what a frames table needs once its main table has so many rows. A ring of blocks never
 * loses capacity, since the rows may need all of it. */
static rlshm_result size_for_parent(const server_resource *frames, uint64_t rows, ring_size *size) {
    const server_resource *parent = resource_sibling(frames, KIND_TABLE, frames->record->name);
    table_spec spec;
    table_layout layout;
    if (frames->record->kind != KIND_FRAMES || !parent || !ring_of(parent))
        return fail(RLSHM_E_NOT_FOUND, "it is not the frames of a table that has fields");
    TRY(stored_spec(parent, &spec));
    spec.options.capacity = rows;
    TRY(layout_measure(&spec, &layout));
    size->memory_bytes = layout.frames.memory_bytes;
    if (!layout.frames.is_packed)
        size->capacity = layout.frames.capacity;
    else if (size->memory_bytes)
        size->capacity = MAX(size->capacity, layout.frames.capacity);
    return RLSHM_OK;
}

rlshm_result resize_serve(server_resource *table, const server_call *call) {
    const resize_request *request = call->fields;
    table_spec spec;
    TRY(stored_spec(table, &spec));
    if (request->capacity == 0 || request->capacity > MAX_CAPACITY)
        return fail(RLSHM_E_NO_SPACE, "a table holds 1 to %u rows, not %" PRIu64, MAX_CAPACITY,
                    request->capacity);
    ring_size now = {spec.options.capacity, spec.options.memory_bytes}, wanted = now;
    if (request->is_of_parent)
        TRY(size_for_parent(table, request->capacity, &wanted));
    else
        wanted.capacity = request->capacity;
    bool is_same = wanted.capacity == now.capacity && wanted.memory_bytes == now.memory_bytes;
    if (is_same || (request->only_grows && wanted.capacity <= now.capacity))
        return RLSHM_OK;
    spec.options.memory_bytes = wanted.memory_bytes;
    AUTO_FREE char *resized = malloc(MAX_OPTIONS_BYTES + spec.tree_bytes);
    if (!resized)
        return fail_memory();
    move_plan plan = {.spec = resized,
                      .advice = "the old rows stay until they are copied, so remove something, or start the "
                                "supervisor with more --memory",
                      .snapshot = table_snapshot_to_move,
                      .carry_over = table_carry_over};
    TRY(spec_encode_resized(&spec, wanted.capacity, resized, &plan.spec_bytes));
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
    plan.bytes += layout_spills(&layout) ? segment_size(layout.spill.bytes) : 0;
    return resource_move(table, call, &plan);
}
