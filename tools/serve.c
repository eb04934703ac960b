#include "supervisor/serve.h"

#include <getopt.h>

#include "tools/commands.h"

static const char usage[] =
    "usage: rlshm serve [--socket PATH] [--state-dir DIR] [--memory SIZE]\n"
    "\n"
    "Runs a supervisor until it is interrupted, and starts it again if it crashes.\n"
    "\n"
    "  --socket PATH    where to listen (default: $RLSHM_SOCKET, else /tmp/rlshm-<uid>/socket)\n"
    "  --state-dir DIR  where tables with backing=\"file\" go (default: $RLSHM_STATE_DIR, else /var/tmp)\n"
    "  --memory SIZE    the most that tables and weights may take, such as 8G or 1.5T\n"
    "                   (default: $RLSHM_MEMORY, else 80% of the machine or the cgroup)\n";

static const char *setting(const char *variable) {
    const char *value = getenv(variable);
    return value && *value ? value : NULL;
}

int command_serve(int argc, char **argv) {
    static const struct option options[] = {
        {"socket", required_argument, NULL, 's'}, {"state-dir", required_argument, NULL, 'd'},
        {"memory", required_argument, NULL, 'm'}, {"private", required_argument, NULL, 'p'},
        {"help", no_argument, NULL, 'h'},         {0}};
    serve_settings settings = {.argv = argv};
    const char *memory = NULL;
    for (int option; (option = getopt_long(argc, argv, "+h", options, NULL)) != -1 || optind < argc;) {
        if (option == 's')
            settings.socket = optarg;
        else if (option == 'd')
            settings.state_dir = optarg;
        else if (option == 'm')
            memory = optarg;
        else if (option == 'p')
            settings.starter = (pid_t)strtol(optarg, NULL, 10);
        else
            return usage_exit(option, usage);
    }
    /* A private supervisor has only what its starter asked for. */
    if (!settings.starter) {
        memory = memory ? memory : setting("RLSHM_MEMORY");
        settings.state_dir = settings.state_dir ? settings.state_dir : setting("RLSHM_STATE_DIR");
    }
    rlshm_result result = memory ? rlshm_parse_size(memory, &settings.memory_bytes) : RLSHM_OK;
    if (result == RLSHM_OK)
        result = serve(&settings);
    return exit_status(result);
}
