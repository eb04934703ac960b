#include "supervisor/scrub.h"

#include "disk/chunk_reader.h"
#include "disk/chunk_repair.h"

/* An automatic checkpoint reads about LEAST_BYTES or one part in CHECKPOINTS_PER_PASS of the kept files,
 * whichever is more. */
#define LEAST_BYTES (256 * MIB)
#define CHECKPOINTS_PER_PASS 16

scrub_range scrub_next_range(uint64_t first_id, uint64_t bytes) {
    return (scrub_range){first_id, UINT64_MAX / CLAMP(bytes / LEAST_BYTES, 1, CHECKPOINTS_PER_PASS)};
}

/* Puts a repaired copy of a chunk in `partial`. On entry, the current error says what is wrong with the file
 * in `from`. */
static rlshm_result repair(const disk_task *checkpoint, snapshot *taken, const chunk *damaged,
                           const directory *from, const directory *partial) {
    char damage[ERROR_BYTES];
    snprintf(damage, sizeof damage, "%s", rlshm_last_error());
    chunk_repair work = {.refill = taken->refill, .context = taken};
    bool is_copied = supervisor_recover_chunk(damaged, partial);
    if (!is_copied)
        TRY(chunk_rewrite(from, partial, damaged, &work));
    if (work.lost && !taken->after_repair)
        return fail(RLSHM_E_CORRUPT, "%s", damage);
    if (work.lost)
        log_line("job \"%s\": the checkpoint lacks %" PRIu64
                 " records of \"%s\", which are not in memory: %s",
                 checkpoint->job_name, work.lost, taken->entry.head.name, damage);
    else
        log_line("job \"%s\": repaired a file of \"%s\" from %s: %s", checkpoint->job_name,
                 taken->entry.head.name, is_copied ? "a checkpoint" : "memory", damage);
    if (!work.lost)
        archive_replace_chunk(&checkpoint->archive, partial, damaged->id);
    if (taken->after_repair)
        taken->after_repair(taken, damaged, partial);
    return RLSHM_OK;
}

rlshm_result scrub_link(const disk_task *checkpoint, snapshot *taken, const chunk *kept,
                        const directory *from, const directory *partial) {
    rlshm_result result = chunk_check_file(from, kept);
    if (result == RLSHM_E_CORRUPT)
        return repair(checkpoint, taken, kept, from, partial);
    return result == RLSHM_OK ? chunk_link(from, partial, kept->id) : result;
}

rlshm_result scrub_snapshot(const disk_task *checkpoint, snapshot *taken, scrub_range range,
                            const directory *partial) {
    AUTO_FREE chunk *chosen = calloc(taken->kept + 1, sizeof *chosen);
    size_t count = 0;
    if (!chosen)
        return fail_memory();
    for (const chunk *each = taken->entry.chunks; each < taken->entry.chunks + taken->kept; each++)
        if (each->id - range.first_id <= range.last_offset)
            chosen[count++] = *each;
    rlshm_result result = chunks_check(partial, chosen, count);
    if (result != RLSHM_E_CORRUPT)
        return result;
    for (const chunk *each = chosen; each < chosen + count; each++) {
        result = chunks_check(partial, each, 1);
        TRY(result == RLSHM_E_CORRUPT ? repair(checkpoint, taken, each, partial, partial) : result);
    }
    return RLSHM_OK;
}
