/* Checking the files that a checkpoint shares with earlier ones or with a spill, and repairing them from
 * memory. All of it runs on the checkpoint's thread. */
#pragma once

#include "supervisor/disk_task.h"

/* Chunk ids are random, so a range of them is a random share of the files. */
typedef struct {
    uint64_t first_id, last_offset; /* it has the ids from the first to that many later, and wraps */
} scrub_range;

#define SCRUB_ALL ((scrub_range){0, UINT64_MAX})

/* The share that one automatic checkpoint reads, of files that together have so many bytes. */
scrub_range scrub_next_range(uint64_t first_id, uint64_t bytes);

/* Gives `partial` a kept chunk, repaired if its file is missing or has the wrong size. */
rlshm_result scrub_link(const disk_task *checkpoint, snapshot *of, const chunk *kept, const directory *from,
                        const directory *partial);
/* Reads those of the snapshot's kept chunks that are in the range, and repairs the damaged ones. */
rlshm_result scrub_snapshot(const disk_task *checkpoint, snapshot *of, scrub_range range,
                            const directory *partial);
