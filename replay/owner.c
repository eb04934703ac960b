/* The supervisor's side of a table. A table is declared by its options, and gets its ring when a
 * client first brings its fields. */
#include "replay/owner.h"

#include <fcntl.h>

#include "replay/owner_options.h"
#include "replay/spiller.h"
#include "shm/codec.h"
#include "shm/error.h"

#define ADVICE "pass memory= to spill to disk, lower its capacity, or start the supervisor with more --memory"

rlshm_result stored_spec(const owned_thing *table, table_spec *out) {
    options_finish_rewrite(table);
    return spec_parse(table->record->spec, table->record->spec_bytes, out);
}

rlshm_result layout_measure(const table_spec *spec, table_layout *out) {
    AUTO_FREE rlshm_tree *schema = NULL;
    TRY(tree_decode(spec->tree, spec->tree_bytes, NULL, 0, &schema));
    return layout_compute(spec, schema, out);
}

bool layout_of(const owned_thing *table, table_layout *out) {
    table_spec spec;
    return ring_of(table) && stored_spec(table, &spec) == RLSHM_OK && layout_measure(&spec, out) == RLSHM_OK;
}

segment_spec ring_spec(const table_spec *spec, uint64_t bytes) {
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
    uint64_t least = spec->options.capacity * sizeof(row_header), memory = spec->options.memory_bytes;
    if (memory)
        TRY(owned_spill_root(&(const directory *){NULL}));
    segment_spec headers = ring_spec(spec, memory ? MIN(memory, least) : least);
    if (spec->tree_bytes == 0)
        TRY(owned_check_size(&headers, ADVICE));
    atomic_store(&table->record->spec_bytes, 0);
    memcpy(table->record->spec, bytes, spec->options_bytes);
    atomic_store(&table->record->spec_bytes, spec->options_bytes);
    table->refused = false;
    return RLSHM_OK;
}

/* One may be there already, for these fields or for others that came to nothing. */
static rlshm_result prepare_index(owned_thing *table, const holder *client, const table_layout *layout) {
    owned_segment *index = owned_segment_at(table, SLOT_INDEX);
    if (index && index->segment.bytes == segment_size(layout->spill.bytes))
        return RLSHM_OK;
    if (index)
        owned_retire(table, index);
    if (!layout_spills(layout))
        return RLSHM_OK;
    TRY(spiller_check_disk(layout));
    segment_spec wanted = index_spec(layout);
    return owned_grow(table, client, SLOT_INDEX, &wanted, ADVICE);
}

static rlshm_result define(owned_thing *table, const holder *client, const table_spec *given);

/* It is made before the table's ring, so a table that has fields has its frames. One may be there already,
 * for these fields or for others that came to nothing. */
static rlshm_result prepare_frames(owned_thing *table, const holder *client, const table_spec *spec,
                                   const frames_layout *frames) {
    rlshm_node nodes[1 + MAX_STACKS] = {{.kind = RLSHM_TUPLE, .children = (uint32_t)frames->stacks}};
    rlshm_tree row = {nodes, 1 + frames->stacks};
    for (size_t i = 0; i < frames->stacks; i++)
        nodes[1 + i].array = (rlshm_array){NULL, RLSHM_UINT8, 1, (const int64_t *)&frames->frame_bytes[i]};
    struct {
        table_options options;
        char tree[KIB];
    } wanted = {{.capacity = frames->capacity,
                 .memory_bytes = frames->memory_bytes,
                 .backing = spec->options.backing}};
    memcpy(wanted.options.numa, spec->options.numa, sizeof wanted.options.numa);
    tree_encode(&row, NULL, wanted.tree);
    size_t size = sizeof wanted.options + tree_encoded_size(&row);
    table_spec given;
    TRY(spec_parse((char *)&wanted, size, &given));

    owned_thing *part = owned_part(table);
    bool fits =
        part && part->record->spec_bytes == size && memcmp(part->record->spec, (char *)&wanted, size) == 0;
    if (!fits && part && part->growing)
        return fail(RESULT_AGAIN, "memory for \"%s\" to be reserved", table->record->name);
    if (!fits) {
        TRY(owned_add_part(table, KIND_FRAMES, &part));
        TRY(declare(part, (char *)&wanted, &given));
    }
    rlshm_result result = ring_of(part) ? RLSHM_OK : define(part, client, &given);
    return result == RLSHM_OK || result == RESULT_AGAIN ? result : fail_within(result, "its frames");
}

/* The fields count from the moment the ring exists. Until then another client may bring others. */
static rlshm_result define(owned_thing *table, const holder *client, const table_spec *given) {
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
    return owned_grow(table, client, SLOT_RING, &wanted, ADVICE);
}

