/* The subcommands of `rlshm`. Each gets the whole command line and returns the exit status. */
#pragma once

#include "rlshm.h"

enum { EXIT_USAGE = 2 };

int command_serve(int argc, char **argv);
int command_status(int argc, char **argv);

/* Prints the last error, unless `result` is RLSHM_OK. Returns the exit status. */
int exit_status(rlshm_result result);

/* After getopt_long() has returned `option`, which the command does not handle, or -1 with arguments left. */
int usage_exit(int option, const char *text);
