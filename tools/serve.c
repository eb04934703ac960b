#include "supervisor/serve.h"

#include <getopt.h>

#include "tools/commands.h"

static const char usage[] =
    "usage: rlshm serve [--socket PATH] [--state-dir DIR] [--memory SIZE]\n"
    "                   [--gpu-memory SIZE] [--checkpoint-every TIME] [--unload-after TIME]\n"
    "\n"
    "Runs a supervisor until it is interrupted, and starts it again if it crashes.\n"
    "\n"
    "  --socket PATH            where to listen (default: where clients look)\n"
    "  --state-dir DIR          where checkpoints, spill and journals go (default: none)\n"
    "  --memory SIZE            the most that all jobs may take, such as 8G or 1.5T\n"
    "                           (default: 80% of the machine or the cgroup)\n"
    "  --gpu-memory SIZE        the most that weights may take on each GPU (default: 80% of it)\n"
    "  --checkpoint-every TIME  such as 90s, 1h or never (default: 10m)\n"
    "  --unload-after TIME      how long a job with no client stays in memory (default: 1h)\n"
    "\n"
    "Each flag has a variable: RLSHM_SOCKET, RLSHM_STATE_DIR and so on.\n";

/* A private supervisor has only what its starter asked for. */
static const char *setting(const serve_settings *settings, const char *flag, const char *variable) {
    const char *value = settings->starter ? NULL : getenv(variable);
    return flag ? flag : value && *value ? value : NULL;
}

static rlshm_result parse_and_serve(serve_settings *settings, const char *memory, const char *gpu_memory,
                                    const char *every, const char *after) {
    settings->state_dir = setting(settings, settings->state_dir, "RLSHM_STATE_DIR");
    memory = setting(settings, memory, "RLSHM_MEMORY");
    every = setting(settings, every, "RLSHM_CHECKPOINT_EVERY");
    after = setting(settings, after, "RLSHM_UNLOAD_AFTER");
    if (memory)
        TRY(rlshm_parse_size(memory, &settings->memory_bytes));
    gpu_memory = setting(settings, gpu_memory, "RLSHM_GPU_MEMORY");
    if (gpu_memory)
        TRY(rlshm_parse_size(gpu_memory, &settings->gpu_memory_bytes));
    const char *deadline = getenv("RLSHM_NCCL_DEADLINE");
    TRY(rlshm_parse_duration(deadline ? deadline : "60s", &settings->nccl_deadline_s));
    TRY(rlshm_parse_duration(every ? every : "10m", &settings->checkpoint_every_s));
    TRY(rlshm_parse_duration(after ? after : "1h", &settings->unload_after_s));
    return serve(settings);
}

int command_gpu_helper(int argc, char **argv) {
    (void)argc, (void)argv;
    return exit_status(gpu_helper_run());
}

int command_serve(int argc, char **argv) {
    static const struct option options[] = {{"socket", required_argument, NULL, 's'},
                                            {"state-dir", required_argument, NULL, 'd'},
                                            {"memory", required_argument, NULL, 'm'},
                                            {"checkpoint-every", required_argument, NULL, 'c'},
                                            {"unload-after", required_argument, NULL, 'u'},
                                            {"gpu-memory", required_argument, NULL, 'g'},
                                            {"private", required_argument, NULL, 'p'},
                                            {"help", no_argument, NULL, 'h'},
                                            {0}};
    serve_settings settings = {.argv = argv};
    const char *memory = NULL, *gpu_memory = NULL, *every = NULL, *after = NULL;
    for (int option; (option = getopt_long(argc, argv, "+h", options, NULL)) != -1 || optind < argc;) {
        if (option == 's')
            settings.socket = optarg;
        else if (option == 'd')
            settings.state_dir = optarg;
        else if (option == 'm')
            memory = optarg;
        else if (option == 'g')
            gpu_memory = optarg;
        else if (option == 'c')
            every = optarg;
        else if (option == 'u')
            after = optarg;
        else if (option == 'p')
            settings.starter = (pid_t)strtol(optarg, NULL, 10);
        else
            return usage_exit(option, usage);
    }
    int status = exit_status(parse_and_serve(&settings, memory, gpu_memory, every, after));
    /* systemd starts it again without limit, which a wrong setting should not turn into a flood. */
    if (status != EXIT_SUCCESS && getenv("INVOCATION_ID") && getenv("LISTEN_PID"))
        sleep(2);
    return status;
}
