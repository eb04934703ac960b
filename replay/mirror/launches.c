/* Filling in the arguments of a mirror's kernels, and launching them. */
#include "replay/mirror/mirror.h"

static gpu_kernel admit_kernel = GPU_KERNEL(mirror_admit), mark_kernel = GPU_KERNEL(mirror_mark),
                  pick_kernel = GPU_KERNEL(mirror_pick), gather_kernel = GPU_KERNEL(mirror_gather);

rlshm_result mirror_load_kernels(int device) {
    TRY(gpu_load(&admit_kernel, device));
    TRY(gpu_load(&mark_kernel, device));
    TRY(gpu_load(&pick_kernel, device));
    return gpu_load(&gather_kernel, device);
}

static uint64_t blocks_for(uint64_t items, uint64_t per_block) {
    return (items + per_block - 1) / per_block;
}

/* The widest load that suits every size and address that has been or-ed into `bits`. */
static uint8_t unit_for(uint64_t bits) {
    return (uint8_t)(1U << __builtin_ctzll(bits | sizeof(wide)));
}

/* A launch of the gather kernel, to which fields are added. */
typedef struct {
    int device;
    uint64_t blocks;
    gather_arguments arguments;
} gathering;

static rlshm_result gathering_launch(gathering *gather) {
    rlshm_result result =
        gpu_launch(&gather_kernel, gather->device, MAX(gather->blocks, 1), &gather->arguments);
    gather->blocks = gather->arguments.field_count = 0;
    return result;
}

static rlshm_result gathering_add(gathering *gather, gather_field field) {
    gather_arguments *arguments = &gather->arguments;
    if (arguments->field_count == MAX_GATHERED_FIELDS)
        TRY(gathering_launch(gather));
    field.first_block = (uint32_t)gather->blocks;
    arguments->fields[arguments->field_count++] = field;
    gather->blocks += blocks_for((uint64_t)arguments->count * field.units,
                                 GATHER_BLOCK_UNITS * (field.joins_words ? 4 : 1));
    return RLSHM_OK;
}

rlshm_result launch_admission(const rlshm_mirror *mirror, const mirror_ring *ring, const table_layout *layout,
                              const admit_arguments *rows) {
    const device_ring *to = &ring->device;
    gathering gather = {
        .device = mirror->device,
        .arguments = {
            .rows = rows->copied, .stride = layout->stride, .to_stride = to->stride, .count = rows->count}};
    TRY(gpu_launch(&admit_kernel, mirror->device, blocks_for(rows->count, KERNEL_THREADS), rows));
    if (mirror->is_fetched)
        return RLSHM_OK;
    for (size_t f = 0; f < layout->field_count; f++) {
        const field *each = &layout->fields[f];
        if (ring->offsets[f] == NOT_MIRRORED || each->stored_bytes == 0)
            continue;
        uint8_t unit = unit_for(each->stored_bytes | each->offset | layout->stride | ring->offsets[f]);
        TRY(gathering_add(
            &gather,
            (gather_field){.to = to->rows + rows->first_id % to->capacity * to->stride + ring->offsets[f],
                           .offset = (uint32_t)each->offset,
                           .units = (uint32_t)(each->stored_bytes / unit),
                           .unit_bytes = unit}));
    }
    return gathering_launch(&gather);
}

rlshm_result launch_marks(const rlshm_mirror *mirror, const mark_arguments *marks) {
    return gpu_launch(&mark_kernel, mirror->device, 1, marks);
}

static bool is_needed_flag(const sample *sample, size_t f) {
    return sample->roles->of[f] & (ROLE_CUTS | roles_of_termination(sample->roles->termination));
}

rlshm_result mirror_check_returns(const rlshm_mirror *mirror, const sample *sample,
                                  const table_layout *layout) {
    const field *missing =
        mirror->rows.offsets[sample->reward - layout->fields] == NOT_MIRRORED ? sample->reward : NULL;
    size_t flags = 0;
    for (size_t f = 0; f < layout->field_count; f++) {
        flags += is_needed_flag(sample, f);
        if (is_needed_flag(sample, f) && mirror->rows.offsets[f] == NOT_MIRRORED)
            missing = &layout->fields[f];
    }
    if (missing)
        return fail(RLSHM_E_SCHEMA, "n_step= needs field %s, which this mirror lacks: add it to fields=",
                    PATH_TEXT(layout->schema, missing->node));
    if (flags > MAX_FLAG_FIELDS)
        return fail(RLSHM_E_SCHEMA, "%zu fields end its episodes, and a mirror's n_step= takes up to %d",
                    flags, MAX_FLAG_FIELDS);
    return RLSHM_OK;
}

