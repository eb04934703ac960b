#include "replay/table.h"

#include <fcntl.h>

#include "replay/atlas.h"
#include "shm/codec.h"
#include "shm/error.h"

/* With small pages, the page tables of a larger table are left to fill as it is used. */
#define PREFAULT_BYTES (4 * GIB)

/* The object's order of fields is settled once, by whichever thread gets there first. */
static rlshm_result settle_schema(rlshm_table *table, const rlshm_tree *like) {
    rlshm_tree *copy, *none = NULL;
    if (atomic_load(&table->schema))
        return RLSHM_OK;
    TRY(tree_clone(like, &copy));
    if (!atomic_compare_exchange_strong(&table->schema, &none, copy))
        free(copy);
    return RLSHM_OK;
}

static rlshm_result grip_new(rlshm_table *table, const table_spec *spec, const rlshm_tree *like,
                             table_grip **out) {
    AUTO_FREE rlshm_tree *stored = NULL;
    table_layout layout;
    TRY(tree_decode(spec->tree, spec->tree_bytes, NULL, 0, &stored));
    TRY(layout_compute(spec, stored, &layout));
    size_t blocks = layout.capacity / CENSUS_BLOCK + 2;
    AUTO_FREE table_grip *grip = calloc(1, sizeof *grip + blocks * sizeof grip->whole_blocks[0]);
    if (!grip)
        return fail_memory();
    grip->census_blocks = blocks;
    if (like)
        TRY(layout_reorder(&layout, like, &grip->layout));
    TRY(settle_schema(table, like ? like : stored));
    TRY(layout_reorder(&layout, atomic_load(&table->schema), &grip->layout));
    *out = TAKE(grip);
    return RLSHM_OK;
}

/* The descriptor keeps its number, since other threads may be using it. */
rlshm_result table_find_spill(rlshm_table *table, uint64_t thing_id, waiter *wait) {
    AUTO(reply_deinit) reply folder = {0};
    request ask = {
        .head = {.op = OP_SPILL_DIRECTORY, .subject = thing_id}, .keeps_fd = true, .is_query = true};
    TRY(job_call(table->thing.job, &ask, &folder, wait));
    if (!folder.has_fd || !folder.payload)
        return fail(RLSHM_E_CORRUPT, "the supervisor sent no directory of its spilled rows");
    directory *spilled = &table->spill_directory;
    turn_take(&table->thing.turn);
    if (spilled->fd >= 0) {
        dup3(folder.fd, spilled->fd, O_CLOEXEC);
    } else {
        spilled->fd = folder.fd;
        folder.has_fd = false;
    }
    snprintf(spilled->path, sizeof spilled->path, "%.*s", (int)folder.head.payload_bytes, folder.payload);
    turn_give(&table->thing.turn);
    return RLSHM_OK;
}

/* With its index and its directory, a client reads spilled rows without the supervisor. */
static rlshm_result open_spill(rlshm_table *table, const reply *opened, table_grip *grip, waiter *wait) {
    AUTO(reply_deinit) reply index = {0};
    request ask = {.head = {.op = OP_MAP,
                            .subject = opened->head.subject,
                            .values = {opened->head.values[OPENED_INDEX]}},
                   .map_as = MAPPING_READ_ONLY,
                   .severable = true,
                   .is_query = true};
    TRY(job_call(table->thing.job, &ask, &index, wait));
    if (!index.segment || index.segment->bytes < grip->layout.spill.bytes)
        return fail(RLSHM_E_CORRUPT, "the supervisor sent no index of its spilled rows");
    TRY(table_find_spill(table, opened->head.subject, wait));
    grip->index = (spill_index *)index.segment->base;
    grip->grip.second_segment = TAKE(index.segment);
    return RLSHM_OK;
}

static rlshm_result table_open(rlshm_job *job, rlshm_table *whole, const char *name,
                               const rlshm_table_options *options, waiter *wait, rlshm_table **out);

static rlshm_result open_frames(rlshm_table *table, waiter *wait) {
    rlshm_table *frames;
    if (table->frames || table->thing.kind != KIND_TABLE)
        return table->frames ? RLSHM_OK : fail(RLSHM_E_CORRUPT, "its options are damaged");
    TRY(table_open(table->thing.job, table, table->thing.name, &(rlshm_table_options){0}, wait, &frames));
    if (!atomic_compare_exchange_strong(&table->frames, &(rlshm_table *){NULL}, frames))
        rlshm_table_close(frames);
    return RLSHM_OK;
}

