#include "ipc/view.h"

#include "gpu/transfer.h"

rlshm_result view_new(rlshm_view **out) {
    *out = calloc(1, sizeof **out);
    return *out ? RLSHM_OK : fail_memory();
}

/* Unmapping GPU memory waits for the work that may still read it, so the pin is released afterwards. */
void view_unpin(rlshm_view *view) {
    mapping_unref(TAKE(view->replica));
    mapping_unref(TAKE(view->buffer));
    hazard_slot_release(TAKE(view->pin));
    mapping_unref(TAKE(view->area));
    rlshm_job_close(TAKE(view->job));
}

static void set_shown(rlshm_view *view, rlshm_tree tree) {
    if (view->stored && view->shown.nodes != view->stored->nodes)
        tree_free_nodes(&view->shown);
    view->shown = tree;
}

void rlshm_view_close(rlshm_view *view) {
    if (!view)
        return;
    view_unpin(view);
    scratch_free(&view->copy);
    result_memory_free(&view->own);
    set_shown(view, (rlshm_tree){0});
    free(view->stored);
    free(view);
}

void view_close_at(rlshm_view **view) {
    rlshm_view_close(*view);
}

const rlshm_tree *rlshm_view_tree(const rlshm_view *view) {
    return &view->shown;
}

const rlshm_tree *rlshm_view_whole_tree(const rlshm_view *view) {
    return view->stored;
}

uint64_t rlshm_view_version(const rlshm_view *view) {
    return view->version;
}

rlshm_result view_read(rlshm_view *view, const char *extent, uint64_t bytes, object_data data) {
    TRY(object_read(extent, bytes, data, &view->stored));
    view->shown = *view->stored;
    return tree_has_hidden(view->stored) ? tree_without_hidden(view->stored, &view->shown) : RLSHM_OK;
}

rlshm_result view_load(rlshm_view *view, const rlshm_tree *model, const uint8_t *copied,
                       const rlshm_shard *shards, bool keeps_arrays) {
    AUTO_FREE uint32_t *partner = malloc(model->count * sizeof *partner);
    AUTO_FREE rlshm_node *nodes = malloc(model->count * sizeof *nodes);
    if (!partner || !nodes)
        return fail_memory();
    TRY(object_load(model, view->stored, copied, shards, partner));
    for (size_t i = 0; i < model->count; i++) {
        nodes[i] = view->stored->nodes[partner[i]];
        nodes[i].children = node_children(&model->nodes[i]);
        if (nodes[i].form == RLSHM_FORM_HIDDEN)
            nodes[i].form = RLSHM_FORM_PLAIN;
        if (nodes[i].kind == RLSHM_ARRAY && !keeps_arrays)
            nodes[i].array.data = NULL;
    }
    set_shown(view, (rlshm_tree){TAKE(nodes), model->count});
    return RLSHM_OK;
}
