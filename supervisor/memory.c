/* Segments and the memory budget. A segment is checked against the budget, made on a thread unless it is
 * small, stored with the service manager, and recorded in the catalogue. Once retired, it counts against the
 * budget until the last client has unmapped it. */
#include "shm/headroom.h"
#include "shm/presence.h"
#include "supervisor/service_manager.h"
#include "supervisor/state.h"
#include "supervisor/state_dir.h"

/* A segment this small is made on the loop. */
#define QUICK_BYTES MIB

/* A segment that is being made. After a failure, it stays in the list until resource_grow() is called
 * again. */
typedef struct pending_segment {
    task task;
    server_resource *resource; /* NULL once the resource has been removed */
    uint64_t client_id;
    uint32_t slot;
    segment_spec spec;
    segment segment;
    gpu_memory gpu;
    uint64_t gpu_used;
    bool failed;
    rlshm_result result;
    char error[ERROR_BYTES];
    struct pending_segment *next;
} pending_segment;

typedef struct {
    server_segment entry;
    task release; /* waits for a retired segment's last mapping to go, and frees the memory */
    bool releasing;
} held_segment;

static held_segment held[MAX_SEGMENTS];
static pending_segment *pending_segments;
static uint64_t budget, reserved;

void memory_init(const serve_settings *settings) {
    budget = settings->memory_bytes ? settings->memory_bytes : headroom_total() / 5 * 4;
}

uint64_t supervisor_memory_budget(void) {
    return budget;
}

static held_segment *held_at(const segment_record *record) {
    return &held[record - catalogue->segments];
}

/* `what` is 's' for the segment, or 'g' for its GPU memory. */
static const char *stored_fd_name(char what, const segment_record *record) {
    static char name[FD_NAME_BYTES];
    snprintf(name, sizeof name, "%c%d", what, (int)(record - catalogue->segments));
    return name;
}

/* True if the segment is retired and unmapped, so that its release task is about to free the memory. */
static bool is_leaving(const segment_record *record) {
    return held_at(record)->releasing && !presence_held(held_at(record)->entry.segment.fd, PRESENCE_MAPPED);
}

usage memory_usage(uint64_t job_id) {
    usage used = {0};
    CATALOGUE_EACH(record, segments) {
        if ((job_id && record->job_id != job_id) || is_leaving(record))
            continue;
        if (record->backing == BACKING_FILE)
            used.disk_bytes += record->bytes;
        else
            used.memory_bytes += record->bytes;
        used.gpu_bytes += record->gpu.bytes;
        used.hugetlb_bytes += record->backing == BACKING_HUGETLB ? record->bytes : 0;
        used.huge_page_bytes += record->huge_bytes;
    }
    return used;
}

void segment_mark(const segment *segment, segment_state state) {
    segment_header *header = (segment_header *)segment->base;
    header->magic = SEGMENT_MAGIC;
    header->layout_version = LAYOUT_VERSION;
    atomic_store(&header->state, state);
}

server_segment *resource_segment_at(const server_resource *resource, uint32_t slot) {
    server_segment *each = resource->segments;
    while (each && each->record->slot != slot)
        each = each->next;
    return each;
}

static void link_segment(server_resource *resource, server_segment *entry) {
    entry->next = resource->segments;
    resource->segments = entry;
}

static held_segment *held_of(task *release) {
    return (held_segment *)((char *)release - offsetof(held_segment, release));
}

static void release_run(task *release) {
    segment *segment = &held_of(release)->entry.segment;
    presence_await_none(segment->fd);
    segment_discard(segment);
    server_segment *entry = &held_of(release)->entry;
    gpu_free(&(gpu_memory){entry->record->gpu, -1});
}

static void release_done(task *release) {
    held_segment *gone = held_of(release);
    atomic_store(&gone->entry.record->id, 0);
    service_manager_remove_fd(stored_fd_name('s', gone->entry.record));
    if (gone->entry.gpu_fd >= 0)
        service_manager_remove_fd(stored_fd_name('g', gone->entry.record));
    close_at(&gone->entry.gpu_fd);
    segment_close(&gone->entry.segment);
    clients_wake();
}

