/* Tests rlshm_weights_bind() on the fake driver. These are in C because Python's bind needs a real GPU. */
#include <ctype.h>

#include "gpu/import.h"
#include "gpu/transfer.h"
#include "tests/doubles/double.h"
#include "tests/support/support.h"

static void with_doubles(void) {
    setenv("LD_LIBRARY_PATH", BUILD_PATH "/doubles:" BUILD_PATH "/lib", 1);
    setenv("FAKE_GPU", "/nonexistent", 1);
    unsetenv("CUDA_VISIBLE_DEVICES");
    supervisor_up();
}

TestSuite(gpu, .init = with_doubles, .fini = supervisor_down, .timeout = 60);

static float value_of(rlshm_array array) {
    float value = 0;
    OK(transfer_all(&(array_pair){{&value, RLSHM_FLOAT32}, array}, 1));
    return value;
}

static void publish(rlshm_weights *weights, float value) {
    rlshm_node state[] = {{.kind = RLSHM_LIST, .children = 2},
                          {.array = {&value, RLSHM_FLOAT32}},
                          {.array = {&(float){-value}, RLSHM_FLOAT32}}};
    OK(rlshm_weights_publish(weights, TREE(state), 0, NULL, 10));
}

static void bind_across(int kept_on, bool legacy, int device) {
    rlshm_weights *weights;
    rlshm_view *view;
    AUTO(scratch_free) rlshm_array parameter = {0}, buffer = {0};
    OK(rlshm_weights_open(job, "policy", &(rlshm_weights_options){.device = kept_on, .legacy_ipc = legacy},
                          &weights, 10));
    OK(scratch_new(&(rlshm_array){0}, RLSHM_FLOAT32, device, &parameter));
    OK(scratch_new(&(rlshm_array){0}, RLSHM_FLOAT32, device, &buffer));
    rlshm_node model[] = {{.kind = RLSHM_LIST, .children = 2}, {.array = parameter}, {.array = buffer}};
    publish(weights, 1);
    OK(rlshm_weights_bind(weights, TREE(model), (uint8_t[]){0, 0, 1}, &view, 10));
    for (int later = 2; later < 5; later++)
        publish(weights, (float)later);
    model[1] = rlshm_view_tree(view)->nodes[1];
    cr_assert(model[1].array.device == device && value_of(model[1].array) == 1 && value_of(buffer) == -1);
    if (kept_on && device && !legacy)
        FAILS(rlshm_weights_pull(weights, TREE(model), NULL, NULL, 10), RLSHM_E_SCHEMA,
              "is bound to a version on a GPU");
    rlshm_view_close(view);
    rlshm_weights_close(weights);
    OK(rlshm_job_remove(job, "policy", 10));
}

Test(gpu, bind_works_for_every_pairing) {
    for (int device = RLSHM_HOST; device <= RLSHM_CUDA(1); device++) {
        bind_across(RLSHM_HOST, false, device);
        bind_across(RLSHM_CUDA(0), false, device);
        bind_across(RLSHM_CUDA(0), true, device);
    }
}

/* A model of two parameters on the first GPU, and a graph whose kernel copies both to `seen`. */
typedef struct {
    rlshm_weights *weights;
    rlshm_view *view;
    rlshm_node nodes[3];
    CUstream stream;
    CUgraph graph;
    float *seen;
} bound_model;

static rlshm_result bind_again(bound_model *model) {
    rlshm_view *view;
    TRY(rlshm_weights_bind(model->weights, TREE(model->nodes), NULL, &view, 10));
    for (int i = 1; i < 3; i++)
        model->nodes[i].array.data = rlshm_view_tree(view)->nodes[i].array.data;
    rlshm_view_close(model->view);
    model->view = view;
    return RLSHM_OK;
}

/* `order` has the keys, and a capital letter stands for a float64. */
static void publish_as(rlshm_weights *weights, float value, const char *order) {
    float singles[] = {value, -value};
    double doubles[] = {value, -value};
    rlshm_node state[3] = {{.kind = RLSHM_DICT, .children = 2}};
    for (int i = 0; i < 2; i++) {
        bool is_b = tolower(order[i]) == 'b';
        state[i + 1].key = is_b ? "b" : "a";
        state[i + 1].array = isupper(order[i]) ? (rlshm_array){&doubles[is_b], RLSHM_FLOAT64}
                                               : (rlshm_array){&singles[is_b], RLSHM_FLOAT32};
    }
    OK(rlshm_weights_publish(weights, TREE(state), 0, NULL, 10));
}

