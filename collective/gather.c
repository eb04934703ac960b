/* Gathering bytes and trees from all ranks. */
#include "collective/group.h"
#include "ipc/view.h"

/* What a rank puts into its call before it sends bytes with gather_bytes(). */
typedef struct {
    uint64_t bytes;
} size_announcement;

void rank_bytes_deinit(rank_bytes *all) {
    for (int rank = 0; rank < MAX_RANKS; rank++)
        free(all->data[rank]);
}

/* Copies `sizes[rank]` bytes from each rank to `all[rank]`, in as many steps as that takes. The caller has
 * filled in its own element of `all`. */
static rlshm_result gather_bytes(rlshm_group *group, char *const *all, const uint64_t *sizes, waiter *wait) {
    uint64_t buffer_bytes = group_buffer_bytes((uint64_t)group->size), most = 0;
    for (int rank = 0; rank < group->size; rank++)
        most = MAX(most, sizes[rank]);
    if (most > buffer_bytes)
        will_block();
    for (uint64_t at = 0; at < most; at += buffer_bytes) {
        if (at < sizes[group->rank])
            memcpy(group_buffer(group, group->rank, 1), all[group->rank] + at,
                   MIN(buffer_bytes, sizes[group->rank] - at));
        TRY(group_step(group, wait));
        for (int rank = 0; rank < group->size; rank++)
            if (rank != group->rank && at < sizes[rank])
                memcpy(all[rank] + at, group_buffer(group, rank, 0), MIN(buffer_bytes, sizes[rank] - at));
    }
    return RLSHM_OK;
}

rlshm_result group_exchange(rlshm_group *group, group_call *call, rlshm_result own, rank_bytes *all,
                            waiter *wait) {
    GROUP_CALL_SET(call, size_announcement, .bytes = all->bytes[group->rank]);
    TRY(group_meet(group, call, own, wait));
    for (int rank = 0; rank < group->size; rank++) {
        if (rank == group->rank)
            continue;
        all->bytes[rank] = MIN(GROUP_CALL_GET(group, rank, size_announcement).bytes, MAX_ARRAY_BYTES);
        all->data[rank] = malloc(all->bytes[rank] + 1);
        if (!all->data[rank])
            return group_give_up(group, fail_memory());
    }
    return gather_bytes(group, all->data, all->bytes, wait);
}

static rlshm_result view_with_memory(rlshm_view **view, uint64_t bytes) {
    TRY(view_new(view));
    return result_memory_new(bytes, &(*view)->own);
}

static rlshm_result pack(const rlshm_tree *value, waiter *wait, rlshm_view **out, uint64_t *bytes) {
    AUTO(object_plan_deinit) object_plan plan = {0};
    TRY(object_plan_init(&plan, value, (object_style){.is_packed = true}));
    TRY(gpu_await_tree(value, wait));
    *bytes = plan.bytes;
    TRY(view_with_memory(out, plan.bytes));
    return object_write(&plan, (*out)->own.data, (object_data){(*out)->own.data, plan.bytes}, NULL);
}

static rlshm_result gather(rlshm_group *group, group_call *call, const rlshm_tree *value, rlshm_view **values,
                           waiter *wait) {
    uint64_t sizes[MAX_RANKS] = {0};
    char *all[MAX_RANKS] = {0};
    size_announcement own = {0};
    rlshm_result packed = pack(value, wait, &values[group->rank], &own.bytes);
    GROUP_CALL_SET(call, size_announcement, .bytes = own.bytes);
    TRY(group_meet(group, call, packed, wait));
    for (int rank = 0; rank < group->size; rank++) {
        uint64_t announced = GROUP_CALL_GET(group, rank, size_announcement).bytes;
        sizes[rank] = rank == group->rank ? own.bytes : MIN(announced, MAX_ARRAY_BYTES);
        if (rank != group->rank && view_with_memory(&values[rank], sizes[rank]) != RLSHM_OK)
            return group_give_up(group, RLSHM_E_NO_SPACE);
        all[rank] = values[rank]->own.data;
    }
    TRY(gather_bytes(group, all, sizes, wait));
    for (int rank = 0; rank < group->size; rank++)
        TRY(view_read_whole(values[rank], all[rank], sizes[rank]));
    return RLSHM_OK;
}

static rlshm_result close_all_on_failure(rlshm_result result, const rlshm_group *group, rlshm_view **values) {
    for (int rank = 0; result != RLSHM_OK && rank < group->size; rank++)
        rlshm_view_close(TAKE(values[rank]));
    return result;
}

rlshm_result rlshm_group_all_gather(rlshm_group *group, const rlshm_tree *value, rlshm_view **values,
                                    double timeout_s) {
    waiter wait = waiter_start(timeout_s);
    group_call call = group_call_of("all_gather()");
    memset((void *)values, 0, (size_t)group->size * sizeof(rlshm_view *));
    return close_all_on_failure(gather(group, &call, value, values, &wait), group, values);
}

typedef struct {
    uint64_t has_error; /* the call's text is then the error message */
} stage_outcome;

/* Fails if any rank reported an error. The message names as many of those ranks as fit. */
static rlshm_result find_errors(const rlshm_group *group, const char *stage) {
    char text[ERROR_BYTES] = "";
    for (int rank = 0; rank < group->size; rank++)
        if (GROUP_CALL_GET(group, rank, stage_outcome).has_error)
            snprintf(text + strlen(text), sizeof text - strlen(text), "%srank %d: %s", *text ? "; " : "",
                     rank, GROUP_TEXT(group, rank));
    return *text ? fail(RLSHM_E_STAGE, "distributed %s failed: %s", stage, text) : RLSHM_OK;
}

rlshm_result rlshm_group_gather_stage(rlshm_group *group, const char *stage, const rlshm_tree *value,
                                      const char *error, rlshm_view **values, double timeout_s) {
    waiter wait = waiter_start(timeout_s);
    group_call call = group_call_of("gather_stage() of stage \"%s\"", stage);
    GROUP_CALL_SET(&call, stage_outcome, .has_error = error != NULL);
    if (error)
        snprintf(call.text, sizeof call.text, "%s", error);
    TRY(group_meet(group, &call, RLSHM_OK, &wait));
    TRY(find_errors(group, stage));
    return rlshm_group_all_gather(group, value, values, waiter_left_s(&wait));
}
