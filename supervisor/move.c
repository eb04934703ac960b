/* Moving a resource to new memory under a new spec, as for a resize. This is a checkpoint and a restore with
 * no disk between them: the records of the resource's snapshot go straight into an image. Only the chunks
 * that the image keeps are written or linked, into the successor's spill directory. The successor is made
 * under a generation that no job has, and replaces the resource by one store. */
#include "base/random.h"
#include "supervisor/disk_task.h"
#include "supervisor/image.h"

#define PIECE_BYTES MIB

typedef struct {
    disk_task disk_task;
    uint64_t resource_id, successor_id, reserved_bytes;
    snapshot *snapshot;
    image *image;
    move_plan plan;
    _Alignas(8) char spec[MAX_PAYLOAD];
} move;

static rlshm_result take_snapshot(disk_task *disk_task) {
    move *self = (move *)disk_task;
    server_resource *resource = resource_by_id(disk_task->job, self->resource_id);
    TRY(self->plan.snapshot(resource, self->spec, self->plan.spec_bytes, &self->snapshot));
    entry_head *head = &self->snapshot->entry.head;
    head->kind = resource->record->kind;
    head->lineage = resource->record->lineage;
    memcpy(head->name, resource->record->name, sizeof resource->record->name);
    rlshm_result result = kind_plan_load(&self->snapshot->entry, &self->image);
    image_prepare(self->image);
    return result;
}

static rlshm_result copy_and_store(void *context, uint64_t first, uint64_t count, char *records) {
    move *self = context;
    TRY(self->snapshot->copy(self->snapshot, first, count, records));
    return self->image->store(self->image, first, count, records);
}

static rlshm_result move_chunk(move *self, const chunk *chunk) {
    uint64_t piece = PIECE_BYTES / chunk->record_bytes + 1, end = chunk->first + chunk->count;
    AUTO_FREE char *records = malloc(piece * chunk->record_bytes);
    if (!records)
        return fail_memory();
    for (uint64_t first = chunk->first; first < end; first += piece)
        TRY(copy_and_store(self, first, MIN(piece, end - first), records));
    return RLSHM_OK;
}

/* The files are synced, as a spiller's are, so that a checkpoint need only link them. */
static rlshm_result move_spilled(move *self) {
    const snapshot *from = self->snapshot;
    const chunk *chunks = from->entry.chunks;
    const directory *root;
    AUTO_DIRECTORY spilled = DIRECTORY_NONE;
    AUTO(chunk_writer_free_at) chunk_writer *writer = NULL;
    TRY(supervisor_spill_root(&root));
    TRY(directory_make(root, SPILL_NAME(self->successor_id), &spilled));
    for (size_t i = 0; i < from->kept; i++) {
        TRY(chunk_link(from->kept_directory, &spilled, chunks[i].id));
        TRY(move_chunk(self, &chunks[i]));
    }
    TRY(chunk_writer_new(&spilled, PIECE_BYTES, chunks[0].record_bytes, &writer));
    for (size_t i = from->kept; i < self->image->kept; i++)
        TRY(chunk_writer_add(writer, &chunks[i], copy_and_store, self));
    return chunk_writer_sync(writer);
}

static rlshm_result move_records(void *context, image *image) {
    move *self = context;
    const manifest_entry *entry = &self->snapshot->entry;
    ASSERT(self->snapshot->kept <= image->kept);
    if (image->kept)
        TRY(move_spilled(self));
    for (size_t i = image->kept; i < entry->head.chunk_count; i++)
        TRY(move_chunk(self, &entry->chunks[i]));
    return RLSHM_OK;
}

static rlshm_result build(disk_task *disk_task) {
    move *self = (move *)disk_task;
    if (self->snapshot->after_linking)
        self->snapshot->after_linking(self->snapshot);
    TRY(image_build(self->image, &self->snapshot->entry, move_records, self));
    self->plan.carry_over(self->snapshot, self->image);
    fault_point("move.built");
    return RLSHM_OK;
}

static rlshm_result replace(disk_task *disk_task) {
    move *self = (move *)disk_task;
    server_resource *old = resource_by_id(disk_task->job, self->resource_id), *successor;
    memory_unreserve(self->reserved_bytes);
    self->reserved_bytes = 0;
    if (!old)
        return fail(RESULT_STALE, "the resource is gone");
    TRY(image_install(self->image, disk_task->job, random_entropy(), &self->snapshot->entry,
                      self->successor_id, &successor));
    successor->record->replaces = self->resource_id;
    /* If this supervisor dies, clients must not go on with the old memory before the next one has chosen. */
    segment_mark(&resource_segment_at(old, 0)->segment, SEGMENT_PAUSED);
    fault_point("move.replacing");
    atomic_thread_fence(memory_order_seq_cst);
    successor->record->generation = disk_task->job->generation;
    atomic_thread_fence(memory_order_seq_cst);
    fault_point("move.replaced");
    resource_remove(old);
    if (kind_of(successor->record)->recover)
        kind_of(successor->record)->recover(successor);
    return RLSHM_OK;
}

static void clean_up(disk_task *disk_task) {
    move *self = (move *)disk_task;
    const directory *root;
    if (disk_task->result != RLSHM_OK && self->image && self->image->kept &&
        supervisor_spill_root(&root) == RLSHM_OK)
        directory_remove(root, SPILL_NAME(self->successor_id));
    snapshot_free(self->snapshot);
    image_free(self->image);
}

static void ended(disk_task *disk_task) {
    memory_unreserve(((move *)disk_task)->reserved_bytes);
    resources_keep_generation(disk_task->job->id, disk_task->job->generation);
    resources_mark_segments();
}

static const disk_task_step steps[] = {
    {take_snapshot}, {build, .on_thread = true}, {disk_task_claim_ticket}, {replace}, {0}};
static const disk_task_kind kind = {.what = "resize", .steps = steps, .clean_up = clean_up, .ended = ended};

rlshm_result resource_move(server_resource *resource, const server_call *call, const move_plan *plan) {
    job_record *job = catalogue_job(resource->record->job_id);
    rlshm_result result;
    if (disk_task_answer(job, call->token, NULL, &result))
        return result;
    TRY(disk_task_await_none(job));
    if (memory_is_being_freed())
        return fail(RESULT_AGAIN, "removed memory to be freed");
    AUTO_FREE move *self = calloc(1, sizeof *self);
    if (!self)
        return fail_memory();
    ASSERT(plan->spec_bytes <= sizeof self->spec);
    TRY(memory_reserve(plan->bytes, plan->advice));
    self->disk_task.client_id = call->client->id;
    self->resource_id = resource->record->id;
    self->successor_id = catalogue_next_id();
    self->reserved_bytes = plan->bytes;
    self->plan = *plan;
    memcpy(self->spec, plan->spec, plan->spec_bytes);
    return disk_task_start(&TAKE(self)->disk_task, &kind, job, "", call->token);
}
