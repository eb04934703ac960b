/* `rlshm verify`: prints rlshm_verify()'s verdict on each checkpoint and journal in a directory. */
#include "tools/cli/commands.h"
#include "tools/cli/progress.h"

static void show_progress(void *context, uint64_t done_bytes, uint64_t total_bytes) {
    (void)context;
    progress_show("verify", done_bytes, total_bytes);
}

/* `verdicts` is a JSON array, or NULL to print text. */
static void report(void *verdicts, const rlshm_verdict *verdict) {
    progress_clear();
    if (verdicts)
        json_array_append_new(verdicts,
                              json_pack("{ss sb ss ss sI ss?}", "path", verdict->path, "journal",
                                        verdict->is_journal, "job", verdict->job, "name", verdict->name,
                                        "bytes", (json_int_t)verdict->bytes, "damage", verdict->damage));
    else if (verdict->damage)
        printf("DAMAGED  %s%s%s%s%s\n", verdict->name, *verdict->name ? ": " : "", verdict->damage,
               *verdict->job ? ", in job " : "", verdict->job);
    else
        printf("whole    job %s, %s %s, %s: %s\n", verdict->job,
               verdict->is_journal ? "journal of queue" : "checkpoint", verdict->name,
               AS_SIZE(verdict->bytes), verdict->path);
}

static int run(const arguments *given) {
    if (given->word_count != 1)
        return EXIT_USAGE;
    json_t *verdicts = given->json ? json_array() : NULL;
    rlshm_result result =
        rlshm_verify(given->words[0], &(rlshm_verify_hooks){show_progress, report, verdicts});
    if (verdicts)
        print_json(verdicts);
    fflush(stdout);
    return exit_status(result);
}

const command verify_command = {
    .name = "verify",
    .summary = "check checkpoints on disk",
    .run = run,
    .forms = {"DIR"},
    .about = "Reads every byte of the checkpoints and journals in DIR, which is a state "
             "directory, a job's directory in one,\n"
             "or one checkpoint. It needs no supervisor, and fails if any could not be loaded.",
    .options = {JSON_OPTION},
    .examples = {{"rlshm verify ./state", "before you rely on a copy"}},
};
