/* The state that the steps of a restore share. restore.c has the steps. */
#pragma once

#include "supervisor/disk_task.h"
#include "supervisor/salvage.h"

/* One resource to be loaded. */
typedef struct {
    manifest_entry entry;
    const directory *directory; /* that has the entry's chunks */
    image *image;
    uint64_t resource_id;
    damage_list damage; /* in a salvage */
    bool is_from_journal, is_left_out;
} restore_item;

typedef struct {
    disk_task disk_task;
    bool requested;  /* by OP_RESTORE; otherwise a job that is only on disk is being loaded */
    bool was_loaded; /* the job has resources in memory */
    bool keeps_journals;
    json_t *losses; /* NULL unless it is a salvage */
    disk_pin pin;
    uint64_t generation, number, reserved_bytes;
    directory directory; /* the checkpoint */
    directory rebuilt;   /* chunks that were made from journals, or salvaged */
    manifest manifest;
    restore_item *items;
    size_t count;
    journal_name *unused_journals; /* damaged journals that nothing was taken from */
    size_t unused_journal_count;
} restore;

/* The step that fills in `items`, by choosing each resource's source. Where journals are kept, a journal
 * takes precedence over the checkpoint's entry of the same name. */
rlshm_result restore_choose_sources(disk_task *disk_task);
