#include "replay/table.h"

#include <fcntl.h>

#include "base/error.h"
#include "base/options.h"
#include "replay/fields/variable.h"
#include "replay/sample/episode_index.h"
#include "tensor/codec.h"

/* A table up to this size has its page tables filled when it is opened. A larger one faults them in as it is
 * used. */
#define PREFAULT_BYTES (4 * GIB)

/* The first thread to get here fixes the object's schema, and with it the order of the fields. */
static rlshm_result set_schema_once(rlshm_table *table, const rlshm_tree *like) {
    rlshm_tree *copy, *none = NULL;
    if (atomic_load(&table->schema))
        return RLSHM_OK;
    TRY(tree_clone(like, &copy));
    if (!atomic_compare_exchange_strong(&table->schema, &none, copy))
        free(copy);
    return RLSHM_OK;
}

static rlshm_result binding_new(rlshm_table *table, const table_spec *spec, const rlshm_tree *like,
                                table_binding **out) {
    AUTO_FREE rlshm_tree *row = NULL, *stored = NULL, *given = NULL;
    table_layout layout;
    TRY(tree_decode(spec->tree, spec->tree_bytes, NULL, 0, &row));
    TRY(schema_of_row(spec, row, &stored));
    if (like)
        TRY(schema_of_row(spec, like, &given));
    like = given;
    TRY(layout_compute(spec, stored, &layout));
    size_t blocks = layout.capacity / ROW_COUNT_BLOCK + 2;
    AUTO_FREE table_binding *binding = calloc(1, sizeof *binding + blocks * sizeof binding->full_blocks[0]);
    if (!binding)
        return fail_memory();
    binding->row_count_blocks = blocks;
    if (like)
        TRY(layout_reorder(&layout, like, &binding->layout));
    TRY(set_schema_once(table, like ? like : stored));
    TRY(layout_reorder(&layout, atomic_load(&table->schema), &binding->layout));
    *out = TAKE(binding);
    return RLSHM_OK;
}

/* The descriptor keeps its number, since other threads may be using it. */
rlshm_result table_find_spill(rlshm_table *table, uint64_t resource_id, waiter *wait) {
    AUTO(reply_deinit) reply folder = {0};
    request ask = {.op = OP_SPILL_DIRECTORY, .subject = resource_id, .keeps_fd = true, .is_query = true};
    TRY(job_call(table->resource.job, &ask, &folder, wait));
    if (!folder.has_fd || !folder.payload)
        return fail(RLSHM_E_CORRUPT, "the supervisor sent no directory of its spilled rows");
    directory *spilled = &table->spill_directory;
    lock_acquire(&table->resource.lock);
    if (spilled->fd >= 0) {
        dup3(folder.fd, spilled->fd, O_CLOEXEC);
    } else {
        spilled->fd = folder.fd;
        folder.has_fd = false;
    }
    snprintf(spilled->path, sizeof spilled->path, "%.*s", (int)folder.payload_bytes, folder.payload);
    lock_release(&table->resource.lock);
    return RLSHM_OK;
}

/* Maps the spill index and opens the spill directory, so that spilled rows can be read without the
 * supervisor. */
static rlshm_result open_spill(rlshm_table *table, const reply *opened, uint64_t index_segment_id,
                               table_binding *binding, waiter *wait) {
    AUTO(reply_deinit) reply index = {0};
    map_request wanted = {.segment_id = index_segment_id};
    request ask = {.op = OP_MAP,
                   .subject = opened->subject,
                   .fields = STRUCT_AT(&wanted),
                   .map_as = MAPPING_READ_ONLY,
                   .is_invalidated_if_lost = true,
                   .is_query = true};
    TRY(job_call(table->resource.job, &ask, &index, wait));
    if (!index.segment || index.segment->bytes < binding->layout.spill.bytes)
        return fail(RLSHM_E_CORRUPT, "the supervisor sent no index of its spilled rows");
    TRY(table_find_spill(table, opened->subject, wait));
    binding->index = (spill_index *)index.segment->base;
    binding->binding.second_segment = TAKE(index.segment);
    return RLSHM_OK;
}

static rlshm_result table_open(rlshm_job *job, rlshm_table *main_table, const char *name,
                               const rlshm_table_options *options, waiter *wait, rlshm_table **out);

static rlshm_result open_frames(rlshm_table *table, waiter *wait) {
    rlshm_table *frames;
    if (table->frames || table->resource.kind != KIND_TABLE)
        return table->frames ? RLSHM_OK : fail(RLSHM_E_CORRUPT, "its options are damaged");
    TRY(table_open(table->resource.job, table, table->resource.name, &(rlshm_table_options){0}, wait,
                   &frames));
    if (!atomic_compare_exchange_strong(&table->frames, &(rlshm_table *){NULL}, frames))
        rlshm_table_close(frames);
    return RLSHM_OK;
}

