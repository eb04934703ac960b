/* `rlshm export`. */
#include "tools/cli/progress.h"
#include "tools/convert/exchange.h"

typedef struct {
    rlshm_table *table;
    const rlshm_tree *row;
    size_t *nodes, fields;
    char **files;
    rlshm_array *piece;
    size_t done_field; /* next.done, or SIZE_MAX */
    /* Of each row to write. Those that turn out to be gone are taken out. */
    int64_t *ids, *episodes;
    bool *is_done;
    size_t count, written;
    int64_t era, era_length; /* added to episodes' numbers, so that none spans a row that was gone */
} export;

/* False if writers have overwritten one of the rows. */
static bool copy_rows(export *job, size_t first, size_t count) {
    piece_resize(job->piece, job->fields, count);
    rlshm_result result =
        rlshm_table_read(job->table, job->ids + first, (int64_t)count, job->piece, RLSHM_FOREVER);
    if (result == RLSHM_E_NOT_FOUND)
        return false;
    must(result);
    for (size_t f = 0; f < job->fields; f++) {
        size_t width = row_bytes(&job->piece[f]);
        write_at(job->files[job->nodes[f]], job->piece[f].data, count * width, job->written * width, 0);
        for (size_t i = 0; f == job->done_field && i < count * width; i++)
            job->is_done[job->written + i / width] |= ((char *)job->piece[f].data)[i] != 0;
    }
    memmove(job->ids + job->written, job->ids + first, count * sizeof *job->ids);
    for (size_t i = 0; i < count; i++)
        job->episodes[job->written + i] = job->episodes[first + i] + job->era;
    job->written += count;
    return true;
}

static void copy_all(export *job, size_t piece_rows) {
    size_t each_bytes = PIECE_BYTES / piece_rows;
    bool skipped = false;
    for (size_t first = 0, count = piece_rows; first < job->count;) {
        count = count < job->count - first ? count : job->count - first;
        if (copy_rows(job, first, count)) {
            first += count;
            count = 2 * count < piece_rows ? 2 * count : piece_rows;
            skipped = false;
        } else if (count > 1) {
            count /= 2;
        } else {
            job->era += skipped ? 0 : job->era_length;
            skipped = true;
            first++;
        }
        progress_show("export", first * each_bytes, job->count * each_bytes);
    }
    progress_clear();
}

static int64_t *permuted(const int64_t *values, const int64_t *order, size_t count) {
    int64_t *made = allocate(count, sizeof *made);
    for (size_t i = 0; i < count; i++)
        made[i] = values[order[i]];
    return made;
}

static export export_rows(rlshm_table *table, const char *path, bool by_episode) {
    export job = {table};
    bool defined;
    int64_t count;
    must(rlshm_table_defined(table, &defined, RLSHM_FOREVER));
    if (!defined)
        die("table \"%s\" has no rows yet", rlshm_table_name(table));
    must(rlshm_table_schema(table, &job.row, RLSHM_FOREVER));
    job.files = folder_plan(path, job.row);
    job.nodes = array_nodes(job.row);
    job.done_field = SIZE_MAX;
    for (size_t done = node_at(job.row, "next.done"); job.nodes[job.fields]; job.fields++)
        job.done_field = job.nodes[job.fields] == done ? job.fields : job.done_field;
    must(rlshm_table_episodes(table, &job.ids, &job.episodes, &count, RLSHM_FOREVER));
    job.count = (size_t)count;
    job.era_length = (int64_t)rlshm_table_capacity(table);
    job.is_done = allocate(job.count, sizeof *job.is_done);
    if (by_episode) {
        int64_t *order = order_by_episode(job.episodes, job.count);
        job.ids = permuted(job.ids, order, job.count);
        job.episodes = permuted(job.episodes, order, job.count);
    }
    copy_all(&job, piece_new(job.row, &job.piece));
    return job;
}

static size_t export_tensordict(rlshm_table *table, const char *path) {
    export job = export_rows(table, path, false);
    write_at(text_of("%s/" EPISODES_FILE, path), job.episodes, job.written * sizeof *job.episodes, 0, 0);
    folder_describe(path, job.row, (int64_t)job.written, NULL);
    return job.written;
}

static bool has_episodes(const export *job) {
    piece_resize(job->piece, job->fields, 0);
    rlshm_sample_options by_episode = {.by_episode = true};
    return rlshm_table_draw(job->table, &by_episode, &(rlshm_batch){job->piece}, RLSHM_FOREVER) == RLSHM_OK;
}

/* Whether TorchRL would take two episodes for one, where it has no trajectory ids to go by. */
static bool needs_episode_field(const export *job) {
    bool unmarked = false;
    for (size_t i = 1; i < job->written; i++)
        unmarked |= job->episodes[i] != job->episodes[i - 1] && !job->is_done[i - 1];
    return unmarked && !trajectory_node(job->row) && has_episodes(job);
}

