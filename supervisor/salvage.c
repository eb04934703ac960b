#include "supervisor/salvage.h"

#include "base/error.h"
#include "disk/chunk_reader.h"
#include "disk/chunk_repair.h"
#include "supervisor/kind.h"

void damage_list_add(damage_list *list, const chunk *chunk, uint64_t number) {
    lost_records *last = list->count ? &list->runs[list->count - 1] : NULL;
    if (last && last->chunk_id == chunk->id && last->first + last->count == number) {
        last->count++;
        return;
    }
    lost_records *runs = realloc(list->runs, round_up(list->count + 1, 256) * sizeof *runs);
    list->is_out_of_memory |= !runs;
    if (!runs)
        return;
    list->runs = runs;
    runs[list->count++] = (lost_records){.chunk_id = chunk->id, .first = number, .count = 1};
}

static void record_lost(void *context, const chunk *chunk, uint64_t number) {
    damage_list_add(context, chunk, number);
}

/* Records that an earlier repair gave up are listed too. */
rlshm_result salvage_chunks(const manifest_entry *entry, const directory *from, const directory *to,
                            damage_list *out) {
    for (const chunk *each = entry->chunks; each < entry->chunks + entry->head.chunk_count; each++) {
        _Atomic uint64_t progress = 0;
        rlshm_result result = chunks_read(&(chunk_read){from, .refuses_lost = true}, each, 1, &progress);
        if (result != RLSHM_E_CORRUPT) {
            TRY(result == RLSHM_OK ? chunk_link(from, to, each->id) : result);
            continue;
        }
        if (!out->count)
            snprintf(out->cause, sizeof out->cause, "%s", rlshm_last_error());
        if (!supervisor_recover_chunk(each, to))
            TRY(chunk_rewrite(from, to, each, &(chunk_repair){.lose = record_lost, .context = out}));
    }
    return out->is_out_of_memory ? fail_memory() : RLSHM_OK;
}

json_t *loss_add(json_t *losses, const char *kind, const char *name, const char *what, const char *cause) {
    char safe_name[4 * NAME_FIELD], safe_cause[ERROR_BYTES];
    json_t *loss = json_pack("{ss ss ss sn s[] ss}", "kind", kind, "name",
                             rlshm_escape(name, safe_name, sizeof safe_name), "lost", what, "count", "keys",
                             "cause", rlshm_escape(cause, safe_cause, sizeof safe_cause));
    json_array_append_new(losses, loss);
    return loss;
}

static const char *text_of(const json_t *loss, const char *key) {
    return json_string_value(json_object_get(loss, key));
}

char *losses_report(const char *job, json_t *losses) {
    size_t count = json_array_size(losses);
    for (size_t i = 0; i < count; i++) {
        const json_t *loss = json_array_get(losses, i);
        log_line("job \"%s\": the salvage of %s \"%s\" has lost %s: %s", job, text_of(loss, "kind"),
                 text_of(loss, "name"), text_of(loss, "lost"), text_of(loss, "cause"));
    }
    if (json_dumpb(losses, NULL, 0, JSON_COMPACT) >= MAX_PAYLOAD) {
        while (json_dumpb(losses, NULL, 0, JSON_COMPACT) >= MAX_PAYLOAD - ERROR_BYTES)
            json_array_remove(losses, --count);
        loss_add(losses, "job", job, "more", "the supervisor's log has the whole list");
    }
    return json_dumps(losses, JSON_COMPACT);
}
