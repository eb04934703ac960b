#include <sys/vfs.h>

#include "disk/chunk_reader.h"
#include "replay/spiller.h"
#include "shm/presence.h"
#include "shm/random.h"
#include "shm/text.h"

#define PATIENCE_NS (100 * MILLISECOND_NS)
#define RETRY_NS SECOND_NS

struct spiller {
    exporter source;
    spill_index *index;
    int lent_index_fd;
    uint64_t thing_id;
    char name[RLSHM_MAX_NAME + 1];
    const directory *root;
    directory directory;
    _Atomic bool stopping;

    pthread_mutex_t mutex; /* for what follows, and for raising `oldest` */
    unsigned pins;
    char error[ERROR_BYTES]; /* of the last attempt */
};

rlshm_result spiller_check_disk(const table_layout *layout) {
    const directory *root;
    struct statfs disk;
    TRY(owned_spill_root(&root));
    if (fstatfs(root->fd, &disk) < 0)
        return fail_errno("cannot measure %s", root->path);
    uint64_t needed =
        layout->spill.entries * round_up(layout->spill.chunk_rows * layout->stride, BLOCK_BYTES);
    uint64_t room = disk.f_bavail * (uint64_t)disk.f_bsize;
    if (needed > room)
        return fail(RLSHM_E_NO_SPACE,
                    "needs %s on disk and %s is free in %s: lower its capacity, or give the supervisor "
                    "another --state-dir",
                    SIZE_TEXT(needed), SIZE_TEXT(room), root->path);
    return RLSHM_OK;
}

static chunk chunk_at(const spiller *self, uint64_t number) {
    return spill_chunk(self->index, &self->source.layout.spill, self->source.layout.stride, number);
}

