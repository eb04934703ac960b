/* `rlshm metrics`: the status in Prometheus's text format. */
#include "tools/cli/status.h"

typedef struct {
    const char *name;  /* after "rlshm_". A counter's ends in _total */
    const char *scope; /* "supervisor", "job", "resource" or a kind of resource */
    const char *keys;  /* in the status, between spaces */
    const char *label; /* the label that tells several keys apart, or the members of an object */
    const char *help;
} metric;

static const metric metrics[] = {
    {"budget_bytes", "supervisor", "budget_bytes", NULL, "The most memory that all jobs may take."},
    {"memory_bytes", "supervisor", "memory_bytes", NULL, "Memory that counts against the budget."},
    {"backing_bytes", "supervisor", "bytes_by_backing", "backing", "Memory by what backs it."},
    {"huge_page_bytes", "supervisor", "huge_page_bytes", NULL, "Memory that is in huge pages."},
    {"disk_bytes", "supervisor", "disk_bytes", NULL, "Checkpoints, spill and files of the jobs in memory."},
    {"kept_descriptors", "supervisor", "kept_descriptors", NULL, "Attachments and segments."},
    {"kept_descriptors_limit", "supervisor", "kept_descriptors_limit", NULL,
     "The most of those that there can be."},
    {"unloaded_jobs", "supervisor", "unloaded_jobs", NULL, "Jobs that are only on disk."},
    {"restarts_total", "supervisor", "restarts", NULL, "Supervisors that took over from another."},
    {"clients_reaped_total", "supervisor", "clients_reaped", NULL,
     "Attachments that have ended, in any way."},
    {"repairs_total", "supervisor", "repairs_by_kind", "kind",
     "Claims, pins, grants, leases and rank slots released for dead clients."},
    {"job_memory_bytes", "job", "memory_bytes", NULL, "A job's memory."},
    {"job_gpu_bytes", "job", "gpu_bytes", NULL, "A job's memory on GPUs."},
    {"job_disk_bytes", "job", "disk_bytes", NULL, "A job's checkpoints, spill and files."},
    {"job_clients", "job", "clients", NULL, "Attachments to a job."},
    {"job_checkpoint_timestamp_seconds", "job", "checkpoint_time", NULL,
     "When the checkpoint that it would come back from was taken."},
    {"job_checkpoint_failing", "job", "checkpoint_error", NULL, "1 if the last automatic checkpoint failed."},
    {"thing_bytes", "resource", "bytes", NULL, "A resource's memory or file."},
    {"thing_spilled_bytes", "resource", "spilled_bytes", NULL, "What it has spilled to disk."},
    {"thing_spill_failing", "resource", "spill_error", NULL, "1 if its last attempt to spill failed."},
    {"table_rows", "table", "rows", NULL, "Rows in a table."},
    {"table_capacity_rows", "table", "capacity", NULL, "The most rows that it holds."},
    {"table_written_rows_total", "table", "rows_written", NULL, "Rows written."},
    {"table_sampled_rows_total", "table", "rows_sampled", NULL, "Rows sampled."},
    {"table_lost_rows", "table", "lost_rows", NULL, "Spilled rows that were lost to damaged files."},
    {"weights_version", "weights", "version", NULL, "The newest version."},
    {"weights_readers", "weights", "readers", NULL, "Live attachments that have taken a version."},
    {"weights_lag_versions", "weights", "largest_lag", NULL, "How far the last of those is behind."},
    {"weights_buffers", "weights", "buffers", NULL, "Versions in memory, with spares."},
    {"store_keys", "store", "keys", NULL, "Keys in a job's store."},
    {"queue_groups", "queue", "incomplete ready leased retained aside", "state", "Groups in a queue."},
    {"queue_samples_total", "queue", "puts duplicates", "outcome", "Samples that were put."},
    {"queue_events_total", "queue", "acknowledged redelivered replayed stale failed expired", "event",
     "What has happened to groups."},
    {"group_ranks", "group", "joined", NULL, "Ranks that have joined a group."},
    {"group_world_size", "group", "world_size", NULL, "Ranks that it needs."},
};

/* Prometheus keeps the label "job" for itself. */
static json_t *labels_of(const json_t *job, const json_t *resource) {
    return json_pack("{sO* sO* sO*}", "rlshm_job", json_object_get(job, "name"), "kind",
                     json_object_get(resource, "kind"), "name", json_object_get(resource, "name"));
}

