/* The things in jobs. The supervisor knows no kind's insides: it goes through `owners`. */
#include "ipc/group_owner.h"
#include "replay/owner.h"
#include "shm/random.h"
#include "store/owner.h"
#include "supervisor/state.h"

const owner *const owners[KIND_COUNT] = {
    [KIND_TABLE] = &table_owner, [KIND_WEIGHTS] = &weights_owner, [KIND_FRAMES] = &table_owner,
    [KIND_STORE] = &store_owner, [KIND_QUEUE] = &queue_owner,     [KIND_SHARED] = &weights_owner,
    [KIND_GROUP] = &group_owner, [KIND_CONFIG] = &config_owner};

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

/* Kinds that give the same here cannot share a name. */
static thing_kind namespace_of(thing_kind kind) {
    return kind_is_part(kind) || kind_is_single(kind) ? kind : KIND_ANY;
}

static owned_thing *find(uint64_t job_id, uint64_t edition, const char *name, thing_kind kind) {
    CATALOGUE_EACH(record, things) {
        if (record->job_id == job_id && record->edition == edition &&
            namespace_of(record->kind) == namespace_of(kind) && strcmp(record->name, name) == 0)
            return thing_at(record);
    }
    return NULL;
}

owned_thing *thing_by_name(const job_record *job, const char *name) {
    return find(job->id, job->edition, name, KIND_ANY);
}

owned_thing *thing_single(const job_record *job, thing_kind kind) {
    return find(job->id, job->edition, kind == KIND_STORE ? STORE_NAME : thing_kind_name(kind), kind);
}

owned_thing *owned_sibling(const owned_thing *thing, thing_kind kind, const char *name) {
    owned_thing *found = find(thing->record->job_id, thing->record->edition, name, kind);
    return found && found->record->kind == kind ? found : NULL;
}

owned_thing *owned_part(const owned_thing *thing) {
    return thing->record->kind == KIND_TABLE ? owned_sibling(thing, KIND_FRAMES, thing->record->name) : NULL;
}

void owned_remove_part(const owned_thing *thing) {
    owned_thing *part = owned_part(thing);
    if (part)
        thing_remove(part);
}

static rlshm_result add_new(const job_record *job, thing_kind kind, const char *name, owned_thing **out) {
    manifest_entry what = {.head = {.kind = kind, .lineage = random_entropy()}};
    snprintf(what.head.name, sizeof what.head.name, "%s", name);
    return thing_add(job, job->edition, &what, catalogue_next_id(), NULL, out);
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
    thing_record *old = thing->record;
    if (old->kind != KIND_TABLE)
        return fail(RLSHM_E_SCHEMA, "only a table can be cleared");
    manifest_entry empty = {{old->kind, (uint32_t)old->spec_bytes, .lineage = random_entropy()}, old->spec};
    memcpy(empty.head.name, old->name, sizeof old->name);
    return thing_add(job, job->edition, &empty, catalogue_next_id(), thing, &thing);
}

void things_keep_edition(uint64_t job_id, uint64_t edition) {
    CATALOGUE_EACH(record, things) {
        if (record->job_id == job_id && record->edition != edition)
            thing_remove(thing_at(record));
    }
}

rlshm_result thing_add(const job_record *job, uint64_t edition, const manifest_entry *what, uint64_t id,
                       owned_thing *replaced, owned_thing **out) {
    thing_record *record = CATALOGUE_VACANCY(things);
    if (!record)
        return fail(RLSHM_E_NO_SPACE,
                    "the supervisor already has %d tables, weights and other things: remove some",
                    MAX_THINGS);
    record->job_id = job->id;
    record->edition = edition;
    record->lineage = what->head.lineage;
    record->replaces = replaced ? replaced->record->id : 0;
    record->kind = what->head.kind;
    record->spec_bytes = what->head.spec_bytes;
    if (what->head.spec_bytes)
        memcpy(record->spec, what->spec, what->head.spec_bytes);
    snprintf(record->name, sizeof record->name, "%.*s", RLSHM_MAX_NAME, what->head.name);
    atomic_store(&record->id, id);
    fault_point("supervisor.thing_added");
    if (replaced)
        thing_remove(replaced);
    *out = thing_at(record);
    (*out)->settled = what->head.spec_bytes > 0;
    return RLSHM_OK;
}

