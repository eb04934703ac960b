#include <getopt.h>
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tools/commands.h"

#define TIMEOUT_S 10

static const char usage[] =
    "usage: rlshm status [--socket PATH] [--json]\n"
    "\n"
    "Shows a supervisor's jobs, tables, weights and clients.\n"
    "\n"
    "  --socket PATH  the supervisor (default: $RLSHM_SOCKET, else /tmp/rlshm-<uid>/socket)\n"
    "  --json         print one JSON object\n";

static json_int_t number(const json_t *object, const char *key) {
    return json_integer_value(json_object_get(object, key));
}

/* The supervisor accepts only printable names. */
static const char *text(const json_t *object, const char *key) {
    const char *value = json_string_value(json_object_get(object, key));
    return value ? value : "";
}

#define SIZE(object, key) rlshm_format_size((uint64_t)number(object, key), (char[RLSHM_SIZE_TEXT]){0})

static void print_thing(const json_t *thing) {
    printf("  %-8s%-20s %10s  ", text(thing, "kind"), text(thing, "name"), SIZE(thing, "bytes"));
    if (strcmp(text(thing, "kind"), "weights") == 0)
        printf("version %lld, readers: %zu\n", number(thing, "version"),
               json_array_size(json_object_get(thing, "readers")));
    else if (number(thing, "row_bytes") == 0)
        printf("0 of %lld rows, no fields yet\n", number(thing, "capacity"));
    else
        printf("%lld of %lld rows, %s\n", number(thing, "rows"), number(thing, "capacity"),
               text(thing, "backing"));
}

static void print_job(const json_t *job) {
    const json_t *clients = json_object_get(job, "clients"), *things = json_object_get(job, "things");
    printf("\njob %s: %s in memory, %s on disk, clients:", text(job, "name"), SIZE(job, "memory_bytes"),
           SIZE(job, "disk_bytes"));
    for (size_t i = 0; i < json_array_size(clients); i++)
        printf(" %lld", number(json_array_get(clients, i), "pid"));
    puts(json_array_size(clients) ? "" : " none");
    for (size_t i = 0; i < json_array_size(things); i++)
        print_thing(json_array_get(things, i));
}

static void print_status(const json_t *status) {
    const json_t *jobs = json_object_get(status, "jobs");
    printf("rlshm %s, pid %lld: %s of %s used, restarts: %lld, repairs: %lld\n", text(status, "version"),
           number(status, "pid"), SIZE(status, "memory_bytes"), SIZE(status, "budget_bytes"),
           number(status, "restarts"), number(status, "repairs"));
    if (json_array_size(jobs) == 0)
        puts("no jobs");
    for (size_t i = 0; i < json_array_size(jobs); i++)
        print_job(json_array_get(jobs, i));
}

int command_status(int argc, char **argv) {
    static const struct option options[] = {{"socket", required_argument, NULL, 's'},
                                            {"json", no_argument, NULL, 'j'},
                                            {"help", no_argument, NULL, 'h'},
                                            {0}};
    const char *socket = NULL;
    bool as_json = false;
    for (int option; (option = getopt_long(argc, argv, "+h", options, NULL)) != -1 || optind < argc;) {
        if (option == 's')
            socket = optarg;
        else if (option == 'j')
            as_json = true;
        else
            return usage_exit(option, usage);
    }
    char *json;
    rlshm_result result = rlshm_status(socket, &json, TIMEOUT_S);
    if (result != RLSHM_OK)
        return exit_status(result);
    json_auto_t *status = json_loads(json, 0, NULL);
    if (as_json)
        puts(json);
    else
        print_status(status);
    free(json);
    return EXIT_SUCCESS;
}