static void retire(held_segment *each) {
    atomic_store(&each->entry.record->resource_id, 0);
    fault_point("supervisor.retiring");
    if (presence_held(each->entry.segment.fd, PRESENCE_MAPPED))
        segment_mark(&each->entry.segment, SEGMENT_RETIRED);
    each->release = (task){.run = release_run, .done = release_done};
    each->releasing = true;
    /* If no thread can be started, the kernel still frees the memory after the last unmap, but the budget
     * stops counting it now. */
    if (task_start(&each->release) != RLSHM_OK)
        release_done(&each->release);
}

static held_segment *unlink_segment(server_resource *resource, server_segment *segment) {
    server_segment **link = &resource->segments;
    while (*link && *link != segment)
        link = &(*link)->next;
    ASSERT(*link);
    *link = segment->next;
    return held_at(segment->record);
}

void resource_retire_segment(server_resource *resource, server_segment *segment) {
    retire(unlink_segment(resource, segment));
}

void resource_discard_segment(server_resource *resource, server_segment *segment) {
    held_segment *gone = unlink_segment(resource, segment);
    atomic_store(&segment->record->resource_id, 0);
    segment_discard(&segment->segment);
    release_done(&gone->release);
}

void memory_recover(void) {
    CATALOGUE_EACH(record, segments) {
        held_segment *each = held_at(record);
        int fd = service_manager_claim(stored_fd_name('s', record));
        server_resource *resource = resource_by_id(NULL, record->resource_id);
        each->entry.record = record;
        if (segment_inherit(fd, record->bytes, &each->entry.segment) != RLSHM_OK) {
            log_line("\"%s\" is lost: %s", resource ? resource->record->name : "", rlshm_last_error());
            atomic_store(&record->id, 0);
            if (fd >= 0)
                service_manager_remove_fd(stored_fd_name('s', record));
            if (resource)
                resource->record->job_id = 0; /* resources_recover() removes the rest of it */
            continue;
        }
        each->entry.gpu_fd = record->gpu.bytes ? service_manager_claim(stored_fd_name('g', record)) : -1;
        if (resource)
            link_segment(resource, &each->entry);
        else
            retire(each);
    }
}

rlshm_result memory_add_segment(server_resource *resource, uint32_t slot, const segment_spec *spec,
                                const uint64_t *attributes, segment *made, gpu_memory *gpu) {
    segment_record *record = CATALOGUE_UNUSED_RECORD(segments);
    rlshm_result result =
        record ? service_manager_store_data_fd(stored_fd_name('s', record), made->fd)
               : fail(RLSHM_E_NO_SPACE, "the supervisor already has %d segments", MAX_SEGMENTS);
    if (result == RLSHM_OK && gpu && gpu->fd >= 0) {
        result = service_manager_store_data_fd(stored_fd_name('g', record), gpu->fd);
        if (result != RLSHM_OK)
            service_manager_remove_fd(stored_fd_name('s', record));
    }
    if (result != RLSHM_OK) {
        segment_close(made);
        return result;
    }
    segment_mark(made, SEGMENT_LIVE);
    *record = (segment_record){.resource_id = resource->record->id,
                               .job_id = resource->record->job_id,
                               .bytes = made->bytes,
                               .huge_bytes = made->huge_bytes,
                               .backing = made->backing,
                               .read_only = spec->read_only,
                               .is_private = spec->is_private,
                               .slot = slot,
                               .gpu = gpu ? gpu->handle : (gpu_handle){.bytes = 0}};
    for (size_t i = 0; attributes && i < SEGMENT_ATTRIBUTES; i++)
        record->attributes[i] = attributes[i];
    atomic_store(&record->id, catalogue_next_id());
    fault_point("supervisor.segment_added");
    *held_at(record) =
        (held_segment){.entry = {.record = record, .segment = *made, .gpu_fd = gpu ? gpu->fd : -1}};
    if (gpu)
        *gpu = (gpu_memory){.fd = -1};
    *made = SEGMENT_NONE;
    link_segment(resource, &held_at(record)->entry);
    return RLSHM_OK;
}

static void pending_segment_remove(pending_segment *gone) {
    pending_segment **link = &pending_segments;
    while (*link && *link != gone)
        link = &(*link)->next;
    ASSERT(*link);
    *link = gone->next;
    free(gone);
}

static pending_segment *pending_segment_for(const server_resource *resource) {
    pending_segment *each = pending_segments;
    while (each && each->resource != resource)
        each = each->next;
    return each;
}