/* A list counts as its length, and an error as whether there is one. */
static void add_sample(json_t *samples, const metric *metric, const json_t *labels, const char *which,
                       json_t *value) {
    if (!value || (json_is_null(value) && !strstr(metric->keys, "_error")))
        return;
    json_t *own = json_deep_copy(labels);
    if (metric->label)
        json_object_set_new(own, metric->label, json_string(which));
    value = json_is_number(value) ? json_incref(value)
                                  : json_integer((json_int_t)json_array_size(value) + json_is_string(value));
    json_array_append_new(samples, json_pack("{so so}", "labels", own, "value", value));
}

static void add_samples(json_t *samples, const metric *metric, const json_t *status, const json_t *job,
                        const json_t *resource) {
    json_auto_t *labels = labels_of(job, resource);
    const json_t *scope = job ? job : status;
    if (resource)
        scope = resource;
    char keys[128], *rest = keys;
    snprintf(keys, sizeof keys, "%s", metric->keys);
    for (const char *key, *member; (key = strsep(&rest, " "));) {
        json_t *value = json_object_get(scope, key), *inner;
        json_object_foreach(value, member, inner)
            add_sample(samples, metric, labels, member, inner);
        if (!json_is_object(value))
            add_sample(samples, metric, labels, key, value);
    }
}

static json_t *collect(const metric *metric, const json_t *status) {
    json_t *samples = json_array();
    if (strcmp(metric->scope, "supervisor") == 0)
        add_samples(samples, metric, status, NULL, NULL);
    EACH_IN(job, status, "jobs") {
        if (strcmp(metric->scope, "job") == 0)
            add_samples(samples, metric, status, job, NULL);
        EACH_IN(resource, job, "things") {
            if (strcmp(metric->scope, "resource") == 0 || json_text_equals(resource, "kind", metric->scope))
                add_samples(samples, metric, status, job, resource);
        }
    }
    return json_pack("{ss+ ss ss so}", "name", "rlshm_", metric->name, "type",
                     strstr(metric->name, "_total") ? "counter" : "gauge", "help", metric->help, "samples",
                     samples);
}

/* Label values need no escape for line breaks, since no name has one. */
static void print_sample(const char *name, const json_t *sample) {
    json_t *labels = json_object_get(sample, "labels"), *value = json_object_get(sample, "value"), *text;
    const char *label, *before = "{";
    fputs(name, stdout);
    json_object_foreach(labels, label, text) {
        printf("%s%s=\"", before, label);
        for (const char *at = json_string_value(text); *at; at++)
            printf(*at == '"' || *at == '\\' ? "\\%c" : "%c", *at);
        before = "\",";
    }
    printf("%s %.*f\n", json_object_size(labels) ? "\"}" : "", json_is_real(value) ? 3 : 0,
           json_number_value(value));
}

static int run(const arguments *given) {
    json_auto_t *status = NULL, *families = json_array();
    if (given->word_count > 0)
        return EXIT_USAGE;
    rlshm_result result = fetch_status(given->socket, STATUS_TIMEOUT_S, &status);
    for (size_t i = 0; result == RLSHM_OK && i < sizeof metrics / sizeof *metrics; i++) {
        json_t *family = collect(&metrics[i], status);
        const char *name = json_text(family, "name");
        json_array_append_new(families, family);
        if (given->json || !json_count(family, "samples"))
            continue;
        printf("# HELP %s %s\n# TYPE %s %s\n", name, metrics[i].help, name, json_text(family, "type"));
        EACH_IN(sample, family, "samples")
            print_sample(name, sample);
    }
    if (result == RLSHM_OK && given->json)
        print_json(json_incref(families));
    return exit_status(result);
}

const command metrics_command = {
    .name = "metrics",
    .summary = "print the status for Prometheus",
    .run = run,
    .forms = {"[--json]"},
    .about = "Prints the status in Prometheus's text format. rlshm opens no port, "
             "so have node_exporter's textfile\n"
             "collector read it.",
    .options = {SOCKET_OPTION, JSON_OPTION},
    .examples = {{"rlshm metrics > rlshm.tmp && mv rlshm.tmp rlshm.prom",
                  "from a timer, in the collector's directory"}},
};
