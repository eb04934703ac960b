/* `rlshm export`. Writers may go on during the export of a table, and the rows that they overwrite are left
 * out. */
#include "tools/cli/progress.h"
#include "tools/convert/exchange.h"

#define DEFAULT_SHARD_BYTES ((uint64_t)5 << 30)
/* How often the rows are listed, if writers overwrite them all before one is read. */
#define ATTEMPTS 3
/* The sizes of variable values show only once they are read, so few are read at a time. */
#define MOST_VARIABLE_ROWS 256

typedef struct {
    rlshm_table *table;
    const rlshm_tree *row;
    size_t *nodes, fields;
    char **files;
    rlshm_array *piece;
    value_spool **spools; /* for each field; NULL unless it is variable */
    size_t value_bytes;   /* of the variable values in the latest piece */
    size_t done_field;    /* next.done, or SIZE_MAX */
    /* One element for each row to write. Rows that turn out to be overwritten are removed. */
    int64_t *ids, *episodes;
    bool *is_done;
    size_t count, written;
    /* Added to episode numbers, and raised at each lost row, so that no episode spans one. */
    int64_t episode_offset, episode_offset_step;
} table_export;

/* False if writers have overwritten one of the rows. */
static bool copy_rows(table_export *state, size_t first, size_t count) {
    rlshm_values_release();
    piece_resize(state->piece, state->fields, count);
    rlshm_result result =
        rlshm_table_read(state->table, state->ids + first, (int64_t)count, state->piece, RLSHM_FOREVER);
    if (result == RLSHM_E_NOT_FOUND)
        return false;
    must(result);
    state->value_bytes = 0;
    for (size_t f = 0; f < state->fields; f++) {
        if (state->spools[f]) {
            state->value_bytes += value_spool_add(state->spools[f], state->piece[f].data, count);
            continue;
        }
        size_t width = row_bytes(&state->piece[f]);
        write_at(state->files[state->nodes[f]], state->piece[f].data, count * width, state->written * width,
                 0);
        for (size_t i = 0; f == state->done_field && i < count * width; i++)
            state->is_done[state->written + i / width] |= ((char *)state->piece[f].data)[i] != 0;
    }
    memmove(state->ids + state->written, state->ids + first, count * sizeof *state->ids);
    for (size_t i = 0; i < count; i++)
        state->episodes[state->written + i] = state->episodes[first + i] + state->episode_offset;
    state->written += count;
    return true;
}

/* Copies the rows a piece at a time. A piece with a lost row is halved until that row is found and
 * skipped. */
static void copy_all(table_export *state, size_t piece_rows, bool is_variable) {
    size_t each_bytes = PIECE_BYTES / piece_rows;
    piece_rows = is_variable && piece_rows > MOST_VARIABLE_ROWS ? MOST_VARIABLE_ROWS : piece_rows;
    bool skipped = false;
    for (size_t first = 0, count = is_variable ? 1 : piece_rows; first < state->count;) {
        count = count < state->count - first ? count : state->count - first;
        if (copy_rows(state, first, count)) {
            first += count;
            count = state->value_bytes > PIECE_BYTES ? (count + 1) / 2 : 2 * count;
            count = count < piece_rows ? count : piece_rows;
            skipped = false;
        } else if (count > 1) {
            count /= 2;
        } else {
            state->episode_offset += skipped ? 0 : state->episode_offset_step;
            skipped = true;
            first++;
        }
        progress_show("export", first * each_bytes, state->count * each_bytes);
    }
    progress_clear();
}

static int64_t *permuted(const int64_t *values, const int64_t *order, size_t count) {
    int64_t *made = allocate(count, sizeof *made);
    for (size_t i = 0; i < count; i++)
        made[i] = values[order[i]];
    return made;
}

static void list_rows(table_export *state, bool by_episode) {
    int64_t count;
    must(rlshm_table_episodes(state->table, &state->ids, &state->episodes, &count, RLSHM_FOREVER));
    state->count = (size_t)count;
    state->is_done = allocate(state->count, sizeof *state->is_done);
    if (by_episode) {
        int64_t *order = order_by_episode(state->episodes, state->count);
        state->ids = permuted(state->ids, order, state->count);
        state->episodes = permuted(state->episodes, order, state->count);
    }
}

