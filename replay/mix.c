/* Mixes: one batch from several tables or mirrors, each of which draws straight into its own range of rows.
 */
#include "base/options.h"
#include "replay/fields/variable.h"
#include "replay/mirror/mirror.h"

/* A share of a batch that is this close to a whole number of rows is that number. */
#define ROUNDING 1e-6

typedef struct {
    rlshm_table *table; /* also for a mirror; the mix holds a reference */
    rlshm_mirror *mirror;
    double up_to; /* the sum of the shares so far, as a fraction of all */
    rlshm_selection *selection;
    uint16_t outputs[RLSHM_MAX_FIELDS]; /* for each array of the selection, its index in the mix's batch */
} mix_part;

struct rlshm_mix {
    size_t count;
    mix_part parts[]; /* the first one's selection orders the batch */
};

void rlshm_mix_close(rlshm_mix *mix) {
    for (size_t i = 0; mix && i < mix->count; i++) {
        rlshm_selection_close(mix->parts[i].selection);
        rlshm_table_close(mix->parts[i].table);
    }
    free(mix);
}

static void mix_close_at(rlshm_mix **mix) {
    rlshm_mix_close(*mix);
}

/* Finds each field of `part` among those of `other`, and writes its index there to `found`. */
static rlshm_result match_fields(const mix_part *part, const mix_part *other, uint16_t *found) {
    const table_layout *own = &part->selection->outputs, *others = &other->selection->outputs;
    char path[MAX_ENDS_BYTES];
    for (size_t f = 0; f < own->field_count; f++) {
        const rlshm_node *node = &own->schema->nodes[own->fields[f].node];
        const field *same =
            layout_find(others, rlshm_tree_path(own->schema, own->fields[f].node, path, sizeof path));
        if (!same)
            return fail(RLSHM_E_SCHEMA,
                        "table \"%s\" has field %s, and table \"%s\" lacks it: name the fields that they "
                        "share with fields=",
                        part->table->resource.name, path, other->table->resource.name);
        const rlshm_node *partner = &others->schema->nodes[same->node];
        if (!fields_vary_alike(node, partner))
            return fail(RLSHM_E_SCHEMA,
                        "field %s is text, bytes or ragged in only one of tables \"%s\" and \"%s\"", path,
                        part->table->resource.name, other->table->resource.name);
        if (partner->array.dtype != node->array.dtype || !array_has_shape(&node->array, 0, &partner->array))
            return fail(RLSHM_E_SCHEMA, "field %s is %s in table \"%s\" and %s in table \"%s\"", path,
                        ARRAY_TEXT(&node->array), part->table->resource.name, ARRAY_TEXT(&partner->array),
                        other->table->resource.name);
        found[f] = (uint16_t)(same - others->fields);
    }
    return RLSHM_OK;
}

/* Sets `part->outputs`. Keys with dots can give two fields one path, so the pairing is checked both ways. */
static rlshm_result order_fields(mix_part *part, const mix_part *first) {
    uint16_t back[RLSHM_MAX_FIELDS] = {0};
    TRY(match_fields(first, part, back));
    TRY(match_fields(part, first, part->outputs));
    const table_layout *own = &part->selection->outputs, *firsts = &first->selection->outputs;
    const table_layout *longer = own->field_count < firsts->field_count ? firsts : own;
    for (size_t f = 0; f < longer->field_count; f++)
        if ((longer == own ? back[part->outputs[f]] : part->outputs[back[f]]) != f)
            return fail(RLSHM_E_SCHEMA, "two fields have the path %s, so a mix cannot pair them",
                        PATH_TEXT(longer->schema, longer->fields[f].node));
    return RLSHM_OK;
}

static rlshm_result check_parts(const rlshm_mix_part *parts, size_t count, double *total) {
    if (count < 1 || count > RLSHM_MAX_MIXED)
        return fail(RLSHM_E_SCHEMA, "a mix has 1 to %d tables, not %zu", RLSHM_MAX_MIXED, count);
    *total = 0;
    for (const rlshm_mix_part *part = parts; part < parts + count; part++) {
        if (!part->table == !part->mirror)
            return fail(RLSHM_E_SCHEMA, "each part of a mix is either a table or a mirror");
        if (!part->mirror != !parts->mirror ||
            (part->mirror && part->mirror->device != parts->mirror->device))
            return fail(RLSHM_E_SCHEMA, "a mix has only tables, or only mirrors on one GPU");
        if (!(part->share >= 0))
            return fail(RLSHM_E_SCHEMA, "a share is a number of at least 0, not %g", part->share);
        *total += part->share;
    }
    return *total > 0 && isfinite(*total)
               ? RLSHM_OK
               : fail(RLSHM_E_SCHEMA, "the shares of a mix must have a finite sum above 0, not %g", *total);
}