static void unmap_frames(resource *resource) {
    rlshm_table *frames = ((rlshm_table *)resource)->frames;
    if (frames)
        resource_unmap_if_retired(&frames->resource);
}

/* Just after a clear(), the frames table may belong to the new table. The window's binding is then no longer
 * live, which fetch_shared() checks. */
rlshm_result window_add_frames(rlshm_table *table, waiter *wait, window *window) {
    const frames_layout *wanted = &window->binding->layout.frames;
    table_binding *frames;
    TRY(stale_if_cleared(window->binding->shared,
                         table_acquire(table->frames, UNDEFINED_AWAIT, wait, &frames)));
    bool fits = frames->layout.field_count == frames_column_count(wanted);
    for (size_t i = 0; fits && i < frames->layout.field_count; i++)
        fits = frames->layout.fields[i].bytes == frames_column_bytes(wanted, i);
    if (!fits)
        return resource_add_context(
            &table->resource, fail(RLSHM_E_SCHEMA, "it was made anew with other frames: open it again"));
    window->frames = frames;
    window->first_frame = window_now(frames).first;
    return RLSHM_OK;
}

rlshm_result table_current_window(rlshm_table *table, double timeout_s, window *out) {
    for (waiter wait = waiter_start(timeout_s);;) {
        table_binding *binding;
        TRY(table_acquire(table, UNDEFINED_PEEK, &wait, &binding));
        *out = (window){0};
        rlshm_result result = binding ? window_open(table, binding, &wait, out) : RLSHM_OK;
        if (result == RLSHM_OK)
            result = window_check_live(out);
        fault_point("window.opened");
        if (result != RESULT_STALE)
            return result;
    }
}

/* Takes the job's `resources_lock` too, because resources_unmap_retired() walks the bindings of every object
 * under that lock, from outside any call. */
static void free_old_bindings(rlshm_table *main_table) {
    const binding *current = atomic_load(&main_table->resource.binding);
    const binding *frames = main_table->frames ? atomic_load(&main_table->frames->resource.binding) : NULL;
    if (!((current && current->older) || (frames && frames->older)) ||
        !old_bindings_are_unused(&main_table->bindings))
        return;
    lock_acquire(&main_table->resource.job->resources_lock);
    resource_free_old_bindings(&main_table->resource);
    if (frames)
        resource_free_old_bindings(&main_table->frames->resource);
    lock_release(&main_table->resource.job->resources_lock);
}

/* Takes ownership of `binding`. The replaced binding is freed by a later call of this function, since other
 * threads are likely to be using it now. */
static rlshm_result install_binding(rlshm_table *table, reply *opened, table_binding *binding) {
    rlshm_table *main_table = table->main_table;
    lock_acquire(&main_table->bindings_lock);
    free_old_bindings(main_table);
    table_binding *before = (table_binding *)atomic_load(&table->resource.binding);
    if (before && before->binding.resource_id != opened->subject) {
        given_ids_rewind(&table->given, binding_kept_end(binding, before->lineage, before->origin));
    } else if (before) {
        before->roles = binding->roles;
        before->names_version = atomic_load(&binding->names_version);
    }
    binding->number = main_table->bindings + 1;
    rlshm_result result =
        resource_install(&table->resource, opened, &binding->binding, binding->layout.bytes);
    if ((table_binding *)atomic_load(&table->resource.binding) != before)
        atomic_fetch_add(&main_table->bindings, 1);
    lock_release(&main_table->bindings_lock);
    return result;
}

/* Adds this object's own named fields to the stored ones. The supervisor does not store a read-only client's
 * names, so they apply to that object alone. */
static rlshm_result find_roles(const rlshm_table *table, const table_spec *stored, table_binding *binding) {
    table_spec own, named = *stored;
    TRY(spec_parse(table->options, table->options_bytes, &own));
    spec_add_names(&named, &own);
    roles_find(&named, &binding->layout, &binding->roles);
    binding->names_version = spec_names_version(stored);
    return RLSHM_OK;
}