static void add_returns(const rlshm_mirror *mirror, const sample *sample, const table_layout *layout,
                        pick_arguments *pick) {
    const mirror_ring *ring = &mirror->rows;
    pick->gamma = sample->options->gamma;
    pick->reward_offset = ring->offsets[sample->reward - layout->fields];
    pick->reward_elements = (uint32_t)array_elements(&sample->reward->like);
    pick->reward_dtype = (uint8_t)sample->reward->like.dtype;
    pick->reward_size = (uint8_t)rlshm_dtype_size(sample->reward->like.dtype);
    pick->termination = (uint8_t)sample->roles->termination;
    pick->end_rule = (uint8_t)sample->roles->end_rule;
    for (size_t f = 0; f < layout->field_count; f++)
        if (is_needed_flag(sample, f))
            pick->flags[pick->flag_count++] =
                flag_column_of(&layout->fields[f], ring->device.rows + ring->offsets[f], ring->device.stride,
                               sample->roles->of[f]);
}

static gather_field output_field(const rlshm_mirror *mirror, const sample *sample, size_t index, char *to) {
    const field *own = &sample->selection->outputs.fields[index];
    size_t f = sample->selection->sources[index];
    uint16_t frames = mirror->is_fetched ? 0 : own->frames;
    uint64_t run_bytes = frames ? own->bytes / frames / own->outer : own->bytes;
    uint8_t unit = unit_for(run_bytes | (uintptr_t)to);
    bool joins_words =
        !frames && (unit == 4 || unit == 8) && own->bytes > sizeof(wide) && (uintptr_t)to % sizeof(wide) == 0;
    unit = joins_words ? 4 : unit;
    return (gather_field){.to = to,
                          .offset = mirror->rows.offsets[f],
                          .units = (uint32_t)(own->bytes / unit),
                          .frame_offset = frames ? mirror->frames.offsets[own->stack] : 0,
                          .inner_units = (uint32_t)(run_bytes / unit),
                          .frames = frames,
                          .unit_bytes = unit,
                          .joins_words = joins_words,
                          .step = sample->reward && sample->roles->of[f] & ROLE_NEXT};
}

/* The gather kernel counts the units of a field in 32 bits. */
static uint64_t most_rows_at_once(const table_layout *layout) {
    uint64_t largest = 1;
    for (size_t f = 0; f < layout->field_count; f++)
        largest = MAX(largest, layout->fields[f].bytes);
    return MIN(MAX_PICKS, INT32_MAX / largest);
}

/* Picks the sample's rows, and copies the selection's outputs from `first` to `end`. */
static rlshm_result launch_outputs(const rlshm_mirror *mirror, sample *sample, const table_layout *layout,
                                   const rlshm_batch *batch, chooser_kind chooser, size_t first, size_t end) {
    const table_layout *outputs = &sample->selection->outputs;
    const device_ring *ring = &mirror->rows.device;
    const captured_sample *captured = chooser == CHOSEN_IN_GRAPH ? mirror->captured : NULL;
    uint64_t *replays = captured ? captured->replays : NULL;
    pick_arguments pick = {.ring = *ring,
                           .frames = mirror->frames.device,
                           .frame_id_count = mirror->frame_id_count,
                           .horizon = (uint32_t)sample->horizon,
                           .are_given = chooser == CHOSEN_BY_HOST,
                           .replays = replays,
                           .picked = captured ? captured->picked : mirror->picked,
                           .has_failed = &mirror->report->has_failed};
    gathering gather = {.device = mirror->device,
                        .arguments = {.rows = ring->rows,
                                      .stride = ring->stride,
                                      .picked = pick.picked,
                                      .frames = pick.frames,
                                      .replays = replays}};
    size_t reward = first;
    while (reward < end && &layout->fields[sample->selection->sources[reward]] != sample->reward)
        reward++;
    if (sample->reward)
        add_returns(mirror, sample, layout, &pick);
    uint64_t rows = sample->slices * sample->length, most = most_rows_at_once(outputs);
    for (uint64_t done = 0; done < rows; done += most) {
        char *columns[RLSHM_MAX_FIELDS];
        columns_at(outputs, batch->fields, done, columns);
        pick.count = gather.arguments.count = (uint32_t)MIN(rows - done, most);
        pick.seed = random_next(&sample->random);
        pick.ids = batch->ids + done;
        pick.discounts = batch->discounts ? batch->discounts + done : NULL;
        pick.returns = reward < end ? columns[reward] : NULL;
        TRY(gpu_launch(&pick_kernel, mirror->device, blocks_for(pick.count, KERNEL_THREADS), &pick));
        for (size_t f = first; f < end; f++)
            if (f != reward && outputs->fields[f].bytes > 0)
                TRY(gathering_add(&gather, output_field(mirror, sample, f, columns[f])));
        TRY(gathering_launch(&gather));
    }
    return RLSHM_OK;
}

rlshm_result launch_sample(const rlshm_mirror *mirror, sample *sample, const table_layout *layout,
                           const rlshm_batch *batch, chooser_kind chooser) {
    return launch_outputs(mirror, sample, layout, batch, chooser, 0, sample->selection->own_count);
}

rlshm_result launch_future(const rlshm_mirror *mirror, sample *sample, const table_layout *layout,
                           const rlshm_batch *batch) {
    struct sample single_steps = *sample;
    single_steps.horizon = 1;
    single_steps.reward = NULL;
    return launch_outputs(mirror, &single_steps, layout, batch, CHOSEN_BY_HOST, sample->selection->own_count,
                          sample->selection->outputs.field_count);
}
