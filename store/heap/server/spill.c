/* Moving a heap's slabs to the disk and back, on threads. */
#include <fcntl.h>
#include <sys/stat.h>

#include "disk/chunk_reader.h"
#include "shm/presence.h"
#include "store/heap/server/heap.h"

#define RETRY_NS SECOND_NS

void hold_begin(heap *heap, hold *hold) {
    static uint64_t numbers;
    heap->references++;
    heap->holds++;
    *hold = (typeof(*hold)){heap, ++numbers};
}

static rlshm_result hold_segment(hold *hold, const server_segment *segment) {
    int *lent = realloc(hold->lent, round_up(hold->count + 1, 64) * sizeof *lent);
    if (!lent)
        return fail_memory();
    hold->lent = lent;
    TRY(presence_lend(segment->segment.fd, PRESENCE_VIEWED, true, &lent[hold->count]));
    hold->count++;
    return RLSHM_OK;
}

rlshm_result hold_slab(hold *hold, slab *slab) {
    if (!slab->segment && !atomic_exchange(&hold->has_files, true))
        hold->heap->file_holds++;
    if (slab->segment && slab->hold_number != hold->number)
        TRY(hold_segment(hold, slab->segment));
    slab->hold_number = hold->number;
    return RLSHM_OK;
}

void hold_release_files(hold *hold) {
    if (atomic_exchange(&hold->has_files, false))
        hold->heap->file_holds--;
}

void hold_release(hold *hold) {
    if (!hold->heap)
        return;
    hold_release_files(hold);
    while (hold->count > 0)
        close(hold->lent[--hold->count]);
    free(TAKE(hold->lent));
    hold->heap->holds--;
    heap_unref(TAKE(hold->heap));
}

bool spill_is_possible(void) {
    const directory *root;
    return supervisor_spill_root(&root) == RLSHM_OK;
}

/* A file of a slab that is in memory may have been cut short by a death. */
static rlshm_result take_stock(void *context, const char *name) {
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
        return supervisor_revive_spill_directory(heap->resource_id, &heap->directory);
    TRY(supervisor_spill_root(&root));
    return (create ? directory_make : directory_open)(root, SPILL_NAME(heap->resource_id), &heap->directory);
}

rlshm_result spill_rebuild(heap *heap) {
    bool has_files = false;
    for (const slab *each = heap->slabs; each; each = each->next)
        has_files |= !each->segment;
    rlshm_result result = open_directory(heap, has_files);
    return result == RLSHM_OK ? directory_each(&heap->directory, take_stock, heap)
           : has_files        ? result
                              : RLSHM_OK;
}

void records_fill(const char *data, uint64_t bytes, uint64_t first, uint64_t count, char *records) {
    for (uint64_t at = first * SLAB_PAYLOAD; count-- > 0; at += SLAB_PAYLOAD, records += SLAB_RECORD_BYTES) {
        size_t size = MIN(SLAB_PAYLOAD, bytes - at);
        memset(mempcpy(records + CHECKSUM_BYTES, data + at, size), 0, SLAB_PAYLOAD - size);
    }
}

typedef struct {
    task task;
    hold hold;
    slab *slab;
    server_segment *segment;
    char *data;
    uint64_t bytes;
    chunk chunk;
    bool has_file;
    rlshm_result result;
    char error[ERROR_BYTES];
} journey;

static rlshm_result copy_out(void *context, uint64_t first, uint64_t count, char *records) {
    const journey *work = context;
    records_fill(work->data, work->bytes, first, count, records);
    return RLSHM_OK;
}

static rlshm_result write_chunk(journey *work) {
    AUTO(chunk_writer_free_at) chunk_writer *writer = NULL;
    TRY(chunk_writer_new(&work->hold.heap->directory, MIB, SLAB_RECORD_BYTES, &writer));
    TRY(chunk_writer_add(writer, &work->chunk, copy_out, work));
    fault_point("slab.spilling");
    return chunk_writer_sync(writer);
}

