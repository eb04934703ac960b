/* The public calls on a job's keyed store. */
#include "base/error.h"
#include "gpu/streams.h"
#include "store/keyed/direct.h"
#include "store/keyed/protocol.h"

static heap_request store_request(rlshm_job *job, uint32_t op, const char *key) {
    return (heap_request){.job = job,
                          .kind = KIND_STORE,
                          .op = op,
                          .key = key,
                          .is_query = op != OP_PUT && op != OP_PUT_MANY && op != OP_DELETE};
}

static rlshm_result add_context(const char *key, rlshm_result result) {
    return result == RLSHM_OK || result == RLSHM_E_TIMEOUT ? result
                                                           : fail_within(result, "key \"%.200s\"", key);
}

static rlshm_result put(rlshm_job *job, const char *key, const rlshm_tree *value, bool *added,
                        double timeout_s) {
    AUTO(reply_deinit) reply answer = {0};
    waiter wait = waiter_start(timeout_s);
    store_put_request how = {.keeps_older = added != NULL};
    store_put_reply outcome;
    heap_request ask = store_request(job, OP_PUT, key);
    ask.fields = STRUCT_AT(&how);
    ask.reply_fields = STRUCT_AT(&outcome);
    TRY(key_check("a key", key));
    TRY(add_context(key, heap_send(&ask, value, false, &answer, &wait)));
    if (added)
        *added = outcome.was_stored;
    return RLSHM_OK;
}

rlshm_result rlshm_job_put(rlshm_job *job, const char *key, const rlshm_tree *value, double timeout_s) {
    return put(job, key, value, NULL, timeout_s);
}

rlshm_result rlshm_job_add(rlshm_job *job, const char *key, const rlshm_tree *value, bool *added,
                           double timeout_s) {
    return put(job, key, value, added ? added : &(bool){false}, timeout_s);
}

/* A timeout of 0 means not to wait for the key. Such a call still waits for a supervisor that is
 * restarting. */
static rlshm_result fetch(rlshm_job *job, const char *key, bool as_view, const rlshm_tree *into,
                          rlshm_view **value, double timeout_s) {
    waiter wait = waiter_start(timeout_s > 0 ? timeout_s : RLSHM_FOREVER);
    store_get_request how = {.waits = timeout_s > 0};
    heap_request ask = store_request(job, OP_GET, key);
    ask.fields = STRUCT_AT(&how);
    TRY(key_check("a key", key));
    if (into) {
        TRY(add_context(key, tree_check(into)));
        TRY(add_context(key, gpu_await_tree(into, &wait)));
    }
    read_style style = {.as_view = as_view, .into = into};
    rlshm_result result =
        as_view ? RESULT_STALE : direct_get(job, &key, 1, style, &wait, value, &(size_t){0});
    if (result == RESULT_STALE || (result == RESULT_ABSENT && how.waits))
        result = heap_fetch(&ask, style, &wait, value);
    else if (result == RESULT_ABSENT)
        result = fail_absent();
    return add_context(key, result);
}

rlshm_result rlshm_job_get(rlshm_job *job, const char *key, const rlshm_tree *into, rlshm_view **value,
                           double timeout_s) {
    return fetch(job, key, false, into, value, timeout_s);
}

rlshm_view *rlshm_job_try_get(rlshm_job *job, const char *key) {
    rlshm_view *value;
    return key_check("a key", key) == RLSHM_OK &&
                   direct_get(job, &key, 1, (read_style){0}, NULL, &value, &(size_t){0}) == RLSHM_OK
               ? value
               : NULL;
}

rlshm_result rlshm_job_view(rlshm_job *job, const char *key, rlshm_view **value, double timeout_s) {
    return fetch(job, key, true, NULL, value, timeout_s);
}

static rlshm_result check_keys(const char *const *keys, size_t count) {
    for (size_t i = 0; i < count; i++)
        TRY(key_check("a key", keys[i]));
    return RLSHM_OK;
}

rlshm_result rlshm_job_put_many(rlshm_job *job, const char *const *keys, const rlshm_tree *values,
                                size_t count, double timeout_s) {
    TRY(batch_check_count(count));
    TRY(check_keys(keys, count));
    if (count <= 1)
        return count ? rlshm_job_put(job, keys[0], values, timeout_s) : job_require_writable(job);
    AUTO(reply_deinit) reply answer = {0};
    AUTO_FREE heap_item *items = malloc(count * sizeof *items);
    if (!items)
        return fail_memory();
    for (size_t i = 0; i < count; i++)
        items[i] = (heap_item){.key = keys[i], .value = &values[i]};
    heap_batch_request batch;
    heap_request ask = store_request(job, OP_PUT_MANY, NULL);
    ask.fields = STRUCT_AT(&batch);
    return heap_send_many(&ask, items, count, &answer, (waiter[]){waiter_start(timeout_s)});
}

typedef struct {
    rlshm_job *job;
    bool waits;
} many_gets;

static rlshm_result get_one(const wanted_objects *wanted, size_t which, waiter *wait, rlshm_view **out) {
    const many_gets *gets = wanted->context;
    return fetch(gets->job, wanted->keys[which], false, NULL, out,
                 gets->waits ? MAX(waiter_left_s(wait), 1e-9) : 0);
}

rlshm_result rlshm_job_get_many(rlshm_job *job, const char *const *keys, size_t count, rlshm_view **values,
                                double timeout_s) {
    waiter wait = waiter_start(timeout_s > 0 ? timeout_s : RLSHM_FOREVER);
    heap_request ask = store_request(job, OP_GET_MANY, NULL);
    many_gets gets = {.job = job, .waits = timeout_s > 0};
    TRY(check_keys(keys, count));
    size_t failed = 0;
    rlshm_result result =
        count ? direct_get(job, keys, count, (read_style){0}, &wait, values, &failed) : RLSHM_OK;
    if (result != RESULT_STALE && result != RESULT_ABSENT)
        return result;
    if (result == RESULT_ABSENT && !gets.waits)
        return add_context(keys[failed], fail_absent());
    return heap_fetch_many(
        &ask, &(wanted_objects){.count = count, .keys = keys, .fetch_one = get_one, .context = &gets}, &wait,
        values);
}

rlshm_result rlshm_job_contains(rlshm_job *job, const char *key, bool *found, double timeout_s) {
    store_has_reply answer;
    waiter wait = waiter_start(timeout_s);
    heap_request ask = store_request(job, OP_HAS, key);
    ask.reply_fields = STRUCT_AT(&answer);
    TRY(key_check("a key", key));
    rlshm_result result = direct_contains(job, key, &wait, found);
    if (result != RESULT_STALE)
        return result;
    TRY(heap_call(&ask, NULL, &wait));
    *found = answer.has_key;
    return RLSHM_OK;
}

rlshm_result rlshm_job_delete(rlshm_job *job, const char *key, double timeout_s) {
    waiter wait = waiter_start(timeout_s);
    heap_request ask = store_request(job, OP_DELETE, key);
    TRY(job_require_writable(job));
    TRY(key_check("a key", key));
    return add_context(key, heap_call(&ask, NULL, &wait));
}

rlshm_result rlshm_job_keys(rlshm_job *job, const char *prefix, rlshm_names *keys, double timeout_s) {
    waiter wait = waiter_start(timeout_s);
    heap_request ask = store_request(job, OP_KEYS, prefix);
    if (prefix && *prefix)
        TRY(key_check("a prefix", prefix));
    return heap_list(&ask, &wait, keys);
}