static void pending_segment_run(task *task) {
    pending_segment *work = (pending_segment *)task;
    work->result = segment_create(&work->spec, &work->segment);
    if (work->result == RLSHM_OK && work->gpu.handle.bytes)
        work->result = gpu_allocate(&work->gpu, work->gpu_used);
    if (work->result != RLSHM_OK)
        segment_close(&work->segment);
    snprintf(work->error, sizeof work->error, "%s", rlshm_last_error());
}

static void pending_segment_done(task *task) {
    pending_segment *work = (pending_segment *)task;
    server_resource *resource = work->resource;
    if (!resource) {
        segment_close(&work->segment);
    } else if (work->result == RLSHM_OK) {
        work->result =
            memory_add_segment(resource, work->slot, &work->spec, NULL, &work->segment, &work->gpu);
        snprintf(work->error, sizeof work->error, "%s", rlshm_last_error());
    }
    gpu_free(&work->gpu); /* does nothing if memory_add_segment() took the memory over */
    work->failed = resource && work->result != RLSHM_OK;
    if (resource)
        resource->growing = false;
    if (!work->failed)
        pending_segment_remove(work);
    clients_wake();
}

void memory_cancel_growth(server_resource *resource) {
    pending_segment *work = pending_segment_for(resource);
    if (work && work->failed)
        pending_segment_remove(work);
    else if (work)
        work->resource = NULL;
}

static rlshm_result fail_budget(uint64_t needed, uint64_t free_bytes, const char *advice) {
    uint64_t removed = 0;
    char remark[96] = "";
    CATALOGUE_EACH(record, segments) {
        if (held_at(record)->releasing && record->backing != BACKING_FILE && !is_leaving(record))
            removed += record->bytes;
    }
    if (removed)
        snprintf(remark, sizeof remark, " (%s more was removed, but clients still map it)",
                 SIZE_TEXT(removed));
    uint64_t yieldable = resources_yieldable();
    if (!removed && yieldable > budget / 16 && needed > free_bytes + yieldable)
        snprintf(remark, sizeof remark, " (at most %s more can be freed)", SIZE_TEXT(yieldable));
    return fail(RLSHM_E_NO_SPACE, "needs %s and %s of the supervisor's %s is free%s: %s", SIZE_TEXT(needed),
                SIZE_TEXT(free_bytes), SIZE_TEXT(budget), remark, advice);
}

bool memory_may_take_kept;

uint64_t supervisor_free_memory(void) {
    uint64_t used =
        memory_usage(0).memory_bytes + reserved + (memory_may_take_kept ? 0 : resources_kept_free());
    for (const pending_segment *each = pending_segments; each; each = each->next)
        if (!each->failed && each->spec.backing != BACKING_FILE)
            used += segment_size_of(&each->spec);
    return budget - MIN(used, budget);
}

rlshm_result supervisor_check_size(const segment_spec *spec, const char *advice) {
    bool fits = spec->backing == BACKING_FILE || spec->bytes <= budget;
    return fits ? RLSHM_OK : fail_budget(spec->bytes, supervisor_free_memory(), advice);
}

/* True if `bytes` are not free, but would be with `more` and with all that resources can yield. */
static bool could_make_room(uint64_t bytes, uint64_t more) {
    uint64_t free_bytes = supervisor_free_memory();
    return bytes > free_bytes && bytes <= free_bytes + more + resources_yieldable();
}

/* Tries to free `bytes` of the budget: it tidies, compacts, unloads idle jobs, and then has resources spill.
 * The last three happen only if they could free enough. */
static rlshm_result make_room(uint64_t bytes, const server_resource *for_resource) {
    if (bytes <= supervisor_free_memory())
        return RLSHM_OK;
    resources_tidy(for_resource);
    if (could_make_room(bytes, 0))
        TRY(resources_compact(for_resource, bytes));
    uint64_t idle_bytes = jobs_idle_bytes();
    if (idle_bytes && could_make_room(bytes, idle_bytes)) {
        if (!memory_is_being_freed())
            jobs_unload_one();
        return fail(RESULT_AGAIN, "a job with no client to be saved and unloaded");
    }
    yield_result how = YIELDED;
    while (how == YIELDED && could_make_room(bytes, 0))
        how = resources_yield();
    return how == YIELDS_SOON ? fail(RESULT_AGAIN, "data to spill to disk") : RLSHM_OK;
}

