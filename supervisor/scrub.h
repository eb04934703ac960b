/* Checking the files that a checkpoint shares with earlier ones or with a spill, and repairing them from
 * memory. All of it runs on the checkpoint's thread. */
#pragma once

#include "supervisor/disk_task.h"

/* Chunk ids are random, so a range of them is a random share of the files. */
typedef struct {
    uint64_t first_id, last_offset; /* the range is first_id to first_id + last_offset, and may wrap */
} scrub_range;

#define SCRUB_ALL ((scrub_range){0, UINT64_MAX})

/* The range that one automatic checkpoint reads, if the kept files have `bytes` in all. */
scrub_range scrub_next_range(uint64_t first_id, uint64_t bytes);

/* Links a kept chunk into `partial`, or repairs it there if its file is missing or has the wrong size. */
rlshm_result scrub_link(const disk_task *checkpoint, snapshot *taken, const chunk *kept,
                        const directory *from, const directory *partial);
/* Reads the snapshot's kept chunks that are in the range, and repairs the damaged ones. */
rlshm_result scrub_snapshot(const disk_task *checkpoint, snapshot *taken, scrub_range range,
                            const directory *partial);
