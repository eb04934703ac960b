#include "replay/priority/nodes.h"
#include "replay/priority/powers.h"
#include "tests/support/support.h"

#define COUNT 4096

static float random_weight(rng *random) {
    return random_below(random, 3)
               ? ldexpf((float)random_below(random, 1 << 20), (int)random_below(random, 12) - 20)
               : 0;
}

Test(priority_kernels, every_version_gives_the_same_bits) {
    static node children[COUNT * FAN_OUT], chosen_totals[COUNT], narrow_totals[COUNT];
    static uint32_t chosen[COUNT], narrow[COUNT];
    static float fractions[COUNT];
    rng random = {1};
    for (int round = 0; round < 4; round++) {
        bool are_leaves = round % 2;
        uint32_t parents = round < 2 ? COUNT : FAN_OUT;
        child_level level = {.base = (const char *)children, .are_leaves = are_leaves, .parents = parents};
        for (size_t i = 0; i < COUNT * FAN_OUT; i++) {
            bool is_empty = i < 2 * FAN_OUT;
            for (int lane = 0; lane < 4; lane++)
                children[i].lanes[lane] = is_empty ? 0 : random_weight(&random);
            for (int lane = 1; are_leaves && lane < 4; lane += 2)
                children[i].bits[lane] = 2 + (int32_t)random_below(&random, 4);
        }
        for (uint32_t i = 0; i < COUNT; i++) {
            chosen[i] = narrow[i] = i % parents;
            fractions[i] = (float)random_below(&random, 1 << 24) * 0x1p-24F;
        }
        nodes_total(level, chosen, COUNT, chosen_totals);
        nodes_total_narrow(level, narrow, COUNT, narrow_totals);
        nodes_choose_narrow(level, (child_level){0}, fractions, COUNT, narrow);
        level.parents = COUNT; /* too many for their sums to be shared */
        nodes_choose(level, (child_level){0}, fractions, COUNT, chosen);
        cr_assert(chosen[0] == NO_CHILD);
        for (size_t i = 0; i < COUNT; i++) {
            cr_assert(chosen[i] == narrow[i]);
            for (int lane = SUM; lane < COUNTER; lane++)
                cr_assert(chosen_totals[i].bits[lane] == narrow_totals[i].bits[lane]);
        }
    }
}

Test(priority_kernels, powers_are_as_close_as_a_float_can_be) {
    static double values[COUNT];
    static float found[COUNT];
    const double exponents[] = {0, 0.001, 0.4, 0.6, 1, 2.5, 1e30};
    rng random = {2};
    for (size_t i = 0; i < COUNT; i++)
        values[i] =
            i ? ldexp((double)random_below(&random, 1 << 30) + 1, (int)random_below(&random, 400) - 230) : 1;
    for (size_t which = 0; which < COUNT_OF(exponents); which++) {
        powers_of(values, 0, exponents[which], COUNT, found);
        cr_assert(found[0] == 1);
        for (size_t i = 0; i < COUNT; i++) {
            float wanted = (float)pow(values[i], exponents[which]);
            cr_assert(found[i] == wanted || nextafterf(found[i], wanted) == wanted, "%g ^ %g", values[i],
                      exponents[which]);
        }
    }
}
