/* The supervisor's state as JSON. docs/command.md lists the keys. */
#include <sys/mman.h>

#include "supervisor/disk_task.h"
#include "supervisor/service_manager.h"
#include "supervisor/state_dir.h"

static void add_memory_of(const server_resource *resource, json_int_t *bytes, json_int_t *huge_bytes) {
    for (const server_segment *each = resource ? resource->segments : NULL; each; each = each->next) {
        *bytes += (json_int_t)each->record->bytes;
        *huge_bytes += (json_int_t)each->record->huge_bytes;
    }
}

/* NULL for a resource that the status leaves out. The memory of the resource's part is counted in. */
static json_t *describe_resource(server_resource *resource) {
    const resource_kind *kind = kind_of(resource->record);
    if (!kind->describe || kind->part_of || (kind->fixed_name && !resource->segments))
        return NULL;
    json_int_t bytes = 0, huge_bytes = 0;
    add_memory_of(resource, &bytes, &huge_bytes);
    add_memory_of(resource_part(resource), &bytes, &huge_bytes);
    const server_segment *first = resource_segment_at(resource, 0);
    json_t *entry = json_pack("{ss ss sI sI ss?}", "name", resource->record->name, "kind", kind->name,
                              "bytes", bytes, "huge_page_bytes", huge_bytes, "backing",
                              first ? backing_name(first->record->backing) : NULL);
    kind->describe(resource, entry);
    return entry;
}

static json_t *describe_job(const job_record *job) {
    json_t *clients = json_array(), *resources = json_array();
    CATALOGUE_EACH(record, clients) {
        if (record->job_id == job->id && !client_at(record)->dead)
            json_array_append_new(clients,
                                  json_pack("{si sb}", "pid", record->pid, "read_only", record->read_only));
    }
    usage used = memory_usage(job->id);
    used.disk_bytes += job->checkpoint_bytes;
    CATALOGUE_EACH(record, resources) {
        json_t *resource = resource_is_in(record, job) ? describe_resource(resource_at(record)) : NULL;
        used.disk_bytes += (uint64_t)json_integer_value(json_object_get(resource, "spilled_bytes"));
        json_array_append_new(resources, resource);
    }
    const job_state *state = job_state_of(job);
    const disk_task *busy = state->disk_task;
    json_t *activity =
        busy ? json_pack("{ss sI sI}", "what", busy->kind->what, "done_bytes", (json_int_t)busy->done_bytes,
                         "total_bytes", (json_int_t)busy->total_bytes)
             : NULL;
    return json_pack("{ss sI sI sI so so so? ss? so?}", "name", job->name, "gpu_bytes",
                     (json_int_t)used.gpu_bytes, "memory_bytes", (json_int_t)used.memory_bytes, "disk_bytes",
                     (json_int_t)used.disk_bytes, "clients", clients, "things", resources, "activity",
                     activity, "checkpoint_error", state->checkpoint_error, "checkpoint_time",
                     job->checkpoint_time_ns ? json_real((double)job->checkpoint_time_ns / 1e9) : NULL);
}

/* Lists a job that is only on disk. A destroyed job is listed if named checkpoints of it remain. */
static rlshm_result add_if_on_disk(void *all, const char *entry) {
    char name[NAME_FIELD];
    AUTO_ARCHIVE stored = ARCHIVE_NONE;
    if (archive_job_name(state_dir_jobs(), entry, name) != RLSHM_OK || catalogue_job_named(name) ||
        job_name_check(name) != RLSHM_OK || state_dir_archive(name, false, &stored) != RLSHM_OK)
        return RLSHM_OK;
    bool resumes = archive_resumes(&stored), has_any = resumes;
    for (size_t i = 0; i < stored.count; i++)
        has_any |= !stored.items[i].is_marker;
    if (has_any)
        json_array_append_new(json_object_get(all, resumes ? "unloaded_jobs" : "destroyed_jobs"),
                              json_string(name));
    return RLSHM_OK;
}

static json_t *describe_memory(void) {
    usage used = memory_usage(0);
    return json_pack(
        "{sI sI sI s{sI sI sI sI} sI sI}", "budget_bytes", (json_int_t)supervisor_memory_budget(),
        "memory_bytes", (json_int_t)used.memory_bytes, "huge_page_bytes", (json_int_t)used.huge_page_bytes,
        "bytes_by_backing", "hugetlb", (json_int_t)used.hugetlb_bytes, "memory",
        (json_int_t)(used.memory_bytes - used.hugetlb_bytes), "file", (json_int_t)used.disk_bytes, "gpu",
        (json_int_t)used.gpu_bytes, "kept_descriptors", (json_int_t)service_manager_stored_count(),
        "kept_descriptors_limit", (json_int_t)service_manager_capacity());
}

static json_t *describe_repairs(void) {
    json_t *by_kind = json_object();
    json_int_t repairs = 0;
    for (uint32_t number = 0; number < MAX_KINDS; number++) {
        const resource_kind *kind = kind_numbered(number);
        repairs += (json_int_t)catalogue->repairs[number];
        if (kind && kind->reap && !kind->part_of)
            json_object_set_new(by_kind, kind->name, json_integer((json_int_t)catalogue->repairs[number]));
    }
    return json_pack("{sI so}", "repairs", repairs, "repairs_by_kind", by_kind);
}

