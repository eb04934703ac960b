/* Jobs, and the supervisor's own decisions about them: a checkpoint on the timer and at the end, and
 * unloading those that nobody uses. With no job in memory, nothing is ever due. */
#include "base/random.h"
#include "supervisor/disk_task.h"
#include "supervisor/state_dir.h"

#define NEVER INT64_MAX
#define LONGEST_RETRY_NS (60 * SECOND_NS)

static job_state states[MAX_JOBS];
static int64_t checkpoint_every_ns, unload_after_ns, next_due_ns;
static bool stopping, unsaved;

typedef struct {
    bool any, writer;
} client_presence;

job_state *job_state_of(const job_record *job) {
    return &states[job - catalogue->jobs];
}

static rlshm_result look_on_disk(const char *name, bool *resumes, bool *has_checkpoints, uint64_t *run) {
    AUTO_ARCHIVE stored = ARCHIVE_NONE;
    if (state_dir_jobs())
        TRY(state_dir_archive(name, false, &stored));
    *resumes = archive_resumes(&stored);
    *has_checkpoints = stored.count > 0;
    *run = *resumes ? archive_read_run(&stored) : random_entropy() | 1;
    return RLSHM_OK;
}

rlshm_result job_open(const char *name, const hello_request *hello, uint64_t token, job_record **out,
                      bool *existed) {
    TRY(job_name_check(name));
    job_record *job = catalogue_job_named(name);
    bool has_checkpoints = false;
    *existed = job && job->creator_token != token;
    uint64_t run = job ? job->run : 0;
    if (!job)
        TRY(look_on_disk(name, existed, &has_checkpoints, &run));
    if (*existed && hello->was_attached && run && run != hello->run)
        return fail(RLSHM_E_NOT_FOUND,
                    "job \"%s\" is gone, and another run has its name now: attach again to join that", name);
    if (*existed && hello->mode == RLSHM_NEW)
        return fail(RLSHM_E_SCHEMA, "job \"%s\" exists: attach without mode=\"new\", or destroy it first",
                    name);
    /* A destroyed job's checkpoints can be reached without creating it. */
    bool on_disk = *existed || (has_checkpoints && hello->defer_load);
    if (!job && !on_disk && (hello->read_only || hello->mode == RLSHM_OPEN))
        return fail(RLSHM_E_NOT_FOUND, "there is no job \"%s\": `rlshm status` lists those there are", name);
    if (!job) {
        job = CATALOGUE_UNUSED_RECORD(jobs);
        if (!job)
            return fail(RLSHM_E_NO_SPACE, "the supervisor already has %d jobs: destroy some", MAX_JOBS);
        *job = (job_record){
            .creator_token = *existed ? 0 : token, .run = run, .generation = on_disk ? 0 : random_entropy()};
        snprintf(job->name, sizeof job->name, "%s", name);
        atomic_store(&job->id, catalogue_next_id());
        fault_point("supervisor.job_created");
    }
    *out = job;
    return RLSHM_OK;
}

void job_drop(job_record *job) {
    uint64_t id = atomic_exchange(&job->id, 0);
    fault_point("supervisor.destroying");
    resources_keep_generation(id, 0);
    clients_lose_job(id);
    free(job_state_of(job)->checkpoint_error);
    *job_state_of(job) = (job_state){0};
}

static client_presence presence_of(const job_record *job) {
    client_presence present = {0};
    CATALOGUE_EACH(record, clients) {
        if (record->job_id == job->id && !client_at(record)->dead) {
            present.any = true;
            present.writer |= !record->read_only;
        }
    }
    return present;
}

/* One less while a writer is attached, so that the job still counts as changed after the checkpoint. */
uint64_t job_changes_saved_now(const job_record *job) {
    return job->changes - presence_of(job).writer;
}

void job_checkpoint_ended(job_record *job, rlshm_result result, bool automatic) {
    job_state *state = job_state_of(job);
    if (result != RLSHM_OK && !automatic)
        return;
    free(TAKE(state->checkpoint_error));
    state->checkpoint_due_ns = 0;
    if (result == RLSHM_OK)
        return;
    state->must_unload = false;
    state->checkpoint_error = strdup(rlshm_last_error());
    state->retry_after_ns = clock_ns() + MIN(checkpoint_every_ns, LONGEST_RETRY_NS);
    unsaved |= state->had_last_checkpoint;
    log_line("job \"%s\": an automatic checkpoint failed: %s", job->name, rlshm_last_error());
}

static int64_t in_nanoseconds(double seconds) {
    return seconds < 1e9 ? (int64_t)(seconds * 1e9) : NEVER;
}

void jobs_init(const serve_settings *settings) {
    checkpoint_every_ns = in_nanoseconds(settings->checkpoint_every_s);
    unload_after_ns = in_nanoseconds(settings->unload_after_s);
}

void jobs_changed(void) {
    next_due_ns = 0;
}

static int64_t time_after(int64_t time_ns, int64_t by_ns) {
    return by_ns == NEVER ? NEVER : time_ns + by_ns;
}

