/* Fuzzes a checkpoint, from its files all the way into a loaded job. An input is the manifest and then its
 * chunks. Each file is a 16-bit length and its bytes, and a chunk's trailing zeros are left out. */
#include <fcntl.h>

#include "tests/fuzz/harness.h"

#define CHECKPOINT CHECKPOINT_PREFIX "00000001"
#define MOST_CHUNKS 16

static void pack(FILE *seed, const directory *checkpoint, const char *name, bool trims) {
    AUTO_FREE char *bytes = NULL;
    size_t size;
    OK(file_read(checkpoint, name, GIB, &bytes, &size));
    while (trims && size > 0 && !bytes[size - 1])
        size--;
    fwrite(&(uint16_t){(uint16_t)size}, sizeof(uint16_t), 1, seed);
    fwrite(bytes, 1, size, seed);
}

int LLVMFuzzerInitialize(int *argc, char ***argv) {
    supervisor_start();
    for (const scenario *each = scenarios; each < scenarios + SCENARIOS; each++) {
        rlshm_job *job = job_attach_now(false);
        AUTO_ARCHIVE stored = ARCHIVE_NONE;
        AUTO_DIRECTORY checkpoint = DIRECTORY_NONE;
        AUTO(manifest_deinit) manifest found = {0};
        each->run(job);
        OK(rlshm_job_checkpoint(job, NULL, NULL, PATIENCE_S));
        job_archive(&stored);
        OK(archive_open_checkpoint(&stored, 1, &checkpoint));
        OK(manifest_read(&checkpoint, &found));
        FILE *seed = seed_open(*argc, *argv, each->name);
        pack(seed, &checkpoint, MANIFEST_NAME, false);
        for (const manifest_entry *entry = found.entries; entry < found.entries + found.head.entry_count;
             entry++)
            for (size_t i = 0; i < entry->head.chunk_count; i++)
                pack(seed, &checkpoint, CHUNK_NAME(entry->chunks[i].id), true);
        fclose(seed);
        job_wipe(job);
    }
    return 0;
}

/* Writes the input's next file, and then resizes it to `file_bytes` unless that is 0. */
static void unpack(FILE *input, const directory *checkpoint, const char *name, uint64_t file_bytes) {
    static char bytes[UINT16_MAX];
    uint16_t size = 0;
    size = fread(&size, sizeof size, 1, input) ? (uint16_t)fread(bytes, 1, size, input) : 0;
    AUTO_CLOSE int fd = openat(checkpoint->fd, name, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    REQUIRE(write(fd, bytes, size) == size);
    if (file_bytes)
        REQUIRE(ftruncate(fd, (off_t)MIN(file_bytes, 4 * MIB)) == 0);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    AUTO_ARCHIVE stored = ARCHIVE_NONE;
    AUTO_DIRECTORY checkpoint = DIRECTORY_NONE;
    AUTO(manifest_deinit) manifest found = {0};
    job_archive(&stored);
    OK(directory_make(&stored.directory, CHECKPOINT, &checkpoint));
    FILE *input = fmemopen((void *)data, size, "r");
    unpack(input, &checkpoint, MANIFEST_NAME, 0);
    bool is_read = manifest_read(&checkpoint, &found) == RLSHM_OK;
    for (size_t e = 0, chunks = 0; is_read && e < found.head.entry_count; e++)
        for (size_t i = 0; i < found.entries[e].head.chunk_count && chunks++ < MOST_CHUNKS; i++)
            unpack(input, &checkpoint, CHUNK_NAME(found.entries[e].chunks[i].id),
                   chunk_file_bytes(&found.entries[e].chunks[i]));
    fclose(input);
    rlshm_verify(checkpoint.path, NULL);
    if (is_read)
        job_exercise();
    else
        directory_remove(&stored.directory, CHECKPOINT);
    return 0;
}
