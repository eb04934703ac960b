/* Finding, adding and removing the resources of jobs. A resource's contents are left to its kind. */
#include "base/random.h"
#include "supervisor/state.h"

static server_resource resources[MAX_RESOURCES];

server_resource *resource_at(const resource_record *record) {
    server_resource *resource = &resources[record - catalogue->resources];
    resource->record = (resource_record *)record;
    return resource;
}

server_resource *resource_by_id(const job_record *job, uint64_t id) {
    CATALOGUE_EACH(record, resources) {
        if (record->id == id && (!job || resource_is_in(record, job)))
            return resource_at(record);
    }
    return NULL;
}

/* Names are unique within a namespace. The kinds that users name share namespace 0, for which `kind` may be
 * NULL. */
static uint32_t namespace_of(const resource_kind *kind) {
    return kind && (kind->part_of || kind->fixed_name) ? kind->number : 0;
}

static server_resource *find(uint64_t job_id, uint64_t generation, const char *name,
                             const resource_kind *kind) {
    CATALOGUE_EACH(record, resources) {
        if (record->job_id == job_id && record->generation == generation && strcmp(record->name, name) == 0 &&
            namespace_of(kind_of(record)) == namespace_of(kind))
            return resource_at(record);
    }
    return NULL;
}

server_resource *resource_by_name(const job_record *job, const char *name) {
    return find(job->id, job->generation, name, NULL);
}

server_resource *resource_sibling(const server_resource *resource, uint32_t kind, const char *name) {
    server_resource *found =
        find(resource->record->job_id, resource->record->generation, name, kind_numbered(kind));
    return found && found->record->kind == kind ? found : NULL;
}

server_resource *resource_part(const server_resource *resource) {
    const resource_kind *part = kind_of_part(kind_of(resource->record));
    return part ? resource_sibling(resource, part->number, resource->record->name) : NULL;
}

void resource_remove_part(const server_resource *resource) {
    server_resource *part = resource_part(resource);
    if (part)
        resource_remove(part);
}

static rlshm_result add_new(const job_record *job, const resource_kind *kind, const char *name,
                            server_resource **out) {
    manifest_entry what = {.head = {.kind = kind->number, .lineage = random_entropy()}};
    snprintf(what.head.name, sizeof what.head.name, "%s", name);
    return resource_add(job, job->generation, &what, catalogue_next_id(), NULL, out);
}

rlshm_result resource_add_part(const server_resource *resource, server_resource **out) {
    const resource_kind *kind = kind_of_part(kind_of(resource->record));
    ASSERT(kind);
    resource_remove_part(resource);
    return add_new(catalogue_job(resource->record->job_id), kind, resource->record->name, out);
}

void resource_remove(server_resource *resource) {
    atomic_store(&resource->record->id, 0);
    fault_point("supervisor.removing");
    if (kind_of(resource->record)->close)
        kind_of(resource->record)->close(resource);
    memory_cancel_growth(resource);
    while (resource->segments)
        resource_retire_segment(resource, resource->segments);
    const resource_record *record = resource->record;
    const server_resource *successor = resource_sibling(resource, record->kind, record->name);
    if (!successor || successor->record->lineage != record->lineage) /* a move keeps the part */
        resource_remove_part(resource);
    *resource = (server_resource){0};
    clients_wake();
}

rlshm_result resource_replace(server_resource *resource, const void *spec, size_t spec_bytes) {
    const resource_record *old = resource->record;
    manifest_entry successor = {
        .head = {.kind = old->kind, .spec_bytes = (uint32_t)spec_bytes, .lineage = random_entropy()},
        .spec = (char *)spec};
    memcpy(successor.head.name, old->name, sizeof old->name);
    return resource_add(catalogue_job(old->job_id), old->generation, &successor, catalogue_next_id(),
                        resource, &resource);
}

