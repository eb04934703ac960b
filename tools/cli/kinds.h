#pragma once

/* Tells the supervisor of every kind of resource. `serve` and `verify` need that. */
void register_kinds(void);
