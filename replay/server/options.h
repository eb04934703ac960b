/* The options of a table that can change after its creation: its limits, and its named fields. */
#pragma once

#include "replay/server/server.h"

/* Stores the named fields in `given` that the table lacks. For a read-only client, only checks them. */
rlshm_result options_add_names(server_resource *table, const table_spec *given, bool read_only);
/* Completes a replacement of the spec that a supervisor's death cut short. */
void options_finish_rewrite(const server_resource *table);

rlshm_result options_serve_get_limits(server_resource *table, const server_call *call);
rlshm_result options_serve_set_limits(server_resource *table, const server_call *call);
/* Brings shared memory in line with the spec. */
void options_publish(const server_resource *table);