void resources_keep_generation(uint64_t job_id, uint64_t generation) {
    CATALOGUE_EACH(record, resources) {
        if (record->job_id == job_id && record->generation != generation)
            resource_remove(resource_at(record));
    }
}

rlshm_result resource_add(const job_record *job, uint64_t generation, const manifest_entry *what, uint64_t id,
                          server_resource *replaced, server_resource **out) {
    resource_record *record = CATALOGUE_UNUSED_RECORD(resources);
    if (!record)
        return fail(RLSHM_E_NO_SPACE, "the supervisor already has %d resources: remove some", MAX_RESOURCES);
    ASSERT(kind_numbered(what->head.kind) && what->head.spec_bytes <= sizeof record->spec);
    record->job_id = job->id;
    record->generation = generation;
    record->lineage = what->head.lineage;
    record->replaces = replaced ? replaced->record->id : 0;
    record->kind = what->head.kind;
    record->spec_bytes = what->head.spec_bytes;
    if (what->head.spec_bytes)
        memcpy(record->spec, what->spec, what->head.spec_bytes);
    snprintf(record->name, sizeof record->name, "%.*s", RLSHM_MAX_NAME, what->head.name);
    atomic_store(&record->id, id);
    fault_point("supervisor.resource_added");
    if (replaced)
        resource_remove(replaced);
    *out = resource_at(record);
    (*out)->settled = what->head.spec_bytes > 0;
    return RLSHM_OK;
}

rlshm_result resource_addressed(const job_record *job, const resource_kind *kind, const char *name,
                                server_resource **out) {
    if (!kind)
        return fail(RLSHM_E_SCHEMA, "the request names an unknown kind of resource");
    *out = find(job->id, job->generation, kind->fixed_name ? kind->fixed_name : name, kind);
    if (!*out && kind->fixed_name) {
        TRY(add_new(job, kind, kind->fixed_name, out));
        (*out)->settled = true;
    }
    if (!*out || (*out)->record->kind != kind->number || !(*out)->settled)
        return fail(RLSHM_E_NOT_FOUND, "job \"%s\" has no %s \"%s\": it was removed", job->name, kind->name,
                    name);
    return RLSHM_OK;
}

static bool remove_if_spent(server_resource *resource) {
    bool is_spent = kind_of(resource->record)->is_spent && kind_of(resource->record)->is_spent(resource);
    if (is_spent)
        resource_remove(resource);
    return is_spent;
}

rlshm_result resource_open_for(job_record *job, const resource_kind *kind, const request_handler *open,
                               const server_call *call, server_resource **out) {
    const char *kind_name = kind->name, *name = call->name;
    open_flags flags = call->open_flags;
    TRY(resource_name_check(kind_name, name));
    server_resource *resource = find(job->id, job->generation, name, kind);
    if (resource && remove_if_spent(resource))
        resource = NULL;
    if (!resource && flags & OPEN_CREATE && !call->client->read_only && !kind->part_of)
        TRY(add_new(job, kind, name, &resource));
    if (!resource && flags & OPEN_AWAIT)
        return fail(RESULT_AGAIN, "%s \"%s\" to be created in job \"%s\"", kind_name, name, job->name);
    if (!resource)
        return fail(RLSHM_E_NOT_FOUND, "job \"%s\" has no %s \"%s\": %s", job->name, kind_name, name,
                    call->client->read_only ? "`rlshm ls` lists what it has, and a timeout= waits for it"
                                            : "it was removed");
    if (resource->record->kind != kind->number)
        return fail(RLSHM_E_SCHEMA, "\"%s\" is the name of the job's %s: give the %s another", name,
                    kind_of(resource->record)->name, kind_name);

    bool had_segment = resource_segment_at(resource, 0) != NULL;
    rlshm_result result = open->serve(resource, call);
    if (result == RLSHM_OK) {
        if (!resource->settled || had_segment != (resource_segment_at(resource, 0) != NULL))
            clients_wake();
        resource->settled = true;
        *out = resource;
    } else if (result != RESULT_AGAIN) {
        error_prefix("%s \"%s\"", kind_name, name);
        if (!resource->settled && !resource->segments && !resource->growing)
            resource_remove(resource); /* a creation that fails leaves nothing */
    }
    return result;
}

