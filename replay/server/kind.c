/* Tables as a kind of resource: creation, requests, repairs and status. A table is made in two steps.
 * declare() stores its options, and define() creates its ring when a client first brings its fields. */

#include <fcntl.h>

#include "base/error.h"
#include "base/random.h"
#include "replay/fields/variable.h"
#include "replay/server/options.h"
#include "replay/server/spiller.h"
#include "tensor/codec.h"

#define ADVICE "pass memory= to spill to disk, lower its capacity, or start the supervisor with more --memory"

rlshm_result stored_spec(const server_resource *table, table_spec *out) {
    options_finish_rewrite(table);
    return spec_parse(table->record->spec, table->record->spec_bytes, out);
}

rlshm_result layout_measure(const table_spec *spec, table_layout *out) {
    AUTO_FREE rlshm_tree *row = NULL, *schema = NULL;
    TRY(tree_decode(spec->tree, spec->tree_bytes, NULL, 0, &row));
    TRY(schema_of_row(spec, row, &schema));
    return layout_compute(spec, schema, out);
}

bool layout_of(const server_resource *table, table_layout *out) {
    table_spec spec;
    return ring_of(table) && stored_spec(table, &spec) == RLSHM_OK && layout_measure(&spec, out) == RLSHM_OK;
}

segment_spec ring_spec(const table_spec *spec, uint64_t bytes) {
    segment_spec wanted = {.bytes = bytes, .backing = spec->options.backing};
    memcpy(wanted.numa, spec->options.numa, sizeof wanted.numa);
    return wanted;
}

static rlshm_result declare(server_resource *table, const char *bytes, const table_spec *spec) {
    if (spec->options.capacity == 0 || spec->options.capacity > MAX_CAPACITY)
        return fail(RLSHM_E_NO_SPACE, "a table holds 1 to %u rows, not %" PRIu64, MAX_CAPACITY,
                    spec->options.capacity);
    placement unused;
    TRY(placement_resolve(spec->options.numa, &unused));
    uint64_t least = spec->options.capacity * sizeof(row_header), memory = spec->options.memory_bytes;
    if (memory)
        TRY(supervisor_spill_root(&(const directory *){NULL}));
    segment_spec headers = ring_spec(spec, memory ? MIN(memory, least) : least);
    if (spec->tree_bytes == 0)
        TRY(supervisor_check_size(&headers, ADVICE));
    atomic_store(&table->record->spec_bytes, 0);
    memcpy(table->record->spec, bytes, spec->options_bytes);
    atomic_store(&table->record->spec_bytes, spec->options_bytes);
    table->refused = false;
    return RLSHM_OK;
}

/* Creates the spill index if the layout needs one. An index may exist already, from an earlier attempt with
 * these fields or with others. */
static rlshm_result prepare_index(server_resource *table, const client_info *client,
                                  const table_layout *layout) {
    server_segment *index = resource_segment_at(table, SLOT_INDEX);
    if (index && index->segment.bytes == segment_size(layout->spill.bytes))
        return RLSHM_OK;
    if (index)
        resource_retire_segment(table, index);
    if (!layout_spills(layout))
        return RLSHM_OK;
    /* How many blocks a table will need is not known beforehand. */
    if (!((const table_options *)table->record->spec)->holds_blocks)
        TRY(spiller_check_disk(layout, 0));
    segment_spec wanted = index_spec(layout);
    return resource_grow(table, client, SLOT_INDEX, &wanted, ADVICE);
}

static rlshm_result define(server_resource *table, const client_info *client, const table_spec *given);

/* Creates the frames table. That comes before the main ring, so a table that has fields always has its frames
 * table. One may exist already, from an earlier attempt with these fields or with others. */
