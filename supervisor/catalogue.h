/* The catalogue: all that the supervisor knows, in one parked segment that no client ever gets.
 *
 * A record exists from the store of its id, which comes last, and ends with the store of 0. Whatever
 * hangs from a record that has ended is cleared away next, by this supervisor or the one after it. So
 * the supervisor can die between any two instructions. The segment is sparse: only used records take
 * memory.
 */
#pragma once

#include "supervisor/kind.h"

#define MAX_JOBS 1024
#define MAX_RESOURCES 4096
#define MAX_SEGMENTS 8192

typedef struct {
    _Atomic uint64_t id;
    uint64_t creator_token; /* tells a repeated greeting from a second creator */
    uint64_t run;           /* random: tells it from an earlier job of its name. 0 if that was never stored */
    char name[RLSHM_MAX_NAME + 1];
    /* Names the job's contents, so that a restore replaces them all by one store. 0 while they are only on
     * disk. */
    _Atomic uint64_t generation;
    uint64_t origin; /* the number of the checkpoint that this generation was loaded from, or 0 */
    /* It needs a checkpoint while these differ, or a client that can write is attached. */
    uint64_t changes, saved_changes;
    uint64_t checkpoint_bytes;
    uint64_t checkpoint_time_ns;  /* of the one that it would come back from, or 0 */
    bool checkpoint_is_automatic; /* that one */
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
    uint64_t reply_stamp; /* of the client's mailbox of replies, until the reply is there */
    uint32_t deaths;      /* of supervisors that were serving it again */
} serving_record;

typedef struct {
    uint32_t magic, layout_version;
    uint64_t identity; /* random: it tells this supervisor from every other, and lasts across restarts */
    uint64_t last_id;
    uint64_t restarts, clients_reaped, repairs[MAX_KINDS];
    serving_record serving;
    /* No record from here on was ever used. */
    uint32_t jobs_used, clients_used, resources_used, segments_used;
    job_record jobs[MAX_JOBS];
    client_record clients[MAX_CLIENTS];
    segment_record segments[MAX_SEGMENTS];
    resource_record resources[MAX_RESOURCES];
} catalogue_records;

extern catalogue_records *catalogue;

/* Takes over the parked catalogue, or starts one. */
rlshm_result catalogue_open(void);
uint64_t catalogue_next_id(void);

/* Each record type starts with its id. */
void *catalogue_vacancy(void *records, size_t size, size_t limit, uint32_t *used);

/* A free record of `book->array`, or NULL. */
#define CATALOGUE_VACANCY(array)                                                                             \
    ((typeof(&catalogue->array[0]))catalogue_vacancy(catalogue->array, sizeof catalogue->array[0],           \
                                                     COUNT_OF(catalogue->array), &catalogue->array##_used))

/* NOLINTBEGIN(bugprone-macro-parentheses): `record` is declared here */
#define CATALOGUE_EACH(record, array)                                                                        \
    for (typeof(&catalogue->array[0]) record = catalogue->array;                                             \
         record < catalogue->array + catalogue->array##_used; record++)                                      \
        if (record->id)
/* NOLINTEND(bugprone-macro-parentheses) */

job_record *catalogue_job(uint64_t id);
job_record *catalogue_job_named(const char *name);
