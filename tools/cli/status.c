/* `rlshm status`, and the helpers in status.h. */
#include "tools/cli/status.h"

rlshm_result fetch_status(const char *socket, double timeout_s, json_t **out) {
    char *text;
    rlshm_result result = rlshm_status(socket, &text, timeout_s);
    if (result != RLSHM_OK)
        return result;
    *out = json_loads(text, 0, NULL);
    free(text);
    return RLSHM_OK;
}

rlshm_result fetch_checkpoints(rlshm_job *job, double timeout_s, json_t **out) {
    char *text;
    rlshm_result result = rlshm_job_checkpoints(job, &text, timeout_s);
    if (result == RLSHM_OK) {
        *out = json_loads(text, 0, NULL);
        free(text);
    }
    return result;
}

json_t *job_in(const json_t *status, const char *name) {
    EACH_IN(job, status, "jobs") {
        if (json_text_equals(job, "name", name))
            return job;
    }
    return NULL;
}

const char *resource_contents(const json_t *resource) {
    static char text[200];
    text[0] = '\0';
    if (json_text_equals(resource, "kind", "weights"))
        snprintf(text, sizeof text, "version %lld, readers: %zu", json_number(resource, "version"),
                 json_count(resource, "readers"));
    else if (json_text_equals(resource, "kind", "store"))
        snprintf(text, sizeof text, "%lld keys", json_number(resource, "keys"));
    else if (json_text_equals(resource, "kind", "queue"))
        snprintf(text, sizeof text, "groups: %lld ready, %lld leased, %lld incomplete, %lld set aside",
                 json_number(resource, "ready"), json_number(resource, "leased"),
                 json_number(resource, "incomplete"), json_number(resource, "aside"));
    else if (json_text_equals(resource, "kind", "group"))
        snprintf(text, sizeof text, "%lld of %lld ranks", json_number(resource, "joined"),
                 json_number(resource, "world_size"));
    else if (json_text_equals(resource, "kind", "table"))
        snprintf(text, sizeof text, "%lld of %lld rows%s", json_number(resource, "rows"),
                 json_number(resource, "capacity"),
                 json_number(resource, "row_bytes") ? "" : ", no fields yet");
    else if (json_text_equals(resource, "kind", "shared tree"))
        snprintf(text, sizeof text, json_number(resource, "count") ? "a stack of %lld" : "one tree",
                 json_number(resource, "count"));
    if (json_number(resource, "spilled_bytes"))
        snprintf(text + strlen(text), sizeof text - strlen(text), ", %s spilled to disk",
                 SIZE_OF(resource, "spilled_bytes"));
    return text;
}

void print_job_warnings(FILE *to, const json_t *job) {
    const json_t *activity = json_object_get(job, "activity");
    if (json_is_object(activity))
        fprintf(to, "  %s under way: %s of %s\n", json_text(activity, "what"),
                SIZE_OF(activity, "done_bytes"), SIZE_OF(activity, "total_bytes"));
    if (*json_text(job, "checkpoint_error"))
        fprintf(to, "  the last automatic checkpoint failed: %s\n", json_text(job, "checkpoint_error"));
    EACH_IN(resource, job, "things") {
        if (json_number(resource, "lost_rows"))
            fprintf(to, "  \"%s\": %lld rows lost to damaged files\n", json_text(resource, "name"),
                    json_number(resource, "lost_rows"));
        if (*json_text(resource, "spill_error"))
            fprintf(to, "  \"%s\": it %s\n", json_text(resource, "name"), json_text(resource, "spill_error"));
    }
}

void print_resources(const json_t *job, const char *indent) {
    columns table;
    columns_begin(&table);
    EACH_IN(resource, job, "things")
        fprintf(table.lines, "%s%s\t%s\t%s\t%s\t%s\n", indent, json_text(resource, "kind"),
                json_text(resource, "name"), SIZE_OF(resource, "bytes"), resource_location(resource),
                resource_contents(resource));
    columns_print(&table, "llrl", stdout);
}

static void print_job(const json_t *job, bool has_disk) {
    printf("\njob %s: %s in memory, %s on disk, clients:", json_text(job, "name"),
           SIZE_OF(job, "memory_bytes"), SIZE_OF(job, "disk_bytes"));
    EACH_IN(client, job, "clients")
        printf(" %lld", json_number(client, "pid"));
    puts(json_count(job, "clients") ? "" : " none");
    if (json_number(job, "gpu_bytes"))
        printf("  %s on GPUs\n", SIZE_OF(job, "gpu_bytes"));
    if (has_disk)
        printf("  last checkpoint: %s\n", AS_AGE(json_object_get(job, "checkpoint_time")));
    print_job_warnings(stdout, job);
    print_resources(job, "  ");
}

void print_headline(FILE *to, const json_t *status) {
    fprintf(to, "rlshm %s, pid %lld: %s of %s used, restarts: %lld, repairs: %lld\n",
            json_text(status, "version"), json_number(status, "pid"), SIZE_OF(status, "memory_bytes"),
            SIZE_OF(status, "budget_bytes"), json_number(status, "restarts"), json_number(status, "repairs"));
}

void print_other_jobs(FILE *to, const json_t *status) {
    if (json_count(status, "jobs") + json_count(status, "unloaded_jobs") == 0)
        fputs("no jobs\n", to);
    EACH_IN(name, status, "unloaded_jobs")
        fprintf(to, "\njob %s: " UNLOADED_TEXT "\n", json_string_value(name));
    EACH_IN(name, status, "destroyed_jobs")
        fprintf(to, "\njob %s: " DESTROYED_TEXT "\n", json_string_value(name));
}

static bool lists(const json_t *status, const char *key, const char *name) {
    EACH_IN(each, status, key) {
        if (strcmp(json_string_value(each), name) == 0)
            return true;
    }
    return false;
}

int print_missing_job(const json_t *status, const char *name) {
    if (lists(status, "unloaded_jobs", name))
        return print_error("job \"%s\" is " UNLOADED_TEXT, name);
    if (lists(status, "destroyed_jobs", name))
        return print_error("job \"%s\" is " DESTROYED_TEXT ": `rlshm checkpoint JOB --list` shows them",
                           name);
    return print_error("there is no job \"%s\": `rlshm ls` lists those there are", name);
}

static int run(const arguments *given) {
    json_auto_t *status = NULL;
    if (given->word_count > 0)
        return EXIT_USAGE;
    rlshm_result result = fetch_status(given->socket, STATUS_TIMEOUT_S, &status);
    if (result == RLSHM_OK && given->json) {
        print_json(json_incref(status));
    } else if (result == RLSHM_OK) {
        print_headline(stdout, status);
        EACH_IN(job, status, "jobs")
            print_job(job, *json_text(status, "state_dir"));
        print_other_jobs(stdout, status);
    }
    return exit_status(result);
}

const command status_command = {
    .name = "status",
    .summary = "show its jobs, what is in them, and their clients",
    .run = run,
    .forms = {"[--json]"},
    .about = "Shows a supervisor's jobs, what is in them, and their clients.",
    .options = {SOCKET_OPTION, JSON_OPTION},
    .examples = {{"rlshm status --json", "everything that the supervisor knows, for a program"}},
};