static rlshm_result install(rlshm_table *table, reply *opened, const table_open_reply *found,
                            const rlshm_tree *like, waiter *wait) {
    table_spec spec;
    table_binding *binding;
    TRY(resource_add_context(&table->resource, spec_parse(opened->payload, opened->payload_bytes, &spec)));
    atomic_store(&table->capacity, spec.options.capacity);
    atomic_store(&table->min_size, spec.options.limits.min_size);
    atomic_store(&table->alpha, spec.options.prioritized ? spec.options.alpha : -1);
    if (!opened->segment)
        return RLSHM_OK;
    TRY(resource_add_context(&table->resource, binding_new(table, &spec, like, &binding)));
    rlshm_result result = find_roles(table, &spec, binding);
    if (result == RLSHM_OK && binding->layout.frames.stacks)
        result = stale_if_cleared(opened->segment->base, open_frames(table, wait));
    if (result == RLSHM_OK && layout_spills(&binding->layout))
        result = open_spill(table, opened, found->index_segment_id, binding, wait);
    if (result != RLSHM_OK) {
        free(binding);
        return result;
    }
    binding->shared = (table_shared *)opened->segment->base;
    binding->lineage = found->lineage;
    binding->origin = binding->shared->origin;
    binding->first_id = binding->shared->first_id;
    binding->loaded_head = binding->shared->loaded_head;
    if (table->resource.job->connection.read_only)
        mapping_protect(opened->segment, ROWS_OFFSET);
    if (spec.options.backing != BACKING_FILE && opened->segment->bytes <= PREFAULT_BYTES)
        mapping_prefault(opened->segment);
    return install_binding(table, opened, binding);
}

