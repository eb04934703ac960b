/* Mutable fields (replay/fields/cells.h): one slot, under a writer that laps it, two updaters and a reader.
 *
 * The reader stands for a checkpoint too, which copies a cell in the same way. Any process may be stopped at
 * any step. The first updater may die at any step, and a successor then takes its seat. A value is its row's
 * id times ten, plus the number of whoever wrote it.
 */

#define SEATS 2
#define CELLS 3
#define CLAIMED 0 /* in `row`, which otherwise has the committed id */

byte row = 1;
byte word_cell = 2, word_seat, word_count;
byte spare[SEATS], serial[SEATS], replaced[SEATS];
byte low[CELLS], high[CELLS];
byte finished;

#define LOAD_WORD atomic { cell = word_cell; seat = word_seat; count = word_count }
#define WORD_IS_SAME (cell == word_cell && seat == word_seat && count == word_count)

/* settle(): finishes the swap that put `cell` in the word. `is_same` is false if the word has changed. */
inline settle() {
    atomic { their_spare = spare[seat]; their_serial = serial[seat]; is_same = true }
    if
    :: their_spare == cell ->
        their_next = replaced[seat];
        is_same = WORD_IS_SAME;
        atomic {
            if
            :: is_same && serial[seat] == their_serial -> spare[seat] = their_next; serial[seat]++
            :: else
            fi
        }
    :: else
    fi;
    atomic { their_spare = 0; their_serial = 0; their_next = 0 }
}

#define MAY_DIE if :: may_die -> goto dead :: true fi

proctype updater(byte own; bool may_die; bool recovers) {
    byte cell, seat, count, their_spare, their_serial, their_next, mine, my_serial, id;
    bool is_same;
    do
    :: recovers -> LOAD_WORD; settle(); recovers = !is_same
    :: else -> break
    od;
    id = row;
    atomic { mine = spare[own]; my_serial = serial[own] }
    low[mine] = id * 10 + _pid;
    MAY_DIE;
    high[mine] = id * 10 + _pid;
    do
    :: LOAD_WORD;
        if
        :: id == CLAIMED || row != id -> break
        :: else
        fi;
#ifndef WITHOUT_HELP
        settle();
#endif
        replaced[own] = cell;
        MAY_DIE;
        atomic {
            is_same = WORD_IS_SAME;
            if
            :: is_same -> word_cell = mine; word_seat = own; word_count++
            :: else
            fi
        }
        if
        :: is_same ->
            MAY_DIE;
            atomic { spare[own] = cell; serial[own] = my_serial + 1 }
            break
        :: else
        fi
    od;
    finished++;
    goto done;
dead:
    run updater(own, false, true);
done:
}

proctype writer() {
    byte cell;
    row = CLAIMED;
#ifdef WITHOUT_COUNT
    cell = word_cell;
#else
    atomic { word_count++; cell = word_cell }
#endif
    low[cell] = 20;
    high[cell] = 20;
    row = 2;
    finished++
}

proctype reader() {
    byte cell, seat, count, id, one, other;
    id = row;
    LOAD_WORD;
    one = low[cell];
    other = high[cell];
#ifndef WITHOUT_RECHECK
    if
    :: !WORD_IS_SAME -> id = CLAIMED
    :: else
    fi;
#endif
    assert(id == CLAIMED || row != id || (one == other && one / 10 == id))
}

init {
    atomic {
        spare[1] = 1;
        low[2] = 10;
        high[2] = 10;
        run updater(0, true, false);
        run updater(1, false, false);
        run writer();
        run reader()
    }
    finished == 3;
    /* No cell is lost, and none has two owners. */
    assert((1 << word_cell | 1 << spare[0] | 1 << spare[1]) == 7 && low[word_cell] / 10 == 2)
}