static void shed_frames(thing *thing) {
    rlshm_table *frames = ((rlshm_table *)thing)->frames;
    if (frames)
        thing_shed_if_retired(&frames->thing);
}

/* The two may be of different tables if this one was just replaced, but this one is then no longer live. */
rlshm_result window_add_frames(rlshm_table *table, waiter *wait, window *window) {
    const frames_layout *wanted = &window->grip->layout.frames;
    table_grip *frames;
    TRY(unless_cleared(window->grip->shared, table_acquire(table->frames, UNDEFINED_AWAIT, wait, &frames)));
    bool fits = frames->layout.field_count == wanted->stacks;
    for (size_t i = 0; fits && i < wanted->stacks; i++)
        fits = frames->layout.fields[i].bytes == wanted->frame_bytes[i];
    if (!fits)
        return thing_blame(&table->thing,
                           fail(RLSHM_E_SCHEMA, "it was made anew with other frames: open it again"));
    window->frames = frames;
    window->first_frame = window_now(frames).first;
    return RLSHM_OK;
}

rlshm_result table_look(rlshm_table *table, double timeout_s, window *out) {
    for (waiter wait = waiter_start(timeout_s);;) {
        table_grip *grip;
        TRY(table_acquire(table, UNDEFINED_PEEK, &wait, &grip));
        *out = (window){0};
        rlshm_result result = grip ? window_open(table, grip, &wait, out) : RLSHM_OK;
        if (result != RESULT_STALE)
            return result;
    }
}

/* things_shed() looks at the grips of every object, from outside any call, under the job's turn. */
static void free_old_grips(rlshm_table *whole) {
    const grip *current = atomic_load(&whole->thing.grip);
    const grip *frames = whole->frames ? atomic_load(&whole->frames->thing.grip) : NULL;
    if (!((current && current->older) || (frames && frames->older)) || !old_grips_are_unused(&whole->grips))
        return;
    turn_take(&whole->thing.job->things_turn);
    thing_free_old_grips(&whole->thing);
    if (frames)
        thing_free_old_grips(&whole->frames->thing);
    turn_give(&whole->thing.job->things_turn);
}

/* Takes over `grip`. The grip that it replaces is freed by a later call of this, since other threads are
 * likely to be using that one now. */
static rlshm_result install_grip(rlshm_table *table, reply *opened, table_grip *grip) {
    rlshm_table *whole = table->whole;
    turn_take(&whole->grips_turn);
    free_old_grips(whole);
    table_grip *before = (table_grip *)atomic_load(&table->thing.grip);
    if (before && before->grip.thing_id != opened->head.subject) {
        given_ids_rewind(&table->given, grip_kept_end(grip, before->lineage));
    } else if (before) {
        before->roles = grip->roles;
        before->naming = atomic_load(&grip->naming);
    }
    grip->number = whole->grips + 1;
    rlshm_result result = thing_install(&table->thing, opened, &grip->grip, grip->layout.bytes);
    if ((table_grip *)atomic_load(&table->thing.grip) != before)
        atomic_fetch_add(&whole->grips, 1);
    turn_give(&whole->grips_turn);
    return result;
}

/* The names that a read-only object was given are not stored, and hold for that object alone. */
static rlshm_result find_roles(const rlshm_table *table, const table_spec *stored, table_grip *grip) {
    table_spec own, named = *stored;
    TRY(spec_parse(table->options, table->options_bytes, &own));
    spec_add_names(&named, &own);
    roles_find(&named, &grip->layout, &grip->roles);
    grip->naming = spec_naming(stored);
    return RLSHM_OK;
}

static rlshm_result install(rlshm_table *table, reply *opened, const rlshm_tree *like, waiter *wait) {
    table_spec spec;
    table_grip *grip;
    TRY(thing_blame(&table->thing, spec_parse(opened->payload, opened->head.payload_bytes, &spec)));
    atomic_store(&table->capacity, spec.options.capacity);
    atomic_store(&table->min_size, spec.options.limits.min_size);
    atomic_store(&table->alpha, spec.options.prioritized ? spec.options.alpha : -1);
    if (!opened->segment)
        return RLSHM_OK;
    if (spec.stack_count)
        TRY(unless_cleared(opened->segment->base, open_frames(table, wait)));
    TRY(thing_blame(&table->thing, grip_new(table, &spec, like, &grip)));
    rlshm_result result = find_roles(table, &spec, grip);
    if (result == RLSHM_OK && layout_spills(&grip->layout))
        result = open_spill(table, opened, grip, wait);
    if (result != RLSHM_OK) {
        free(grip);
        return result;
    }
    grip->shared = (table_shared *)opened->segment->base;
    grip->lineage = opened->head.values[OPENED_LINEAGE];
    if (table->thing.job->line.read_only)
        mapping_protect(opened->segment, ROWS_OFFSET);
    if (spec.options.backing != BACKING_FILE && opened->segment->bytes <= PREFAULT_BYTES)
        mapping_prefault(opened->segment);
    return install_grip(table, opened, grip);
}