static rlshm_result prepare_frames(server_resource *table, const client_info *client, const table_spec *spec,
                                   const frames_layout *frames) {
    rlshm_node nodes[1 + MAX_STACKS] = {
        {.kind = RLSHM_TUPLE, .children = (uint32_t)frames_column_count(frames)}};
    rlshm_tree row = {nodes, 1 + nodes[0].children};
    int64_t widths[MAX_STACKS];
    for (size_t i = 0; i < nodes[0].children; i++) {
        widths[i] = (int64_t)frames_column_bytes(frames, i);
        nodes[1 + i].array = (rlshm_array){NULL, RLSHM_UINT8, 1, &widths[i]};
    }
    struct {
        table_options options;
        char tree[KIB];
    } wanted = {{.capacity = frames->capacity,
                 .memory_bytes = frames->memory_bytes,
                 .backing = spec->options.backing,
                 .holds_blocks = frames->is_packed}};
    memcpy(wanted.options.numa, spec->options.numa, sizeof wanted.options.numa);
    tree_encode(&row, NULL, wanted.tree);
    size_t size = sizeof wanted.options + tree_encoded_size(&row);
    table_spec given;
    TRY(spec_parse((char *)&wanted, size, &given));

    server_resource *part = resource_part(table);
    bool fits =
        part && part->record->spec_bytes == size && memcmp(part->record->spec, (char *)&wanted, size) == 0;
    if (!fits && part && part->growing)
        return fail(RESULT_AGAIN, "memory for \"%s\" to be reserved", table->record->name);
    if (!fits) {
        TRY(resource_add_part(table, &part));
        TRY(declare(part, (char *)&wanted, &given));
    }
    rlshm_result result = ring_of(part) ? RLSHM_OK : define(part, client, &given);
    return result == RLSHM_OK || result == RESULT_AGAIN ? result : fail_within(result, "its frames");
}

/* Stores the fields and creates the segments. The fields are fixed only once the ring exists, and until then
 * another client may bring different ones. */
static rlshm_result define(server_resource *table, const client_info *client, const table_spec *given) {
    table_spec spec;
    table_layout layout;
    TRY(stored_spec(table, &spec));
    spec.tree = given->tree;
    spec.tree_bytes = given->tree_bytes;
    if (spec.options_bytes + spec.tree_bytes > sizeof table->record->spec)
        return fail(RLSHM_E_SCHEMA, "the names and shapes of its fields take more than %zu bytes",
                    MAX_PAYLOAD);
    TRY(layout_measure(&spec, &layout));
    if (!table->growing) {
        atomic_store(&table->record->spec_bytes, spec.options_bytes);
        memcpy(table->record->spec + spec.options_bytes, spec.tree, spec.tree_bytes);
        atomic_store(&table->record->spec_bytes, spec.options_bytes + spec.tree_bytes);
        if (layout.frames.stacks)
            TRY(prepare_frames(table, client, &spec, &layout.frames));
        TRY(prepare_index(table, client, &layout));
    }
    segment_spec wanted = ring_spec(&spec, layout.bytes);
    return resource_grow(table, client, SLOT_RING, &wanted, ADVICE);
}

static rlshm_result serve_open(server_resource *table, const server_call *call) {
    table_open_reply *opened = call->reply->fields;
    table_spec given, stored;
    TRY(spec_parse(call->payload, call->payload_bytes, &given));
    /* If the table could not be created with its stored options, a later open may replace them. */
    bool replaceable = table->refused && !ring_of(table) && !table->growing && !call->client->read_only &&
                       call->open_flags & OPEN_CREATE;
    if (table->record->spec_bytes == 0 || replaceable)
        TRY(declare(table, call->payload, &given));
    TRY(stored_spec(table, &stored));
    TRY(spec_agrees(&given, &stored));
    TRY(options_add_names(table, &given, call->client->read_only));
    if (!ring_of(table) && given.tree_bytes > 0 && !call->client->read_only) {
        rlshm_result result = define(table, call->client, &given);
        table->refused = result != RLSHM_OK && result != RESULT_AGAIN;
        if (table->refused && table->segments && !table->growing)
            resource_retire_segment(table, table->segments); /* its index */
        if (table->refused && !table->growing)
            resource_remove_part(table);
        TRY(result);
    }
    if (!ring_of(table) && (given.options.await_fields || given.tree_bytes > 0))
        return fail(RESULT_AGAIN, "the first write to table \"%s\"", table->record->name);
    options_publish(table);
    server_segment *index = ring_of(table) ? resource_segment_at(table, SLOT_INDEX) : NULL;
    if (index) {
        TRY(spiller_start(table));
        opened->index_segment_id = index->record->id;
    }
    /* A table that is restored to before its first write gets a new ring, with its old lineage. */
    if (ring_of(table) && !ring_of(table)->origin)
        ring_of(table)->origin = random_entropy() | 1;
    opened->lineage = table->record->lineage;
    call->reply->payload_bytes = table->record->spec_bytes;
    memcpy(call->reply->payload, table->record->spec, call->reply->payload_bytes);
    return RLSHM_OK;
}

