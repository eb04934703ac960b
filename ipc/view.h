/* A view: an object (object.h) that the library has handed to its caller. The view either maps the object and
 * pins it, or owns a copy. */
#pragma once

#include "ipc/job.h"
#include "ipc/object.h"

struct rlshm_view {
    rlshm_job *job; /* a pin lasts only as long as the attachment */
    mapping *area, *buffer, *replica;
    hazard_slot *pin;
    result_memory own; /* the whole object, if the view owns a copy */
    rlshm_array copy;  /* a copy of only the arrays' data, on any device */
    uint64_t version;
    rlshm_tree *stored;
    rlshm_tree shown; /* `stored` without its hidden arrays, or the nodes that a model has, in its order */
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

/* Loads a model from the view, as object_load() does, and gives the view the model's order. */
rlshm_result view_load(rlshm_view *view, const rlshm_tree *model, const uint8_t *copied,
                       const rlshm_shard *shards, bool keeps_arrays);
