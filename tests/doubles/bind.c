/* Tests rlshm_weights_bind() for each pairing of devices, and the errors that the fake driver itself raises.
 * These are in C because Python's bind needs a real GPU. */
#include <dlfcn.h>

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

Test(gpu, the_double_refuses_what_the_driver_does) {
    gpu_handle legacy = {.bytes = 1, .is_legacy = true};
    int fd;
    OK(GPU(share, RLSHM_CUDA(0), &legacy, &fd));
    FAILS(GPU(map, RLSHM_CUDA(0), &legacy, fd, true, &(void *){NULL}), RLSHM_E_SYSTEM,
          "201, invalid device context");
    gpu_handle shared = {.bytes = 1};
    OK(GPU(share, RLSHM_CUDA(0), &shared, &fd));
    shared.bytes--;
    FAILS(GPU(map, RLSHM_CUDA(0), &shared, fd, true, &(void *){NULL}), RLSHM_E_SYSTEM, "cuMemAddressReserve");

    void *library = dlopen("librlshm_nccl.so", RTLD_NOW);
    cr_assert(library, "%s", dlerror());
    nccl_broadcast *broadcast = (nccl_broadcast *)dlsym(library, "rlshm_nccl_broadcast");
    cr_assert_str_eq(broadcast((int[]){RLSHM_CUDA(1), RLSHM_CUDA(1)}, (void *[2]){0}, 2, 1), "invalid usage");
}