static rlshm_result open_by_name(rlshm_table *table, open_flags flags, const rlshm_tree *like,
                                 bool await_fields, waiter *wait) {
    if (like)
        TRY(thing_blame(&table->thing, schema_check(like)));
    size_t size = table->options_bytes + (like ? tree_encoded_size(like) : 0);
    if (size > MAX_PAYLOAD)
        return thing_blame(&table->thing, fail(RLSHM_E_SCHEMA,
                                               "the names and shapes of its fields take more than "
                                               "%zu bytes",
                                               MAX_PAYLOAD));
    AUTO_FREE char *spec = malloc(size);
    if (!spec)
        return fail_memory();
    memcpy(spec, table->options, table->options_bytes);
    ((table_options *)spec)->await_fields = await_fields;
    if (like)
        tree_encode(like, NULL, spec + table->options_bytes);
    for (;;) {
        AUTO(reply_deinit) reply opened = {0};
        TRY(thing_open(&table->thing, flags, spec, size, &opened, wait));
        rlshm_result result = install(table, &opened, like, wait);
        if (result != RESULT_STALE)
            return result;
    }
}

rlshm_result table_reopen(rlshm_table *table, if_undefined policy, waiter *wait, table_grip **out) {
    for (;;) {
        const rlshm_tree *like = policy == UNDEFINED_WRITE ? atomic_load(&table->schema) : NULL;
        /* A call that waits through many clears must not keep all their grips. These two do nothing for a
         * table's frames, whose caller is using the table's grip. */
        call_advance(&table->grips, table->grips);
        TRY(open_by_name(table, 0, like, policy == UNDEFINED_AWAIT, wait));
        call_advance(&table->grips, table->grips);
        *out = (table_grip *)thing_live_grip(&table->thing);
        if (*out || policy == UNDEFINED_PEEK)
            return RLSHM_OK;
        if (!atomic_load(&table->schema))
            return thing_blame(&table->thing,
                               fail(RLSHM_E_SCHEMA, "it has no fields yet: write a row or pass like= "
                                                    "first (in C, call rlshm_table_define)"));
        TRY(waiter_pause(wait, MILLISECOND_NS, "table \"%s\"", table->thing.name));
    }
}

void table_keep_only(rlshm_table *table, const table_grip *grip) {
    uint64_t count = atomic_load(&table->grips); /* before the grip, which is stored before the count */
    if (atomic_load(&table->thing.grip) == &grip->grip)
        call_advance(&table->grips, count);
}

rlshm_result table_roles(rlshm_table *table, table_grip *grip, waiter *wait, field_roles *out) {
    if (UNLIKELY(atomic_load(&grip->shared->naming) != atomic_load(&grip->naming))) {
        TRY(open_by_name(table, 0, NULL, false, wait));
        if (thing_live_grip(&table->thing) != &grip->grip)
            return RESULT_STALE;
    }
    turn_take(&table->grips_turn);
    *out = grip->roles;
    turn_give(&table->grips_turn);
    return RLSHM_OK;
}

void rlshm_table_close(rlshm_table *table) {
    if (!table || atomic_fetch_sub(&table->references, 1) != 1)
        return;
    writer_free(table->own_writer);
    thing_deinit(&table->thing);
    rlshm_table_close(table->frames);
    atlas_free(table->atlas);
    chunk_reader_free(table->idle_reader);
    directory_close(&table->spill_directory);
    courier_deinit(&table->courier);
    free(table->schema);
    free(table);
}

static void table_close_at(rlshm_table **table) {
    rlshm_table_close(*table);
}

