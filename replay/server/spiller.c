#include <sys/stat.h>

#include "base/random.h"
#include "base/text.h"
#include "disk/chunk_reader.h"
#include "disk/chunk_repair.h"
#include "replay/server/spiller.h"
#include "shm/presence.h"

#define WRITER_GRACE_NS (100 * MILLISECOND_NS)
#define RETRY_NS SECOND_NS

struct spiller {
    ring_reader source;
    spill_index *index;
    int index_presence_fd;
    uint64_t resource_id;
    char name[RLSHM_MAX_NAME + 1];
    const directory *root;
    directory directory;
    _Atomic bool stopping;
    _Atomic bool is_checking; /* from before it clears `suspect_id` until that chunk is repaired */
    uint64_t kept_bytes;      /* the size of dropped files that checkpoints still link to */

    pthread_mutex_t mutex; /* guards the members below, and raising `index->oldest` */
    unsigned pins;
    char error[ERROR_BYTES]; /* of the last write, or empty */
};

rlshm_result spiller_check_disk(const table_layout *layout, uint64_t existing) {
    const directory *root;
    TRY(supervisor_spill_root(&root));
    uint64_t needed = (layout->spill.entries - MIN(existing, layout->spill.entries)) *
                      round_up(layout->spill.chunk_rows * layout->stride, BLOCK_BYTES);
    uint64_t room = supervisor_disk_room();
    if (needed > room)
        return fail(RLSHM_E_NO_SPACE,
                    "needs %s on disk and %s is free in %s, after what named checkpoints keep: lower its "
                    "capacity, delete some, or give the supervisor another --state-dir",
                    SIZE_TEXT(needed), SIZE_TEXT(room), root->path);
    return RLSHM_OK;
}

static chunk chunk_at(const spiller *self, uint64_t number) {
    return spill_chunk(self->index, &self->source.layout.spill, self->source.layout.stride, number);
}

static uint64_t chunks_written(const spiller *self) {
    ASSERT(self->source.layout.spill.chunk_rows > 0);
    return atomic_load(&self->index->spilled) / self->source.layout.spill.chunk_rows;
}

size_t spiller_pin(spiller *spiller, chunk *chunks, uint64_t *end) {
    size_t count = 0;
    pthread_mutex_lock(&spiller->mutex);
    spiller->pins++;
    uint64_t written = chunks_written(spiller);
    for (uint64_t number = spiller->index->oldest; number < written; number++)
        chunks[count++] = chunk_at(spiller, number);
    pthread_mutex_unlock(&spiller->mutex);
    *end = written * spiller->source.layout.spill.chunk_rows;
    return count;
}

bool spiller_has_suspect(const spiller *spiller) {
    return atomic_load(&spiller->source.shared->suspect_id) || spiller->is_checking;
}

void spiller_unpin(spiller *spiller) {
    pthread_mutex_lock(&spiller->mutex);
    ASSERT(spiller->pins > 0);
    spiller->pins--;
    event_force(&spiller->source.shared->spill_wanted);
    pthread_mutex_unlock(&spiller->mutex);
}

/* Deletes the oldest chunk if all its rows have left the table and no snapshot pins it. */
static bool drop_oldest(spiller *self, uint64_t head) {
    const table_layout *layout = &self->source.layout;
    uint64_t oldest = self->index->oldest;
    /* A ring of blocks says what it needs. A load expects the files to cover the ring all the same. */
    uint64_t needed = MAX(oldest_id(0, head, layout->capacity),
                          MIN(self->source.shared->needed_id, oldest_id(0, head, layout->slots)));
    if (oldest == chunks_written(self) || (oldest + 1) * layout->spill.chunk_rows > needed)
        return false;
    pthread_mutex_lock(&self->mutex);
    bool unpinned = self->pins == 0;
    if (unpinned)
        atomic_store(&self->index->oldest, oldest + 1);
    pthread_mutex_unlock(&self->mutex);
    fault_point("spill.dropping");
    if (!unpinned)
        return false;
    struct stat status;
    const char *name = CHUNK_NAME(chunk_at(self, oldest).id);
    if (fstatat(self->directory.fd, name, &status, 0) == 0 && status.st_nlink > 1)
        self->kept_bytes += (uint64_t)status.st_size;
    directory_remove(&self->directory, name);
    return true;
}

