/* Weights (weights/protocol.h): two publishers, a reader, and a supervisor that may die between recording a
 * version in the catalogue and announcing it in shared memory. The reader never sees an unfinished buffer,
 * nor a buffer that changes while it is pinned. */

#define BUFFERS 3
#define PUBLISHERS 2
#define VERSIONS 4
#define NOBODY 9

/* Shared memory. `newest` and `pin` are a version times BUFFERS, plus its buffer. */
byte low[BUFFERS], high[BUFFERS];
byte newest, pin;
bool has_ticket[PUBLISHERS];

/* The catalogue, which outlives the supervisor. */
byte recorded, granted_to[BUFFERS] = NOBODY, value_of[VERSIONS + PUBLISHERS + 1];

mtype = { NOTHING, GRANT, COMMIT };
mtype asks[PUBLISHERS] = NOTHING;
byte answer[PUBLISHERS], drafts;

active [PUBLISHERS] proctype publisher() {
    byte value;
    do
    :: atomic { drafts < VERSIONS -> drafts++; value = drafts; has_ticket[_pid] = true; asks[_pid] = GRANT }
        asks[_pid] == NOTHING;
        if
        :: answer[_pid] != NOBODY ->
            low[answer[_pid]] = value;
            if
            :: high[answer[_pid]] = value;
                asks[_pid] = COMMIT;
                asks[_pid] == NOTHING
            :: skip /* the publisher gives up, or dies */
            fi
        :: else
        fi;
        atomic { has_ticket[_pid] = false; value = 0; answer[_pid] = 0 }
    :: drafts == VERSIONS -> break
    od
}

active proctype supervisor() {
    byte who, b, seen;
    bool busy[BUFFERS];
end:
    do
    :: atomic {
            if
            :: asks[0] != NOTHING -> who = 0
            :: asks[1] != NOTHING -> who = 1
            fi
        }
        if
        :: asks[who] == GRANT ->
            atomic {
                for (b : 0 .. BUFFERS - 1) {
                    granted_to[b] = (granted_to[b] == who -> NOBODY : granted_to[b]); /* an older ticket's */
                    busy[b] = granted_to[b] != NOBODY && has_ticket[granted_to[b]]
                }
            }
            seen = pin;
            atomic {
#ifndef WITHOUT_HAZARD_TABLES
                busy[seen % BUFFERS] = busy[seen % BUFFERS] || seen;
#endif
                busy[recorded % BUFFERS] = busy[recorded % BUFFERS] || recorded;
                if
                :: !busy[0] -> b = 0
                :: !busy[1] -> b = 1
                :: !busy[2] -> b = 2
                :: else -> b = NOBODY
                fi;
                if
                :: b != NOBODY -> granted_to[b] = who
                :: else
                fi;
                answer[who] = b;
                b = 0; seen = 0; busy[0] = false; busy[1] = false; busy[2] = false;
                asks[who] = NOTHING
            }
        :: asks[who] == COMMIT ->
            atomic {
                recorded = (recorded / BUFFERS + 1) * BUFFERS + answer[who];
                value_of[recorded / BUFFERS] = low[answer[who]]
            }
            if
            :: newest = recorded
            :: skip; /* the supervisor dies, and the next one recovers */
#ifndef WITHOUT_RECOVERY
                newest = recorded
#endif
            fi;
            asks[who] = NOTHING
        fi
    od
}

active proctype reader() {
    byte chosen, one;
end:
    atomic { newest -> chosen = newest }
    do
    :: pin = chosen;
#ifdef WITHOUT_RECHECK
        break
#else
        atomic {
            if
            :: newest == chosen -> break
            :: else -> chosen = newest
            fi
        }
#endif
    od;
    one = low[chosen % BUFFERS];
    assert(one == value_of[chosen / BUFFERS] && high[chosen % BUFFERS] == one);
    pin = 0
}
