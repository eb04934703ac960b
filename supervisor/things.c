/* The things in jobs. The supervisor knows no kind's insides: it goes through `owners`. */
#include "replay/owner.h"
#include "shm/random.h"
#include "store/owner.h"
#include "supervisor/state.h"

const owner *const owners[KIND_COUNT] = {
    [KIND_TABLE] = &table_owner, [KIND_WEIGHTS] = &weights_owner, [KIND_FRAMES] = &table_owner};

static owned_thing things[MAX_THINGS];

owned_thing *thing_at(const thing_record *record) {
    owned_thing *thing = &things[record - book->things];
    thing->record = (thing_record *)record;
    return thing;
}

owned_thing *thing_by_id(const job_record *job, uint64_t id) {
    CATALOGUE_EACH(record, things) {
        if (record->id == id && (!job || thing_is_in(record, job)))
            return thing_at(record);
    }
    return NULL;
}

static owned_thing *find(uint64_t job_id, uint64_t edition, const char *name, bool part) {
    CATALOGUE_EACH(record, things) {
        if (record->job_id == job_id && record->edition == edition && kind_is_part(record->kind) == part &&
            strcmp(record->name, name) == 0)
            return thing_at(record);
    }
    return NULL;
}

owned_thing *thing_by_name(const job_record *job, const char *name) {
    return find(job->id, job->edition, name, false);
}

owned_thing *owned_part(const owned_thing *thing) {
    const thing_record *record = thing->record;
    return kind_is_part(record->kind) ? NULL : find(record->job_id, record->edition, record->name, true);
}

void owned_remove_part(const owned_thing *thing) {
    owned_thing *part = owned_part(thing);
    if (part)
        thing_remove(part);
}

static rlshm_result add_new(const job_record *job, thing_kind kind, const char *name, owned_thing **out) {
    entry_head what = {.kind = kind, .lineage = random_entropy()};
    snprintf(what.name, sizeof what.name, "%s", name);
    return thing_add(job, job->edition, &what, catalogue_next_id(), out);
}

rlshm_result owned_add_part(const owned_thing *thing, thing_kind kind, owned_thing **out) {
    owned_remove_part(thing);
    return add_new(catalogue_job(thing->record->job_id), kind, thing->record->name, out);
}

void thing_remove(owned_thing *thing) {
    atomic_store(&thing->record->id, 0);
    fault_point("supervisor.removing");
    if (owners[thing->record->kind]->close)
        owners[thing->record->kind]->close(thing);
    memory_forget(thing);
    while (thing->segments)
        owned_retire(thing, thing->segments);
    owned_remove_part(thing);
    *thing = (owned_thing){0};
    clients_send_news();
}

rlshm_result thing_renew(const job_record *job, owned_thing *thing) {
    static thing_record old;
    memcpy(&old, thing->record, sizeof old);
    if (old.kind != KIND_TABLE)
        return fail(RLSHM_E_SCHEMA, "only a table can be cleared");
    thing_remove(thing);
    TRY(add_new(job, old.kind, old.name, &thing));
    memcpy(thing->record->spec, old.spec, old.spec_bytes);
    thing->record->spec_bytes = old.spec_bytes;
    thing->settled = true;
    return RLSHM_OK;
}

void things_keep_edition(uint64_t job_id, uint64_t edition) {
    CATALOGUE_EACH(record, things) {
        if (record->job_id == job_id && record->edition != edition)
            thing_remove(thing_at(record));
    }
}

rlshm_result thing_add(const job_record *job, uint64_t edition, const entry_head *what, uint64_t id,
                       owned_thing **out) {
    thing_record *record = CATALOGUE_VACANCY(things);
    if (!record)
        return fail(RLSHM_E_NO_SPACE, "the supervisor already has %d tables and weights: remove some",
                    MAX_THINGS);
    record->job_id = job->id;
    record->edition = edition;
    record->lineage = what->lineage;
    record->kind = what->kind;
    record->spec_bytes = 0;
    snprintf(record->name, sizeof record->name, "%.*s", RLSHM_MAX_NAME, what->name);
    atomic_store(&record->id, id);
    fault_point("supervisor.thing_added");
    *out = thing_at(record);
    return RLSHM_OK;
}

rlshm_result thing_open_for(job_record *job, const char *name, const owner_call *call, owned_thing **out) {
    uint64_t kind = call->head->values[0], flags = call->head->values[1];
    if (kind == KIND_ANY || kind >= KIND_COUNT)
        return fail(RLSHM_E_SCHEMA, "the request names an unknown kind of thing");
    const char *kind_name = thing_kind_name(kind);
    TRY(thing_name_check(kind_name, name));
    owned_thing *thing = find(job->id, job->edition, name, kind_is_part(kind));
    if (!thing && flags & OPEN_CREATE && !call->client->read_only && !kind_is_part(kind))
        TRY(add_new(job, kind, name, &thing));
    if (!thing && flags & OPEN_AWAIT)
        return fail(RESULT_AGAIN, "%s \"%s\" to be created in job \"%s\"", kind_name, name, job->name);
    if (!thing)
        return fail(RLSHM_E_NOT_FOUND, "job \"%s\" has no %s \"%s\": it was removed", job->name, kind_name,
                    name);
    if (thing->record->kind != kind)
        return fail(RLSHM_E_SCHEMA, "\"%s\" is the name of the job's %s: give the %s another", name,
                    thing_kind_name(thing->record->kind), kind_name);

    bool had_segment = owned_segment_at(thing, 0) != NULL;
    rlshm_result result = owners[kind]->create(thing, call);
    if (result == RLSHM_OK) {
        if (!thing->settled || had_segment != (owned_segment_at(thing, 0) != NULL))
            clients_send_news();
        thing->settled = true;
        *out = thing;
    } else if (result != RESULT_AGAIN) {
        error_prefix("%s \"%s\"", kind_name, name);
        if (!thing->settled && !thing->segments && !thing->growing)
            thing_remove(thing); /* a creation that fails leaves nothing */
    }
    return result;
}

void things_tidy(const owned_thing *spared) {
    CATALOGUE_EACH(record, things) {
        if (owners[record->kind]->tidy && thing_at(record) != spared)
            owners[record->kind]->tidy(thing_at(record));
    }
}

void things_mark(void) {
    CATALOGUE_EACH(record, things) {
        owned_segment *first = owned_segment_at(thing_at(record), 0);
        if (first)
            segment_mark(&first->segment, jobs_are_stopping() ? SEGMENT_PAUSED : SEGMENT_LIVE);
    }
}

void things_recover(void) {
    CATALOGUE_EACH(record, things) {
        owned_thing *thing = thing_at(record);
        thing->settled = true;
        const job_record *job = catalogue_job(record->job_id);
        if (!job || !thing_is_in(record, job) || (record->spec_bytes == 0 && !thing->segments))
            thing_remove(thing);
        else
            owners[record->kind]->recover(thing);
    }
    /* A death may have come between the removal of a thing and that of its part. */
    CATALOGUE_EACH(record, things) {
        if (kind_is_part(record->kind) && !find(record->job_id, record->edition, record->name, false))
            thing_remove(thing_at(record));
    }
    things_mark();
}