static rlshm_result copy_rows(void *context, uint64_t first, uint64_t count, char *records) {
    spiller *self = context;
    rows_to_records(&self->source, first, count, records);
    for (uint64_t i = 0; i < count; i++)
        spill_mark_gap(self->index, &self->source.layout.spill, first + i,
                       record_is_gap(records + i * self->source.layout.stride));
    return RLSHM_OK;
}

static void publish_progress(spiller *self) {
    table_shared *shared = self->source.shared;
    uint64_t spilled = atomic_load(&self->index->spilled);
    atomic_store(&shared->spill_due, spilled + self->source.layout.spill.chunk_rows);
    hold_advance(&self->source, &shared->spill_hold, spilled);
}

/* The chunk is synced, so that a checkpoint need only link it. */
static rlshm_result write_chunk(spiller *self, chunk_writer **writer, const chunk *next) {
    const table_layout *layout = &self->source.layout;
    rlshm_result result = RLSHM_OK;
    self->source.wait_until_ns = clock_ns() + WRITER_GRACE_NS;
    if (!*writer) /* the writer's buffers take at most a few percent of the ring's size */
        result = chunk_writer_new(&self->directory, CLAMP(layout->bytes / 512, 16 * KIB, MIB), layout->stride,
                                  writer);
    if (result == RLSHM_OK)
        result = chunk_writer_add(*writer, next, copy_rows, self);
    if (result == RLSHM_OK)
        result = chunk_writer_sync(*writer);
    if (result != RLSHM_OK) {
        chunk_writer_free(TAKE(*writer));
        directory_remove(&self->directory, CHUNK_NAME(next->id));
    }
    return result;
}

static bool refill(void *context, const chunk *chunk, uint64_t id, char *record) {
    (void)chunk;
    return row_to_record_if_resident(&((spiller *)context)->source, id, record);
}

static void mark_lost(void *context, const chunk *chunk, uint64_t id) {
    spiller *self = context;
    const table_layout *layout = &self->source.layout;
    (void)chunk;
    if (spill_has_row(self->index, &layout->spill, id) && id + layout->capacity >= self->source.shared->head)
        atomic_fetch_add(&self->index->lost_rows, 1);
    spill_mark_gap(self->index, &layout->spill, id, true);
}

/* Repairs a chunk from a checkpoint's copy, or else from the ring. Rows that neither has become gaps, so that
 * the table and its next checkpoints are valid without them. rlshm_last_error() must describe the damage. */
static void repair(spiller *self, const chunk *damaged) {
    char damage[ERROR_BYTES];
    uint64_t lost_before = self->index->lost_rows;
    snprintf(damage, sizeof damage, "%s", rlshm_last_error());
    fault_point("spill.repairing");
    if (supervisor_recover_chunk(damaged, &self->directory)) {
        log_line("table \"%s\" has a file back from a checkpoint: %s", self->name, damage);
        return;
    }
    if (chunk_rewrite(&self->directory, &self->directory, damaged,
                      &(chunk_repair){.refill = refill, .lose = mark_lost, .context = self}) != RLSHM_OK)
        log_line("table \"%s\" cannot repair a file: %s", self->name, rlshm_last_error());
    log_line("table \"%s\" has lost %" PRIu64 " rows: %s", self->name, self->index->lost_rows - lost_before,
             damage);
}

/* Reads and checks the whole chunk that has row `id`. A missing file is seldom the only one, so this also
 * checks that every other file is there. */
static void check_chunks(spiller *self, uint64_t id) {
    supervisor_recreate_spill_directory(self->resource_id, &self->directory);
    for (uint64_t number = self->index->oldest; number < chunks_written(self); number++) {
        chunk each = chunk_at(self, number);
        bool is_suspect = number == id / self->source.layout.spill.chunk_rows;
        if ((is_suspect ? chunks_check(&self->directory, &each, 1)
                        : chunk_check_file(&self->directory, &each)) == RLSHM_E_CORRUPT)
            repair(self, &each);
    }
}

