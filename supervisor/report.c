/* The supervisor's state as JSON. docs/command.md lists the keys. */
#include <sys/mman.h>

#include "supervisor/state.h"

static json_t *describe_thing(owned_thing *thing) {
    json_int_t bytes = 0, huge_bytes = 0;
    for (const owned_segment *each = thing->segments; each; each = each->next) {
        bytes += (json_int_t)each->record->bytes;
        huge_bytes += (json_int_t)each->record->huge_bytes;
    }
    const thing_record *record = thing->record;
    json_t *entry =
        json_pack("{ss ss sI sI ss?}", "name", record->name, "kind", thing_kind_name(record->kind), "bytes",
                  bytes, "huge_page_bytes", huge_bytes, "backing",
                  thing->segments ? backing_name(thing->segments->record->backing) : NULL);
    owners[record->kind]->describe(thing, entry);
    return entry;
}

static json_t *describe_job(const job_record *job) {
    json_t *clients = json_array(), *things = json_array();
    CATALOGUE_EACH(record, clients) {
        if (record->job_id == job->id && !client_at(record)->dead)
            json_array_append_new(clients,
                                  json_pack("{si sb}", "pid", record->pid, "read_only", record->read_only));
    }
    CATALOGUE_EACH(record, things) {
        if (record->job_id == job->id)
            json_array_append_new(things, describe_thing(thing_at(record)));
    }
    usage used = memory_usage(job->id);
    return json_pack("{ss sI sI so so}", "name", job->name, "memory_bytes", (json_int_t)used.memory_bytes,
                     "disk_bytes", (json_int_t)used.disk_bytes, "clients", clients, "things", things);
}

static json_t *describe_all(void) {
    json_t *jobs = json_array();
    CATALOGUE_EACH(job, jobs) {
        json_array_append_new(jobs, describe_job(job));
    }
    usage used = memory_usage(0);
    return json_pack("{ss si sI sI sI sI sI sI so}", "version", RLSHM_VERSION, "pid", getpid(),
                     "budget_bytes", (json_int_t)memory_budget(), "memory_bytes",
                     (json_int_t)used.memory_bytes, "disk_bytes", (json_int_t)used.disk_bytes, "restarts",
                     (json_int_t)book->restarts, "clients_reaped", (json_int_t)book->clients_reaped,
                     "repairs", (json_int_t)book->repairs, "jobs", jobs);
}

rlshm_result report_status(const job_record *job, int *fd) {
    clients_sweep();
    things_tidy(NULL);
    json_auto_t *status = job ? describe_job(job) : describe_all();
    AUTO_FREE char *text = json_dumps(status, JSON_COMPACT);
    if (!text)
        return fail_memory();
    *fd = memfd_create("rlshm-status", MFD_CLOEXEC);
    if (*fd < 0 || write(*fd, text, strlen(text)) != (ssize_t)strlen(text))
        return fail_errno("cannot write the status");
    return RLSHM_OK;
}
