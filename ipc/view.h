/* A view: an object (object.h) that the library has handed to its caller. The view either maps the object and
 * pins it, or owns a copy. */
#pragma once

#include "gpu/range.h"
#include "ipc/job.h"
#include "ipc/object.h"

struct rlshm_view {
    leftover leftover;
    rlshm_job *job; /* a pin lasts only as long as the attachment */
    mapping *area, *buffer, *replica;
    hazard_slot *pin;
    result_memory own; /* the whole object, if the view owns a copy */
    rlshm_array copy;  /* a copy of only the arrays' data, on any device */
    gpu_range *range;  /* where the arrays are, in a view that a model is bound to on a GPU */
    int device;        /* the GPU whose kernels may be reading what the view pins or owns, or RLSHM_HOST */
    uint64_t version;
    rlshm_tree *stored;
    rlshm_tree *model; /* a copy of a model that has nodes which `stored` lacks */
    rlshm_tree shown;  /* `stored` without its hidden arrays, or the nodes that a model has, in its order */
};

#define AUTO_VIEW AUTO(view_close_at) rlshm_view

rlshm_result view_new(rlshm_view **out);
void view_close_at(rlshm_view **view);
/* Releases the view's pin and all its shared memory. */
void view_unpin(rlshm_view *view);

/* Decodes an object into the view, as object_read() does. */
rlshm_result view_read(rlshm_view *view, const char *extent, uint64_t bytes, object_data data);
/* The same for an object that is all in one extent on the host. */
static inline rlshm_result view_read_whole(rlshm_view *view, char *extent, uint64_t bytes) {
    return view_read(view, extent, bytes, (object_data){extent, bytes});
}

/* Gives the view the order of a model, whose nodes have these partners. */
rlshm_result view_reorder(rlshm_view *view, const rlshm_tree *model, const uint32_t *partner,
                          bool keeps_arrays);
/* Copies the view into a model. The view then has the model's order, and no array data. */
rlshm_result view_load(rlshm_view *view, const rlshm_tree *model, load_choice choice);

/* Moves the pin and the shared memory to a new view, whose kernels are on `device`. */
rlshm_result view_split_pin(rlshm_view *view, int device, rlshm_view **out);
/* Frees a view that no kernel is reading. */
void view_free(rlshm_view *view);
