/* The queue as a kind of resource: opening, recovering, loading and describing one. */
#include "config/protocol.h"
#include "store/queue/server/server.h"

static rlshm_result check_spec(const queue_spec *spec) {
    if (spec->group_size > MAX_GROUP_SIZE || spec->weights[sizeof spec->weights - 1] ||
        spec->expire_ns > INT64_MAX || spec->repeats > RLSHM_REPEATS_NEW)
        return fail(RLSHM_E_SCHEMA, "its options are not valid");
    return RLSHM_OK;
}

/* Copies the resource's spec, and fills in the defaults. */
static void copy_spec(queue *queue) {
    memcpy(&queue->spec, queue->heap->resource->record->spec, sizeof queue->spec);
    queue->spec.group_size = MAX(queue->spec.group_size, 1);
    queue->spec.repeats = MAX(queue->spec.repeats, RLSHM_REPEATS_REFUSE);
}

rlshm_result queue_of(server_resource *resource, queue **out) {
    heap *heap;
    TRY(heap_of(resource, &heap));
    *out = heap->kind_state;
    if (LIKELY(*out))
        return RLSHM_OK;
    AUTO_FREE queue *made = calloc(1, sizeof *made);
    if (!made)
        return fail_memory();
    made->heap = heap;
    made->own_entry = index_find(heap, OWN_KEY);
    made->forwarded_ns = clock_ns();
    if (!made->own_entry || made->own_entry->word_count != QUEUE_WORDS)
        return fail(RLSHM_E_CORRUPT, "its own entry is missing");
    copy_spec(made);
    rlshm_result result = queue_rebuild(made);
    if (result != RLSHM_OK) {
        queue_free_groups(made);
        return result;
    }
    heap->kind_state = TAKE(made);
    *out = heap->kind_state;
    return RLSHM_OK;
}

rlshm_result queue_ensure_journal(queue *queue) {
    return queue->spec.durable && !queue->heap->journal ? journal_start(queue->heap) : RLSHM_OK;
}

static const char *first_difference(const queue_spec *given, uint64_t absent, const queue_spec *own) {
    const struct {
        const char *name;
        uint64_t given, own;
        bool must_be_absent;
    } options[] = {{"group_size", given->group_size, own->group_size},
                   {"capacity", given->capacity, own->capacity, absent & RLSHM_CAPACITY},
                   {"max_attempts", given->max_attempts, own->max_attempts, absent & RLSHM_MAX_ATTEMPTS},
                   {"max_lag", given->lag_limit, own->lag_limit, absent & RLSHM_MAX_LAG},
                   {"expire", given->expire_ns, own->expire_ns, absent & RLSHM_EXPIRE},
                   {"durable", given->durable, own->durable},
                   {"repeats", given->repeats, own->repeats}};
    for (size_t i = 0; i < COUNT_OF(options); i++)
        if ((options[i].given || options[i].must_be_absent) && options[i].given != options[i].own)
            return options[i].name;
    return given->weights[0] && strcmp(given->weights, own->weights) != 0 ? "weights" : NULL;
}

/* True while the options can still be set: the queue has only been opened without any, and is unused. */
static bool may_set_options(server_resource *resource, const heap *heap) {
    return memcmp(resource->record->spec, &(queue_spec){0}, sizeof(queue_spec)) == 0 && heap->entries <= 1;
}

/* A journal outlives a power cut by itself. The job's config must too, or another run could take the samples.
 */
static void save_config(const server_resource *queue) {
    const server_resource *config = resource_sibling(queue, KIND_CONFIG, CONFIG_NAME);
    if (config && config->record->spec_bytes)
        resource_checkpoint_soon(queue);
}

/* Gives a new or unused queue the options of the request, or else checks that they are the queue's. Then sees
 * that the queue has its own entry and, if it is durable, its journal. */
rlshm_result queue_serve_open(server_resource *resource, const server_call *call) {
    const queue_open_request *request = call->fields;
    queue_spec given = request->spec;
    heap *heap;
    queue *queue;
    TRY(check_spec(&given));
    TRY(heap_of(resource, &heap));
    bool sets_options =
        call->intent[INTENT_BEGUN] || !resource->record->spec_bytes || may_set_options(resource, heap);
    if (!call->client->read_only && sets_options) {
        if (given.durable) /* fails if there is no state directory */
            TRY(supervisor_spill_root(&(const directory *){NULL}));
        call->intent[INTENT_BEGUN] = true;
        memcpy(resource->record->spec, &given, sizeof given);
        atomic_store(&resource->record->spec_bytes, sizeof given);
        if (given.durable)
            save_config(resource);
    }
    if (!index_find(heap, OWN_KEY)) {
        TRY(index_prepare(heap, call->client));
        TRY(index_add(heap, OWN_KEY, (uint64_t[QUEUE_WORDS]){0}, QUEUE_WORDS, (slab_ref){0},
                      &(entry *){NULL}));
    }
    TRY(queue_of(resource, &queue));
    copy_spec(queue);
    const char *option = first_difference(&given, request->absent, &queue->spec);
    if (option)
        return fail(RLSHM_E_SCHEMA, "it exists with another %s=: open it without options, or remove it first",
                    option);
    return queue_ensure_journal(queue);
}