static bound_model bind_and_capture(int kept_on, bool legacy) {
    const int gpu = RLSHM_CUDA(0);
    bound_model model = {.nodes = {{.kind = RLSHM_DICT, .children = 2},
                                   {.key = "a", .form = RLSHM_FORM_CONVERTIBLE},
                                   {.key = "b", .form = RLSHM_FORM_CONVERTIBLE}}};
    model.nodes[1].array = model.nodes[2].array = (rlshm_array){.dtype = RLSHM_FLOAT32, .device = gpu};
    OK(rlshm_weights_open(job, "policy", &(rlshm_weights_options){.device = kept_on, .legacy_ipc = legacy},
                          &model.weights, 10));
    OK(GPU(enter, gpu));
    OK(GPU(allocate_pinned, gpu, 2 * sizeof(float), (void **)&model.seen));
    cr_assert_eq(cuStreamCreate(&model.stream, CU_STREAM_NON_BLOCKING), CUDA_SUCCESS);
    publish_as(model.weights, 1, "ab");
    OK(bind_again(&model));
    array_pair copies[2];
    for (int i = 0; i < 2; i++)
        copies[i] = (array_pair){{&model.seen[i], RLSHM_FLOAT32, .device = gpu}, model.nodes[i + 1].array};
    rlshm_use_stream(gpu, model.stream);
    cr_assert_eq(cuStreamBeginCapture(model.stream, CU_STREAM_CAPTURE_MODE_GLOBAL), CUDA_SUCCESS);
    OK(convert_within(gpu, copies, 2));
    FAILS(bind_again(&model), RLSHM_E_SCHEMA, "a CUDA graph cannot capture it");
    cr_assert_eq(cuStreamEndCapture(model.stream, &model.graph), CUDA_SUCCESS);
    rlshm_use_stream(gpu, NULL);
    OK(GPU(leave));
    return model;
}

static void launch(const bound_model *model) {
    OK(GPU(enter, RLSHM_CUDA(0)));
    cr_assert_eq(cuGraphLaunch((CUgraphExec)model->graph, model->stream), CUDA_SUCCESS);
    OK(GPU(leave));
}

static void assert_graph_sees(const bound_model *model, float value) {
    launch(model);
    OK(GPU(await_stream, RLSHM_CUDA(0), model->stream));
    cr_assert(model->seen[0] == value && model->seen[1] == -value, "%g, not %g", model->seen[0], value);
}

static void close_model(bound_model *model) {
    rlshm_view_close(model->view);
    rlshm_weights_close(model->weights);
    OK(rlshm_job_remove(job, "policy", 10));
}

Test(gpu, a_captured_kernel_sees_each_bind_wherever_the_weights_are_kept) {
    for (int place = 0; place < 4; place++) {
        bound_model model = bind_and_capture(MIN(place, RLSHM_CUDA(1)), place == 3);
        for (int value = 2; value < 8; value++) {
            publish_as(model.weights, (float)value, "ab");
            assert_graph_sees(&model, (float)value - 1);
            model.seen[0] = 0;
            launch(&model); /* on a stream of which the bind knows nothing */
            OK(bind_again(&model));
            cr_assert_eq(model.seen[0], (float)value - 1);
            assert_graph_sees(&model, (float)value);
        }
        close_model(&model);
    }
}

Test(gpu, a_version_of_another_layout_is_copied_to_the_same_addresses) {
    static const char *const orders[] = {"ba", "ab", "aB", "ba", "ab"};
    bound_model model = bind_and_capture(RLSHM_CUDA(0), false);
    for (size_t i = 0; i < COUNT_OF(orders); i++) {
        publish_as(model.weights, (float)i + 2, orders[i]);
        OK(bind_again(&model));
        assert_graph_sees(&model, (float)i + 2);
        cr_assert_eq(gpu_is_read_only(&model.nodes[1].array), strcmp(orders[i], "ab") == 0);
    }
    publish_as(model.weights, 9, "AB");
    FAILS(bind_again(&model), RLSHM_E_SCHEMA, "convert the model");
    assert_graph_sees(&model, 6);
    close_model(&model);
}

Test(gpu, a_part_of_a_bound_model_gets_addresses_of_its_own) {
    bound_model model = bind_and_capture(RLSHM_CUDA(0), false);
    rlshm_node part[] = {{.kind = RLSHM_DICT, .children = 1}, model.nodes[1]};
    rlshm_node state[] = {part[0], {.key = "a", .array = {&(float){5}, RLSHM_FLOAT32}}};
    rlshm_view *view;
    OK(rlshm_weights_publish(model.weights, TREE(state), 0, NULL, 10));
    OK(rlshm_weights_bind(model.weights, TREE(part), NULL, &view, 10));
    cr_assert_eq(value_of(rlshm_view_tree(view)->nodes[1].array), 5);
    assert_graph_sees(&model, 1);
    rlshm_view_close(view);
    close_model(&model);
}

Test(gpu, a_thousand_binds_leak_nothing) {
    bound_model model = bind_and_capture(RLSHM_CUDA(0), false);
    int regions = 0;
    for (int value = 2; value < 1000; value++) {
        publish_as(model.weights, (float)value, "ab");
        OK(bind_again(&model));
        regions = value == 10 ? fake_regions() : regions;
    }
    cr_assert_eq(fake_regions(), regions);
    close_model(&model);
}
