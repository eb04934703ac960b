#include "base/error.h"

#include <stdarg.h>

#include "base/text.h"

static _Thread_local char message[ERROR_BYTES];

const char *rlshm_last_error(void) {
    return message;
}

/* Sets the thread's message. It is escaped, since it may quote a user's keys and paths and end up on a
 * terminal. `cause` may be NULL, or the current message. */
static void compose(const char *format, va_list arguments, const char *cause) {
    char text[2 * ERROR_BYTES];
    vsnprintf(text, ERROR_BYTES, format, arguments);
    if (cause)
        snprintf(text + strlen(text), ERROR_BYTES, ": %s", cause);
    rlshm_escape(text, message, sizeof message);
}

void error_set(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    compose(format, arguments, NULL);
    va_end(arguments);
}

void error_prefix(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    compose(format, arguments, message);
    va_end(arguments);
}

rlshm_result error_from_errno(const char *format, ...) {
    int number = errno;
    char buffer[128];
    va_list arguments;
    va_start(arguments, format);
    compose(format, arguments, strerror_r(number, buffer, sizeof buffer));
    va_end(arguments);
    switch (number) {
    case ENOMEM:
    case ENOSPC:
    case EDQUOT:
    case EFBIG:
    case EMFILE:
    case ENFILE:
        return RLSHM_E_NO_SPACE;
    case EACCES:
    case EPERM:
        return RLSHM_E_DENIED;
    default:
        return RLSHM_E_SYSTEM;
    }
}