static rlshm_result serve_clear(server_resource *table, const server_call *call) {
    if (table->record->kind != KIND_TABLE)
        return fail(RLSHM_E_SCHEMA, "only a whole table can be cleared");
    TRY(resize_await_none(table));
    call->intent[INTENT_BEGUN] = true;
    return resource_replace(table, table->record->spec, table->record->spec_bytes);
}

static rlshm_result serve_spill_directory(server_resource *table, const server_call *call) {
    if (!table->running)
        return fail(RLSHM_E_SCHEMA, "it does not spill");
    const directory *spilled = spiller_directory(table->running);
    call->reply->payload_bytes = (size_t)snprintf(call->reply->payload, PATH_MAX, "%s", spilled->path);
    *call->fd = openat(spilled->fd, ".", O_PATH | O_CLOEXEC);
    return *call->fd < 0 ? fail_errno("cannot open %s", spilled->path) : RLSHM_OK;
}

/* A checkpoint or a resize does not outlive its supervisor, so neither does its hold. */
static void table_recover(server_resource *table) {
    options_finish_rewrite(table);
    table_shared *shared = ring_of(table);
    if (!shared)
        return;
    atomic_store(&shared->checkpoint_hold, 0);
    atomic_store(&shared->is_moving, false);
    event_signal(&shared->room);
    options_publish(table);
    if (resource_segment_at(table, SLOT_INDEX) && spiller_start(table) != RLSHM_OK)
        log_line("table \"%s\" cannot spill: %s", table->record->name, rlshm_last_error());
}

/* Voids a dead client's claims in one run. An id belongs to one writer, so a claim with an id from the
 * client's hazard slot can be nobody else's. */
static uint64_t reap_run(const table_layout *layout, table_shared *shared, uint64_t first, uint64_t count) {
    uint64_t voided = 0;
    for (uint64_t id = first; id < first + count; id++) {
        row_header *row = layout_row(layout, shared, id % layout->slots);
        voided += row_void(row, id);
        fault_point("supervisor.reaping");
        /* If the slot has a newer id, this row may have been spilled. */
        uint64_t stamp = atomic_load(&row->stamp);
        if (layout_is_prioritized(layout) && stamp_id(stamp) <= id && stamp != stamp_of(id, ROW_COMMITTED))
            priority_tree_claim(layout_tree(layout, shared), id, 0, false);
    }
    if (layout_is_prioritized(layout))
        priority_tree_refresh_run(layout_tree(layout, shared), first, count);
    return voided;
}

static uint64_t table_reap(server_resource *table, const client_info *client) {
    table_layout layout;
    size_t cursor = 0;
    uint64_t repairs = 0, run = hazard_table_next(client->hazards, table->record->id, &cursor);
    bool was_updating = false;
    if (!run || !layout_of(table, &layout))
        return 0;
    for (; run; run = hazard_table_next(client->hazards, table->record->id, &cursor)) {
        was_updating |= run == PRIORITY_HAZARD && layout_is_prioritized(&layout);
        if (run == SEAT_HAZARD && layout.cell_bytes)
            repairs += seats_reap((cell_pool[]){cells_of(&layout, ring_of(table))}, client->slot);
        if (run != PRIORITY_HAZARD && run != SEAT_HAZARD)
            repairs += reap_run(&layout, ring_of(table), run_first(run), MIN(run_count(run), MAX_RUN));
    }
    if (was_updating)
        priority_tree_refresh_run(layout_tree(&layout, ring_of(table)), 0, layout.capacity);
    return repairs + was_updating;
}

