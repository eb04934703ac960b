/* What the libFuzzer targets share: a supervisor on a thread of the fuzzer, and a job to take seeds from.
 *
 * Every checksum is zero in this build, or no changed file would get past its first. */
#pragma once

#include "base/error.h"
#include "disk/archive.h"

#define JOB_NAME "fuzzed"
#define QUEUE_NAME "rollouts"
#define PATIENCE_S 20

#define REQUIRE(condition)                                                                                   \
    ((condition) ? (void)0                                                                                   \
                 : (fprintf(stderr, "%s:%d: not %s; last error: %s\n", __FILE__, __LINE__, #condition,       \
                            rlshm_last_error()),                                                             \
                    abort()))
#define OK(call) REQUIRE((call) == RLSHM_OK)

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* A new file in the corpus, which is the last argument. */
FILE *seed_open(int argc, char **argv, const char *name);

void supervisor_start(void);
/* NULL if the job is damaged. */
rlshm_job *job_attach_now(bool defer_load);
/* Closes it too. Nothing of it stays, in memory or on disk. `job` may be NULL. */
void job_wipe(rlshm_job *job);
void job_archive(archive *out);

/* Each makes one kind of resource, and calls all that there is to call on it. */
typedef struct {
    const char *name;
    void (*run)(rlshm_job *job);
} scenario;

enum { SCENARIOS = 8, QUEUE_SCENARIO = 0 };
extern const scenario scenarios[SCENARIOS];

/* Loads the job from whatever is on disk, reads all of it, saves it again and wipes it. */
void job_exercise(void);