/* Lists the table's rows, and writes those that are still there when they are read. */
static void copy_table(table_export *state, bool by_episode) {
    size_t piece_rows = piece_new(state->row, &state->piece);
    state->spools = allocate(state->fields, sizeof(value_spool *));
    for (int attempt = 0; attempt < ATTEMPTS && state->written == 0; attempt++) {
        bool is_variable = false;
        list_rows(state, by_episode);
        for (size_t f = 0; f < state->fields; f++) {
            const rlshm_node *field = &state->row->nodes[state->nodes[f]];
            is_variable |= RLSHM_IS_VARIABLE(field);
            if (RLSHM_IS_VARIABLE(field))
                state->spools[f] = value_spool_new(state->files[state->nodes[f]], field, state->count);
        }
        copy_all(state, piece_rows, is_variable);
    }
    const char *name = rlshm_table_name(state->table);
    if (state->count > 0 && state->written == 0)
        die("writers overwrote all rows of table \"%s\" before one was read: pause them, and try again",
            name);
    if (state->written < state->count)
        print_error("table \"%s\": %zu of %zu rows were overwritten before they were exported", name,
                    state->count - state->written, state->count);
}

static table_export rows_to_records(rlshm_table *table, const char *path, bool by_episode) {
    table_export state = {table};
    bool defined;
    must(rlshm_table_defined(table, &defined, RLSHM_FOREVER));
    if (!defined)
        die("table \"%s\" has no rows yet", rlshm_table_name(table));
    must(rlshm_table_schema(table, &state.row, RLSHM_FOREVER));
    state.files = folder_plan(path, state.row);
    state.nodes = array_nodes(state.row);
    state.done_field = SIZE_MAX;
    for (size_t done = node_at(state.row, "next.done"); state.nodes[state.fields]; state.fields++)
        state.done_field = state.nodes[state.fields] == done ? state.fields : state.done_field;
    state.episode_offset_step = (int64_t)rlshm_table_capacity(table);
    copy_table(&state, by_episode);
    return state;
}

/* Gives every field's files so many rows. Returns the row as the folder has it, with variable fields padded.
 */
static const rlshm_tree *finish_files(const table_export *state, size_t rows) {
    rlshm_tree *padded = allocate(1, sizeof *padded);
    rlshm_node *nodes = allocate(state->row->count, sizeof *nodes);
    *padded =
        (rlshm_tree){memcpy(nodes, state->row->nodes, state->row->count * sizeof *nodes), state->row->count};
    for (size_t f = 0; f < state->fields; f++) {
        if (!state->spools[f]) {
            write_at(state->files[state->nodes[f]], "", 0, 0, rows * row_bytes(&state->piece[f]));
            continue;
        }
        rlshm_array *like = &nodes[state->nodes[f]].array;
        int64_t *shape = allocate((size_t)like->ndim, sizeof *shape);
        like->shape = memcpy(shape, like->shape, (size_t)like->ndim * sizeof *shape);
        shape[0] = value_spool_finish(state->spools[f], rows);
    }
    return padded;
}

/* Returns the priorities of the written rows, in an array with `room` elements. A row that has been
 * overwritten since gets the largest, whose place `*most_at` gets. */
static double *priorities_of(const table_export *state, size_t room, size_t *most_at) {
    double *priorities = allocate(room, sizeof *priorities), most = 0;
    *most_at = 0;
    must(
        rlshm_table_priorities(state->table, state->ids, (int64_t)state->written, priorities, RLSHM_FOREVER));
    for (size_t i = 0; i < state->written; i++)
        if (priorities[i] > most) {
            most = priorities[i];
            *most_at = i;
        }
    for (size_t i = 0; i < state->written; i++)
        priorities[i] = isnan(priorities[i]) ? most : priorities[i];
    return priorities;
}

static size_t export_tensordict(rlshm_table *table, const char *path) {
    table_export state = rows_to_records(table, path, false);
    write_at(text_of("%s/" EPISODES_FILE, path), state.episodes, state.written * sizeof *state.episodes, 0,
             0);
    double alpha = rlshm_table_alpha(table);
    if (alpha >= 0)
        write_at(text_of("%s/" PRIORITIES_FILE, path), priorities_of(&state, state.written, &(size_t){0}),
                 state.written * sizeof(double), 0, 0);
    folder_describe(path, finish_files(&state, state.written), (int64_t)state.written, NULL, alpha);
    return state.written;
}

