/* The supervisor's thread for one table that spills. It writes each chunk of rows as soon as the chunk is
 * full, and deletes those that have left the table. All its state is in the index, so after a restart
 * another goes on from there. */
#pragma once

#include "replay/server/server.h"

typedef struct spiller spiller;

/* Whether the disk has room for the whole table now. */
rlshm_result spiller_check_disk(const table_layout *layout);

/* It is then in `table->running`. Does nothing if one runs. */
rlshm_result spiller_start(server_resource *table);
/* It ends, and removes its directory, once the snapshots that use it have let go. */
void spiller_stop(server_resource *table);

const directory *spiller_directory(const spiller *spiller);
void spiller_describe(spiller *spiller, json_t *into);

/* Lists the chunks on disk, and deletes none until spiller_unpin(). `chunks` has room for every entry of the
 * index. Returns how many there are, and in `*end` the id after them. */
size_t spiller_pin(spiller *spiller, chunk *chunks, uint64_t *end);
void spiller_unpin(spiller *spiller);