/* Only a new checkpoint frees the dropped files that the last one links to, and the new one needs room for
 * the rows in the ring. So the spiller asks for room before the disk is quite full, once that would free a
 * good part of what is left. */
static void ensure_disk_room(spiller *self, const chunk *next, bool is_full) {
    uint64_t wanted = 2 * self->source.layout.bytes + chunk_file_bytes(next),
             free_bytes = supervisor_disk_free();
    if (!is_full && (!self->kept_bytes || free_bytes >= wanted || 4 * self->kept_bytes < free_bytes))
        return;
    supervisor_make_disk_room(MIN(wanted, free_bytes + MAX(self->kept_bytes, chunk_file_bytes(next))));
    self->kept_bytes = 0;
}

/* Spills one chunk: first the file, then its entry in the index, and last the hold. */
static rlshm_result write_next(spiller *self, chunk_writer **writer) {
    const table_layout *layout = &self->source.layout;
    uint64_t number = chunks_written(self);
    chunk next = chunk_at(self, number);
    next.id = random_entropy();
    TRY(supervisor_recreate_spill_directory(self->resource_id, &self->directory));
    ensure_disk_room(self, &next, false);
    rlshm_result result = write_chunk(self, writer, &next);
    if (result == RLSHM_E_NO_SPACE) {
        ensure_disk_room(self, &next, true);
        result = write_chunk(self, writer, &next);
    }
    TRY(result);
    fault_point("spill.written");
    atomic_store(&self->index->words[number % layout->spill.entries], next.id);
    atomic_store(&self->index->spilled, next.first + next.count);
    fault_point("spill.indexed");
    publish_progress(self);
    return RLSHM_OK;
}

static void publish_result(spiller *self, rlshm_result result) {
    table_shared *shared = self->source.shared;
    pthread_mutex_lock(&self->mutex);
    bool is_new = (result != RLSHM_OK) != (self->error[0] != '\0');
    snprintf(self->error, sizeof self->error, "%s", result == RLSHM_OK ? "" : rlshm_last_error());
    pthread_mutex_unlock(&self->mutex);
    if (is_new)
        log_line("table \"%s\" %s", self->name, result == RLSHM_OK ? "spills again" : self->error);
    if (result != RLSHM_OK)
        memcpy(shared->spill_error, self->error, sizeof self->error);
    atomic_store(&shared->spill_result, result);
    event_signal(&shared->room);
}

typedef struct {
    const directory *directory;
    uint64_t *ids;
    size_t count;
} known_chunks;

static rlshm_result remove_stray(void *context, const char *name) {
    const known_chunks *known = context;
    if (!bsearch(&(uint64_t){strtoull(name, NULL, 16)}, known->ids, known->count, sizeof *known->ids,
                 compare_leading_uint64))
        directory_remove(known->directory, name);
    return RLSHM_OK;
}

/* Removes the files that are not in the index: those that an earlier supervisor was writing or deleting when
 * it died. */
static void remove_strays(spiller *self) {
    AUTO_FREE uint64_t *ids = malloc(self->source.layout.spill.entries * sizeof *ids);
    known_chunks known = {&self->directory, ids, 0};
    if (!ids)
        return;
    for (uint64_t number = self->index->oldest; number < chunks_written(self); number++)
        ids[known.count++] = chunk_at(self, number).id;
    qsort(ids, known.count, sizeof *ids, compare_leading_uint64);
    directory_each(&self->directory, remove_stray, &known);
}

static void spiller_free(spiller *self) {
    ASSERT(self->pins == 0);
    directory_close(&self->directory);
    close_at(&self->index_presence_fd);
    ring_reader_deinit(&self->source);
    free(self);
}

static bool is_pinned(spiller *self) {
    pthread_mutex_lock(&self->mutex);
    bool pinned = self->pins > 0;
    pthread_mutex_unlock(&self->mutex);
    return pinned;
}