static void run_out(task *task) {
    journey *work = (journey *)task;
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

static rlshm_result copy_in(void *context, const span *span, const char *records) {
    const journey *work = context;
    for (uint64_t i = 0; i < span->count; i++) {
        uint64_t at = (span->first + i) * SLAB_PAYLOAD, skipped = at == 0 ? SLAB_START : 0;
        memcpy(work->data + at + skipped, records + i * SLAB_RECORD_BYTES + CHECKSUM_BYTES + skipped,
               MIN(SLAB_PAYLOAD, work->bytes - at) - skipped);
    }
    return RLSHM_OK;
}

static void run_in(task *task) {
    journey *work = (journey *)task;
    _Atomic uint64_t progress = 0;
    work->result =
        chunks_read(&(chunk_read){&work->hold.heap->directory, copy_in, NULL, work, .refuses_lost = true},
                    &work->chunk, 1, &progress);
    snprintf(work->error, sizeof work->error, "%s", rlshm_last_error());
}

static void fail_spill(heap *heap, const char *why) {
    snprintf(heap->spill_error, sizeof heap->spill_error, "cannot spill: %.900s", why);
    heap->retry_after_ns = clock_ns() + RETRY_NS;
}

static void settle(heap *heap, const journey *work) {
    slab *slab = work->slab;
    slab->is_busy = slab->is_wanted = heap->is_working = false;
    if (work->result != RLSHM_OK)
        log_line("%s", work->error);
    if (work->task.run == run_out) {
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
    } else {
        slab->is_damaged = true; /* its other objects can still be read where they are */
    }
    heap->tend_after_ns = 0;
}

static void arrived(task *task) {
    AUTO_FREE journey *work = (journey *)task;
    heap *heap = work->hold.heap->resource ? work->hold.heap : NULL;
    if (heap)
        settle(heap, work);
    hold_release(&work->hold);
    if (heap)
        slabs_tend(heap);
    clients_wake();
}

static rlshm_result set_out(heap *heap, slab *slab, server_segment *segment, void (*run)(task *)) {
    AUTO_FREE journey *work = malloc(sizeof *work);
    if (!work)
        return fail_memory();
    *work = (journey){{run, arrived},        .slab = slab, segment,
                      segment->segment.base, slab->used,   slab_chunk(slab->id, slab->used),
                      slab->on_disk};
    hold_begin(heap, &work->hold);
    rlshm_result result = hold_segment(&work->hold, segment);
    if (result == RLSHM_OK)
        result = task_start(&work->task);
    if (result != RLSHM_OK) {
        hold_release(&work->hold);
        return result;
    }
    work = NULL;
    slab->is_busy = heap->is_working = true;
    return RLSHM_OK;
}

rlshm_result spill_write(heap *heap, slab *slab) {
    slab_freeze(heap, slab);
    rlshm_result result = open_directory(heap, true);
    if (result == RLSHM_OK)
        result = set_out(heap, slab, slab->segment, run_out);
    if (result != RLSHM_OK)
        fail_spill(heap, rlshm_last_error());
    return result;
}

rlshm_result spill_bring_back(heap *heap, slab *slab) {
    server_segment *spare;
    if (heap->is_working || slab->is_damaged)
        return heap->is_working ? RESULT_AGAIN : RLSHM_OK;
    TRY(slab_spare(heap, &(client_info){0}, slab->used, slab->used, &spare));
    return heap->is_working ? RESULT_AGAIN : set_out(heap, slab, spare, run_in);
}

/* A file that cannot be noted goes with the directory, or at the next start. */
void spill_doom(heap *heap, uint64_t slab_id) {
    uint64_t *doomed = realloc(heap->doomed, round_up(heap->doomed_count + 1, 64) * sizeof *doomed);
    if (!doomed)
        return;
    heap->doomed = doomed;
    doomed[heap->doomed_count++] = slab_id;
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

void spill_delete_doomed(heap *heap) {
    deletion *work = heap->doomed_count && !heap->file_holds ? malloc(sizeof *work) : NULL;
    if (!work)
        return;
    heap->references++;
    *work = (deletion){heap, TAKE(heap->doomed), heap->doomed_count};
    heap->doomed_count = 0;
    if (thread_start(delete_files, work) != RLSHM_OK)
        delete_files(work);
}
