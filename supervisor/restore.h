/* What the steps of a restore share. */
#pragma once

#include "supervisor/disk_task.h"
#include "supervisor/salvage.h"

typedef struct {
    manifest_entry entry;
    const directory *directory; /* with its chunks */
    image *image;
    uint64_t resource_id;
    bool is_from_journal, is_left_out;
} arrival;

typedef struct {
    disk_task disk_task;
    bool requested;  /* else the job is coming back */
    bool was_loaded; /* the job has contents in memory */
    bool keeps_journals;
    json_t *losses; /* NULL unless it is a salvage */
    disk_pin pin;
    uint64_t generation, number, reserved_bytes;
    directory directory, revived; /* the checkpoint, and the chunks that were made of journals or repaired */
    manifest manifest;
    arrival *arrivals;
    size_t count;
    journal_name *unused; /* damaged journals that nothing was taken from */
    size_t unused_count;
} restore;

/* The step that chooses each resource's source. A job that comes back has its journals in place of what the
 * checkpoint has of those names. */
rlshm_result restore_list_arrivals(disk_task *disk_task);
