#include "supervisor/image.h"

#include "supervisor/state_dir.h"

uint64_t image_prepare(image *image) {
    uint64_t bytes = 0;
    for (size_t slot = 0; image && slot < IMAGE_PARTS; slot++) {
        typeof(image->parts[0]) *part = &image->parts[slot];
        part->segment = SEGMENT_NONE;
        part->spec.directory = state_dir_for_files();
        if (part->spec.backing != BACKING_FILE)
            bytes += MIN(segment_size(part->spec.bytes), UINT64_MAX - bytes);
    }
    return bytes;
}

rlshm_result image_build(image *image, const manifest_entry *entry,
                         rlshm_result (*store_all)(void *context, struct image *image), void *context) {
    for (size_t slot = 0; slot < IMAGE_PARTS; slot++)
        if (image->parts[slot].spec.bytes)
            TRY(segment_begin(&image->parts[slot].spec, &image->parts[slot].segment));
    TRY(store_all(context, image));
    for (size_t slot = 0; slot < IMAGE_PARTS; slot++)
        TRY(segment_finish(&image->parts[slot].segment));
    if (image->finish)
        image->finish(image, entry);
    return RLSHM_OK;
}

rlshm_result image_install(image *image, const job_record *job, uint64_t generation,
                           const manifest_entry *entry, uint64_t resource_id, server_resource **out) {
    TRY(resource_add(job, generation, entry, resource_id, NULL, out));
    (*out)->settled = true;
    for (uint32_t slot = 0; slot < IMAGE_PARTS; slot++)
        if (image->parts[slot].spec.bytes)
            TRY(memory_add_segment(*out, slot, &image->parts[slot].spec, image->parts[slot].attributes,
                                   &image->parts[slot].segment, NULL));
    return RLSHM_OK;
}

void image_free(image *image) {
    for (size_t slot = 0; image && slot < IMAGE_PARTS; slot++)
        segment_close(&image->parts[slot].segment);
    free(image);
}
