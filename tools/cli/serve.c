/* `rlshm serve`: turns options and environment variables into settings, and runs the supervisor. */
#include "supervisor/serve.h"

#include "tools/cli/commands.h"

/* Returns an option's value, or else its environment variable's, or NULL. A private supervisor ignores the
 * variable, and has only the settings that the process which started it passed. */
static const char *setting(const arguments *given, const char *flag, const char *variable) {
    const char *value = given->starter ? NULL : getenv(variable);
    if (flag)
        return flag;
    return value && *value ? value : NULL;
}

static rlshm_result parse_and_serve(const arguments *given) {
    serve_settings settings = {.socket = given->socket, .argv = given->argv};
    settings.starter = given->starter ? (pid_t)strtol(given->starter, NULL, 10) : 0;
    settings.state_dir = setting(given, given->state_dir, "RLSHM_STATE_DIR");
    settings.state_dir_is_default = !settings.state_dir && !given->starter;
    if (settings.state_dir && strcmp(settings.state_dir, "none") == 0)
        settings.state_dir = NULL;
    const char *memory = setting(given, given->memory, "RLSHM_MEMORY"),
               *gpu_memory = setting(given, given->gpu_memory, "RLSHM_GPU_MEMORY"),
               *every = setting(given, given->checkpoint_every, "RLSHM_CHECKPOINT_EVERY"),
               *after = setting(given, given->unload_after, "RLSHM_UNLOAD_AFTER"),
               *deadline = getenv("RLSHM_NCCL_DEADLINE");
    if (memory)
        TRY(rlshm_parse_size(memory, &settings.memory_bytes));
    if (gpu_memory)
        TRY(rlshm_parse_size(gpu_memory, &settings.gpu_memory_bytes));
    TRY(rlshm_parse_duration(deadline ? deadline : "60s", &settings.nccl_deadline_s));
    TRY(rlshm_parse_duration(every ? every : "10m", &settings.checkpoint_every_s));
    TRY(rlshm_parse_duration(after ? after : "1h", &settings.unload_after_s));
    return serve(&settings);
}

static int run(const arguments *given) {
    if (given->word_count > 0)
        return EXIT_USAGE;
    int status = exit_status(parse_and_serve(given));
    /* systemd restarts the service without limit, so pause: a wrong setting should not flood the log. */
    if (status != EXIT_SUCCESS && getenv("INVOCATION_ID") && getenv("LISTEN_PID"))
        sleep(2);
    return status;
}

const command serve_command = {
    .name = "serve",
    .summary = "run a supervisor",
    .run = run,
    .forms = {"[OPTION...]"},
    .about = "Runs a supervisor until it is interrupted, and starts it again if it crashes.\n"
             "Each option has a variable: RLSHM_SOCKET, RLSHM_STATE_DIR and so on.",
    .options = {OPTION(socket, "socket", "PATH", "where to listen (default: where clients look)"),
                OPTION(state_dir, "state-dir", "DIR",
                       "where checkpoints, spill and journals go, or none (default: under ~/.local/state)"),
                OPTION(memory, "memory", "SIZE",
                       "the most for all jobs, such as 8G (default: 80% of the machine or cgroup)"),
                OPTION(gpu_memory, "gpu-memory", "SIZE",
                       "the most for weights on each GPU (default: 80% of it)"),
                OPTION(checkpoint_every, "checkpoint-every", "TIME",
                       "such as 90s, 1h or never (default: 10m)"),
                OPTION(unload_after, "unload-after", "TIME",
                       "how long a job with no client stays in memory (default: 1h)"),
                OPTION(starter, "private", "PID", NULL)},
    .examples = {{"rlshm serve --state-dir ./state --memory 8G", "its jobs are saved there"}},
};

static int run_gpu_helper(const arguments *given) {
    (void)given;
    return exit_status(gpu_helper_run());
}

const command gpu_helper_command = {
    .name = "gpu-helper",
    .run = run_gpu_helper,
    .forms = {""},
    .about = "The supervisor starts it.",
};
