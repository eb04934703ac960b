/* A checkpoint (replay/server/snapshot.c and export.c) under writers that may be stopped at any step.
 *
 * The supervisor never waits. It saves each row of the window whole, or skips an id that will never get a
 * row, so the next checkpoint can go on from the cut.
 */

#define SLOTS 3
#define CAPACITY 2
#define WRITERS 2
#define RUN 2
#define IDS 8
#include "ring.pml"

bool is_gap[IDS + RUN];

active [WRITERS] proctype writer() {
    write_runs(_pid)
}

active proctype supervisor() {
    byte cut, id, one, other;
    hold = 0;
    cut = head;
    id = (cut > CAPACITY -> cut - CAPACITY : 0);
    do
    :: id == cut -> break
    :: else ->
        hold = id + SLOTS;
        if
        :: IS(id, COMMITTED)
        :: else ->
            closed = id + 1;
#ifndef WITHOUT_REVOCATION
            atomic {
                if
                :: IS(id, CLAIMED) -> state[SLOT(id)] = REVOKED
                :: else
                fi
            }
#endif
        fi;
        if
        :: IS(id, COMMITTED) ->
            one = low[SLOT(id)];
            other = high[SLOT(id)];
            atomic { assert(IS(id, COMMITTED) && one == id && other == id); one = 0; other = 0 }
        :: else -> is_gap[id] = true
        fi;
        id++
    od;
    hold = NO_HOLD
}

active proctype audit() {
    byte id;
    atomic {
        timeout;
        for (id : 0 .. IDS - 1) {
            assert(!(is_gap[id] && acknowledged[id]))
        }
    }
}