/* Counts what the table's shared frames have spilled or lost as the table's own. */
static void add_frames_description(server_resource *frames, json_t *into) {
    static const char *const sums[] = {"spilled_bytes", "lost_rows"};
    AUTO(json_decrefp) json_t *described = json_object();
    spiller_describe(frames->running, described);
    for (size_t i = 0; i < COUNT_OF(sums); i++) {
        json_int_t own = json_integer_value(json_object_get(into, sums[i]));
        json_int_t more = json_integer_value(json_object_get(described, sums[i]));
        json_object_set_new(into, sums[i], json_integer(own + more));
    }
    if (!json_is_string(json_object_get(into, "spill_error")))
        json_object_set(into, "spill_error", json_object_get(described, "spill_error"));
}

static void table_describe(server_resource *table, json_t *into) {
    table_spec spec;
    table_layout layout;
    if (stored_spec(table, &spec) != RLSHM_OK)
        return;
    bool defined = layout_of(table, &layout);
    uint64_t head = defined ? atomic_load(&ring_of(table)->head) & INT64_MAX : 0;
    uint64_t rows = head - oldest_id(defined ? ring_of(table)->first_id : 0, head, spec.options.capacity);
    json_object_update_new(into,
                           json_pack("{sI sI sI sI ss?}", "capacity", (json_int_t)spec.options.capacity,
                                     "rows", (json_int_t)rows, "rows_written", (json_int_t)head, "row_bytes",
                                     (json_int_t)(defined ? layout.stride + layout.cell_bytes : 0), "numa",
                                     spec.options.numa[0] ? spec.options.numa : NULL));
    uint64_t drawn = 0;
    for (size_t i = 0; defined && i < DRAWN_COUNTERS; i++)
        drawn += ring_of(table)->drawn[i].rows;
    json_object_set_new(into, "rows_sampled", json_integer((json_int_t)(drawn & INT64_MAX)));
    const rlshm_limits *limits = &spec.options.limits;
    json_object_update_new(into, json_pack("{so? sI sf sf}", "alpha",
                                           spec.options.prioritized ? json_real(spec.options.alpha) : NULL,
                                           "min_size", (json_int_t)limits->min_size, "samples_per_insert",
                                           limits->samples_per_insert, "tolerance", limits->tolerance));
    if (table->running)
        spiller_describe(table->running, into);
    server_resource *frames = resource_part(table);
    if (frames && frames->running)
        add_frames_description(frames, into);
}

static const request_handler handlers[] = {
    {{OP_OPEN, .reply_bytes = sizeof(table_open_reply), .has_payload = true}, serve_open},
    {{OP_SPILL_DIRECTORY}, serve_spill_directory},
    {{OP_GET_LIMITS, .reply_bytes = sizeof(rlshm_limits)}, options_serve_get_limits},
    {{OP_SET_LIMITS, sizeof(limits_request), .writes = true}, options_serve_set_limits},
    {{OP_CLEAR, .writes = true}, serve_clear},
    {{OP_RESIZE, sizeof(resize_request), .writes = true}, resize_serve},
    {{OP_CURSOR_GET, sizeof(cursor_request), sizeof(cursor_reply), .has_payload = true}, cursors_serve_get},
    {{OP_CURSOR_SET, sizeof(cursor_request), sizeof(cursor_reply), .has_payload = true, .writes = true},
     cursors_serve_set},
    {{OP_CURSOR_REMOVE, .writes = true}, cursors_serve_remove},
    {{0}}};

#define OPERATIONS_OF_BOTH_KINDS                                                                             \
    .handlers = handlers, .reap = table_reap, .recover = table_recover, .close = spiller_stop,               \
    .snapshot = table_snapshot, .load = table_load

const resource_kind table_kind = {.number = KIND_TABLE,
                                  .name = TABLE_KIND_NAME,
                                  .amount_key = "rows",
                                  .describe = table_describe,
                                  OPERATIONS_OF_BOTH_KINDS};

const resource_kind frames_kind = {
    .number = KIND_FRAMES, .name = FRAMES_KIND_NAME, .part_of = KIND_TABLE, OPERATIONS_OF_BOTH_KINDS};
