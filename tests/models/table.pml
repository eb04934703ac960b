/* Writers that lap one another and may die at any step, the repair in reap_run() (replay/server/kind.c), and
 * the reader of replay/gather.c. The reader never keeps a torn copy, and no claim outlives its writer. */

#define SLOTS 3
#define WRITERS 2
#define RUN 2
#define IDS 8
#include "ring.pml"

bool is_killed;
byte ended;

active [WRITERS] proctype writer() {
    byte k;
    { write_runs(_pid) } unless { is_killed && _pid == 0 };
    for (k : 1 .. hazard_count[_pid]) {
        void_row(hazard_first[_pid] + k - 1)
    }
    ended++
}

active proctype killer() {
    is_killed = true
}

active proctype reader() {
    byte id, one, other;
    atomic { select (id : 0 .. IDS - 1) }
    if
    :: IS(id, COMMITTED) ->
        one = low[SLOT(id)];
        other = high[SLOT(id)];
#ifdef WITHOUT_RECHECK
        assert(one == id && other == id)
#else
        assert(!IS(id, COMMITTED) || (one == id && other == id))
#endif
    :: else
    fi
}

active proctype at_rest() {
    atomic { ended == WRITERS -> assert(!HELD(0) && !HELD(1) && !HELD(2)) }
}
