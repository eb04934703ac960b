/* A salvage loads the undamaged part of a checkpoint, and lists what is lost. These are the helpers that
 * restore.c uses for that. */
#pragma once

#include "base/error.h"
#include "supervisor/kind.h"

typedef struct {
    lost_records *runs;
    size_t count;
    bool is_out_of_memory;
    char cause[ERROR_BYTES]; /* describes the first damage; empty if there is none */
} damage_list;

void damage_list_add(damage_list *list, const chunk *chunk, uint64_t number);

/* For threads: puts each of the entry's chunks in `to`, with the damaged records marked as lost. `out` starts
 * zeroed. */
rlshm_result salvage_chunks(const manifest_entry *entry, const directory *from, const directory *to,
                            damage_list *out);

/* For threads, once salvage_chunks() has put a resource and its part `in` a directory: marks the resource's
 * records for which needs_lost() is true as lost, and adds them to `out`. */
rlshm_result salvage_dependents(const manifest_entry *entry, image *image, const manifest_entry *part_entry,
                                damage_list *part_damage, const directory *in, damage_list *out);

/* Adds an item to `losses`, a JSON array, and returns it. `what` is what was lost, such as "everything". */
json_t *loss_add(json_t *losses, const char *kind, const char *name, const char *what, const char *cause);
/* Logs each loss, and returns the array as text, cut to fit a reply. Release the text with free(). */
char *losses_report(const char *job, json_t *losses);