/* Each writer numbers its own trajectories. One that follows another with its id gets an unused id. */
static void separate_trajectories(const export *job) {
    size_t node = trajectory_node(job->row), count = job->written;
    const rlshm_array *like = &job->row->nodes[node].array;
    if (!node || !count || like->dtype != RLSHM_INT64 || element_count(like) != 1)
        return;
    int64_t *ids = allocate(count, sizeof *ids), unused = 0;
    memcpy(ids, map_file(job->files[node], count * sizeof *ids, &(size_t){0}), count * sizeof *ids);
    for (size_t i = 0; i < count; i++)
        unused = ids[i] > unused ? ids[i] : unused;
    for (size_t i = 1; i < count; i++) {
        if (job->episodes[i] == job->episodes[i - 1] || ids[i] != ids[i - 1])
            continue;
        unused = (int64_t)((uint64_t)unused + 1);
        for (size_t j = i; j < count && job->episodes[j] == job->episodes[i] && ids[j] == ids[i - 1]; j++)
            ids[j] = unused;
    }
    write_at(job->files[node], ids, count * sizeof *ids, 0, 0);
}

/* As a PrioritizedSampler saves its leaves. */
static void write_priorities(const export *job, const char *path, size_t capacity) {
    double alpha = rlshm_table_alpha(job->table), *leaves = allocate(capacity, sizeof *leaves), most = 0;
    size_t most_at = 0;
    must(rlshm_table_priorities(job->table, job->ids, (int64_t)job->written, leaves, RLSHM_FOREVER));
    for (size_t i = 0; i < job->written; i++)
        if (leaves[i] > most)
            most = leaves[most_at = i];
    for (size_t i = 0; i < job->written; i++)
        leaves[i] = pow((isnan(leaves[i]) ? most : leaves[i]) + EPSILON, alpha);
    write_at(text_of("%s/sumtree.memmap", path), leaves, capacity * sizeof *leaves, 0, 0);
    for (size_t i = job->written; i < capacity; i++)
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
    export job = export_rows(table, storage, true);
    for (size_t f = 0; f < job.fields; f++)
        write_at(job.files[job.nodes[f]], "", 0, 0, capacity * row_bytes(&job.piece[f]));
    separate_trajectories(&job);
    bool adds_field = needs_episode_field(&job);
    if (adds_field)
        write_at(text_of("%s/episode.memmap", storage), job.episodes, job.written * sizeof *job.episodes, 0,
                 capacity * sizeof *job.episodes);
    write_at(text_of("%s/" EPISODES_FILE, storage), job.episodes, job.written * sizeof *job.episodes, 0, 0);
    folder_describe(storage, job.row, (int64_t)capacity, adds_field ? "episode" : NULL);
    if (rlshm_table_alpha(table) >= 0)
        write_priorities(&job, sampler, capacity);
    json_int_t rows = (json_int_t)job.written;
    write_json(
        text_of("%s/storage_metadata.json", storage),
        json_pack("{s{} sb sI sb}", "metadata", "is_pytree", false, "len", rows, ADDED_KEY, adds_field));
    write_json(text_of("%s/metadata.json", writer),
               json_pack("{sI sI}", "cursor", rows % (json_int_t)capacity, "write_count", rows));
    write_json(text_of("%s/buffer_metadata.json", path), json_pack("{sn}", "batch_size"));
    return job.written;
}

static size_t export_weights(rlshm_weights *weights, const char *path) {
    uint64_t version;
    rlshm_view *view;
    must(rlshm_weights_version(weights, &version, RLSHM_FOREVER));
    if (version == 0)
        die("weights \"%s\" have no version yet", rlshm_weights_name(weights));
    must(rlshm_weights_view(weights, RLSHM_HOST, &view, RLSHM_FOREVER));
    return safetensors_write(path, rlshm_view_tree(view), rlshm_view_version(view));
}

static int run(const arguments *given) {
    if (!subject_is_given(given))
        return EXIT_USAGE;
    subject what = subject_open(given, true);
    rlshm_table *table = what.found.table;
    const char *format = given->format ? given->format : table ? "tensordict" : "safetensors";
    bool for_torchrl = strcmp(format, "torchrl") == 0;
    if (table ? !for_torchrl && strcmp(format, "tensordict") != 0 : strcmp(format, "safetensors") != 0)
        die("--format is %s, not %s", table ? "tensordict or torchrl for a table" : "safetensors for weights",
            format);
    const char *output = output_begin(what.path);
    size_t count = table ? (for_torchrl ? export_torchrl : export_tensordict)(table, output)
                         : export_weights(what.found.weights, output);
    output_finish(what.path);
    return report(given, "exported", table ? "rows" : "arrays", count);
}

const command export_command = {
    "export",
    "write a table for tensordict or TorchRL, or weights as safetensors",
    run,
    {"JOB NAME PATH [--format FORMAT]", "HANDLE PATH [--format FORMAT]"},
    "Writes a table or the newest version of some weights to PATH, which must not exist. A table becomes a "
    "folder\n"
    "for TensorDict.load_memmap() or, as torchrl, for ReplayBuffer.loads(). Weights become a safetensors "
    "file.",
    {OPTION(format, "format", "tensordict|torchrl|safetensors", "what to write"), SOCKET_OPTION, JSON_OPTION},
    {{"rlshm export run-7 policy policy.safetensors", "for safetensors.torch.load_file()"}}};
