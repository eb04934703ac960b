/* Fault points for the test build. A test arms a point by creating a file with the point's name in
 * $RLSHM_FAULTS. The file holds a number, and then how many passes to skip. The process removes the file when
 * the point fires, so a point fires only once. */
#pragma once

/* Returns the file's number if the point fires now, or else 0. */
int fault_fires(const char *name);
