/* The one list of the kinds of resource. The supervisor itself knows none of them by name. */
#pragma once

/* Registers every kind with the supervisor. `serve` and `verify` need that. */
void register_kinds(void);