static bool has_episodes(const table_export *state) {
    piece_resize(state->piece, state->fields, 0);
    rlshm_sample_options by_episode = {.by_episode = true};
    return rlshm_table_draw(state->table, &by_episode, &(rlshm_batch){state->piece}, RLSHM_FOREVER) ==
           RLSHM_OK;
}

/* Whether TorchRL would take two episodes for one, where it has no trajectory ids to go by. */
static bool needs_episode_field(const table_export *state) {
    bool unmarked = false;
    for (size_t i = 1; i < state->written; i++)
        unmarked |= state->episodes[i] != state->episodes[i - 1] && !state->is_done[i - 1];
    return unmarked && !trajectory_node(state->row) && has_episodes(state);
}

/* Each writer numbers its own trajectories, so ids can repeat. A trajectory that directly follows another
 * with the same id gets an unused id. */
static void separate_trajectories(const table_export *state) {
    size_t node = trajectory_node(state->row), count = state->written;
    const rlshm_array *like = &state->row->nodes[node].array;
    if (!node || !count || like->dtype != RLSHM_INT64 || element_count(like) != 1)
        return;
    int64_t *ids = allocate(count, sizeof *ids), unused = 0;
    memcpy(ids, map_file(state->files[node], count * sizeof *ids, &(size_t){0}), count * sizeof *ids);
    for (size_t i = 0; i < count; i++)
        unused = ids[i] > unused ? ids[i] : unused;
    for (size_t i = 1; i < count; i++) {
        if (state->episodes[i] == state->episodes[i - 1] || ids[i] != ids[i - 1])
            continue;
        unused = (int64_t)((uint64_t)unused + 1);
        for (size_t j = i; j < count && state->episodes[j] == state->episodes[i] && ids[j] == ids[i - 1]; j++)
            ids[j] = unused;
    }
    write_at(state->files[node], ids, count * sizeof *ids, 0, 0);
}

/* Writes the priorities as TorchRL's PrioritizedSampler saves its leaves. */
static void write_priorities(const table_export *state, const char *path, size_t capacity) {
    size_t most_at;
    double alpha = rlshm_table_alpha(state->table), *leaves = priorities_of(state, capacity, &most_at);
    double most = leaves[most_at];
    for (size_t i = 0; i < state->written; i++)
        leaves[i] = pow(leaves[i] + EPSILON, alpha);
    write_at(text_of("%s/sumtree.memmap", path), leaves, capacity * sizeof *leaves, 0, 0);
    for (size_t i = state->written; i < capacity; i++)
        leaves[i] = INFINITY;
    write_at(text_of("%s/mintree.memmap", path), leaves, capacity * sizeof *leaves, 0, 0);
    write_json(text_of("%s/sampler_metadata.json", path),
               json_pack("{sf sf sf s[ff] sf si}", "_alpha", alpha, "_beta", 0.4, "_eps", EPSILON,
                         "_max_priority", most, (double)most_at, "_max_capacity", (double)capacity,
                         "_schema_version", 1));
}

/* TorchRL's storage has the whole capacity, and its episodes lie one after another. */
static size_t export_torchrl(rlshm_table *table, const char *path) {
    const char *storage = text_of("%s/storage", path), *sampler = text_of("%s/sampler", path),
               *writer = text_of("%s/writer", path);
    size_t capacity = rlshm_table_capacity(table);
    make_directory(path);
    make_directory(sampler);
    make_directory(writer);
    table_export state = rows_to_records(table, storage, true);
    const rlshm_tree *padded = finish_files(&state, capacity);
    separate_trajectories(&state);
    bool adds_field = needs_episode_field(&state);
    if (adds_field && node_at(state.row, "episode"))
        die("TorchRL needs numbers in the field episode, to tell episodes apart: export with --format "
            "tensordict");
    if (adds_field)
        write_at(text_of("%s/episode.memmap", storage), state.episodes,
                 state.written * sizeof *state.episodes, 0, capacity * sizeof *state.episodes);
    write_at(text_of("%s/" EPISODES_FILE, storage), state.episodes, state.written * sizeof *state.episodes, 0,
             0);
    folder_describe(storage, padded, (int64_t)capacity, adds_field ? "episode" : NULL, -1);
    if (rlshm_table_alpha(table) >= 0)
        write_priorities(&state, sampler, capacity);
    json_int_t rows = (json_int_t)state.written;
    write_json(
        text_of("%s/storage_metadata.json", storage),
        json_pack("{s{} sb sI sb}", "metadata", "is_pytree", false, "len", rows, ADDED_KEY, adds_field));
    write_json(text_of("%s/metadata.json", writer),
               json_pack("{sI sI}", "cursor", rows % (json_int_t)capacity, "write_count", rows));
    write_json(text_of("%s/buffer_metadata.json", path), json_pack("{sn}", "batch_size"));
    return state.written;
}

