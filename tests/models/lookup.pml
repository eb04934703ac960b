/* The lookup table (store/heap/lookup.h): a supervisor that puts and deletes two keys with the same home, frees
 * their slabs and may drop the table, and a reader of one key. The reader gets only a value, or a miss, that the
 * key has had during its call, and never one whose slab was used again. The supervisor may stop at any point,
 * so a reader that waited for it would be an invalid end state. */

#define SLOTS 3
#define SEGMENTS 3
#define CHANGES 5
#define NONE 9

/* Shared memory. A slot is two words: its key, and its slab times SEGMENTS plus its segment. A slab has one
 * object, whose value is the slab's id. */
byte key_at[SLOTS], place_at[SLOTS];
byte generation = 2, changing_at, changing_key, changing_place;
byte slab_in[SEGMENTS], data_in[SEGMENTS], pin = NONE;

/* What key 2 has now, and a bit for each value that it has had since the reader began. 0 is for none. */
byte current, allowed;

inline change(at, key, place) {
    changing_at = at;
    changing_key = key;
    changing_place = place;
    atomic {
        generation++;
        if
        :: is_first_change && subject == 2 -> current = result; allowed = allowed | 1 << result
        :: else
        fi;
        is_first_change = false
    }
    if
    :: true
    :: goto end_stopped
    fi;
    key_at[at] = key;
    place_at[at] = place;
    generation++
}

active proctype supervisor() {
    byte slabs, subject, result, found, old, segment;
    bool is_first_change, is_used[SEGMENTS];
    do
    :: atomic {
            slabs < CHANGES -> slabs++;
            if
            :: subject = 1
            :: subject = 2
            fi;
            found = (key_at[0] == 0 || key_at[0] == subject -> 0 : 1);
            old = place_at[found];
            segment = (!is_used[0] -> 0 : (!is_used[1] -> 1 : (!is_used[2] -> 2 : NONE)));
            is_first_change = true
        }
        if
        :: segment != NONE ->
            atomic { is_used[segment] = true; result = slabs; slab_in[segment] = slabs }
            data_in[segment] = slabs;
            change(found, subject, slabs * SEGMENTS + segment)
        :: old ->
            result = 0;
            if
            :: found == 0 && key_at[1] ->
                change(0, key_at[1], place_at[1]);
                found = 1
            :: else
            fi;
            change(found, 0, 0)
        :: else
        fi;
        if
        :: old ->
            slab_in[old % SEGMENTS] = 0;
            if
#ifndef WITHOUT_PIN
            :: pin == old % SEGMENTS -> slab_in[old % SEGMENTS] = old / SEGMENTS
#endif
            :: else -> is_used[old % SEGMENTS] = false
            fi
        :: else
        fi
    :: generation = 0;
        key_at[0] = 0;
        key_at[1] = 0;
        break
    od;
end_stopped:
    skip
}

active proctype reader() {
    byte seen, skipped, at, key, place, value;
    allowed = 1 << current;
again:
    atomic { seen = generation; at = 0 }
    if
    :: seen == 0 -> goto asks
    :: else
    fi;
#ifdef WITHOUT_HEAD
    skipped = NONE;
#else
    skipped = (seen & 1 -> changing_at : NONE);
#endif
    do
    :: key = (at == skipped -> changing_key : key_at[at]);
        place = (at == skipped -> changing_place : place_at[at]);
        if
        :: key == 0 || key == 2 || at == SLOTS - 1 -> break
        :: else -> at++
        fi
    od;
#ifndef WITHOUT_GENERATION
    if
    :: generation != seen -> goto again
    :: else
    fi;
#endif
    if
    :: key == 2 ->
        pin = place % SEGMENTS;
#ifndef WITHOUT_RECHECK
        if
        :: slab_in[pin] != place / SEGMENTS -> goto asks
        :: else
        fi;
#endif
        value = data_in[pin];
        assert(value == place / SEGMENTS)
    :: else
    fi;
    assert(allowed & 1 << value);
asks:
    pin = NONE
}
