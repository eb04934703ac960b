#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tools/commands.h"

#define TIMEOUT_S 10

static const char usage[] = "usage: rlshm status [--socket PATH] [--json]\n"
                            "\n"
                            "Shows a supervisor's jobs, what is in them, and their clients.\n"
                            "\n" SOCKET_HELP JSON_HELP;

#define SIZE(object, key) AS_SIZE(json_number(object, key))

static void print_thing(const json_t *thing) {
    const char *kind = json_text(thing, "kind");
    printf("  %-12s%-20s %10s  ", kind, json_text(thing, "name"), SIZE(thing, "bytes"));
    if (strcmp(kind, "weights") == 0)
        printf("version %lld, readers: %zu\n", json_number(thing, "version"),
               json_array_size(json_object_get(thing, "readers")));
    else if (strcmp(kind, "store") == 0)
        printf("%lld keys\n", json_number(thing, "keys"));
    else if (strcmp(kind, "queue") == 0)
        printf("groups: %lld ready, %lld leased, %lld incomplete, %lld set aside\n",
               json_number(thing, "ready"), json_number(thing, "leased"), json_number(thing, "incomplete"),
               json_number(thing, "aside"));
    else if (strcmp(kind, "group") == 0)
        printf("%lld of %lld ranks\n", json_number(thing, "joined"), json_number(thing, "world_size"));
    else if (strcmp(kind, "table") != 0)
        printf("%s\n", *json_text(thing, "gpu") ? json_text(thing, "gpu") : json_text(thing, "backing"));
    else if (json_number(thing, "row_bytes") == 0)
        printf("0 of %lld rows, no fields yet\n", json_number(thing, "capacity"));
    else
        printf("%lld of %lld rows, %s\n", json_number(thing, "rows"), json_number(thing, "capacity"),
               json_text(thing, "backing"));
    if (json_number(thing, "spilled_bytes"))
        printf("    %s spilled to disk\n", SIZE(thing, "spilled_bytes"));
    if (json_number(thing, "lost_rows"))
        printf("    %lld rows lost to damaged files\n", json_number(thing, "lost_rows"));
    if (*json_text(thing, "spill_error"))
        printf("    it %s\n", json_text(thing, "spill_error"));
}

static void print_job(const json_t *job) {
    const json_t *clients = json_object_get(job, "clients"), *things = json_object_get(job, "things");
    printf("\njob %s: %s in memory, %s on disk, clients:", json_text(job, "name"), SIZE(job, "memory_bytes"),
           SIZE(job, "disk_bytes"));
    for (size_t i = 0; i < json_array_size(clients); i++)
        printf(" %lld", json_number(json_array_get(clients, i), "pid"));
    puts(json_array_size(clients) ? "" : " none");
    if (json_number(job, "gpu_bytes"))
        printf("  %s on GPUs\n", SIZE(job, "gpu_bytes"));
    const json_t *activity = json_object_get(job, "activity");
    if (json_is_object(activity))
        printf("  %s under way: %s of %s\n", json_text(activity, "what"), SIZE(activity, "done_bytes"),
               SIZE(activity, "total_bytes"));
    if (*json_text(job, "checkpoint_error"))
        printf("  the last automatic checkpoint failed: %s\n", json_text(job, "checkpoint_error"));
    for (size_t i = 0; i < json_array_size(things); i++)
        print_thing(json_array_get(things, i));
}

static void print_status(const json_t *status) {
    const json_t *jobs = json_object_get(status, "jobs"),
                 *unloaded = json_object_get(status, "unloaded_jobs");
    printf("rlshm %s, pid %lld: %s of %s used, restarts: %lld, repairs: %lld\n", json_text(status, "version"),
           json_number(status, "pid"), SIZE(status, "memory_bytes"), SIZE(status, "budget_bytes"),
           json_number(status, "restarts"), json_number(status, "repairs"));
    if (json_array_size(jobs) + json_array_size(unloaded) == 0)
        puts("no jobs");
    for (size_t i = 0; i < json_array_size(jobs); i++)
        print_job(json_array_get(jobs, i));
    for (size_t i = 0; i < json_array_size(unloaded); i++)
        printf("\njob %s: on disk until it is attached\n", json_string_value(json_array_get(unloaded, i)));
}

int command_status(int argc, char **argv) {
    arguments given;
    int ended = read_arguments(argc, argv, "sj", usage, &given);
    if (ended != GO_ON || given.word_count > 0)
        return ended == GO_ON ? usage_exit('?', usage) : ended;
    char *json;
    rlshm_result result = rlshm_status(given.socket, &json, TIMEOUT_S);
    if (result != RLSHM_OK)
        return exit_status(result);
    json_auto_t *status = json_loads(json, 0, NULL);
    if (given.json)
        puts(json);
    else
        print_status(status);
    free(json);
    return EXIT_SUCCESS;
}