rlshm_result rlshm_mix_open(const rlshm_mix_part *parts, size_t count, const rlshm_selection_options *options,
                            rlshm_mix **mix, double timeout_s) {
    double total = 0, so_far = 0;
    TRY(check_parts(parts, count, &total));
    AUTO(mix_close_at) rlshm_mix *made = calloc(1, sizeof *made + count * sizeof made->parts[0]);
    if (!made)
        return fail_memory();
    waiter wait = waiter_start(timeout_s);
    for (const rlshm_mix_part *given = parts; given < parts + count; given++) {
        mix_part *part = &made->parts[made->count++];
        so_far += given->share;
        *part = (mix_part){.table = given->mirror ? given->mirror->table : given->table,
                           .mirror = given->mirror,
                           .up_to = so_far / total};
        atomic_fetch_add(&part->table->references, 1);
        TRY(selection_open(part->table, options, part->mirror ? part->mirror->selection : NULL,
                           waiter_left_s(&wait), &part->selection));
        TRY(order_fields(part, made->parts));
    }
    *mix = TAKE(made);
    return RLSHM_OK;
}

const rlshm_tree *rlshm_mix_schema(const rlshm_mix *mix) {
    return mix->parts[0].selection->schema;
}

static bool is_prioritized(const mix_part *part) {
    return rlshm_table_alpha(part->table) >= 0;
}

static rlshm_result require_any_prioritized(const rlshm_mix *mix, const char *what) {
    for (size_t i = 0; i < mix->count; i++)
        if (is_prioritized(&mix->parts[i]))
            return RLSHM_OK;
    return fail(RLSHM_E_SCHEMA, "%s needs a table with alpha=, and this mix has none", what);
}

/* The end of a part's range in a batch of `count`. All parts round by one random `offset` in [0, 1), so each
 * gets its share rounded down or up, and exactly its share on average. */
static int64_t range_end(const mix_part *part, int64_t count, double offset) {
    double exact = part->up_to * (double)count, nearest = round(exact);
    return (int64_t)(fabs(exact - nearest) < ROUNDING ? nearest : floor(exact + offset));
}

/* Rows from a table with no priorities need no correction. */
static rlshm_result fill_unit_weights(const rlshm_batch *batch, int64_t count, waiter *wait) {
    rlshm_array weights = {batch->weights, RLSHM_FLOAT32, 1, &count, .device = batch->device};
    AUTO(upload_deinit) upload upload = {0};
    TRY(upload_open(&weights, 1, wait, &upload));
    for (int64_t i = 0; i < count; i++)
        ((float *)upload.on_host->data)[i] = 1;
    return upload_send(&upload);
}

/* Draws the slices from `first` to `end` of the batch. */
static rlshm_result draw_part(const mix_part *part, rlshm_sample_options options, const rlshm_batch *batch,
                              int64_t first, int64_t end, waiter *wait, sample_receipt *receipt) {
    const table_layout *outputs = &part->selection->outputs;
    size_t row = (size_t)(first * MAX(options.slice_len, 1));
    rlshm_array fields[RLSHM_MAX_FIELDS];
    int64_t shapes[RLSHM_MAX_FIELDS][RLSHM_MAX_DIMS];
    for (size_t f = 0; f < outputs->field_count; f++) {
        fields[f] = batch->fields[part->outputs[f]];
        fields[f].shape = memcpy(shapes[f], fields[f].shape, (size_t)fields[f].ndim * sizeof(int64_t));
        shapes[f][0] = end - first;
        if (fields[f].data)
            fields[f].data = (char *)fields[f].data + row * outputs->fields[f].bytes;
    }
    rlshm_batch own = {.fields = fields,
                       .ids = batch->ids ? batch->ids + row : NULL,
                       .weights = batch->weights ? batch->weights + first : NULL,
                       .discounts = batch->discounts ? batch->discounts + row : NULL,
                       .mask = batch->mask ? batch->mask + row : NULL,
                       .device = batch->device};
    if (own.weights && !is_prioritized(part)) {
        if (end > first)
            TRY(fill_unit_weights(&own, end - first, wait));
        own.weights = NULL;
    }
    options.count = end - first;
    options.selection = part->selection;
    return table_draw(part->table, part->mirror, &options, &own, wait, receipt);
}

