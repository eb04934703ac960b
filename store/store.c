/* The public calls on a job's keyed store. */
#include "shm/error.h"
#include "store/objects.h"

static heap_request about(rlshm_job *job, uint32_t op, const char *key, uint64_t value) {
    return (heap_request){job, KIND_STORE, NULL, op, key, {value}};
}

static rlshm_result blame(const char *key, rlshm_result result) {
    return result == RLSHM_OK || result == RLSHM_E_TIMEOUT ? result
                                                           : fail_within(result, "key \"%.200s\"", key);
}

static rlshm_result put(rlshm_job *job, const char *key, const rlshm_tree *value, bool *added,
                        double timeout_s) {
    AUTO(reply_deinit) reply answer = {0};
    waiter wait = waiter_start(timeout_s);
    heap_request ask = about(job, OP_PUT, key, added != NULL);
    TRY(key_check("a key", key));
    TRY(blame(key, heap_send(&ask, value, &answer, &wait)));
    if (added)
        *added = answer.head.values[0];
    return RLSHM_OK;
}

rlshm_result rlshm_job_put(rlshm_job *job, const char *key, const rlshm_tree *value, double timeout_s) {
    return put(job, key, value, NULL, timeout_s);
}

rlshm_result rlshm_job_add(rlshm_job *job, const char *key, const rlshm_tree *value, bool *added,
                           double timeout_s) {
    return put(job, key, value, added ? added : &(bool){false}, timeout_s);
}

/* A timeout of 0 is about the key, so that call still waits out a restart. */
static rlshm_result fetch(rlshm_job *job, const char *key, bool as_view, const rlshm_tree *into,
                          rlshm_view **value, double timeout_s) {
    waiter wait = waiter_start(timeout_s > 0 ? timeout_s : RLSHM_FOREVER);
    heap_request ask = about(job, OP_GET, key, timeout_s > 0);
    TRY(key_check("a key", key));
    return blame(key, heap_fetch(&ask, as_view, into, &wait, value));
}

rlshm_result rlshm_job_get(rlshm_job *job, const char *key, const rlshm_tree *into, rlshm_view **value,
                           double timeout_s) {
    return fetch(job, key, false, into, value, timeout_s);
}

rlshm_result rlshm_job_view(rlshm_job *job, const char *key, rlshm_view **value, double timeout_s) {
    return fetch(job, key, true, NULL, value, timeout_s);
}

rlshm_result rlshm_job_contains(rlshm_job *job, const char *key, bool *found, double timeout_s) {
    AUTO(reply_deinit) reply answer = {0};
    waiter wait = waiter_start(timeout_s);
    heap_request ask = about(job, OP_HAS, key, 0);
    TRY(key_check("a key", key));
    TRY(heap_call(&ask, &answer, &wait));
    *found = answer.head.values[0];
    return RLSHM_OK;
}

rlshm_result rlshm_job_delete(rlshm_job *job, const char *key, double timeout_s) {
    waiter wait = waiter_start(timeout_s);
    heap_request ask = about(job, OP_DELETE, key, 0);
    TRY(job_require_writable(job));
    TRY(key_check("a key", key));
    return blame(key, heap_call(&ask, NULL, &wait));
}

rlshm_result rlshm_job_keys(rlshm_job *job, const char *prefix, rlshm_names *keys, double timeout_s) {
    waiter wait = waiter_start(timeout_s);
    heap_request ask = about(job, OP_KEYS, prefix, 0);
    if (prefix && *prefix)
        TRY(key_check("a prefix", prefix));
    return heap_list(&ask, &wait, keys);
}
