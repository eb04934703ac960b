/* A test arms a point by creating a file of that name in $RLSHM_FAULTS, holding a number and how many
 * passes to let go by. The process removes the file when the point fires, so that happens once. */
#pragma once

/* The number, or 0 if the point does not fire now. */
int fault_fires(const char *name);
