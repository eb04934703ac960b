/* Spilling a heap's slabs to disk and reading them back, on threads. Also the holds that protect slabs from
 * reuse meanwhile. */
#include <fcntl.h>
#include <sys/stat.h>

#include "disk/chunk_reader.h"
#include "shm/presence.h"
#include "store/heap/server/heap.h"

#define RETRY_NS SECOND_NS

void hold_begin(heap *heap, slab_hold *hold) {
    static uint64_t numbers;
    heap->references++;
    heap->holds++;
    *hold = (typeof(*hold)){.heap = heap, .number = ++numbers};
}

static rlshm_result hold_segment(slab_hold *hold, const server_segment *segment) {
    int *presence_fds = realloc(hold->presence_fds, round_up(hold->count + 1, 64) * sizeof *presence_fds);
    if (!presence_fds)
        return fail_memory();
    hold->presence_fds = presence_fds;
    TRY(presence_open(segment->segment.fd, PRESENCE_VIEWED, true, &presence_fds[hold->count]));
    hold->count++;
    return RLSHM_OK;
}

rlshm_result hold_slab(slab_hold *hold, slab *slab) {
    if (!slab->segment && !atomic_exchange(&hold->has_files, true))
        hold->heap->file_holds++;
    if (slab->segment && slab->hold_number != hold->number)
        TRY(hold_segment(hold, slab->segment));
    slab->hold_number = hold->number;
    return RLSHM_OK;
}

void hold_release_files(slab_hold *hold) {
    if (atomic_exchange(&hold->has_files, false))
        hold->heap->file_holds--;
}

void hold_release(slab_hold *hold) {
    if (!hold->heap)
        return;
    hold_release_files(hold);
    while (hold->count > 0)
        close(hold->presence_fds[--hold->count]);
    free(TAKE(hold->presence_fds));
    ASSERT(hold->heap->holds > 0);
    hold->heap->holds--;
    heap_unref(TAKE(hold->heap));
}

/* The file of a slab that is also in memory is deleted, since a supervisor may have died while writing it. */
static rlshm_result reconcile_file(void *context, const char *name) {
    heap *heap = context;
    struct stat status;
    slab *slab = slab_find(heap, strtoull(name, NULL, 16));
    if (!slab || slab->segment)
        directory_remove(&heap->directory, name);
    else if (fstatat(heap->directory.fd, name, &status, 0) == 0)
        slab->used = MAX(slab->used, (uint64_t)status.st_size / SLAB_RECORD_BYTES * SLAB_PAYLOAD);
    return RLSHM_OK;
}

static rlshm_result open_directory(heap *heap, bool create) {
    const directory *root;
    if (heap->directory.fd >= 0)
        return supervisor_recreate_spill_directory(heap->resource_id, &heap->directory);
    TRY(supervisor_spill_root(&root));
    return (create ? directory_make : directory_open)(root, SPILL_NAME(heap->resource_id), &heap->directory);
}

rlshm_result spill_rebuild(heap *heap) {
    bool has_files = false;
    for (const slab *each = heap->slabs; each; each = each->next)
        has_files |= !each->segment;
    rlshm_result result = open_directory(heap, has_files);
    if (result == RLSHM_OK)
        return directory_each(&heap->directory, reconcile_file, heap);
    return has_files ? result : RLSHM_OK;
}

void records_fill(const char *data, uint64_t bytes, uint64_t first, uint64_t count, char *records) {
    for (uint64_t at = first * SLAB_PAYLOAD; count-- > 0; at += SLAB_PAYLOAD, records += SLAB_RECORD_BYTES) {
        size_t size = MIN(SLAB_PAYLOAD, bytes - at);
        memcpy(records + CHECKSUM_BYTES, data + at, size);
        memset(records + CHECKSUM_BYTES + size, 0, SLAB_PAYLOAD - size);
    }
}

/* A task that writes one slab to its file, or reads it back. */
typedef struct {
    task task;
    slab_hold hold;
    slab *slab;
    server_segment *segment;
    char *data;
    uint64_t bytes;
    chunk chunk;
    bool has_file;
    rlshm_result result;
    char error[ERROR_BYTES];
} spill_task;

static rlshm_result slab_to_records(void *context, uint64_t first, uint64_t count, char *records) {
    const spill_task *work = context;
    records_fill(work->data, work->bytes, first, count, records);
    return RLSHM_OK;
}

static rlshm_result write_chunk(spill_task *work) {
    AUTO(chunk_writer_free_at) chunk_writer *writer = NULL;
    TRY(chunk_writer_new(&work->hold.heap->directory, MIB, SLAB_RECORD_BYTES, &writer));
    TRY(chunk_writer_add(writer, &work->chunk, slab_to_records, work));
    fault_point("slab.spilling");
    return chunk_writer_sync(writer);
}

static void run_write(task *task) {
    spill_task *work = (spill_task *)task;
    const directory *spilled = &work->hold.heap->directory;
    if (work->has_file && chunks_check(spilled, &work->chunk, 1) == RLSHM_OK)
        return;
    directory_remove(spilled, CHUNK_NAME(work->chunk.id));
    work->result = write_chunk(work);
    if (work->result == RLSHM_E_NO_SPACE) {
        directory_remove(spilled, CHUNK_NAME(work->chunk.id));
        if (supervisor_make_disk_room(chunk_file_bytes(&work->chunk)))
            work->result = write_chunk(work);
    }
    snprintf(work->error, sizeof work->error, "%s", rlshm_last_error());
    if (work->result != RLSHM_OK)
        directory_remove(spilled, CHUNK_NAME(work->chunk.id));
}

