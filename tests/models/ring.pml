/* What table.pml and cut.pml share: the ring of replay/rows.h, and the writer of replay/writer.c.
 *
 * A row's data is two words, which are its id once it is whole. Every step is sequentially consistent, so the
 * models check the order of the steps, and not the fences. */

mtype = { EMPTY, CLAIMED, REVOKED, COMMITTED, VOID };

#define NO_HOLD 255
#define SLOT(id) ((id) % SLOTS)
#define HELD(s) (state[s] == CLAIMED || state[s] == REVOKED)
#define IS(id, what) (stamp[SLOT(id)] == (id) && state[SLOT(id)] == what)

byte stamp[SLOTS], low[SLOTS], high[SLOTS];
mtype state[SLOTS] = EMPTY;
byte head, closed, hold = NO_HOLD;
byte hazard_first[WRITERS], hazard_count[WRITERS];
bool acknowledged[IDS + RUN];

inline void_row(id) {
    atomic {
        if
        :: stamp[SLOT(id)] == id && HELD(SLOT(id)) -> state[SLOT(id)] = VOID
        :: else
        fi
    }
}

/* A writer, which writes runs until the ids are used up. A stopped writer is one that Spin does not
 * schedule. */
inline write_runs(me) {
    byte first, i;
    bool has[RUN];
    do
    :: atomic { head >= IDS -> break }
    :: atomic { head < IDS -> first = head; head = head + RUN }
#ifndef WITHOUT_HOLD_CHECK
end_held:
        first + RUN <= hold;
#endif
#ifndef WITHOUT_HAZARD
        atomic { hazard_first[me] = first; hazard_count[me] = RUN }
#endif
        for (i : 0 .. RUN - 1) {
            atomic {
#ifdef WITHOUT_HELD_CHECK
                has[i] = stamp[SLOT(first + i)] <= first + i;
#else
                has[i] = !HELD(SLOT(first + i)) && stamp[SLOT(first + i)] <= first + i;
#endif
                if
                :: has[i] -> stamp[SLOT(first + i)] = first + i; state[SLOT(first + i)] = CLAIMED
                :: else
                fi
            }
        }
        bool goes_on;
#ifdef WITHOUT_CLOSED_CHECK
        goes_on = true;
#else
        goes_on = first >= closed;
#endif
        for (i : 0 .. RUN - 1) {
            if
            :: goes_on && has[i] -> low[SLOT(first + i)] = first + i; high[SLOT(first + i)] = first + i
            :: else
            fi
        }
        for (i : 0 .. RUN - 1) {
            atomic {
                if
                :: has[i] && goes_on && IS(first + i, CLAIMED) ->
                    state[SLOT(first + i)] = COMMITTED;
                    acknowledged[first + i] = true
                :: else ->
                    goes_on = goes_on && !has[i];
                    if
                    :: has[i] -> void_row(first + i)
                    :: else
                    fi
                fi;
                has[i] = false
            }
        }
        atomic { first = 0; i = 0; goes_on = false }
    od
}
