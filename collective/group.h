/* The client side of a rank group: processes on one machine that make the same collective calls in the same
 * order.
 *
 * A collective call is a sequence of steps, each a barrier at which the ranks exchange a group_call and a
 * buffer (see protocol.h). The first step is a "meeting": the ranks check that all are making the same call
 * and that none has failed so far, so an error on one rank is returned on all and they stay in step. A rank
 * that fails between later steps must call group_give_up(), which breaks the rank group for good.
 *
 * Weights and queues build their own multi-rank calls from the functions here.
 */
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
    uint64_t step;             /* the last step that this rank arrived at */
    bool has_met;              /* every rank arrived at that step */
    _Atomic bool is_in_use;    /* a thread is inside group_step() */
    struct communicator *nccl; /* NULL until a call uses NCCL */
    char name[RLSHM_MAX_NAME + 1];
};

rlshm_group *group_ref(rlshm_group *group);
void group_unref(rlshm_group *group);

/* Describes a call. Two ranks are at the same call if their formatted texts are equal. */
group_call group_call_of(const char *format, ...) PRINTF(1, 2);
/* Adds a tree to the call's signature, so the ranks must also have the same keys, types and shapes. */
void group_call_add_tree(group_call *call, const rlshm_tree *tree);

/* Runs the first step of a call. `own` is this rank's result so far, with the last error set if it is a
 * failure. If any rank has failed, or the ranks are at different calls, the meeting fails on every rank. */
rlshm_result group_meet(rlshm_group *group, group_call *call, rlshm_result own, waiter *wait);
/* group_meet() for a call that carries only its name, `what`. */
rlshm_result group_agree(rlshm_group *group, const char *what, rlshm_result own, waiter *wait);
/* Runs a later step of a call: waits until every rank has arrived. */
rlshm_result group_step(rlshm_group *group, waiter *wait);
/* Breaks the rank group because this rank cannot stay in step. The other ranks get RLSHM_E_PEER_DIED. Returns
 * `result`. */
rlshm_result group_give_up(rlshm_group *group, rlshm_result result);
/* Returns RLSHM_E_PEER_DIED if the next step is bound to fail. Does not wait. A call checks this before its
 * first shared write: after a failed step, a slow rank may still be reading the next buffer and call. */
rlshm_result group_check(const rlshm_group *group);

/* The lowest rank whose call in the last step differed from rank 0's, or 0 if all were the same. */
int group_first_mismatch(const rlshm_group *group);

/* True if every rank arrived at the last step, even if the meeting then reported an error. */
static inline bool group_has_met(const rlshm_group *group) {
    return group->has_met;
}

/* The call that `rank` announced in the last step. */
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

/* A copy of the struct that `rank` put into its call for the last step. */
#define GROUP_CALL_GET(group, rank, type)                                                                    \
    (*(type *)memcpy(&(type){0}, group_call_by(group, rank)->fields, sizeof(type)))

/* A copy of the text of `rank`'s call in the last step, valid until the end of the enclosing block. */
#define GROUP_TEXT(group, rank)                                                                              \
    ((char *)memcpy((char[sizeof(group_call)]){0}, group_call_by(group, rank)->text,                         \
                    sizeof((group_call){0}).text))

/* The buffer of `rank` for the last step or, if `ahead` is 1, for the next step. */
static inline char *group_buffer(const rlshm_group *group, int rank, uint64_t ahead) {
    return (char *)group->shared + group_buffers_at((uint64_t)group->size) +
           (2 * (size_t)rank + (group->step + ahead) % 2) * group_buffer_bytes((uint64_t)group->size);
}

/* ---- gather.c ---- */

/* Some bytes of each rank. It starts zeroed. */
typedef struct {
    char *data[MAX_RANKS];
    uint64_t bytes[MAX_RANKS];
} rank_bytes;

void rank_bytes_deinit(rank_bytes *all);

/* Meets, and then gathers bytes whose sizes the ranks do not know yet. `all` has only this rank's so far. */
rlshm_result group_exchange(rlshm_group *group, group_call *call, rlshm_result own, rank_bytes *all,
                            waiter *wait);

/* ---- mismatch.c ---- */

/* group_meet() for a call to which `tree` was added. If the trees differ, the error names a key. */
rlshm_result group_meet_with_tree(rlshm_group *group, group_call *call, const rlshm_tree *tree,
                                  rlshm_result own, waiter *wait);

/* ---- nccl.c ---- */

/* Identifies the GPU that holds these arrays. Returns 0 if NCCL cannot take them. */
uint64_t nccl_fingerprint(const rlshm_array *arrays, size_t count);
/* Runs the rest of a call over NCCL: a broadcast from `root` or, if `root` is negative, a reduction. */
rlshm_result nccl_run(rlshm_group *group, const rlshm_array *arrays, size_t count, int root,
                      rlshm_reduction how, waiter *wait);
void nccl_close(rlshm_group *group);
