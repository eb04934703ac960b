/* The catalogue: the supervisor's records of jobs, clients, resources and segments. It is one segment that no
 * client ever maps. Its fd is stored with the service manager, so it outlives the supervisor.
 *
 * A record begins to exist when its id is stored, after all its other members, and ends when the id is set to
 * 0. Whatever belonged to an ended record is cleared away next, by this supervisor or its successor. So the
 * supervisor can die between any two instructions. The segment is sparse: only used records take memory.
 */
#pragma once

#include "supervisor/kind.h"

#define MAX_JOBS 1024
#define MAX_RESOURCES 4096
#define MAX_SEGMENTS 8192

typedef struct {
    _Atomic uint64_t id;
    uint64_t creator_token; /* tells a repeat of the creator's hello from a second creator */
    uint64_t run;           /* random; tells the job from an earlier one of its name. 0 if unknown */
    char name[RLSHM_MAX_NAME + 1];
    /* Identifies the job's current resources, so that a restore replaces them all by one store. 0 while they
     * are only on disk. */
    _Atomic uint64_t generation;
    uint64_t origin; /* the number of the checkpoint that this generation was loaded from, or 0 */
    /* The job needs a checkpoint while these two differ. Each writer's attachment counts as a change, and
     * stays unsaved while any writer is attached. */
    uint64_t changes, saved_changes;
    uint64_t checkpoint_bytes;    /* of all its checkpoints */
    uint64_t checkpoint_time_ns;  /* of the checkpoint that the job would resume from, or 0 */
    bool checkpoint_is_automatic; /* of the same checkpoint */
    uint64_t last_writer_ns;      /* since 1970: when the last client that could write left, or 0 */
} job_record;

typedef struct {
    _Atomic uint64_t id;
    uint64_t token;
    uint64_t job_id; /* 0 for a client of the supervisor alone */
    pid_t pid;
    bool read_only;
} client_record;

/* The request that is being served. */
typedef struct {
    _Atomic uint64_t client_id; /* 0 between requests */
    _Atomic uint64_t intent[INTENT_WORDS];
    uint64_t reply_stamp; /* the reply mailbox's stamp before the reply; shows whether one was sent */
    uint32_t deaths;      /* how many supervisors have begun to serve the request again */
} serving_record;

typedef struct {
    uint32_t magic, layout_version;
    uint64_t identity; /* random; lasts across restarts, and tells this supervisor from all others */
    uint64_t last_id;
    uint64_t restarts, clients_reaped, repairs[MAX_KINDS];
    serving_record serving;
    /* No record from these indexes on was ever used. */
    uint32_t jobs_used, clients_used, resources_used, segments_used;
    job_record jobs[MAX_JOBS];
    client_record clients[MAX_CLIENTS];
    segment_record segments[MAX_SEGMENTS];
    resource_record resources[MAX_RESOURCES];
} catalogue_records;

extern catalogue_records *catalogue;

/* Takes over the stored catalogue, or creates one. */
rlshm_result catalogue_open(void);
uint64_t catalogue_next_id(void);

/* For CATALOGUE_UNUSED_RECORD. Every type of record starts with its id. */
void *catalogue_unused_record(void *records, size_t size, size_t limit, uint32_t *used);

/* An unused record of `catalogue->array`, or NULL. It stays unused until the caller stores its id. */
#define CATALOGUE_UNUSED_RECORD(array)                                                                       \
    ((typeof(&catalogue->array[0]))catalogue_unused_record(                                                  \
        catalogue->array, sizeof catalogue->array[0], COUNT_OF(catalogue->array), &catalogue->array##_used))

/* NOLINTBEGIN(bugprone-macro-parentheses): `record` is declared here */
#define CATALOGUE_EACH(record, array)                                                                        \
    for (typeof(&catalogue->array[0]) record = catalogue->array;                                             \
         record < catalogue->array + catalogue->array##_used; record++)                                      \
        if (record->id)
/* NOLINTEND(bugprone-macro-parentheses) */

job_record *catalogue_job(uint64_t id);
job_record *catalogue_job_named(const char *name);
