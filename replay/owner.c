/* The supervisor's side of a table. A table is declared by its options, and gets its one segment when a
 * client first brings its fields. */
#include "replay/owner.h"

#include "replay/layout.h"
#include "shm/codec.h"
#include "shm/error.h"

#define ADVICE "lower its capacity, remove something, or start the supervisor with more --memory"

static rlshm_result stored_spec(const owned_thing *table, table_spec *out) {
    return spec_parse(table->record->spec, table->record->spec_bytes, out);
}

/* Only the layout's numbers outlast the call. */
static rlshm_result measure(const table_spec *spec, table_layout *out) {
    AUTO_FREE rlshm_tree *schema = NULL;
    TRY(tree_decode(spec->tree, spec->tree_bytes, NULL, 0, &schema));
    return layout_compute(spec, schema, out);
}

static segment_spec segment_for(const table_spec *spec, uint64_t bytes) {
    segment_spec wanted = {.bytes = bytes, .backing = spec->options.backing};
    memcpy(wanted.numa, spec->options.numa, sizeof wanted.numa);
    return wanted;
}

static rlshm_result declare(owned_thing *table, const char *bytes, const table_spec *spec) {
    if (spec->options.capacity == 0 || spec->options.capacity > MAX_CAPACITY)
        return fail(RLSHM_E_NO_SPACE, "a table holds 1 to %u rows, not %" PRIu64, MAX_CAPACITY,
                    spec->options.capacity);
    placement unused;
    TRY(placement_resolve(spec->options.numa, &unused));
    segment_spec headers = segment_for(spec, spec->options.capacity * sizeof(row_header));
    if (spec->tree_bytes == 0)
        TRY(owned_check_size(&headers, ADVICE));
    atomic_store(&table->record->spec_bytes, 0);
    memcpy(table->record->spec, bytes, spec->options_bytes);
    atomic_store(&table->record->spec_bytes, spec->options_bytes);
    table->refused = false;
    return RLSHM_OK;
}

/* The fields count from the moment the segment exists. Until then another client may bring others. */
static rlshm_result define(owned_thing *table, const holder *client, const table_spec *given) {
    table_spec spec;
    table_layout layout;
    TRY(stored_spec(table, &spec));
    spec.tree = given->tree;
    spec.tree_bytes = given->tree_bytes;
    if (spec.options_bytes + spec.tree_bytes > sizeof table->record->spec)
        return fail(RLSHM_E_SCHEMA, "the names and shapes of its fields take more than %zu bytes",
                    MAX_PAYLOAD);
    TRY(measure(&spec, &layout));
    if (!table->growing) {
        atomic_store(&table->record->spec_bytes, spec.options_bytes);
        memcpy(table->record->spec + spec.options_bytes, spec.tree, spec.tree_bytes);
        atomic_store(&table->record->spec_bytes, spec.options_bytes + spec.tree_bytes);
    }
    segment_spec wanted = segment_for(&spec, layout.bytes);
    return owned_grow(table, client, 0, &wanted, ADVICE);
}

static rlshm_result table_create(owned_thing *table, const owner_call *call) {
    table_spec given, stored;
    TRY(spec_parse(call->payload, call->head->payload_bytes, &given));
    /* Options under which the table could not be made do not stand in the way of better ones. */
    bool replaceable = table->refused && !table->segments && !table->growing && !call->client->read_only &&
                       call->head->values[1] & OPEN_CREATE;
    if (table->record->spec_bytes == 0 || replaceable)
        TRY(declare(table, call->payload, &given));
    TRY(stored_spec(table, &stored));
    TRY(spec_agrees(&given, &stored));
    if (!table->segments && given.tree_bytes > 0 && !call->client->read_only) {
        rlshm_result result = define(table, call->client, &given);
        table->refused = result != RLSHM_OK && result != RESULT_AGAIN;
        TRY(result);
    }
    if (!table->segments && (given.options.await_fields || given.tree_bytes > 0))
        return fail(RESULT_AGAIN, "the first write to table \"%s\"", table->record->name);
    call->reply->head.payload_bytes = (uint32_t)table->record->spec_bytes;
    memcpy(call->reply->body, table->record->spec, call->reply->head.payload_bytes);
    return RLSHM_OK;
}

static bool layout_of(const owned_thing *table, table_layout *out) {
    table_spec spec;
    return table->segments && stored_spec(table, &spec) == RLSHM_OK && measure(&spec, out) == RLSHM_OK;
}

/* An id belongs to one writer, so a claim under a noted id is the dead client's and nobody else's. */
static uint64_t table_reap(owned_thing *table, const holder *client) {
    table_layout layout;
    size_t cursor = 0;
    uint64_t voided = 0, run = ledger_next(client->ledger, table->record->id, &cursor);
    if (!run || !layout_of(table, &layout))
        return 0;
    for (; run; run = ledger_next(client->ledger, table->record->id, &cursor))
        for (uint64_t id = run_first(run); id < run_first(run) + MIN(run_count(run), MAX_RUN); id++) {
            voided += row_void(layout_row(&layout, table->segments->segment.base, id % layout.slots), id);
            fault_point("supervisor.reaping");
        }
    return voided;
}

static void table_describe(owned_thing *table, json_t *into) {
    table_spec spec;
    table_layout layout;
    if (stored_spec(table, &spec) != RLSHM_OK)
        return;
    bool defined = layout_of(table, &layout);
    uint64_t head =
        defined ? atomic_load(&((table_shared *)table->segments->segment.base)->head) & INT64_MAX : 0;
    json_object_update_new(into,
                           json_pack("{sI sI sI sI ss?}", "capacity", (json_int_t)spec.options.capacity,
                                     "rows", (json_int_t)MIN(head, spec.options.capacity), "rows_written",
                                     (json_int_t)head, "row_bytes", (json_int_t)(defined ? layout.stride : 0),
                                     "numa", spec.options.numa[0] ? spec.options.numa : NULL));
}

const owner table_owner = {.create = table_create, .reap = table_reap, .describe = table_describe};
