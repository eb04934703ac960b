/* Where the supervisor puts files. */
#pragma once

#include "shm/base.h"

/* Creates the directory and its parents, for this user alone, and checks that it can be written. */
rlshm_result state_dir_prepare(const char *path);