/* The first SLAB_START bytes are skipped, since the segment has its own header there. */
static rlshm_result records_to_slab(void *context, const span *span, const char *records) {
    const spill_task *work = context;
    for (uint64_t i = 0; i < span->count; i++) {
        uint64_t at = (span->first + i) * SLAB_PAYLOAD, skipped = at == 0 ? SLAB_START : 0;
        memcpy(work->data + at + skipped, records + i * SLAB_RECORD_BYTES + CHECKSUM_BYTES + skipped,
               MIN(SLAB_PAYLOAD, work->bytes - at) - skipped);
    }
    return RLSHM_OK;
}

static void run_read(task *task) {
    spill_task *work = (spill_task *)task;
    _Atomic uint64_t progress = 0;
    chunk_read whole = {.directory = &work->hold.heap->directory,
                        .take = records_to_slab,
                        .context = work,
                        .refuses_lost = true};
    work->result = chunks_read(&whole, &work->chunk, 1, &progress);
    snprintf(work->error, sizeof work->error, "%s", rlshm_last_error());
}

static void fail_spill(heap *heap, const char *why) {
    snprintf(heap->spill_error, sizeof heap->spill_error, "cannot spill: %.900s", why);
    heap->retry_after_ns = clock_ns() + RETRY_NS;
}

static void apply_outcome(heap *heap, const spill_task *work) {
    slab *slab = work->slab;
    slab->is_busy = slab->is_wanted = heap->has_spill_task = false;
    if (work->result != RLSHM_OK)
        log_line("%s", work->error);
    if (work->task.run == run_write) {
        slab->on_disk = work->result == RLSHM_OK;
        slab->checked_ns = clock_ns();
        heap->spill_error[0] = '\0';
        if (!slab->on_disk)
            fail_spill(heap, work->error);
    } else if (work->result == RLSHM_OK) {
        slab->segment = work->segment;
        slab->segment->record->attributes[ATTRIBUTE_USED] = slab->used;
        slab_freeze(heap, slab);
        atomic_store(&slab->segment->record->attributes[ATTRIBUTE_SLAB_ID], slab->id);
        slab_publish_id(slab);
    } else {
        slab->is_damaged = true; /* its undamaged objects can still be read from the file */
    }
    heap->reclaim_after_ns = 0;
}

static void spill_task_done(task *task) {
    AUTO_FREE spill_task *work = (spill_task *)task;
    heap *heap = work->hold.heap->resource ? work->hold.heap : NULL;
    if (heap)
        apply_outcome(heap, work);
    hold_release(&work->hold);
    if (heap)
        slabs_reclaim(heap);
    clients_wake();
}

static rlshm_result spill_task_start(heap *heap, slab *slab, server_segment *segment, void (*run)(task *)) {
    ASSERT(!heap->has_spill_task);
    AUTO_FREE spill_task *work = malloc(sizeof *work);
    if (!work)
        return fail_memory();
    *work = (spill_task){.task = {.run = run, .done = spill_task_done},
                         .slab = slab,
                         .segment = segment,
                         .data = segment->segment.base,
                         .bytes = slab->used,
                         .chunk = slab_chunk(slab->id, slab->used),
                         .has_file = slab->on_disk};
    hold_begin(heap, &work->hold);
    rlshm_result result = hold_segment(&work->hold, segment);
    if (result == RLSHM_OK)
        result = task_start(&work->task);
    if (result != RLSHM_OK) {
        hold_release(&work->hold);
        return result;
    }
    work = NULL;
    slab->is_busy = heap->has_spill_task = true;
    return RLSHM_OK;
}

rlshm_result spill_write(heap *heap, slab *slab) {
    slab_freeze(heap, slab);
    rlshm_result result = open_directory(heap, true);
    if (result == RLSHM_OK)
        result = spill_task_start(heap, slab, slab->segment, run_write);
    if (result != RLSHM_OK)
        fail_spill(heap, rlshm_last_error());
    return result;
}

rlshm_result spill_read_back(heap *heap, slab *slab) {
    server_segment *spare;
    if (heap->has_spill_task || slab->is_damaged)
        return heap->has_spill_task ? RESULT_AGAIN : RLSHM_OK;
    TRY(slab_get_spare(heap, &(client_info){0}, slab->used, slab->used, &spare));
    /* Getting a spare may have started a spill, to make room. */
    return heap->has_spill_task ? RESULT_AGAIN : spill_task_start(heap, slab, spare, run_read);
}

/* If there is no memory to record the id, the file goes with the directory, or at the next start. */
void spill_delete_later(heap *heap, uint64_t slab_id) {
    uint64_t *unused_files =
        realloc(heap->unused_files, round_up(heap->unused_file_count + 1, 64) * sizeof *unused_files);
    if (!unused_files)
        return;
    heap->unused_files = unused_files;
    unused_files[heap->unused_file_count++] = slab_id;
}

typedef struct {
    heap *heap;
    uint64_t *ids;
    size_t count;
} deletion;

static void *delete_files(void *argument) {
    AUTO_FREE deletion *work = argument;
    for (size_t i = 0; i < work->count; i++)
        directory_remove(&work->heap->directory, CHUNK_NAME(work->ids[i]));
    free(work->ids);
    heap_unref(work->heap);
    return NULL;
}

void spill_delete_unused(heap *heap) {
    deletion *work = heap->unused_file_count && !heap->file_holds ? malloc(sizeof *work) : NULL;
    if (!work)
        return;
    heap->references++;
    *work = (deletion){.heap = heap, .ids = TAKE(heap->unused_files), .count = heap->unused_file_count};
    heap->unused_file_count = 0;
    if (thread_start(delete_files, work) != RLSHM_OK)
        delete_files(work);
}
