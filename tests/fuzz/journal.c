/* Fuzzes a durable queue's journal, from the file all the way into a loaded job. */
#include "tests/fuzz/harness.h"

int LLVMFuzzerInitialize(int *argc, char ***argv) {
    supervisor_start();
    rlshm_job *job = job_attach_now(false);
    AUTO_ARCHIVE stored = ARCHIVE_NONE;
    AUTO_FREE char *bytes = NULL;
    size_t size;
    scenarios[QUEUE_SCENARIO].run(job);
    job_archive(&stored);
    OK(file_read(&stored.directory, journal_name_of(QUEUE_NAME).text, GIB, &bytes, &size));
    FILE *seed = seed_open(*argc, *argv, "queue");
    for (const char *at = bytes; at < bytes + size; at += record_size((const record_head *)at))
        if (((const record_head *)at)->change != JOURNAL_PAD) /* padding would absorb most mutations */
            fwrite(at, 1, record_size((const record_head *)at), seed);
    fclose(seed);
    job_wipe(job);
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    AUTO_ARCHIVE stored = ARCHIVE_NONE;
    job_archive(&stored);
    OK(file_write(&stored.directory, journal_name_of(QUEUE_NAME).text, data, size));
    if (rlshm_verify(stored.directory.path, NULL) == RLSHM_OK)
        job_exercise();
    else
        directory_remove(&stored.directory, journal_name_of(QUEUE_NAME).text);
    return 0;
}