static rlshm_result table_create(owned_thing *table, const owner_call *call) {
    table_spec given, stored;
    TRY(spec_parse(call->payload, call->head->payload_bytes, &given));
    /* Options under which the table could not be made do not stand in the way of better ones. */
    bool replaceable = table->refused && !ring_of(table) && !table->growing && !call->client->read_only &&
                       call->head->values[1] & OPEN_CREATE;
    if (table->record->spec_bytes == 0 || replaceable)
        TRY(declare(table, call->payload, &given));
    TRY(stored_spec(table, &stored));
    TRY(spec_agrees(&given, &stored));
    TRY(options_add_names(table, &given, call->client->read_only));
    if (!ring_of(table) && given.tree_bytes > 0 && !call->client->read_only) {
        rlshm_result result = define(table, call->client, &given);
        table->refused = result != RLSHM_OK && result != RESULT_AGAIN;
        if (table->refused && table->segments && !table->growing)
            owned_retire(table, table->segments); /* its index */
        if (table->refused && !table->growing)
            owned_remove_part(table);
        TRY(result);
    }
    if (!ring_of(table) && (given.options.await_fields || given.tree_bytes > 0))
        return fail(RESULT_AGAIN, "the first write to table \"%s\"", table->record->name);
    options_publish(table);
    owned_segment *index = ring_of(table) ? owned_segment_at(table, SLOT_INDEX) : NULL;
    if (index) {
        TRY(spiller_start(table));
        call->reply->head.values[OPENED_INDEX] = index->record->id;
    }
    call->reply->head.values[OPENED_LINEAGE] = table->record->lineage;
    call->reply->head.payload_bytes = (uint32_t)table->record->spec_bytes;
    memcpy(call->reply->body, table->record->spec, call->reply->head.payload_bytes);
    return RLSHM_OK;
}

static rlshm_result table_request(owned_thing *table, const owner_call *call) {
    if (call->head->op == OP_LIMITS)
        return options_serve_limits(table, call);
    if (call->head->op != OP_SPILL_DIRECTORY || !table->running)
        return fail(RLSHM_E_SCHEMA, "the request is unknown");
    const directory *spilled = spiller_directory(table->running);
    call->reply->head.payload_bytes = (uint32_t)snprintf(call->reply->body, PATH_MAX, "%s", spilled->path);
    *call->fd = openat(spilled->fd, ".", O_PATH | O_CLOEXEC);
    return *call->fd < 0 ? fail_errno("cannot open %s", spilled->path) : RLSHM_OK;
}

/* A checkpoint does not outlive its supervisor, so neither does its hold. */
static void table_recover(owned_thing *table) {
    options_finish_rewrite(table);
    table_shared *shared = ring_of(table);
    if (!shared)
        return;
    atomic_store(&shared->checkpoint_hold, 0);
    event_signal(&shared->room);
    options_publish(table);
    if (owned_segment_at(table, SLOT_INDEX) && spiller_start(table) != RLSHM_OK)
        log_line("table \"%s\" cannot spill: %s", table->record->name, rlshm_last_error());
}

/* An id belongs to one writer, so a claim under a noted id is the dead client's and nobody else's. */
static uint64_t reap_run(const table_layout *layout, table_shared *shared, uint64_t first, uint64_t count) {
    uint64_t voided = 0;
    for (uint64_t id = first; id < first + count; id++) {
        row_header *row = layout_row(layout, shared, id % layout->slots);
        voided += row_void(row, id);
        fault_point("supervisor.reaping");
        uint64_t stamp = atomic_load(&row->stamp); /* with a newer id, this one may have been spilled */
        if (layout_is_prioritized(layout) && stamp_id(stamp) <= id && stamp != stamp_of(id, ROW_COMMITTED))
            tree_claim(layout_tree(layout, shared), id, 0, false);
    }
    if (layout_is_prioritized(layout))
        tree_refresh_run(layout_tree(layout, shared), first, count);
    return voided;
}

static uint64_t table_reap(owned_thing *table, const holder *client) {
    table_layout layout;
    size_t cursor = 0;
    uint64_t repairs = 0, run = ledger_next(client->ledger, table->record->id, &cursor);
    bool was_updating = false;
    if (!run || !layout_of(table, &layout))
        return 0;
    for (; run; run = ledger_next(client->ledger, table->record->id, &cursor)) {
        was_updating |= run == PRIORITY_NOTE && layout_is_prioritized(&layout);
        if (run != PRIORITY_NOTE)
            repairs += reap_run(&layout, ring_of(table), run_first(run), MIN(run_count(run), MAX_RUN));
    }
    if (was_updating)
        tree_refresh_run(layout_tree(&layout, ring_of(table)), 0, layout.capacity);
    return repairs + was_updating;
}

static void table_describe(owned_thing *table, json_t *into) {
    table_spec spec;
    table_layout layout;
    if (stored_spec(table, &spec) != RLSHM_OK)
        return;
    bool defined = layout_of(table, &layout);
    uint64_t head = defined ? atomic_load(&ring_of(table)->head) & INT64_MAX : 0;
    json_object_update_new(into,
                           json_pack("{sI sI sI sI ss?}", "capacity", (json_int_t)spec.options.capacity,
                                     "rows", (json_int_t)MIN(head, spec.options.capacity), "rows_written",
                                     (json_int_t)head, "row_bytes", (json_int_t)(defined ? layout.stride : 0),
                                     "numa", spec.options.numa[0] ? spec.options.numa : NULL));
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
}

const owner table_owner = {.create = table_create,
                           .request = table_request,
                           .reap = table_reap,
                           .recover = table_recover,
                           .close = spiller_stop,
                           .snapshot = table_snapshot,
                           .load = table_load,
                           .describe = table_describe};