rlshm_result rlshm_mix_draw(rlshm_mix *mix, const rlshm_sample_options *options, rlshm_batch *batch,
                            int64_t *sources, double timeout_s) {
    rlshm_sample_options chosen;
    TRY(OPTIONS_READ(&chosen, options));
    if (chosen.epoch || chosen.selection || chosen.fresh)
        return fail(RLSHM_E_SCHEMA,
                    "an epoch, a selection or a cursor belongs to one table, so a mix takes none");
    if (batch->weights)
        TRY(require_any_prioritized(mix, "beta="));
    leading_axes lead = sample_axes(&chosen);
    TRY(columns_check_output(&mix->parts[0].selection->outputs, batch->fields, &lead));
    rng random = table_next_rng(mix->parts[0].table);
    double offset = (double)(random_next(&random) >> 44) * 0x1p-20;
    sample_receipt receipts[RLSHM_MAX_MIXED];
    waiter wait = waiter_start(timeout_s);
    batch->count = 0;
    int64_t first = 0;
    for (size_t i = 0; i < mix->count; i++) {
        int64_t end = CLAMP(range_end(&mix->parts[i], chosen.count, offset), first, chosen.count);
        rlshm_result result = draw_part(&mix->parts[i], chosen, batch, first, end, &wait, &receipts[i]);
        for (size_t drawn = 0; result != RLSHM_OK && drawn < i; drawn++)
            sample_refund(mix->parts[drawn].table, &receipts[drawn]);
        TRY(result);
        for (; first < end; first++)
            if (sources)
                sources[first] = (int64_t)i;
    }
    batch->count = chosen.count;
    return RLSHM_OK;
}

/* Updates one table. It gets all the priorities, and skips the other tables' rows, whose ids become -1. */
static rlshm_result update_part(rlshm_mix *mix, size_t part, const int64_t *sources, const rlshm_array *ids,
                                const rlshm_array *priorities, waiter *wait) {
    uint64_t count = array_elements(ids), length = count / (uint64_t)ids->shape[0];
    AUTO_FREE int64_t *own_ids = malloc(count * sizeof *own_ids);
    if (!own_ids)
        return fail_memory();
    for (uint64_t i = 0; i < count; i++)
        own_ids[i] = sources[i / length] == (int64_t)part ? ((const int64_t *)ids->data)[i] : NO_ROW;
    rlshm_array own = {own_ids, RLSHM_INT64, ids->ndim, ids->shape};
    return rlshm_table_update_priorities(mix->parts[part].table, &own, priorities, waiter_left_s(wait));
}

rlshm_result rlshm_mix_update_priorities(rlshm_mix *mix, const int64_t *sources, const rlshm_array *ids,
                                         const rlshm_array *priorities, double timeout_s) {
    TRY(require_any_prioritized(mix, "a priority"));
    TRY(array_check(ids));
    if (ids->dtype != RLSHM_INT64 || ids->ndim < 1 || ids->device || !array_is_dense(ids))
        return fail(RLSHM_E_SCHEMA, "a mix's ids are a dense array of int64 on the host, not %s",
                    ARRAY_TEXT(ids));
    for (int64_t i = 0; i < ids->shape[0]; i++)
        if ((uint64_t)sources[i] >= mix->count)
            return fail(RLSHM_E_SCHEMA, "source %" PRId64 " is not one of this mix's %zu tables", sources[i],
                        mix->count);
    if (array_elements(ids) == 0)
        return RLSHM_OK;
    /* The table with the largest alpha goes first: if it takes the priorities, so do all the others. */
    size_t strictest = 0;
    for (size_t i = 0; i < mix->count; i++)
        if (rlshm_table_alpha(mix->parts[i].table) > rlshm_table_alpha(mix->parts[strictest].table))
            strictest = i;
    waiter wait = waiter_start(timeout_s);
    TRY(update_part(mix, strictest, sources, ids, priorities, &wait));
    for (size_t i = 0; i < mix->count; i++)
        if (i != strictest && is_prioritized(&mix->parts[i]))
            TRY(update_part(mix, i, sources, ids, priorities, &wait));
    return RLSHM_OK;
}
