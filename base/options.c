#include "base/options.h"

#include "base/error.h"

#define MAX_OPTIONS_STRUCT (4 * KIB)

rlshm_result options_read_resized(void *own, size_t own_bytes, const void *given, size_t given_bytes,
                                  size_t first_bytes) {
    if (given_bytes < first_bytes || given_bytes > MAX_OPTIONS_STRUCT)
        return fail(RLSHM_E_SCHEMA, "struct_bytes is %zu: set it to 0 or to the size of the options",
                    given_bytes);
    for (size_t i = own_bytes; i < given_bytes; i++)
        if (((const char *)given)[i])
            return fail(RLSHM_E_SCHEMA, "an option is set that rlshm " RLSHM_VERSION
                                        " does not have: install a later release");
    memset(own, 0, own_bytes);
    memcpy(own, given, MIN(own_bytes, given_bytes));
    return RLSHM_OK;
}