static void *spiller_thread(void *argument) {
    spiller *self = argument;
    const table_layout *layout = &self->source.layout;
    table_shared *shared = self->source.shared;
    chunk_writer *writer = NULL;
    pthread_setname_np(pthread_self(), "rlshm-spill");
    remove_strays(self);
    for (int64_t retry_at_ns = 0;;) {
        uint32_t armed = event_arm(&shared->spill_wanted);
        if (self->stopping && !is_pinned(self))
            break;
        if (atomic_load(&shared->suspect_id)) {
            self->is_checking = true;
            check_chunks(self, atomic_exchange(&shared->suspect_id, 0) - 1);
            self->is_checking = false;
        }
        /* Writers stop at the hold, so a head far beyond the hold is corruption by a client, and is
         * ignored. */
        uint64_t spilled = self->index->spilled, head = atomic_load(&shared->head);
        if (head > spilled + 2 * layout->slots + MAX_CLIENTS * MAX_RUN)
            head = spilled;
        while (drop_oldest(self, head))
            continue;
        int64_t rest_ns = retry_at_ns - clock_ns();
        bool is_due = head >= spilled + layout->spill.chunk_rows && !self->stopping &&
                      chunks_written(self) - self->index->oldest < layout->spill.entries;
        if (is_due && rest_ns <= 0) {
            rlshm_result result = write_next(self, &writer);
            publish_result(self, result);
            retry_at_ns = result == RLSHM_OK ? 0 : clock_ns() + RETRY_NS;
        } else {
            event_sleep(&shared->spill_wanted, armed, is_due ? rest_ns : -1);
        }
    }
    chunk_writer_free(writer);
    directory_remove(self->root, SPILL_NAME(self->resource_id));
    spiller_free(self);
    return NULL;
}

static rlshm_result prepare(spiller *self, const server_resource *table) {
    const segment *index = &resource_segment_at(table, SLOT_INDEX)->segment;
    self->index = (spill_index *)index->base;
    self->resource_id = table->record->id;
    memcpy(self->name, table->record->name, sizeof self->name);
    TRY(ring_reader_init(&self->source, table));
    publish_progress(self); /* set the hold first, whatever fails below */
    TRY(presence_open(index->fd, PRESENCE_MAPPED, true, &self->index_presence_fd));
    TRY(supervisor_spill_root(&self->root));
    TRY(directory_make(self->root, SPILL_NAME(self->resource_id), &self->directory));
    atomic_store(&self->source.shared->spill_result, RLSHM_OK);
    return thread_start(spiller_thread, self);
}

rlshm_result spiller_start(server_resource *table) {
    if (table->running)
        return RLSHM_OK;
    spiller *made = malloc(sizeof *made);
    if (!made)
        return fail_memory();
    *made = (spiller){.index_presence_fd = -1, .directory.fd = -1, .mutex = PTHREAD_MUTEX_INITIALIZER};
    rlshm_result result = prepare(made, table);
    if (result == RLSHM_OK)
        table->running = made;
    else
        spiller_free(made);
    return result;
}

void spiller_stop(server_resource *table) {
    spiller *self = TAKE(table->running);
    if (!self)
        return;
    /* Readers must not take the loss of the files for damage. */
    atomic_store(&self->source.shared->header.state, SEGMENT_RETIRED);
    pthread_mutex_lock(&self->mutex); /* the spiller may free itself as soon as this mutex is released */
    self->stopping = true;
    event_force(&self->source.shared->spill_wanted);
    pthread_mutex_unlock(&self->mutex);
}

const directory *spiller_directory(const spiller *spiller) {
    return &spiller->directory;
}

void spiller_describe(spiller *spiller, json_t *into) {
    chunk any = chunk_at(spiller, 0);
    pthread_mutex_lock(&spiller->mutex);
    uint64_t bytes = (chunks_written(spiller) - spiller->index->oldest) * chunk_file_bytes(&any);
    json_object_update_new(into, json_pack("{sI sI ss?}", "lost_rows", (json_int_t)spiller->index->lost_rows,
                                           "spilled_bytes", (json_int_t)bytes, "spill_error",
                                           spiller->error[0] ? spiller->error : NULL));
    pthread_mutex_unlock(&spiller->mutex);
}