rlshm_queue_stats queue_stats(const queue *queue) {
    rlshm_queue_stats stats = {.group_size = queue->spec.group_size,
                               .incomplete = queue->lists[FILLING].count,
                               .ready = queue->lists[READY].count,
                               .leased = queue->lists[LEASED].count,
                               .retained = queue->lists[RETAINED].count,
                               .aside = queue->lists[ASIDE].count,
                               .puts = queue_word(queue, PUTS),
                               .duplicates = queue_word(queue, DUPLICATES),
                               .acknowledged = queue_word(queue, ACKNOWLEDGED),
                               .redelivered = queue_word(queue, REDELIVERED),
                               .replayed = queue_word(queue, REPLAYED),
                               .stale = queue_word(queue, STALE),
                               .failed = queue_word(queue, FAILED),
                               .expired = queue_word(queue, EXPIRED),
                               .closed = queue_word(queue, IS_ENDED)};
    for (const entry *each = NULL; (each = mark_after(queue, each));)
        stats.marks++;
    return stats;
}

static uint64_t queue_reap(server_resource *resource, const client_info *client) {
    queue *queue;
    uint64_t returned = queue_of(resource, &queue) == RLSHM_OK ? queue_return_leases(queue, 0, true) : 0;
    return returned + heap_reap(resource, client);
}

static void queue_recover(server_resource *resource) {
    queue *queue;
    if (queue_of(resource, &queue) != RLSHM_OK || queue_ensure_journal(queue) != RLSHM_OK)
        log_line("queue \"%s\": %s", resource->record->name, rlshm_last_error());
    else
        queue_enforce_limits(queue); /* before a publish can reuse a lost version's number */
}

static void queue_rewrite_journal(server_resource *resource) {
    const heap *heap = resource->running;
    if (heap && heap->journal)
        journal_rewrite(heap->journal);
}

/* If the queue's own entry is lost, the new one starts its CLOCK at the wall clock, which is above any value
 * that the old one had. */
static void queue_mend(image *image, const lost_records *lost, size_t count, json_t *loss) {
    json_t *keys = json_object_get(loss, "keys");
    heap_mend(image, lost, count, loss);
    heap_mend_entry(image, OWN_KEY, (uint64_t[QUEUE_WORDS]){[CLOCK] = wall_clock_ns()}, QUEUE_WORDS);
    json_object_set_new(loss, "lost", json_string("samples"));
    for (size_t i = 0; i < json_array_size(keys); i++) { /* from a sample's key to its group's name */
        const char *sample = json_string_value(json_array_get(keys, i));
        json_array_set_new(keys, i, json_string(sample + strnlen(sample, 1 + INDEX_DIGITS)));
    }
}

static void queue_close(server_resource *resource) {
    heap *heap = resource->running;
    AUTO_FREE queue *queue = heap ? heap->kind_state : NULL;
    if (queue)
        queue_free_groups(queue);
    heap_close(resource);
}

static rlshm_result queue_load(const manifest_entry *entry, image **out) {
    queue_spec spec;
    TRY(heap_load(entry, out));
    (*out)->mend = queue_mend;
    if (entry->head.spec_bytes != sizeof spec)
        return fail(RLSHM_E_CORRUPT, "its options are damaged");
    memcpy(&spec, entry->spec, sizeof spec);
    return check_spec(&spec);
}

static void queue_describe(server_resource *resource, json_t *into) {
    static const char *const names[] = RLSHM_QUEUE_STATS;
    queue *queue;
    uint64_t values[COUNT_OF(names)];
    static_assert(sizeof values == sizeof(rlshm_queue_stats), "");
    heap_describe(resource, into);
    if (queue_of(resource, &queue) != RLSHM_OK)
        return;
    rlshm_queue_stats stats = queue_stats(queue);
    memcpy(values, &stats, sizeof values);
    for (size_t i = 0; i < COUNT_OF(names); i++)
        json_object_set_new(into, names[i], json_integer((json_int_t)(values[i] & INT64_MAX)));
    json_object_set_new(into, "durable", json_boolean(queue->spec.durable));
}

const resource_kind queue_kind = {.number = KIND_QUEUE,
                                  .name = "queue",
                                  .amount_key = "puts",
                                  .handlers = queue_handlers,
                                  .begin_request = queue_begin_request,
                                  .end_request = queue_finish_request,
                                  .reap = queue_reap,
                                  .tidy = heap_tidy,
                                  .recover = queue_recover,
                                  .rewrite_journal = queue_rewrite_journal,
                                  .replay_journal = queue_replay_journal,
                                  .close = queue_close,
                                  .snapshot = heap_snapshot,
                                  .load = queue_load,
                                  .describe = queue_describe,
                                  .yieldable = heap_yieldable,
                                  .compact = heap_compact,
                                  .kept_free = heap_kept_free,
                                  .yield = heap_yield};
