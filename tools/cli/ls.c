/* `rlshm ls`: lists the jobs, or the resources or keys of one job. */
#include "tools/cli/status.h"

static int list_jobs(const arguments *given, const json_t *status) {
    json_auto_t *listed = json_object();
    json_t *jobs = json_array();
    json_object_set_new(listed, "jobs", jobs);
    EACH_IN(job, status, "jobs")
        json_array_append_new(jobs,
                              json_pack("{sO sb sO sO sI sO}", "name", json_object_get(job, "name"), "loaded",
                                        true, "memory_bytes", json_object_get(job, "memory_bytes"),
                                        "disk_bytes", json_object_get(job, "disk_bytes"), "clients",
                                        (json_int_t)json_count(job, "clients"), "checkpoint_time",
                                        json_object_get(job, "checkpoint_time")));
    EACH_IN(name, status, "unloaded_jobs")
        json_array_append_new(jobs, json_pack("{sO sb}", "name", name, "loaded", false));
    EACH_IN(name, status, "destroyed_jobs")
        json_array_append_new(jobs,
                              json_pack("{sO sb sb}", "name", name, "loaded", false, "destroyed", true));
    if (given->json) {
        print_json(json_incref(jobs));
        return EXIT_SUCCESS;
    }
    columns table;
    columns_begin(&table);
    fputs("JOB\tMEMORY\tDISK\tCLIENTS\tLAST CHECKPOINT\n", table.lines);
    EACH_IN(job, listed, "jobs") {
        if (json_is_true(json_object_get(job, "loaded")))
            fprintf(table.lines, "%s\t%s\t%s\t%lld\t%s\n", json_text(job, "name"),
                    SIZE_OF(job, "memory_bytes"), SIZE_OF(job, "disk_bytes"), json_number(job, "clients"),
                    AS_AGE(json_object_get(job, "checkpoint_time")));
        else
            fprintf(table.lines, "%s\t-\t-\t0\t%s\n", json_text(job, "name"),
                    json_object_get(job, "destroyed") ? DESTROYED_TEXT : UNLOADED_TEXT);
    }
    columns_print(&table, "lrrr", stdout);
    return EXIT_SUCCESS;
}

static int list_resources(const arguments *given, const json_t *status) {
    const json_t *job = job_in(status, given->words[0]);
    if (!job)
        return print_missing_job(status, given->words[0]);
    if (given->json)
        print_json(json_incref(json_object_get(job, "things")));
    else
        print_resources(job, "");
    return EXIT_SUCCESS;
}

/* A key may be any bytes. JSON gets it unescaped if it is valid UTF-8. */
static void print_keys(const rlshm_names *keys, bool as_json) {
    json_auto_t *list = json_array();
    const char *key = keys->text;
    for (size_t i = 0; i < keys->count; i++, key += strlen(key) + 1) {
        char safe[4 * RLSHM_MAX_KEY + 8];
        rlshm_escape(key, safe, sizeof safe);
        if (!as_json)
            puts(safe);
        else if (json_array_append_new(list, json_string(key)) < 0)
            json_array_append_new(list, json_string(safe));
    }
    if (as_json)
        print_json(json_incref(list));
}

static int list_keys(const arguments *given) {
    rlshm_job *job = NULL;
    rlshm_names keys = {0};
    rlshm_attach_options options = {.socket = given->socket, .mode = RLSHM_OPEN, .read_only = true};
    rlshm_result result = rlshm_attach(given->words[0], &options, &job, RLSHM_FOREVER);
    if (result == RLSHM_OK)
        result = rlshm_job_keys(job, given->word_count > 1 ? given->words[1] : "", &keys, RLSHM_FOREVER);
    if (result == RLSHM_OK) {
        print_keys(&keys, given->json);
        free(keys.text);
    }
    rlshm_job_close(job);
    return exit_status(result);
}

static int run(const arguments *given) {
    json_auto_t *status = NULL;
    if (given->word_count < given->keys || given->word_count > 1 + given->keys)
        return EXIT_USAGE;
    if (given->keys)
        return list_keys(given);
    rlshm_result result = fetch_status(given->socket, STATUS_TIMEOUT_S, &status);
    if (result != RLSHM_OK)
        return exit_status(result);
    return given->word_count ? list_resources(given, status) : list_jobs(given, status);
}

const command ls_command = {
    .name = "ls",
    .summary = "list jobs, or the resources or keys in one",
    .run = run,
    .forms = {"[JOB]", "JOB [PREFIX] --keys"},
    .about = "Lists the jobs or, of one job, its tables, weights, queues, shared trees and groups.",
    .options = {OPTION(keys, "keys", NULL, "list the keys of the job's store"), SOCKET_OPTION, JSON_OPTION},
    .examples = {{"rlshm ls run-7", "what is in a job"},
                 {"rlshm ls run-7 rollout/ --keys", "its keys that start so"}},
};