bool job_begins_scrub(const job_record *job, bool in_any_case) {
    job_state *state = job_state_of(job);
    bool scrubs = in_any_case || (state->scrub_due_ns && clock_ns() >= state->scrub_due_ns);
    if (scrubs || !state->scrub_due_ns)
        state->scrub_due_ns = time_after(clock_ns(), checkpoint_every_ns);
    return scrubs;
}

/* Unloads the job or starts its automatic checkpoint, if either is due. Returns when to look at the job
 * again. */
static int64_t job_tick(job_record *job, int64_t now_ns) {
    job_state *state = job_state_of(job);
    client_presence present = presence_of(job);
    if (present.any)
        state->idle_since_ns = 0;
    else if (!state->idle_since_ns)
        state->idle_since_ns = now_ns;
    if (state->must_unload && present.any) {
        state->must_unload = false;
        clients_wake();
    }
    if (state->disk_task)
        return NEVER;
    bool changed = job->generation && job->changes != job->saved_changes;
    bool stays = job->generation && !state->must_unload;
    int64_t unload_ns = present.any ? NEVER : time_after(state->idle_since_ns, stays ? unload_after_ns : 0);
    bool renews = state->must_renew && changed && job->checkpoint_is_automatic;
    state->must_renew = state->is_renewing = false;
    /* A job's memory is freed only right after its checkpoint was written or checked. */
    bool may_go = !job->generation || (!changed && state->just_saved);
    state->just_saved = false;
    if (may_go && now_ns >= unload_ns) {
        job_drop(job);
        return NEVER;
    }
    if (!job->generation)
        return NEVER;
    if (changed && !state->checkpoint_due_ns)
        state->checkpoint_due_ns = time_after(now_ns, checkpoint_every_ns);
    int64_t due_ns = MIN(changed ? state->checkpoint_due_ns : NEVER, MAX(unload_ns, state->retry_after_ns));
    if (renews || (changed && state->wants_checkpoint))
        due_ns = now_ns;
    if (stopping)
        due_ns = state->had_last_checkpoint ? NEVER : now_ns;
    if (now_ns < due_ns)
        return due_ns;
    state->had_last_checkpoint = stopping;
    state->wants_checkpoint = false;
    checkpoint_automatically(job, !changed, stopping || now_ns >= unload_ns);
    state->is_renewing = renews && state->disk_task;
    return state->disk_task ? NEVER : state->retry_after_ns;
}

int64_t jobs_tick(void) {
    if (!state_dir_jobs())
        return NEVER;
    int64_t now_ns = clock_ns();
    if (now_ns < next_due_ns)
        return next_due_ns;
    next_due_ns = NEVER;
    bool disk_is_new = state_dir_take_replacement();
    bool round_begins = disk_room_begin_round(), round_goes_on = false;
    CATALOGUE_EACH(job, jobs) {
        job_state *state = job_state_of(job);
        state->must_renew |= round_begins;
        job->changes += disk_is_new;
        if (disk_is_new)
            state->checkpoint_due_ns = now_ns;
        int64_t due_ns = job_tick(job, now_ns);
        next_due_ns = MIN(next_due_ns, due_ns);
        round_goes_on |= state->must_renew || state->is_renewing;
    }
    if (!round_goes_on)
        disk_room_end_round();
    return next_due_ns;
}

static bool could_unload(const job_record *job) {
    return state_dir_jobs() && job->generation && clock_ns() >= job_state_of(job)->retry_after_ns &&
           !presence_of(job).any;
}

uint64_t jobs_idle_bytes(void) {
    uint64_t bytes = 0;
    CATALOGUE_EACH(job, jobs) {
        bytes += could_unload(job) ? memory_usage(job->id).memory_bytes : 0;
    }
    return bytes;
}

void jobs_unload_one(void) {
    job_state *oldest = NULL;
    CATALOGUE_EACH(job, jobs) {
        job_state *state = job_state_of(job);
        if (!could_unload(job))
            continue;
        if (state->must_unload)
            return;
        if (!state->idle_since_ns)
            state->idle_since_ns = clock_ns();
        if (!oldest || state->idle_since_ns < oldest->idle_since_ns)
            oldest = state;
    }
    if (oldest)
        oldest->must_unload = true;
    jobs_changed();
}

void jobs_begin_stopping(void) {
    stopping = true;
    resources_mark_segments();
    state_dir_announce_stop();
    jobs_changed();
}

bool jobs_are_stopping(void) {
    return stopping;
}

bool jobs_have_stopped(rlshm_result *result) {
    if (!stopping)
        return false;
    CATALOGUE_EACH(job, jobs) {
        if (job_state_of(job)->disk_task)
            return false;
    }
    *result = unsaved ? fail(RLSHM_E_SYSTEM, "stopping, though not every job could be saved") : RLSHM_OK;
    return true;
}

void resource_checkpoint_soon(const server_resource *resource) {
    job_state_of(catalogue_job(resource->record->job_id))->wants_checkpoint = true;
    jobs_changed();
}
