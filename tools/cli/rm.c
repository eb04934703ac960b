/* `rlshm rm`. Every name is checked before anything is removed. */
#include "tools/cli/status.h"

static bool has_resource(const json_t *status, const char *name, bool is_store) {
    EACH_IN(resource, status, "things") {
        if (json_text_equals(resource, "name", name) &&
            json_text_equals(resource, "kind", "store") == is_store)
            return true;
    }
    return false;
}

static int check(const arguments *given, rlshm_job *job) {
    char *text;
    bool found = false;
    rlshm_result result = rlshm_job_status(job, &text, RLSHM_FOREVER);
    if (result != RLSHM_OK)
        return exit_status(result);
    json_auto_t *status = json_loads(text, 0, NULL);
    free(text);
    for (char **name = given->words + 1; *name; name++) {
        if (given->keys && (result = rlshm_job_contains(job, *name, &found, RLSHM_FOREVER)) != RLSHM_OK)
            return exit_status(result);
        if (!given->keys && !has_resource(status, *name, false) && has_resource(status, *name, true))
            return print_error("\"%s\" is the job's store, which stays: --keys removes what is in it", *name);
        if (given->keys ? !found : !has_resource(status, *name, false))
            return print_error("job \"%s\" has %s \"%s\", so nothing was removed", given->words[0],
                               given->keys ? "no key" : "nothing named", *name);
    }
    size_t others = json_count(status, "clients") - 1;
    return others && !given->force && !given->keys
               ? print_error("job \"%s\" is in use, with %zu attached: end them, or add --force",
                             given->words[0], others)
               : EXIT_SUCCESS;
}

static size_t named_checkpoints(rlshm_job *job) {
    json_auto_t *list = NULL;
    size_t count = 0;
    /* The result is ignored: a list that cannot be read is no reason to keep the job. */
    fetch_checkpoints(job, RLSHM_FOREVER, &list);
    for (size_t i = 0; i < json_array_size(list); i++)
        count += json_is_false(json_object_get(json_array_get(list, i), "automatic"));
    return count;
}

static int remove_from(const arguments *given, rlshm_job *job) {
    size_t kept = given->all ? named_checkpoints(job) : 0;
    rlshm_result result = RLSHM_OK;
    if (given->all)
        result = (given->force ? rlshm_job_force_destroy : rlshm_job_destroy)(job, RLSHM_FOREVER);
    typeof(rlshm_job_remove) *remove_resource = given->force ? rlshm_job_force_remove : rlshm_job_remove;
    for (char **name = given->words + 1; *name && (result == RLSHM_OK || result == RLSHM_E_NOT_FOUND); name++)
        result = (given->keys ? rlshm_job_delete : remove_resource)(job, *name, RLSHM_FOREVER);
    /* A name that was given twice is not found again. */
    if (result != RLSHM_OK && result != RLSHM_E_NOT_FOUND)
        return exit_status(result);
    if (given->json)
        print_json(json_pack("{ss si sb}", "job", given->words[0], "removed", given->word_count - 1,
                             "destroyed", given->all));
    else if (kept)
        printf("named checkpoints that stay: %zu. `rlshm checkpoint JOB CHECKPOINT --delete` deletes one\n",
               kept);
    return EXIT_SUCCESS;
}

static int run(const arguments *given) {
    rlshm_job *job = NULL;
    if (given->word_count < 1 || given->all != (given->word_count == 1) || (given->all && given->keys))
        return EXIT_USAGE;
    /* A job that is to be destroyed need not be loaded, and may be too damaged to load. */
    rlshm_attach_options options = {.socket = given->socket, .mode = RLSHM_OPEN, .defer_load = given->all};
    int status = exit_status(rlshm_attach(given->words[0], &options, &job, RLSHM_FOREVER));
    if (status == EXIT_SUCCESS)
        status = check(given, job);
    if (status == EXIT_SUCCESS)
        status = remove_from(given, job);
    rlshm_job_close(job);
    return status;
}

const command rm_command = {
    .name = "rm",
    .summary = "remove resources, keys or a whole job",
    .run = run,
    .forms = {"JOB NAME...", "JOB KEY... --keys", "JOB --all"},
    .about = "Frees resources in a job, or the whole job. It is refused while a "
             "process is attached, unless only keys go.",
    .options = {OPTION(keys, "keys", NULL, "the names are keys of the job's store"),
                OPTION(all, "all", NULL, "destroy the job and its automatic checkpoints; named ones stay"),
                OPTION(force, "force", NULL, "even though processes are attached"), SOCKET_OPTION,
                JSON_OPTION},
    .examples = {{"rlshm rm run-7 replay", "free one table"},
                 {"rlshm rm run-7 --all", "the next run starts empty"}},
};
