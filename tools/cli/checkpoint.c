/* `rlshm checkpoint` and `rlshm restore`. */
#include <time.h>

#include "tools/cli/progress.h"
#include "tools/cli/status.h"

static const char *name_in(const arguments *given) {
    return given->word_count > 1 ? given->words[1] : NULL;
}

static void print_done(const arguments *given, const char *what, const char *name) {
    progress_unfollow();
    if (given->json)
        print_json(json_pack("{ss ss?}", "job", given->words[0], "checkpoint", name));
    else
        printf("%s%s\n", what, name ? name : "its latest checkpoint");
}

static rlshm_result save(rlshm_job *job, const arguments *given) {
    char name[RLSHM_MAX_NAME + 1];
    rlshm_result result = rlshm_job_checkpoint(job, &(rlshm_checkpoint_options){name_in(given), given->full},
                                               name, RLSHM_FOREVER);
    if (result == RLSHM_OK)
        print_done(given, "", name);
    return result;
}

static rlshm_result delete_one(rlshm_job *job, const arguments *given) {
    rlshm_result result = rlshm_job_delete_checkpoint(job, name_in(given), RLSHM_FOREVER);
    if (result == RLSHM_OK)
        print_done(given, "deleted ", name_in(given));
    return result;
}

static rlshm_result restore(rlshm_job *job, const arguments *given) {
    rlshm_result result = rlshm_job_restore(job, name_in(given), RLSHM_FOREVER);
    if (result == RLSHM_OK)
        print_done(given, "restored ", name_in(given));
    return result;
}

static void print_loss(const json_t *loss) {
    printf("lost of %s \"%s\": ", json_text(loss, "kind"), json_text(loss, "name"));
    if (json_is_integer(json_object_get(loss, "count")))
        printf("%lld ", json_number(loss, "count"));
    fputs(json_text(loss, "lost"), stdout);
    const json_t *keys = json_object_get(loss, "keys");
    for (size_t i = 0; i < json_array_size(keys); i++)
        printf("%s\"%s\"", i ? ", " : ", of ", json_string_value(json_array_get(keys, i)));
    printf(". %s\n", json_text(loss, "cause"));
}

static rlshm_result salvage(rlshm_job *job, const arguments *given) {
    char *text;
    rlshm_result result = rlshm_job_salvage(job, name_in(given), &text, RLSHM_FOREVER);
    if (result != RLSHM_OK)
        return result;
    json_auto_t *losses = json_loads(text, 0, NULL);
    free(text);
    progress_unfollow();
    if (given->json) {
        print_json(
            json_pack("{ss ss? sO?}", "job", given->words[0], "checkpoint", name_in(given), "lost", losses));
        return RLSHM_OK;
    }
    for (size_t i = 0; i < json_array_size(losses); i++)
        print_loss(json_array_get(losses, i));
    puts(json_array_size(losses) ? "restored the rest" : "restored, with nothing lost");
    return RLSHM_OK;
}

static void print_checkpoint(FILE *to, const json_t *checkpoint) {
    time_t when = (time_t)json_number_value(json_object_get(checkpoint, "time"));
    char date[32];
    strftime(date, sizeof date, "%F %T", localtime(&when));
    if (*json_text(checkpoint, "damage"))
        fprintf(to, "%s\t-\t-\t%s\n", json_text(checkpoint, "name"), json_text(checkpoint, "damage"));
    else
        fprintf(to, "%s\t%s\t%s\t\n", json_text(checkpoint, "name"), date,
                AS_SIZE(json_number(checkpoint, "bytes")));
}

static rlshm_result list(rlshm_job *job, const arguments *given) {
    json_auto_t *checkpoints = NULL;
    rlshm_result result = fetch_checkpoints(job, RLSHM_FOREVER, &checkpoints);
    if (result != RLSHM_OK)
        return result;
    progress_unfollow();
    if (given->json) {
        print_json(json_incref(checkpoints));
        return RLSHM_OK;
    }
    columns table;
    columns_begin(&table);
    for (size_t i = 0; i < json_array_size(checkpoints); i++)
        print_checkpoint(table.lines, json_array_get(checkpoints, i));
    columns_print(&table, "llr", stdout);
    return RLSHM_OK;
}

/* Attaches and runs `act`. The job's newest checkpoint may be damaged, so the job is not loaded unless `act`
 * needs it. */
static int with_job(const arguments *given, rlshm_result (*act)(rlshm_job *job, const arguments *given)) {
    rlshm_attach_options options = {
        .socket = given->socket, .mode = RLSHM_OPEN, .read_only = given->list, .defer_load = true};
    rlshm_job *job = NULL;
    rlshm_result result = rlshm_attach(given->words[0], &options, &job, RLSHM_FOREVER);
    if (result == RLSHM_OK) {
        progress_follow(given->socket, given->words[0]);
        result = act(job, given);
        progress_unfollow();
    }
    rlshm_job_close(job);
    return exit_status(result);
}

static int run_checkpoint(const arguments *given) {
    if (given->full + given->list + given->delete > 1 || given->word_count < 1 + given->delete ||
        given->word_count > 2 - given->list)
        return EXIT_USAGE;
    if (given->list)
        return with_job(given, list);
    return with_job(given, given->delete ? delete_one : save);
}

const command checkpoint_command = {
    .name = "checkpoint",
    .summary = "save a job to disk, or list or delete its checkpoints",
    .run = run_checkpoint,
    .forms = {"JOB [CHECKPOINT] [--full]", "JOB --list", "JOB CHECKPOINT --delete"},
    .about = "Saves everything in a job while it runs, and prints the "
             "checkpoint's name once that is durable.",
    .options = {OPTION(full, "full", NULL, "also write what is on disk already"),
                OPTION(list, "list", NULL, "show the job's checkpoints, oldest first"),
                OPTION(delete, "delete", NULL, "delete one"), SOCKET_OPTION, JSON_OPTION},
    .examples = {{"rlshm checkpoint run-7 step-1000", "it is kept until you delete it"}},
};

static int run_restore(const arguments *given) {
    if (given->word_count < 1 || given->word_count > 2)
        return EXIT_USAGE;
    return with_job(given, given->salvage ? salvage : restore);
}

const command restore_command = {
    .name = "restore",
    .summary = "put a job back as it was at a checkpoint",
    .run = run_restore,
    .forms = {"JOB [CHECKPOINT] [--salvage]"},
    .about = "Replaces a job's contents with a checkpoint's; by default the "
             "one that it would come back from.\n"
             "No other client that can write may be attached.",
    .options = {OPTION(salvage, "salvage", NULL,
                       "if it is damaged, load all that is whole and list what is lost"),
                SOCKET_OPTION, JSON_OPTION},
    .examples = {{"rlshm restore run-7 step-1000", "go back to before the loss diverged"}},
};
