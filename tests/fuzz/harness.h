/* What the libFuzzer targets share: a supervisor on a thread of the fuzzer, and a job to take seeds from.
 *
 * Every checksum is zero in this build. Otherwise no mutated file would get past its first checksum. */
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

/* Creates a seed file in the corpus directory, which is the program's last argument. */
FILE *seed_open(int argc, char **argv, const char *name);

void supervisor_start(void);
/* Attaches to the fuzzed job. Returns NULL if the job is damaged. */
rlshm_job *job_attach_now(bool defer_load);
/* Destroys the fuzzed job, in memory and on disk, and closes `job`, which may be NULL. */
void job_wipe(rlshm_job *job);
/* Opens the fuzzed job's archive, and creates it if necessary. */
void job_archive(archive *out);

/* A scenario creates one kind of resource and exercises its calls, to produce seeds. */
typedef struct {
    const char *name;
    void (*run)(rlshm_job *job);
} scenario;

enum { SCENARIOS = 8, QUEUE_SCENARIO = 0 };
extern const scenario scenarios[SCENARIOS];

/* Loads the job from whatever is on disk, reads all of it, saves it again and wipes it. */
void job_exercise(void);
