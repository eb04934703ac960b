/* rlshm_verify() checks the checkpoints and journals under a directory, with no supervisor. */
#pragma once

#include "disk/manifest.h"

/* If not NULL, rlshm_verify() also calls this to check that each entry can be loaded. The rlshm command sets
 * it, since only the command links the server side of each kind. */
extern rlshm_result (*verify_entry_hook)(const manifest_entry *entry);