static uint64_t chunks_written(const spiller *self) {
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

void spiller_unpin(spiller *spiller) {
    pthread_mutex_lock(&spiller->mutex);
    spiller->pins--;
    event_force(&spiller->source.shared->spill_wanted);
    pthread_mutex_unlock(&spiller->mutex);
}

static bool drop_oldest(spiller *self, uint64_t head) {
    const table_layout *layout = &self->source.layout;
    uint64_t oldest = self->index->oldest;
    if (oldest == chunks_written(self) || (oldest + 1) * layout->spill.chunk_rows + layout->capacity > head)
        return false;
    pthread_mutex_lock(&self->mutex);
    bool unpinned = self->pins == 0;
    if (unpinned)
        atomic_store(&self->index->oldest, oldest + 1);
    pthread_mutex_unlock(&self->mutex);
    fault_point("spill.dropping");
    if (unpinned)
        directory_remove(&self->directory, CHUNK_NAME(chunk_at(self, oldest).id));
    return unpinned;
}

static rlshm_result copy_rows(void *context, uint64_t first, uint64_t count, char *records) {
    spiller *self = context;
    export_rows(&self->source, first, count, records);
    for (uint64_t i = 0; i < count; i++)
        spill_mark_gap(self->index, &self->source.layout.spill, first + i,
                       record_is_gap(records + i * self->source.layout.stride));
    return RLSHM_OK;
}

static void publish_progress(spiller *self) {
    table_shared *shared = self->source.shared;
    uint64_t spilled = atomic_load(&self->index->spilled);
    atomic_store(&shared->spill_due, spilled + self->source.layout.spill.chunk_rows);
    release_below(&self->source, &shared->spill_hold, spilled);
}

/* The chunk is synced, so that a checkpoint need only link it. */
static rlshm_result write_chunk(spiller *self, chunk_writer **writer, const chunk *next,
                                record_source source) {
    const table_layout *layout = &self->source.layout;
    rlshm_result result = RLSHM_OK;
    if (!*writer) /* its buffers are at most a few hundredths of the ring */
        result = chunk_writer_new(&self->directory, CLAMP(layout->bytes / 512, 16 * KIB, MIB), layout->stride,
                                  writer);
    if (result == RLSHM_OK)
        result = chunk_writer_add(*writer, next, source, self);
    if (result == RLSHM_OK)
        result = chunk_writer_sync(*writer);
    if (result != RLSHM_OK) {
        chunk_writer_free(TAKE(*writer));
        directory_remove(&self->directory, CHUNK_NAME(next->id));
    }
    return result;
}

static rlshm_result copy_gaps(void *context, uint64_t first, uint64_t count, char *records) {
    spiller *self = context;
    export_gaps(&self->source, count, records);
    for (uint64_t id = first; id < first + count; id++)
        spill_mark_gap(self->index, &self->source.layout.spill, id, true);
    return RLSHM_OK;
}

/* A damaged chunk's rows are given up, so that the table and its next checkpoints are whole without them. */
static void examine(spiller *self, chunk_writer **writer, uint64_t id) {
    const spill_layout *spill = &self->source.layout.spill;
    uint64_t number = id / spill->chunk_rows;
    if (number < self->index->oldest || number >= chunks_written(self))
        return;
    chunk old = chunk_at(self, number), blank = old;
    _Atomic uint64_t progress = 0;
    if (chunks_read(&(reading){.directory = &self->directory}, &old, 1, &progress) != RLSHM_E_CORRUPT)
        return;
    uint64_t head = atomic_load(&self->source.shared->head), end = old.first + old.count;
    uint64_t first = CLAMP(head - MIN(head, self->source.layout.capacity), old.first, end);
    log_line("table \"%s\" has lost the %" PRIu64 " rows from %" PRIu64 " on: %s", self->name, end - first,
             first, rlshm_last_error());
    blank.id = random_entropy();
    if (write_chunk(self, writer, &blank, copy_gaps) != RLSHM_OK)
        return;
    atomic_store(&self->index->words[number % spill->entries], blank.id);
    atomic_fetch_add(&self->index->lost_rows, end - first);
    directory_remove(&self->directory, CHUNK_NAME(old.id));
}

static rlshm_result write_next(spiller *self, chunk_writer **writer) {
    const table_layout *layout = &self->source.layout;
    uint64_t number = chunks_written(self);
    chunk next = chunk_at(self, number);
    next.id = random_entropy();
    self->source.patient_until_ns = clock_ns() + PATIENCE_NS;
    TRY(write_chunk(self, writer, &next, copy_rows));
    fault_point("spill.written");
    atomic_store(&self->index->words[number % layout->spill.entries], next.id);
    atomic_store(&self->index->spilled, next.first + next.count);
    fault_point("spill.indexed");
    publish_progress(self);
    return RLSHM_OK;
}

static void report(spiller *self, rlshm_result result) {
    table_shared *shared = self->source.shared;
    pthread_mutex_lock(&self->mutex);
    bool is_news = (result != RLSHM_OK) != (self->error[0] != '\0');
    snprintf(self->error, sizeof self->error, "%s", result == RLSHM_OK ? "" : rlshm_last_error());
    pthread_mutex_unlock(&self->mutex);
    if (is_news)
        log_line("table \"%s\" %s", self->name, result == RLSHM_OK ? "spills again" : self->error);
    if (result != RLSHM_OK)
        memcpy(shared->spill_error, self->error, sizeof self->error);
    atomic_store(&shared->spill_result, result);
    event_signal(&shared->room);
}

static int compare_ids(const void *a, const void *b) {
    return COMPARE(*(const uint64_t *)a, *(const uint64_t *)b);
}

typedef struct {
    const directory *directory;
    uint64_t *ids;
    size_t count;
} census;

static rlshm_result remove_stray(void *context, const char *name) {
    const census *known = context;
    if (!bsearch(&(uint64_t){strtoull(name, NULL, 16)}, known->ids, known->count, sizeof *known->ids,
                 compare_ids))
        directory_remove(known->directory, name);
    return RLSHM_OK;
}

/* What an earlier supervisor was writing or deleting when it died. */
static void remove_strays(spiller *self) {
    AUTO_FREE uint64_t *ids = malloc(self->source.layout.spill.entries * sizeof *ids);
    census known = {&self->directory, ids, 0};
    if (!ids)
        return;
    for (uint64_t number = self->index->oldest; number < chunks_written(self); number++)
        ids[known.count++] = chunk_at(self, number).id;
    qsort(ids, known.count, sizeof *ids, compare_ids);
    directory_each(&self->directory, remove_stray, &known);
}

static void spiller_free(spiller *self) {
    directory_close(&self->directory);
    close_at(&self->lent_index_fd);
    exporter_deinit(&self->source);
    free(self);
}

static bool is_pinned(spiller *self) {
    pthread_mutex_lock(&self->mutex);
    bool pinned = self->pins > 0;
    pthread_mutex_unlock(&self->mutex);
    return pinned;
}

static void *run(void *argument) {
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
        uint64_t suspect_id = atomic_exchange(&shared->suspect_id, 0);
        if (suspect_id)
            examine(self, &writer, suspect_id - 1);
        /* Writers stop at the hold, so a head far beyond it is a stray write. */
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
            report(self, result);
            retry_at_ns = result == RLSHM_OK ? 0 : clock_ns() + RETRY_NS;
        } else {
            event_sleep(&shared->spill_wanted, armed, is_due ? rest_ns : -1);
        }
    }
    chunk_writer_free(writer);
    directory_remove(self->root, SPILL_NAME(self->thing_id));
    spiller_free(self);
    return NULL;
}

static rlshm_result prepare(spiller *self, const owned_thing *table) {
    const segment *index = &owned_segment_at(table, SLOT_INDEX)->segment;
    self->index = (spill_index *)index->base;
    self->thing_id = table->record->id;
    memcpy(self->name, table->record->name, sizeof self->name);
    TRY(exporter_init(&self->source, table));
    publish_progress(self); /* the hold comes first, whatever fails below */
    TRY(presence_lend(index->fd, PRESENCE_MAPPED, true, &self->lent_index_fd));
    TRY(owned_spill_root(&self->root));
    TRY(directory_make(self->root, SPILL_NAME(self->thing_id), &self->directory));
    atomic_store(&self->source.shared->spill_result, RLSHM_OK);
    return thread_start(run, self);
}

rlshm_result spiller_start(owned_thing *table) {
    if (table->running)
        return RLSHM_OK;
    spiller *made = malloc(sizeof *made);
    if (!made)
        return fail_memory();
    *made = (spiller){.lent_index_fd = -1, .directory.fd = -1, .mutex = PTHREAD_MUTEX_INITIALIZER};
    rlshm_result result = prepare(made, table);
    if (result == RLSHM_OK)
        table->running = made;
    else
        spiller_free(made);
    return result;
}

void spiller_stop(owned_thing *table) {
    spiller *self = TAKE(table->running);
    if (!self)
        return;
    /* Readers must not take the loss of the files for damage. */
    atomic_store(&self->source.shared->header.state, SEGMENT_RETIRED);
    pthread_mutex_lock(&self->mutex); /* it may free itself as soon as it has the mutex after this */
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