/* Tidying and compacting may allocate, and a nested pass would not spare the same resource. */
static bool is_tidying;

void resources_tidy(const server_resource *spared) {
    if (is_tidying)
        return;
    is_tidying = true;
    CATALOGUE_EACH(record, resources) {
        if (resource_at(record) != spared && !remove_if_spent(resource_at(record)) && kind_of(record)->tidy)
            kind_of(record)->tidy(resource_at(record));
    }
    is_tidying = false;
}

rlshm_result resources_compact(const server_resource *spared, uint64_t bytes) {
    if (is_tidying || memory_may_take_kept)
        return RLSHM_OK;
    rlshm_result result = RLSHM_OK;
    is_tidying = true;
    CATALOGUE_EACH(record, resources) {
        if (result == RLSHM_OK && resource_at(record) != spared && kind_of(record)->compact)
            result = kind_of(record)->compact(resource_at(record), bytes);
    }
    is_tidying = false;
    return result;
}

uint64_t resources_kept_free(void) {
    uint64_t most = 0;
    CATALOGUE_EACH(record, resources) {
        uint64_t bytes = kind_of(record)->kept_free ? kind_of(record)->kept_free(resource_at(record)) : 0;
        most = MAX(most, bytes);
    }
    return most;
}

uint64_t resources_yieldable(void) {
    uint64_t bytes = 0;
    CATALOGUE_EACH(record, resources) {
        bytes += kind_of(record)->yieldable ? kind_of(record)->yieldable(resource_at(record)) : 0;
    }
    return bytes;
}

/* Asks the resource that can yield the most first, and the others only if that one frees nothing. */
yield_result resources_yield(void) {
    server_resource *largest = NULL;
    uint64_t most = 0;
    CATALOGUE_EACH(record, resources) {
        uint64_t bytes = kind_of(record)->yieldable ? kind_of(record)->yieldable(resource_at(record)) : 0;
        if (bytes > most) {
            largest = resource_at(record);
            most = bytes;
        }
    }
    yield_result how = largest ? kind_of(largest->record)->yield(largest) : YIELDED_NOTHING;
    CATALOGUE_EACH(record, resources) {
        if (how == YIELDED_NOTHING && kind_of(record)->yield)
            how = kind_of(record)->yield(resource_at(record));
    }
    return how;
}

void resources_mark_segments(void) {
    CATALOGUE_EACH(record, resources) {
        server_segment *first = resource_segment_at(resource_at(record), 0);
        if (first)
            segment_mark(&first->segment, jobs_are_stopping() ? SEGMENT_PAUSED : SEGMENT_LIVE);
    }
}

void resources_recover(void) {
    CATALOGUE_EACH(record, resources) {
        server_resource *replaced = record->replaces ? resource_by_id(NULL, record->replaces) : NULL;
        if (replaced &&
            replaced->record->generation == record->generation) /* see move.c for the other case */
            resource_remove(replaced);
    }
    CATALOGUE_EACH(record, resources) {
        server_resource *resource = resource_at(record);
        resource->settled = true;
        const job_record *job = catalogue_job(record->job_id);
        if (!job || !resource_is_in(record, job) || (record->spec_bytes == 0 && !resource->segments))
            resource_remove(resource);
        else if (kind_of(record)->recover)
            kind_of(record)->recover(resource);
    }
    /* The last supervisor may have died between the removal of a resource and that of its part. */
    CATALOGUE_EACH(record, resources) {
        if (kind_of(record)->part_of && !find(record->job_id, record->generation, record->name, NULL))
            resource_remove(resource_at(record));
    }
    resources_mark_segments();
}
