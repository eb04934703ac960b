/* A table's rate limit, as it lies in shared memory.
 *
 * The credit is the number of rows that samplers are owed: head * samples_per_insert - sampled - offset.
 * Writers wait while they would take the credit above the tolerance, and samplers while they would take it
 * below minus the tolerance. The ring's head serves as the count of writes, so no death can fall between a
 * write and its counting.
 */
#pragma once

#include "base/base.h"

typedef struct {
    rlshm_limits limits;
    double offset;
} rate_rule;

typedef struct {
    /* The rule in force is rules[generation % 2]. The supervisor writes the other one, and then raises the
     * generation. 0 means that the table has never had limits. */
    _Alignas(CACHE_LINE) _Atomic uint64_t generation;
    rate_rule rules[2];
    _Alignas(CACHE_LINE) _Atomic uint64_t sampled;
    _Atomic uint64_t largest_sample; /* since the rule was set; writers leave room for one */
    _Atomic uint64_t starved_head;   /* writers may exceed the tolerance while the head is below this */
} rate_shared;

static inline rate_rule rate_rule_now(const rate_shared *rate) {
    uint64_t generation = atomic_load(&rate->generation);
    rate_rule rule = rate->rules[generation % 2];
    atomic_thread_fence(memory_order_acquire); /* pairs with the fence in rate_set() */
    for (int retry = 0; retry < 8 && atomic_load(&rate->generation) != generation; retry++) {
        generation = atomic_load(&rate->generation);
        rule = rate->rules[generation % 2];
    }
    return rule;
}

static inline double rate_credit(const rate_rule *rule, uint64_t head, uint64_t sampled) {
    return (double)head * rule->limits.samples_per_insert - (double)sampled - rule->offset;
}

/* The tolerance in force. If the user gave none, the default grows to fit the largest sample. */
static inline double rate_tolerance(const rlshm_limits *limits, uint64_t largest_sample) {
    double ratio = limits->samples_per_insert;
    double usual = MAX(ratio * (double)limits->min_size / 10, 256 * MAX(ratio, 1));
    return limits->tolerance > 0 ? limits->tolerance : MAX(usual, (double)largest_sample);
}

/* Installs new limits; only the supervisor calls this. The credit carries over as far as the new tolerance
 * allows. */
static inline void rate_set(rate_shared *rate, const rlshm_limits *limits, uint64_t head, double credit) {
    double tolerance = rate_tolerance(limits, 0), ratio = limits->samples_per_insert;
    credit = head <= limits->min_size ? -(double)(limits->min_size - head) * ratio
                                      : CLAMP(credit, -tolerance, tolerance);
    uint64_t generation = atomic_load(&rate->generation) + 1;
    atomic_thread_fence(memory_order_release);
    rate->rules[generation % 2] = (rate_rule){*limits, (double)head * ratio - (double)rate->sampled - credit};
    atomic_store(&rate->largest_sample, 0);
    atomic_store(&rate->generation, generation);
}