static json_t *describe_all(void) {
    json_t *jobs = json_array();
    json_int_t disk_bytes = 0;
    CATALOGUE_EACH(job, jobs) {
        json_t *described = describe_job(job);
        disk_bytes += json_integer_value(json_object_get(described, "disk_bytes"));
        json_array_append_new(jobs, described);
    }
    char state_dir[PATH_MAX];
    rlshm_escape(state_dir_for_files(), state_dir, sizeof state_dir);
    json_t *all =
        json_pack("{ss si ss? sI sI sI}", "version", RLSHM_VERSION, "pid", getpid(), "state_dir",
                  state_dir_jobs() ? state_dir : NULL, "disk_bytes", disk_bytes, "restarts",
                  (json_int_t)catalogue->restarts, "clients_reaped", (json_int_t)catalogue->clients_reaped);
    json_object_set_new(all, "id", json_sprintf("%016" PRIx64, catalogue->identity));
    uint64_t replaced_ns = state_dir_replaced_ns();
    json_object_update_new(
        all, json_pack("{so? so?}", "keeper_pid",
                       service_manager_fd_holder_pid() ? json_integer(service_manager_fd_holder_pid()) : NULL,
                       "state_dir_replaced_time", replaced_ns ? json_real((double)replaced_ns / 1e9) : NULL));
    json_object_update_new(all, describe_memory());
    json_object_update_new(all, describe_repairs());
    json_object_update_new(all, json_pack("{so s[] s[]}", "jobs", jobs, "unloaded_jobs", "destroyed_jobs"));
    if (state_dir_jobs())
        directory_each(state_dir_jobs(), add_if_on_disk, all);
    return all;
}

/* Writes `value` to a new memfd, and releases `value`. */
static rlshm_result send_json(json_t *value, int *fd) {
    AUTO_FREE char *text = json_dumps(value, JSON_COMPACT);
    json_decref(value);
    if (!text)
        return fail_memory();
    *fd = memfd_create("rlshm-report", MFD_CLOEXEC);
    if (*fd < 0 || write(*fd, text, strlen(text)) != (ssize_t)strlen(text))
        return fail_errno("cannot write the report");
    return RLSHM_OK;
}

rlshm_result report_status(const job_record *job, int *fd) {
    clients_reap_dead();
    resources_tidy(NULL);
    state_dir_refresh();
    return send_json(job ? describe_job(job) : describe_all(), fd);
}

/* Writes a resource's kind, its name and how much it holds. False if it has no data. */
static bool print_contents(FILE *to, server_resource *resource, const char *separator) {
    const resource_kind *kind = kind_of(resource->record);
    AUTO(json_decrefp) json_t *described = kind->snapshot ? describe_resource(resource) : NULL;
    json_int_t amount =
        kind->amount_key ? json_integer_value(json_object_get(described, kind->amount_key)) : 1;
    if (!described || !amount)
        return false;
    fprintf(to, "%s%s \"%s\"", separator, kind->name, resource->record->name);
    if (kind->amount_key)
        fprintf(to, " (%s: %lld)", kind->amount_key, amount);
    return true;
}

static void print_age(FILE *to, uint64_t since_ns) {
    double seconds = (double)(wall_clock_ns() - MIN(since_ns, wall_clock_ns())) / 1e9;
    if (seconds < 120)
        fprintf(to, " from %.0f s ago", seconds);
    else if (seconds < 7200)
        fprintf(to, " from %.0f minutes ago", seconds / 60);
    else if (seconds < 172800)
        fprintf(to, " from %.0f hours ago", seconds / 3600);
    else
        fprintf(to, " from %.0f days ago", seconds / 86400);
}

size_t report_resumption(const job_record *job, const client_info *caller, char *text, size_t size) {
    clients_reap_dead();
    CATALOGUE_EACH(record, clients) {
        if (record->job_id == job->id && !record->read_only && !client_at(record)->dead &&
            record->id < caller->id)
            return 0;
    }
    uint64_t since_ns = job->last_writer_ns ? job->last_writer_ns : job->checkpoint_time_ns;
    bool has_data = false;
    FILE *line = fmemopen(text, size, "w");
    if (!line)
        return 0;
    fprintf(line, "job \"%s\" resumes the data of an earlier run", job->name);
    if (since_ns)
        print_age(line, since_ns);
    fputs(" (mode=\"replace\" would start empty)", line);
    CATALOGUE_EACH(record, resources) {
        if (resource_is_in(record, job))
            has_data |= print_contents(line, resource_at(record), has_data ? ", " : ": ");
    }
    fclose(line);
    return has_data ? strnlen(text, size) : 0;
}

rlshm_result report_checkpoints(const job_record *job, int *fd) {
    AUTO_ARCHIVE stored = ARCHIVE_NONE;
    TRY(state_dir_archive(job->name, false, &stored));
    json_t *list = json_array();
    for (const archive_item *item = stored.items, *newest; item < stored.items + stored.count; item++) {
        /* A replaced checkpoint stays on disk until the supervisor gets to deleting it. */
        if (item->is_marker || archive_find(&stored, item->head.name, &newest) != RLSHM_OK || newest != item)
            continue;
        char name[4 * NAME_FIELD];
        rlshm_escape(item->head.name, name, sizeof name);
        json_array_append_new(list, json_pack("{ss sb sf sI ss?}", "name", name, "automatic",
                                              item->head.automatic, "time", (double)item->head.time_ns / 1e9,
                                              "bytes", (json_int_t)(item->head.data_bytes & INT64_MAX),
                                              "damage", item->damage));
    }
    return send_json(list, fd);
}
