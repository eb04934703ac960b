/* Reading the status, and the parts of `rlshm status` that other commands show too. */
#pragma once

#include "tools/cli/commands.h"

/* As rlshm_status(), parsed. */
rlshm_result fetch_status(const char *socket, double timeout_s, json_t **out);
#define STATUS_TIMEOUT_S 10
/* As rlshm_job_checkpoints(), parsed. */
rlshm_result fetch_checkpoints(rlshm_job *job, double timeout_s, json_t **out);
/* NULL unless it is in memory. */
json_t *job_in(const json_t *status, const char *name);
/* Says why job_in() did not find it. Returns EXIT_FAILURE. */
int complain_of_job(const json_t *status, const char *name);
#define UNLOADED_TEXT "on disk until it is attached"
#define DESTROYED_TEXT "destroyed, but for its named checkpoints"
/* What it holds, in a few words. The text lasts until the next call. */
const char *resource_contents(const json_t *resource);
/* Prints what is under way or has gone wrong in it, a line each. */
void print_job_warnings(FILE *to, const json_t *job);
void print_resources(const json_t *job, const char *indent);
void print_headline(FILE *to, const json_t *status);
/* Those that are only on disk, or that there is none at all. */
void print_other_jobs(FILE *to, const json_t *status);

static inline const char *resource_place(const json_t *resource) {
    return *json_text(resource, "gpu")       ? "gpu"
           : *json_text(resource, "backing") ? json_text(resource, "backing")
                                             : "-";
}
