/* Reading the status, and the parts of `rlshm status` that other commands show too. */
#pragma once

#include "tools/cli/commands.h"

/* As rlshm_status(), parsed. */
rlshm_result fetch_status(const char *socket, double timeout_s, json_t **out);
#define STATUS_TIMEOUT_S 10
/* As rlshm_job_checkpoints(), parsed. */
rlshm_result fetch_checkpoints(rlshm_job *job, double timeout_s, json_t **out);
/* Finds a job in the status. Returns NULL unless the job is in memory. */
json_t *job_in(const json_t *status, const char *name);
/* Prints why job_in() did not find the job. Returns EXIT_FAILURE. */
int print_missing_job(const json_t *status, const char *name);
#define UNLOADED_TEXT "on disk until it is attached"
#define DESTROYED_TEXT "destroyed, but for its named checkpoints"
/* Describes what a resource holds, in a few words. The text lasts until the next call. */
const char *resource_contents(const json_t *resource);
/* Prints a line for each activity or failure in the job. */
void print_job_warnings(FILE *to, const json_t *job);
void print_resources(const json_t *job, const char *indent);
void print_headline(FILE *to, const json_t *status);
/* Prints the jobs that are only on disk, or that there are no jobs. */
void print_other_jobs(FILE *to, const json_t *status);

static inline const char *resource_location(const json_t *resource) {
    if (*json_text(resource, "gpu"))
        return "gpu";
    return *json_text(resource, "backing") ? json_text(resource, "backing") : "-";
}