rlshm_result memory_reserve(uint64_t bytes, const char *advice) {
    TRY(make_room(bytes, NULL));
    if (bytes > supervisor_free_memory())
        return fail_budget(bytes, supervisor_free_memory(), advice);
    reserved += bytes;
    return RLSHM_OK;
}

void memory_unreserve(uint64_t bytes) {
    ASSERT(bytes <= reserved);
    reserved -= bytes;
}

bool memory_is_being_freed(void) {
    for (const pending_segment *each = pending_segments; each; each = each->next)
        if (!each->resource)
            return true;
    CATALOGUE_EACH(record, segments) {
        if (is_leaving(record))
            return true;
    }
    return false;
}

static rlshm_result check_budget(const segment_spec *spec, const char *advice) {
    uint64_t needed = segment_size_of(spec), free_bytes = supervisor_free_memory();
    bool fits = spec->backing == BACKING_FILE || needed <= free_bytes;
    /* Even if the budget has room, the machine has it only once the removed pages are really free. */
    if ((!fits || spec->bytes > QUICK_BYTES) && memory_is_being_freed())
        return fail(RESULT_AGAIN, "removed memory to be freed");
    return fits ? RLSHM_OK : fail_budget(needed, free_bytes, advice);
}

static uint64_t gpu_bytes_on(const gpu_uuid *uuid) {
    uint64_t used = 0;
    CATALOGUE_EACH(record, segments) {
        used += gpu_uuid_equal(&record->gpu.uuid, uuid) ? record->gpu.bytes : 0;
    }
    for (const pending_segment *each = pending_segments; each; each = each->next)
        used += !each->failed && gpu_uuid_equal(&each->gpu.handle.uuid, uuid) ? each->gpu.handle.bytes : 0;
    return used;
}

rlshm_result resource_grow(server_resource *resource, const client_info *client, uint32_t slot,
                           const segment_spec *spec, const char *advice) {
    return resource_grow_gpu(resource, client, slot, spec, &(gpu_handle){0}, advice);
}

rlshm_result resource_grow_gpu(server_resource *resource, const client_info *client, uint32_t slot,
                               const segment_spec *spec, const gpu_handle *gpu, const char *advice) {
    pending_segment *work = pending_segment_for(resource);
    if (work && work->failed) {
        /* Only the client that asked for the segment gets its error. Any other client tries afresh. */
        bool adds_advice = gpu->bytes && work->result == RLSHM_E_NO_SPACE;
        rlshm_result result = RLSHM_OK;
        if (work->client_id == client->id)
            result =
                fail(work->result, "%s%s%s", work->error, adds_advice ? ": " : "", adds_advice ? advice : "");
        pending_segment_remove(work);
        TRY(result);
    }
    if (!resource->growing) {
        TRY(make_room(spec->backing == BACKING_FILE ? 0 : segment_size_of(spec), resource));
        TRY(check_budget(spec, advice));
        if (gpu->bytes && memory_is_being_freed())
            return fail(RESULT_AGAIN, "removed memory to be freed");
        segment_spec wanted = *spec;
        wanted.directory = state_dir_for_files();
        if (spec->bytes <= QUICK_BYTES && spec->backing != BACKING_FILE && !gpu->bytes) {
            segment made;
            TRY(segment_create(&wanted, &made));
            return memory_add_segment(resource, slot, spec, NULL, &made, NULL);
        }
        AUTO_FREE pending_segment *fresh = malloc(sizeof *fresh);
        if (!fresh)
            return fail_memory();
        *fresh = (pending_segment){.task = {.run = pending_segment_run, .done = pending_segment_done},
                                   .resource = resource,
                                   .client_id = client->id,
                                   .slot = slot,
                                   .spec = wanted,
                                   .segment = SEGMENT_NONE,
                                   .gpu = {.handle = *gpu, .fd = -1},
                                   .gpu_used = gpu_bytes_on(&gpu->uuid),
                                   .next = pending_segments};
        TRY(task_start(&fresh->task));
        pending_segments = TAKE(fresh);
        resource->growing = true;
    }
    return fail(RESULT_AGAIN, "memory for \"%s\" to be reserved", resource->record->name);
}
