/* The fake driver refuses what the real one does, or the tests that run on it would prove nothing. */
#include <dlfcn.h>
#include <signal.h>

#include "gpu/convert.h"
#include "gpu/transfer.h"
#include "tests/doubles/double.h"
#include "tests/support/support.h"

static void with_context(void) {
    unsetenv("CUDA_VISIBLE_DEVICES");
    OK(GPU(enter, RLSHM_CUDA(0)));
}

TestSuite(driver_rules, .init = with_context, .timeout = 60);

static CUstream begin_capture(void) {
    CUstream stream;
    cr_assert(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING) == 0 &&
              cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL) == 0);
    return stream;
}

static bool is_ruined(CUstream stream) {
    return cuStreamEndCapture(stream, &(CUgraph){NULL}) != CUDA_SUCCESS;
}

static void *allocate_in_global_mode(void *unused) {
    with_context();
    cuMemAlloc(&(CUdeviceptr){0}, 1);
    return unused;
}

Test(driver_rules, what_ruins_a_capture) {
    CUstream stream = begin_capture();
    OK(GPU(allocate, RLSHM_CUDA(0), 1, &(void *){NULL}));
    cr_assert_not(is_ruined(stream));

    pthread_t thread;
    stream = begin_capture();
    cr_assert(pthread_create(&thread, NULL, allocate_in_global_mode, NULL) == 0 &&
              pthread_join(thread, NULL) == 0);
    cr_assert(is_ruined(stream));

    stream = begin_capture();
    FAILS(GPU(await_device, RLSHM_CUDA(0)), RLSHM_E_SYSTEM, "900");
    cr_assert(is_ruined(stream));

    stream = begin_capture();
    FAILS(GPU(await_stream, RLSHM_CUDA(0), stream), RLSHM_E_SYSTEM, "900");
    cr_assert(is_ruined(stream));
}

/* Queues a copy of one float64 by the kernel. */
static void queue_copy(char *to, const char *from) {
    static gpu_kernel kernel = GPU_KERNEL(convert);
    convert_arguments arguments = {.piece_count = 1,
                                   .pieces = {{to, from, 1, 0, RLSHM_FLOAT64, RLSHM_FLOAT64, 8, 8}}};
    OK(gpu_launch(&kernel, RLSHM_CUDA(0), 1, &arguments));
}

#ifndef __SANITIZE_ADDRESS__ /* it has its own way to end a process */
Test(driver_rules, a_misaligned_load_faults, .signal = SIGILL) {
    char *memory;
    OK(GPU(allocate, RLSHM_CUDA(0), 64, (void **)&memory));
    queue_copy(memory, memory + 12);
    cuCtxSynchronize();
}

Test(driver_rules, unmapping_does_not_wait_for_a_kernel, .signal = SIGSEGV) {
    gpu_handle shared = {.bytes = 1};
    char *memory;
    int fd;
    OK(GPU(share, RLSHM_CUDA(0), &shared, &fd));
    OK(GPU(map, RLSHM_CUDA(0), &shared, fd, true, (void **)&memory));
    queue_copy(memory, memory + 8);
    OK(GPU(unmap_at, RLSHM_CUDA(0), memory, shared.bytes));
    cuCtxSynchronize();
}
#endif

Test(driver_rules, a_graph_keeps_the_arguments_that_it_captured) {
    double *values;
    CUgraph graph;
    OK(GPU(allocate_pinned, RLSHM_CUDA(0), 2 * sizeof *values, (void **)&values));
    CUstream stream = begin_capture();
    rlshm_use_stream(RLSHM_CUDA(0), stream);
    queue_copy((char *)values, (char *)(values + 1));
    cr_assert_eq(cuStreamEndCapture(stream, &graph), CUDA_SUCCESS);
    for (int value = 1; value < 3; value++) {
        values[1] = value;
        cr_assert(cuGraphLaunch((CUgraphExec)graph, stream) == 0 && values[0] == value - 1);
        cr_assert(cuStreamSynchronize(stream) == 0 && values[0] == value);
    }
}

Test(driver_rules, refusals_of_memory_and_nccl) {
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
