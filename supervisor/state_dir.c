#include "supervisor/state_dir.h"

#include <sys/stat.h>

#include "shm/error.h"

rlshm_result state_dir_prepare(const char *path) {
    AUTO_FREE char *inside = NULL;
    if (!*path)
        return fail(RLSHM_E_SCHEMA, "the state directory's path is empty");
    if (asprintf(&inside, "%s/.", path) < 0)
        return fail_memory();
    for (char *slash = strchr(inside + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (mkdir(inside, 0700) < 0 && errno != EEXIST)
            return fail_errno("cannot create the state directory %s", path);
        *slash = '/';
    }
    return access(inside, W_OK | X_OK) == 0 ? RLSHM_OK
                                            : fail_errno("cannot use the state directory %s", path);
}
