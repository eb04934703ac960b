/* The public calls on a job's keyed store. */
#include "base/error.h"
#include "store/heap/client.h"
#include "store/keyed/protocol.h"

static heap_request store_request(rlshm_job *job, uint32_t op, const char *key) {
    return (heap_request){
        .job = job, .kind = KIND_STORE, .op = op, .key = key, .is_query = op != OP_PUT && op != OP_DELETE};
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
    return add_context(key, heap_fetch(&ask, as_view, into, &wait, value));
}

rlshm_result rlshm_job_get(rlshm_job *job, const char *key, const rlshm_tree *into, rlshm_view **value,
                           double timeout_s) {
    return fetch(job, key, false, into, value, timeout_s);
}

rlshm_result rlshm_job_view(rlshm_job *job, const char *key, rlshm_view **value, double timeout_s) {
    return fetch(job, key, true, NULL, value, timeout_s);
}

rlshm_result rlshm_job_contains(rlshm_job *job, const char *key, bool *found, double timeout_s) {
    store_has_reply answer;
    waiter wait = waiter_start(timeout_s);
    heap_request ask = store_request(job, OP_HAS, key);
    ask.reply_fields = STRUCT_AT(&answer);
    TRY(key_check("a key", key));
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