/* With `whole`, it opens the frames of that table. */
static rlshm_result table_open(rlshm_job *job, rlshm_table *whole, const char *name,
                               const rlshm_table_options *options, waiter *wait, rlshm_table **out) {
    AUTO(table_close_at) rlshm_table *made = calloc(1, sizeof *made);
    if (!made)
        return fail_memory();
    made->references = 1;
    made->spill_directory.fd = -1;
    made->thing.shed = shed_frames;
    made->whole = whole ? whole : made;
    thing_kind kind = whole ? KIND_FRAMES : KIND_TABLE;
    TRY(thing_init(&made->thing, job, kind, name));
    TRY(thing_blame(&made->thing, spec_encode_options(options, made->options, &made->options_bytes)));
    TRY(writer_new(made, RLSHM_PLAIN_ROWS, &made->own_writer));
    open_flags flags = kind_is_part(kind) ? 0 : options->capacity ? OPEN_CREATE | OPEN_AWAIT : OPEN_AWAIT;
    TRY(open_by_name(made, flags, options->like, false, wait));
    /* Any client may change the limits, and that must not keep this object from opening the table again. */
    table_options *kept = (table_options *)made->options;
    kept->limits = (rlshm_limits){0};
    kept->absent &= RLSHM_ALPHA;
    *out = TAKE(made);
    return RLSHM_OK;
}

rlshm_result rlshm_table_open(rlshm_job *job, const char *name, const rlshm_table_options *options,
                              rlshm_table **table, double timeout_s) {
    waiter wait = waiter_start(timeout_s);
    TRY(table_open(job, NULL, name, options ? options : &(rlshm_table_options){0}, &wait, table));
    (*table)->is_preloading = options && options->is_preloading;
    return RLSHM_OK;
}

rlshm_result table_ask(rlshm_table *table, request asking, reply *answer, double timeout_s) {
    for (waiter wait = waiter_start(timeout_s);; reply_deinit(answer)) {
        AUTO(reply_deinit) reply found = {0};
        TRY(job_call(table->thing.job,
                     &(request){.head.op = OP_FIND, .name = table->thing.name, .is_query = true}, &found,
                     &wait));
        if (found.head.values[0] != KIND_TABLE)
            return thing_blame(&table->thing, fail(RLSHM_E_NOT_FOUND, "it was removed"));
        asking.head.subject = found.head.subject;
        rlshm_result result = job_call(table->thing.job, &asking, answer, &wait);
        if (result != RESULT_STALE)
            return result;
    }
}

rlshm_result rlshm_table_clear(rlshm_table *table, double timeout_s) {
    AUTO(reply_deinit) reply answer = {0};
    TRY(job_require_writable(table->thing.job));
    TRY(table_ask(table, (request){.head.op = OP_RENEW}, &answer, timeout_s));
    things_shed(table->thing.job);
    return RLSHM_OK;
}

rlshm_result rlshm_table_defined(rlshm_table *table, bool *defined, double timeout_s) {
    ENTER_TABLE(table);
    waiter wait = waiter_start(timeout_s);
    table_grip *grip;
    TRY(table_acquire(table, UNDEFINED_PEEK, &wait, &grip));
    *defined = grip != NULL;
    return RLSHM_OK;
}

rlshm_result rlshm_table_define(rlshm_table *table, const rlshm_tree *like, double timeout_s) {
    ENTER_TABLE(table);
    TRY(job_require_writable(table->thing.job));
    TRY(thing_blame(&table->thing, tree_check(like)));
    waiter wait = waiter_start(timeout_s);
    return open_by_name(table, 0, like, false, &wait);
}

rlshm_result rlshm_table_schema(rlshm_table *table, const rlshm_tree **schema, double timeout_s) {
    ENTER_TABLE(table);
    waiter wait = waiter_start(timeout_s);
    table_grip *grip;
    if (!atomic_load(&table->schema))
        TRY(table_acquire(table, UNDEFINED_AWAIT, &wait, &grip));
    *schema = atomic_load(&table->schema);
    return RLSHM_OK;
}

rlshm_result table_require_episodes(const rlshm_table *table, const table_grip *grip) {
    if (grip->layout.has_episodes)
        return RLSHM_OK;
    return thing_blame(
        &table->thing,
        fail(RLSHM_E_SCHEMA,
             "no field says where an episode ends: add done, terminated "
             "or truncated, name another with episode_end=, or pass episode_end=() for one endless stream"));
}

const char *rlshm_table_name(const rlshm_table *table) {
    return table->thing.name;
}

const char *rlshm_table_handle(const rlshm_table *table) {
    return table->thing.handle;
}

uint64_t rlshm_table_capacity(const rlshm_table *table) {
    return atomic_load(&table->capacity);
}

double rlshm_table_alpha(const rlshm_table *table) {
    return atomic_load(&table->alpha);
}