/* Sets `*has_fields`, unless that is NULL, to what the supervisor said. */
static rlshm_result open_by_name(rlshm_table *table, open_flags flags, const rlshm_tree *like,
                                 bool await_fields, waiter *wait, bool *has_fields) {
    AUTO_FREE rlshm_tree *schema = NULL;
    if (like) { /* the table's own ragged= may not be known yet, and is applied to the reply */
        TRY(resource_add_context(&table->resource, schema_of_row(&(table_spec){0}, like, &schema)));
        TRY(resource_add_context(&table->resource, schema_check(like = schema)));
    }
    size_t size = table->options_bytes + (like ? tree_encoded_size(like) : 0);
    if (size > MAX_PAYLOAD)
        return resource_add_context(&table->resource,
                                    fail(RLSHM_E_SCHEMA,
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
        table_open_reply found;
        request open = {
            .open_flags = flags, .payload = spec, .payload_bytes = size, .reply_fields = STRUCT_AT(&found)};
        TRY(resource_open(&table->resource, open, &opened, wait));
        if (has_fields)
            *has_fields = opened.segment != NULL;
        rlshm_result result = install(table, &opened, &found, like, wait);
        if (result != RESULT_STALE)
            return result;
    }
}

rlshm_result table_reopen(rlshm_table *table, if_undefined policy, waiter *wait, table_binding **out) {
    for (;;) {
        const rlshm_tree *like = policy == UNDEFINED_WRITE ? atomic_load(&table->schema) : NULL;
        /* A call that waits through many clears must not keep all their bindings. For a frames table these
         * two calls do nothing, since the caller is still using the main table's binding. */
        call_advance(&table->bindings, table->bindings);
        bool has_fields = false;
        TRY(open_by_name(table, 0, like, policy == UNDEFINED_AWAIT, wait, &has_fields));
        fault_point("table.reopened");
        call_advance(&table->bindings, table->bindings);
        *out = (table_binding *)resource_live_binding(&table->resource);
        /* A resize or a restore may have replaced the new binding already. */
        if (*out || (policy == UNDEFINED_PEEK && !has_fields))
            return RLSHM_OK;
        if (!atomic_load(&table->schema))
            return resource_add_context(
                &table->resource, fail(RLSHM_E_SCHEMA, "it has no fields yet: write a row or pass like= "
                                                       "first (in C, call rlshm_table_define)"));
        TRY(waiter_pause(wait, MILLISECOND_NS, "table \"%s\"", table->resource.name));
    }
}

void table_release_old_bindings(rlshm_table *table, const table_binding *binding) {
    /* Load the count first: install_binding() stores the binding, and then the count. */
    uint64_t count = atomic_load(&table->bindings);
    if (atomic_load(&table->resource.binding) == &binding->binding)
        call_advance(&table->bindings, count);
}

rlshm_result table_roles(rlshm_table *table, table_binding *binding, waiter *wait, field_roles *out) {
    if (UNLIKELY(atomic_load(&binding->shared->names_version) != atomic_load(&binding->names_version))) {
        TRY(open_by_name(table, 0, NULL, false, wait, NULL));
        if (resource_live_binding(&table->resource) != &binding->binding)
            return RESULT_STALE;
    }
    lock_acquire(&table->bindings_lock);
    *out = binding->roles;
    lock_release(&table->bindings_lock);
    return RLSHM_OK;
}

void rlshm_table_close(rlshm_table *table) {
    if (!table || atomic_fetch_sub(&table->references, 1) != 1)
        return;
    writer_free(table->own_writer);
    resource_deinit(&table->resource);
    rlshm_table_close(table->frames);
    episode_index_free(table->episode_index);
    episode_index_free(table->stream_index);
    chunk_reader_free(table->idle_reader);
    directory_close(&table->spill_directory);
    free(table->schema);
    free(table);
}

static void table_close_at(rlshm_table **table) {
    rlshm_table_close(*table);
}

/* If `main_table` is not NULL, this opens its frames table. */
static rlshm_result table_open(rlshm_job *job, rlshm_table *main_table, const char *name,
                               const rlshm_table_options *options, waiter *wait, rlshm_table **out) {
    AUTO(table_close_at) rlshm_table *made = calloc(1, sizeof *made);
    if (!made)
        return fail_memory();
    made->references = 1;
    made->spill_directory.fd = -1;
    made->resource.unmap_extras = unmap_frames;
    made->main_table = main_table ? main_table : made;
    TRY(resource_init(&made->resource, job, main_table ? KIND_FRAMES : KIND_TABLE,
                      main_table ? FRAMES_KIND_NAME : TABLE_KIND_NAME, name));
    TRY(resource_add_context(&made->resource,
                             spec_encode_options(options, made->options, &made->options_bytes)));
    TRY(writer_new(made, RLSHM_PLAIN_ROWS, &made->own_writer));
    open_flags flags = 0;
    if (!main_table)
        flags = options->capacity ? OPEN_CREATE | OPEN_AWAIT : OPEN_AWAIT;
    TRY(open_by_name(made, flags, options->like, false, wait, NULL));
    /* Any client may change the limits or the capacity, and that must not keep this object from opening the
     * table again. */
    table_options *kept = (table_options *)made->options;
    kept->capacity = 0;
    kept->limits = (rlshm_limits){0};
    kept->absent &= RLSHM_ALPHA;
    *out = TAKE(made);
    return RLSHM_OK;
}

rlshm_result rlshm_table_open(rlshm_job *job, const char *name, const rlshm_table_options *options,
                              rlshm_table **table, double timeout_s) {
    rlshm_table_options chosen;
    TRY(OPTIONS_READ(&chosen, options));
    waiter wait = waiter_start(timeout_s);
    TRY(table_open(job, NULL, name, &chosen, &wait, table));
    (*table)->is_preloading = chosen.is_preloading;
    return RLSHM_OK;
}

rlshm_result table_request(rlshm_table *table, request message, double timeout_s) {
    for (waiter wait = waiter_start(timeout_s);;) {
        found_resource found;
        TRY(job_find(table->resource.job, table->resource.name, &found, &wait));
        if (found.kind != KIND_TABLE)
            return resource_add_context(&table->resource, fail(RLSHM_E_NOT_FOUND, "it was removed"));
        message.subject = found.id;
        rlshm_result result = job_call(table->resource.job, &message, NULL, &wait);
        if (result != RESULT_STALE)
            return result;
    }
}

rlshm_result rlshm_table_clear(rlshm_table *table, double timeout_s) {
    TRY(job_require_writable(table->resource.job));
    TRY(table_request(table, (request){.op = OP_CLEAR}, timeout_s));
    resources_unmap_retired(table->resource.job);
    return RLSHM_OK;
}

rlshm_result rlshm_table_defined(rlshm_table *table, bool *defined, double timeout_s) {
    ENTER_TABLE(table);
    waiter wait = waiter_start(timeout_s);
    table_binding *binding;
    TRY(table_acquire(table, UNDEFINED_PEEK, &wait, &binding));
    *defined = binding != NULL;
    return RLSHM_OK;
}

rlshm_result rlshm_table_define(rlshm_table *table, const rlshm_tree *like, double timeout_s) {
    ENTER_TABLE(table);
    TRY(job_require_writable(table->resource.job));
    TRY(resource_add_context(&table->resource, tree_check(like)));
    waiter wait = waiter_start(timeout_s);
    return open_by_name(table, 0, like, false, &wait, NULL);
}

rlshm_result rlshm_table_schema(rlshm_table *table, const rlshm_tree **schema, double timeout_s) {
    ENTER_TABLE(table);
    waiter wait = waiter_start(timeout_s);
    table_binding *binding;
    if (!atomic_load(&table->schema))
        TRY(table_acquire(table, UNDEFINED_AWAIT, &wait, &binding));
    *schema = atomic_load(&table->schema);
    return RLSHM_OK;
}

rlshm_result table_require_episodes(const rlshm_table *table, const table_binding *binding) {
    if (binding->layout.has_episodes)
        return RLSHM_OK;
    return resource_add_context(
        &table->resource,
        fail(RLSHM_E_SCHEMA,
             "no field says where an episode ends: add done, terminated "
             "or truncated, name another with episode_end=, or pass episode_end=() for one endless stream"));
}

const char *rlshm_table_name(const rlshm_table *table) {
    return table->resource.name;
}

const char *rlshm_table_handle(const rlshm_table *table) {
    return table->resource.handle;
}

uint64_t rlshm_table_capacity(const rlshm_table *table) {
    return atomic_load(&table->capacity);
}

double rlshm_table_alpha(const rlshm_table *table) {
    return atomic_load(&table->alpha);
}