rlshm_result thing_addressed(const job_record *job, uint64_t kind, const char *name, owned_thing **out) {
    if (kind >= KIND_COUNT)
        return fail(RLSHM_E_SCHEMA, "the request names an unknown kind of thing");
    *out = find(job->id, job->edition, kind == KIND_STORE ? STORE_NAME : name, kind);
    if (!*out && kind == KIND_STORE) {
        TRY(add_new(job, KIND_STORE, STORE_NAME, out));
        (*out)->settled = true;
    }
    if (!*out || (*out)->record->kind != kind || !(*out)->settled)
        return fail(RLSHM_E_NOT_FOUND, "job \"%s\" has no %s \"%s\": it was removed", job->name,
                    thing_kind_name(kind), name);
    return RLSHM_OK;
}

static bool remove_if_spent(owned_thing *thing) {
    bool is_spent = owners[thing->record->kind]->is_spent && owners[thing->record->kind]->is_spent(thing);
    if (is_spent)
        thing_remove(thing);
    return is_spent;
}

rlshm_result thing_open_for(job_record *job, const char *name, const owner_call *call, owned_thing **out) {
    uint64_t kind = call->head->values[0], flags = call->head->values[1];
    if (kind == KIND_ANY || kind_is_single(kind) || kind >= KIND_COUNT)
        return fail(RLSHM_E_SCHEMA, "the request names an unknown kind of thing");
    const char *kind_name = thing_kind_name(kind);
    TRY(thing_name_check(kind_name, name));
    owned_thing *thing = find(job->id, job->edition, name, kind);
    if (thing && remove_if_spent(thing))
        thing = NULL;
    if (!thing && flags & OPEN_CREATE && !call->client->read_only && !kind_is_part(kind))
        TRY(add_new(job, kind, name, &thing));
    if (!thing && flags & OPEN_AWAIT)
        return fail(RESULT_AGAIN, "%s \"%s\" to be created in job \"%s\"", kind_name, name, job->name);
    if (!thing)
        return fail(RLSHM_E_NOT_FOUND, "job \"%s\" has no %s \"%s\": %s", job->name, kind_name, name,
                    call->client->read_only ? "`rlshm ls` lists what it has, and a timeout= waits for it"
                                            : "it was removed");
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

/* Tidying may take memory. That does not tidy again, or it would come round to the one that is spared. */
void things_tidy(const owned_thing *spared) {
    static bool is_under_way;
    if (is_under_way)
        return;
    is_under_way = true;
    CATALOGUE_EACH(record, things) {
        if (thing_at(record) != spared && !remove_if_spent(thing_at(record)) && owners[record->kind]->tidy)
            owners[record->kind]->tidy(thing_at(record));
    }
    is_under_way = false;
}

uint64_t things_yieldable(void) {
    uint64_t bytes = 0;
    CATALOGUE_EACH(record, things) {
        bytes += owners[record->kind]->yieldable ? owners[record->kind]->yieldable(thing_at(record)) : 0;
    }
    return bytes;
}

/* The one with the most goes first, and the others only if it cannot. */
yielding things_yield(void) {
    owned_thing *largest = NULL;
    uint64_t most = 0;
    CATALOGUE_EACH(record, things) {
        uint64_t bytes =
            owners[record->kind]->yieldable ? owners[record->kind]->yieldable(thing_at(record)) : 0;
        largest = bytes > most ? thing_at(record) : largest;
        most = MAX(most, bytes);
    }
    yielding how = largest ? owners[largest->record->kind]->yield(largest) : YIELDED_NOTHING;
    CATALOGUE_EACH(record, things) {
        if (how == YIELDED_NOTHING && owners[record->kind]->yield)
            how = owners[record->kind]->yield(thing_at(record));
    }
    return how;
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
        owned_thing *replaced = record->replaces ? thing_by_id(NULL, record->replaces) : NULL;
        if (replaced)
            thing_remove(replaced);
    }
    CATALOGUE_EACH(record, things) {
        owned_thing *thing = thing_at(record);
        thing->settled = true;
        const job_record *job = catalogue_job(record->job_id);
        if (!job || !thing_is_in(record, job) || (record->spec_bytes == 0 && !thing->segments))
            thing_remove(thing);
        else if (owners[record->kind]->recover)
            owners[record->kind]->recover(thing);
    }
    /* A death may have come between the removal of a thing and that of its part. */
    CATALOGUE_EACH(record, things) {
        if (kind_is_part(record->kind) && !find(record->job_id, record->edition, record->name, KIND_ANY))
            thing_remove(thing_at(record));
    }
    things_mark();
}
