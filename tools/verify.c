#include "tools/commands.h"
#include "tools/progress.h"

static const char usage[] = "usage: rlshm verify DIR\n"
                            "\n"
                            "Reads every byte of the checkpoints in DIR, which is a state directory, a job's "
                            "directory in one, or one\n"
                            "checkpoint. It needs no supervisor, and fails if any could not be loaded.\n"
                            "\n" JSON_HELP;

static void show_progress(void *context, uint64_t done_bytes, uint64_t total_bytes) {
    (void)context;
    progress_show("verify", done_bytes, total_bytes);
}

/* `verdicts` is a JSON array, or NULL to print text. */
static void report(void *verdicts, const rlshm_verdict *verdict) {
    progress_clear();
    if (verdicts)
        json_array_append_new(verdicts, json_pack("{ss ss ss sI ss?}", "path", verdict->path, "job",
                                                  verdict->job, "name", verdict->name, "bytes",
                                                  (json_int_t)verdict->bytes, "damage", verdict->damage));
    else if (verdict->damage)
        printf("DAMAGED  %s%s%s\n", verdict->name, *verdict->name ? ": " : "", verdict->damage);
    else
        printf("whole    job %s, checkpoint %s, %s: %s\n", verdict->job, verdict->name,
               AS_SIZE(verdict->bytes), verdict->path);
}

int command_verify(int argc, char **argv) {
    arguments given;
    int ended = read_arguments(argc, argv, "j", usage, &given);
    if (ended != GO_ON || given.word_count != 1)
        return ended == GO_ON ? usage_exit('?', usage) : ended;
    json_t *verdicts = given.json ? json_array() : NULL;
    rlshm_result result =
        rlshm_verify(given.words[0], &(rlshm_verify_hooks){show_progress, report, verdicts});
    if (verdicts)
        print_json(verdicts);
    fflush(stdout);
    return exit_status(result);
}
