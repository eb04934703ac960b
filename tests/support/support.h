#pragma once

#include <criterion/criterion.h>

#include "base/base.h"

#define OK(call) cr_assert_eq(call, RLSHM_OK, "%s", rlshm_last_error())
#define FAILS(call, code, words)                                                                             \
    do {                                                                                                     \
        cr_assert_eq(call, code, "%s", rlshm_last_error());                                                  \
        cr_assert(strstr(rlshm_last_error(), words), "%s", rlshm_last_error());                              \
    } while (0)

#define SHAPE(...) ((int64_t[]){__VA_ARGS__})
#define TREE(nodes) (&(rlshm_tree){nodes, COUNT_OF(nodes)})

/* A private supervisor and a job in it, for suites that talk to one. */
extern rlshm_supervisor *supervisor;
extern rlshm_job *job;

void supervisor_up(void);
void supervisor_down(void);
rlshm_job *attach(const char *name);
/* A number from the supervisor's status, such as "restarts". */
long long status_number(const char *key);