/* `wanted` is a number, a kept version's name, or NULL for the newest. */
static rlshm_view *view_version(rlshm_weights *weights, const char *wanted) {
    uint64_t newest;
    rlshm_view *view;
    must(rlshm_weights_version(weights, &newest, RLSHM_FOREVER));
    if (newest == 0)
        die("weights \"%s\" have no version yet", rlshm_weights_name(weights));
    rlshm_pull_options options = {.kept = wanted};
    if (wanted && *wanted && wanted[strspn(wanted, "0123456789")] == '\0') {
        options = (rlshm_pull_options){.version = strtoull(wanted, NULL, 10)};
        if (options.version == 0 || options.version > newest) /* a view would wait for a later one */
            die("there is no version %s: the newest is %" PRIu64, wanted, newest);
    }
    must(rlshm_weights_view_with(weights, RLSHM_HOST, &options, &view, RLSHM_FOREVER));
    return view;
}

static size_t export_weights(const target *what, const arguments *given, const char *path) {
    const char *format = given->format ? given->format : "safetensors";
    bool is_folder = strcmp(format, "huggingface") == 0;
    uint64_t shard_bytes = DEFAULT_SHARD_BYTES;
    if (!is_folder && strcmp(format, "safetensors") != 0)
        die("--format is safetensors or huggingface for weights, not %s", format);
    if (given->shard_size && !is_folder)
        die("--shard-size is for --format huggingface");
    if (given->shard_size)
        must(rlshm_parse_size(given->shard_size, &shard_bytes));
    const rlshm_view *view = view_version(what->found.weights, given->version);
    if (is_folder)
        return huggingface_export(what, view, path, shard_bytes);
    named_arrays arrays = named_arrays_of(rlshm_view_tree(view));
    safetensors_write(path, arrays, rlshm_view_version(view), outline_of(rlshm_view_tree(view)));
    return arrays.count;
}

static size_t export_table(rlshm_table *table, const arguments *given, const char *path) {
    const char *format = given->format ? given->format : "tensordict";
    if (given->version || given->shard_size)
        die("--version and --shard-size are for weights, and \"%s\" is a table", rlshm_table_name(table));
    if (strcmp(format, "torchrl") == 0)
        return export_torchrl(table, path);
    if (strcmp(format, "tensordict") != 0)
        die("--format is tensordict or torchrl for a table, not %s", format);
    return export_tensordict(table, path);
}

static int run(const arguments *given) {
    if (!target_is_given(given))
        return EXIT_USAGE;
    target what = target_open(given, true);
    rlshm_table *table = what.found.table;
    if (!table && !what.found.weights)
        die("\"%s\" is neither a table nor weights", what.name);
    const char *output = output_begin(what.path);
    size_t count = table ? export_table(table, given, output) : export_weights(&what, given, output);
    output_finish(what.path);
    return report_count(given, "exported", table ? "rows" : "arrays", count);
}

const command export_command = {
    .name = "export",
    .summary = "write a table for tensordict or TorchRL, or weights as safetensors",
    .run = run,
    .forms = {"JOB NAME PATH [OPTION...]", "HANDLE PATH [OPTION...]"},
    .about = "Writes a table or a version of some weights to PATH, which must not exist. A table becomes a "
             "folder\n"
             "for TensorDict.load_memmap() or, as torchrl, for ReplayBuffer.loads(). Weights become a "
             "safetensors\n"
             "file or, as huggingface, a folder for from_pretrained().",
    .options = {OPTION(format, "format", "tensordict|torchrl|safetensors|huggingface", "what to write"),
                OPTION(version, "version", "VERSION",
                       "of weights: a number, or a kept version's name (default: the newest)"),
                OPTION(shard_size, "shard-size", "SIZE", "of each file in a model folder (default: 5G)"),
                SOCKET_OPTION, JSON_OPTION},
    .examples = {{"rlshm export run-7 policy policy.safetensors", "for safetensors.torch.load_file()"},
                 {"rlshm export run-7 policy tuned --format huggingface", "for from_pretrained()"}},
};
