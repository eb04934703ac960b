/* Error reporting. A failure is a result code, which is returned, and a message, which is kept per thread for
 * rlshm_last_error(). */
#pragma once

#include "base/base.h"

#define ERROR_BYTES 1024

void error_set(const char *format, ...) PRINTF(1, 2);
/* Puts "<context>: " in front of the current message. */
void error_prefix(const char *format, ...) PRINTF(1, 2);
/* Sets "<what failed>: <errno's text>" and returns the code that fits errno. */
rlshm_result error_from_errno(const char *format, ...) PRINTF(1, 2);

/* Each of these sets the message and evaluates to a result code, as in `return fail(code, "...")`.
 * fail_within() adds context to the current message instead of replacing it. */
#define fail(code, ...) (error_set(__VA_ARGS__), (rlshm_result)(code))
#define fail_within(code, ...) (error_prefix(__VA_ARGS__), (rlshm_result)(code))
#define fail_memory() fail(RLSHM_E_NO_SPACE, "this process is out of memory")
#define fail_errno(...) failure(error_from_errno(__VA_ARGS__))

/* Returns `code`, in a way that tells the compiler and the analyser that it is not RLSHM_OK. */
static inline rlshm_result failure(rlshm_result code) {
    return code == RLSHM_OK ? RLSHM_E_SYSTEM : code;
}
