#include "disk/chunk_repair.h"

#include <fcntl.h>

#include "base/error.h"
#include "disk/chunk_reader.h"

#define PIECE_BYTES MIB

typedef struct {
    char text[CHUNK_NAME_BYTES + 4];
} draft_name;

/* Returns the temporary name for a chunk's new file, and removes any such file that a crash left behind. */
static draft_name clear_draft(const directory *directory, uint64_t id) {
    draft_name name;
    snprintf(name.text, sizeof name.text, "%s.new", CHUNK_NAME(id));
    directory_remove(directory, name.text);
    return name;
}

/* Bytes that cannot be read stay zero, so their records fail the checksum. After an error the range is read
 * block by block, so that a bad sector costs only its own block. */
static void read_readable_blocks(int fd, char *to, size_t bytes, uint64_t offset) {
    memset(to, 0, bytes);
    if (fd < 0 || pread(fd, to, bytes, (off_t)offset) == (ssize_t)bytes)
        return;
    for (size_t done = 0, size; done < bytes; done += size) {
        size = MIN(bytes - done, BLOCK_BYTES - (offset + done) % BLOCK_BYTES);
        if (pread(fd, to + done, size, (off_t)(offset + done)) == 0)
            return;
    }
}

static void repair_record(const chunk *chunk, uint64_t number, char *record, chunk_repair *repair) {
    bool is_whole = record_check(chunk, number, record) == RECORD_WHOLE;
    if (is_whole && !(repair->gives_up && repair->gives_up(repair->context, chunk, number, record)))
        return;
    bool is_refilled = !is_whole && repair->refill && repair->refill(repair->context, chunk, number, record);
    if (!is_refilled)
        memset(record, LOST_BYTE, chunk->record_bytes);
    uint64_t sum = record_checksum(chunk, number, record);
    memcpy(record, &(uint64_t){is_refilled ? sum : ~sum}, CHECKSUM_BYTES);
    repair->lost += !is_refilled;
    if (!is_refilled && repair->lose)
        repair->lose(repair->context, chunk, number);
}

/* On failure, returns false and sets errno. */
static bool copy_records(int old, int fresh, const chunk *chunk, chunk_repair *repair) {
    uint64_t most = MAX(PIECE_BYTES / chunk->record_bytes, 1);
    AUTO_FREE char *piece = malloc(most * chunk->record_bytes + BLOCK_BYTES);
    for (uint64_t done = 0; piece && done < chunk->count; done += most) {
        uint64_t count = MIN(most, chunk->count - done), offset = done * chunk->record_bytes,
                 bytes = count * chunk->record_bytes;
        read_readable_blocks(old, piece, bytes, offset);
        for (uint64_t i = 0; i < count; i++)
            repair_record(chunk, chunk->first + done + i, piece + i * chunk->record_bytes, repair);
        memset(piece + bytes, 0, BLOCK_BYTES);
        bytes = done + count == chunk->count ? chunk_file_bytes(chunk) - offset : bytes;
        if (!file_write_at(fresh, piece, bytes, offset))
            return false;
    }
    return piece && fsync(fresh) == 0;
}

rlshm_result chunk_rewrite(const directory *from, const directory *to, const chunk *chunk,
                           chunk_repair *repair) {
    AUTO_CLOSE int old = openat(from->fd, CHUNK_NAME(chunk->id), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (old < 0 && errno != ENOENT && errno != EIO)
        return fail_errno("cannot read %s/%s", from->path, CHUNK_NAME(chunk->id));
    draft_name draft = clear_draft(to, chunk->id);
    AUTO_CLOSE int fresh =
        WITH_ROOM(openat(to->fd, draft.text, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
    if (fresh >= 0 && copy_records(old, fresh, chunk, repair))
        return file_rename(to, draft.text, CHUNK_NAME(chunk->id));
    rlshm_result result = fail_errno("cannot write %s/%s", to->path, draft.text);
    directory_remove(to, draft.text);
    return result;
}

rlshm_result chunk_replace(const directory *from, const directory *to, uint64_t id) {
    draft_name draft = clear_draft(to, id);
    if (WITH_ROOM(linkat(from->fd, CHUNK_NAME(id), to->fd, draft.text, 0)) < 0)
        return fail_errno("cannot link %s/%s into %s", from->path, CHUNK_NAME(id), to->path);
    TRY(file_rename(to, draft.text, CHUNK_NAME(id)));
    directory_remove(to, draft.text); /* a rename does nothing if both names are links to one file */
    return RLSHM_OK;
}

typedef struct {
    const chunk *wanted;
    const directory *parent, *into;
    int levels_left; /* 2 if the entries of `parent` are jobs, 1 if they are checkpoints */
    bool *is_found;
} search;

static rlshm_result search_directory(void *context, const char *name) {
    const search *from = context;
    AUTO_DIRECTORY inside = DIRECTORY_NONE;
    if (*from->is_found || directory_open(from->parent, name, &inside) != RLSHM_OK)
        return RLSHM_OK;
    if (from->levels_left > 1) {
        search deeper = *from;
        deeper.parent = &inside;
        deeper.levels_left = 1;
        directory_each(&inside, search_directory, &deeper);
    } else if (chunk_check_file(&inside, from->wanted) == RLSHM_OK) {
        chunk_read check = {.directory = &inside, .refuses_lost = true};
        _Atomic uint64_t progress = 0;
        *from->is_found = chunks_read(&check, from->wanted, 1, &progress) == RLSHM_OK &&
                          chunk_replace(&inside, from->into, from->wanted->id) == RLSHM_OK;
    }
    return RLSHM_OK;
}

bool chunk_recover(const directory *jobs, const chunk *wanted, const directory *into) {
    bool is_found = false;
    search top = {.wanted = wanted, .parent = jobs, .into = into, .levels_left = 2, .is_found = &is_found};
    directory_each(jobs, search_directory, &top);
    return is_found;
}
