/* A kind that the supervisor has never heard of is served, kept across a kill, checkpointed and restored. */
#include <jansson.h>
#include <signal.h>

#include "disk/files.h"
#include "ipc/job.h"
#include "tests/supervisor/counter/protocol.h"
#include "tests/support/support.h"

static char state_dir[] = "/tmp/rlshm-counter.XXXXXX";

static void start(const char *command) {
    OK(rlshm_serve(&RLSHM_OPTIONS(rlshm_serve_options, .executable = command, .state_dir = state_dir),
                   &supervisor));
}

static void set_up(void) {
    cr_assert(mkdtemp(state_dir));
    start(COUNTER_COMMAND_PATH);
    job = attach("test");
    waiter wait = waiter_start(10);
    OK(job_call(job,
                &(request){.op = OP_OPEN, .kind = KIND_COUNTER, .open_flags = OPEN_CREATE, .name = "steps"},
                NULL, &wait));
}

static void tear_down(void) {
    AUTO_DIRECTORY parent = DIRECTORY_NONE;
    supervisor_down();
    OK(directory_open(NULL, "/tmp", &parent));
    directory_remove(&parent, basename(state_dir));
}

TestSuite(counter, .init = set_up, .fini = tear_down, .timeout = 100);

static uint64_t add(uint64_t amount) {
    counter_add_request wanted = {.amount = amount};
    counter_add_reply added;
    request ask = {.op = OP_COUNTER_ADD,
                   .kind = KIND_COUNTER,
                   .name = "steps",
                   .fields = STRUCT_AT(&wanted),
                   .reply_fields = STRUCT_AT(&added)};
    waiter wait = waiter_start(10);
    OK(job_call(job, &ask, NULL, &wait));
    return added.total;
}

static void restart_as(const char *command) {
    rlshm_job_close(TAKE(job));
    rlshm_supervisor_stop(TAKE(supervisor));
    start(command);
}

Test(counter, is_checkpointed_and_restored) {
    cr_assert_eq(add(5), 5);
    OK(rlshm_job_checkpoint(job, &RLSHM_OPTIONS(rlshm_checkpoint_options, .name = "five"), NULL, 10));
    cr_assert_eq(add(2), 7);
    OK(rlshm_job_restore(job, "five", 10));
    cr_assert_eq(add(1), 6);
    restart_as(COUNTER_COMMAND_PATH);
    job = attach("test");
    cr_assert_eq(add(0), 6);
}

Test(counter, outlives_a_kill_and_shows_in_the_status) {
    cr_assert_eq(add(5), 5);
    cr_assert_eq(kill((pid_t)status_number("pid"), SIGKILL), 0);
    cr_assert_eq(add(3), 8);
    cr_assert_eq(status_number("restarts"), 1);
    AUTO_FREE char *text = NULL;
    OK(rlshm_job_status(job, &text, 10));
    json_auto_t *status = json_loads(text, 0, NULL);
    const json_t *shown = json_array_get(json_object_get(status, "things"), 0);
    cr_assert_str_eq(json_string_value(json_object_get(shown, "kind")), "counter");
    cr_assert_eq(json_integer_value(json_object_get(shown, "total")), 8);
}

Test(counter, is_refused_by_a_supervisor_without_its_kind) {
    add(5);
    restart_as(COMMAND_PATH);
    rlshm_attach_options options = {.socket = rlshm_supervisor_socket(supervisor)};
    FAILS(rlshm_attach("test", &options, &job, 10), RLSHM_E_CORRUPT, "a kind that this rlshm does not know");
}
