/* The spiller is the supervisor's thread for one table that spills.
 *
 * The writer whose run fills a chunk signals `spill_wanted`. The spiller then copies the chunk's rows from
 * the ring to a new file (records.c), syncs the file, enters it in the spill index (replay/spill_index.h),
 * and moves `spill_hold` so that writers may reuse those slots. write_next() has these steps. The spiller
 * also deletes the chunks whose rows have all left the table, and repairs damaged ones.
 *
 * A checkpoint (snapshot.c) pins the files while it hard-links them. The spiller's progress is all in the
 * index, so after a supervisor's restart a new spiller goes on from there.
 */
#pragma once

#include "replay/server/server.h"

typedef struct spiller spiller;

/* Fails unless the disk has room for the whole table now, of which `existing` chunks are there already. */
rlshm_result spiller_check_disk(const table_layout *layout, uint64_t existing);

/* Starts the table's spiller and stores it in `table->running`, unless one is running already. */
rlshm_result spiller_start(server_resource *table);
/* Tells the spiller to stop. Once no snapshot pins it, it removes its directory and frees itself. */
void spiller_stop(server_resource *table);

const directory *spiller_directory(const spiller *spiller);
void spiller_describe(spiller *spiller, json_t *into);

/* Lists the chunks on disk, and keeps them from being deleted until spiller_unpin(). `chunks` has room for
 * every entry of the index. Returns their number, and in `*end` the id after their last row. */
size_t spiller_pin(spiller *spiller, chunk *chunks, uint64_t *end);
void spiller_unpin(spiller *spiller);
/* True from a report of damage until its repair. */
bool spiller_has_suspect(const spiller *spiller);
