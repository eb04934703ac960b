/* The client side of a rank group, for calls that are made of its steps. */
#pragma once

#include "base/error.h"
#include "collective/protocol.h"
#include "ipc/job.h"

struct rlshm_group {
    _Atomic unsigned references;
    rlshm_job *job;
    mapping *segment;
    group_shared *shared;
    int rank, size;
    uint64_t step; /* the last that it arrived at */
    bool has_met;  /* and whether all did */
    _Atomic bool is_in_use;
    struct communicator *nccl;
    char name[RLSHM_MAX_NAME + 1];
};

rlshm_group *group_ref(rlshm_group *group);
void group_unref(rlshm_group *group);

/* Ranks agree if the texts are the same. */
group_call group_call_of(const char *format, ...) PRINTF(1, 2);
/* And if these trees have the same keys, types and shapes. */
void group_call_add_tree(group_call *call, const rlshm_tree *tree);

/* The first step of a call. `own` is how it has gone so far on this rank, with its error set. If it failed on
 * any, or the ranks disagree, this fails on all. */
rlshm_result group_meet(rlshm_group *group, group_call *call, rlshm_result own, waiter *wait);
/* The same for a call that has only a name. */
rlshm_result group_agree(rlshm_group *group, const char *what, rlshm_result own, waiter *wait);
/* Any further step. */
rlshm_result group_step(rlshm_group *group, waiter *wait);
/* For a rank that cannot go on in step: the others get RLSHM_E_PEER_DIED. Returns `result`. */
rlshm_result group_give_up(rlshm_group *group, rlshm_result result);
/* RLSHM_E_PEER_DIED if the next step is bound to fail. */
rlshm_result group_check(const rlshm_group *group);

/* The first rank that was at another call than rank 0 in the last step, or 0. */
int group_dissenter(const rlshm_group *group);

/* Whether the last step was passed, whatever was found there. */
static inline bool group_has_met(const rlshm_group *group) {
    return group->has_met;
}

/* What a rank brought to the last step. */
static inline const group_call *group_call_by(const rlshm_group *group, int rank) {
    return &group->shared->rank_slots[rank].calls[group->step % 2];
}

/* Puts a struct into a call, for the other ranks to read after the step. The arguments after the type are its
 * initializers. */
#define GROUP_CALL_SET(call, type, ...)                                                                      \
    do {                                                                                                     \
        static_assert(sizeof(type) <= sizeof(call)->fields, "the struct does not fit in a group_call");      \
        memcpy((call)->fields, &(type){__VA_ARGS__}, sizeof(type));                                          \
    } while (0)

/* A copy of the struct that a rank brought to the last step. */
#define GROUP_CALL_GET(group, rank, type)                                                                    \
    (*(type *)memcpy(&(type){0}, group_call_by(group, rank)->fields, sizeof(type)))

/* Valid until the end of the enclosing block. */
#define GROUP_TEXT(group, rank)                                                                              \
    ((char *)memcpy((char[sizeof(group_call)]){0}, group_call_by(group, rank)->text,                         \
                    sizeof((group_call){0}).text))

/* A rank's buffer of the last step or, with `ahead` at 1, of the next. */
static inline char *group_buffer(const rlshm_group *group, int rank, uint64_t ahead) {
    return (char *)group->shared + group_buffers_at((uint64_t)group->size) +
           (2 * (size_t)rank + (group->step + ahead) % 2) * group_buffer_bytes((uint64_t)group->size);
}

/* ---- gather.c ---- */

/* What a rank says before it sends bytes. */
typedef struct {
    uint64_t bytes;
} size_announcement;

/* In further steps, copies each rank's `sizes[rank]` bytes to `all[rank]`. This rank's are there already. */
rlshm_result group_gather_bytes(rlshm_group *group, char *const *all, const uint64_t *sizes, waiter *wait);

/* ---- mismatch.c ---- */

/* As group_meet(), for a call to which `tree` was added. If the ranks' trees differ, the error names a key.
 */
rlshm_result group_meet_with_tree(rlshm_group *group, group_call *call, const rlshm_tree *tree,
                                  rlshm_result own, waiter *wait);

/* ---- nccl.c ---- */

/* Nonzero if NCCL can take these arrays, and the same for ranks on one GPU. */
uint64_t nccl_fingerprint(const rlshm_array *arrays, size_t count);
/* Further steps of a broadcast from `root` or, if that is negative, of a reduction. */
rlshm_result nccl_run(rlshm_group *group, const rlshm_array *arrays, size_t count, int root,
                      rlshm_reduction how, waiter *wait);
void nccl_close(rlshm_group *group);
