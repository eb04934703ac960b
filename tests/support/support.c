#include "tests/support/support.h"

#include <jansson.h>
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>
#endif

rlshm_supervisor *supervisor;
rlshm_job *job;

rlshm_job *attach(const char *name) {
    rlshm_job *attached;
    OK(rlshm_attach(name, &(rlshm_attach_options){.socket = rlshm_supervisor_socket(supervisor)}, &attached,
                    10));
    return attached;
}

void supervisor_up(void) {
    OK(rlshm_serve(&(rlshm_serve_options){.executable = COMMAND_PATH, .memory_bytes = 256 * MIB},
                   &supervisor));
    job = attach("test");
}

void supervisor_down(void) {
    rlshm_job_close(TAKE(job));
    rlshm_supervisor_stop(TAKE(supervisor));
#ifdef __SANITIZE_ADDRESS__
    /* Not at exit, where Criterion ignores a test's leaks and has one of its own. */
    cr_assert_not(__lsan_do_recoverable_leak_check());
#endif
}

long long status_number(const char *key) {
    AUTO_FREE char *text = NULL;
    OK(rlshm_status(rlshm_supervisor_socket(supervisor), &text, 10));
    json_auto_t *status = json_loads(text, 0, NULL);
    cr_assert(json_is_integer(json_object_get(status, key)));
    return json_integer_value(json_object_get(status, key));
}
