/* Makes a resource from its image (kind.h), for a restore or a move. Call these in this order. */
#pragma once

#include "supervisor/state.h"

/* Returns how much of the budget the image's segments will take. `image` may be NULL. */
uint64_t image_prepare(image *image);

/* For a thread: makes the segments, has store_all() pass every record to the image, and finishes it. */
rlshm_result image_build(image *image, const manifest_entry *entry,
                         rlshm_result (*store_all)(void *context, struct image *image), void *context);

/* Enters the resource and its segments in the catalogue. */
rlshm_result image_install(image *image, const job_record *job, uint64_t generation,
                           const manifest_entry *entry, uint64_t resource_id, server_resource **out);

void image_free(image *image);
