#include "ipc/view.h"

#include "gpu/transfer.h"
#include "tensor/codec.h"

rlshm_result view_new(rlshm_view **out) {
    *out = calloc(1, sizeof **out);
    return *out ? RLSHM_OK : fail_memory();
}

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

rlshm_result view_split_pin(rlshm_view *view, int device, rlshm_view **out) {
    TRY(view_new(out));
    (*out)->job = TAKE(view->job);
    (*out)->area = TAKE(view->area);
    (*out)->buffer = TAKE(view->buffer);
    (*out)->replica = TAKE(view->replica);
    (*out)->pin = TAKE(view->pin);
    (*out)->device = device;
    return RLSHM_OK;
}

void view_free(rlshm_view *view) {
    view_unpin(view);
    gpu_range_unref(view->range);
    if (view->copy.device && view->copy.data)
        GPU_CLEAN_UP(release, view->copy.device, view->copy.data);
    else
        scratch_free(&view->copy);
    result_memory_free(&view->own);
    set_shown(view, (rlshm_tree){0});
    free(view->stored);
    free(view->model);
    free(view);
}

static void release_view(leftover *leftover) {
    view_free((rlshm_view *)leftover);
}

void rlshm_view_discard(rlshm_view *view) {
    if (view && view->device)
        leftover_add(&view->leftover, view->device, release_view);
    else if (view)
        view_free(view);
}

void rlshm_view_close(rlshm_view *view) {
    bool is_on_gpu = view && (view->device || view->range);
    rlshm_view_discard(view);
    if (is_on_gpu)
        leftovers_release_quietly();
}

void view_close_at(rlshm_view **view) {
    rlshm_view_discard(*view);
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

rlshm_result view_reorder(rlshm_view *view, const rlshm_tree *model, const uint32_t *partner,
                          bool keeps_arrays) {
    AUTO_FREE rlshm_node *nodes = malloc(model->count * sizeof *nodes);
    if (!nodes)
        return fail_memory();
    for (size_t i = 0; i < model->count; i++) {
        if (partner[i] == NO_PARTNER && !view->model)
            TRY(tree_clone(model, &view->model));
        nodes[i] = partner[i] == NO_PARTNER ? view->model->nodes[i] : view->stored->nodes[partner[i]];
        nodes[i].children = node_children(&model->nodes[i]);
        if (nodes[i].form == RLSHM_FORM_HIDDEN)
            nodes[i].form = RLSHM_FORM_PLAIN;
        if (nodes[i].kind == RLSHM_ARRAY && !keeps_arrays)
            nodes[i].array.data = NULL;
    }
    set_shown(view, (rlshm_tree){TAKE(nodes), model->count});
    return RLSHM_OK;
}

rlshm_result view_load(rlshm_view *view, const rlshm_tree *model, load_choice choice) {
    AUTO(load_plan_deinit) load_plan plan = {0};
    TRY(load_plan_init(&plan, model, view->stored, choice));
    TRY(transfer_all(plan.pairs, plan.pair_count));
    return view_reorder(view, model, plan.partner, false);
}
