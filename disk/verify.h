#pragma once

#include "disk/manifest.h"

/* If not NULL, rlshm_verify() also asks this whether each entry can be loaded. The command sets it, since it
 * has the supervisor's code for each kind. */
extern rlshm_result (*verify_entry_hook)(const manifest_entry *entry);
