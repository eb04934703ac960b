/* The fake CUDA driver's kernels: the real sources, run on the CPU. Blocks run one after another, and so do
 * the threads of each, both in an order that changes with every launch. */
#include "gpu/kernel.h"
#include "tests/doubles/double.h"

struct CUfunc_st {
    const char *name;
    size_t argument_bytes;
    void (*run)(const void *arguments, uint32_t block, uint32_t thread);
    struct CUfunc_st *next;
};

static CUfunction kernels;
static int launches;

#define KERNEL(kernel, type)                                                                                 \
    static void kernel##_thread(const type *arguments, uint32_t block, uint32_t thread);                     \
    static void kernel##_run(const void *arguments, uint32_t block, uint32_t thread) {                       \
        kernel##_thread(arguments, block, thread);                                                           \
    }                                                                                                        \
    __attribute__((constructor)) static void kernel##_add(void) {                                            \
        static struct CUfunc_st own = {"rlshm_" #kernel, sizeof(type), kernel##_run};                        \
        own.next = kernels;                                                                                  \
        kernels = &own;                                                                                      \
    }                                                                                                        \
    static void kernel##_thread(const type *arguments, uint32_t block, uint32_t thread)

#include <all_kernels.h>

int fake_launches(void) {
    return launches;
}

/* The step is a prime above any count, so each number comes once. */
uint64_t shuffled(uint64_t i, uint64_t count, uint64_t turn) {
    static const uint64_t primes[] = {4294967291, 3267000013, 2860486313, 2654435761};
    return (i * (primes[turn % COUNT_OF(primes)] % count) + turn * 7919) % count;
}

void run_kernel(const work *launch, int gpu) {
    static uint64_t turn;
    uint32_t threads[KERNEL_THREADS];
    turn++;
    for (uint32_t i = 0; i < KERNEL_THREADS; i++)
        threads[i] = (uint32_t)shuffled(i, KERNEL_THREADS, turn);
    expose_memory(gpu);
    for (uint64_t i = 0; i < launch->count; i++) {
        uint32_t block = (uint32_t)shuffled(i, launch->count, turn);
        for (uint32_t thread = 0; thread < KERNEL_THREADS; thread++)
            launch->kernel->run(launch->host, block, threads[thread]);
    }
    expose_memory(-1);
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    LOCKED;
    PASS(check_not_capturing(stream_of(NULL)));
    PASS(check_unsafe_call());
    *module = (CUmodule)stream_of(NULL);
    bool is_fat_binary = *(const uint32_t *)image == 0xba55ed50;
    return is_fat_binary ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuModuleGetFunction(CUfunction *hfunc, CUmodule hmod, const char *name) {
    REQUIRE((CUstream)hmod == stream_of(NULL));
    for (*hfunc = kernels; *hfunc; *hfunc = (*hfunc)->next)
        if (strcmp(name, (*hfunc)->name) == 0)
            return CUDA_SUCCESS;
    return CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernel(CUfunction f, unsigned gridDimX, unsigned gridDimY, unsigned gridDimZ,
                        unsigned blockDimX, unsigned blockDimY, unsigned blockDimZ, unsigned sharedMemBytes,
                        CUstream hStream, void **kernelParams, void **extra) {
    REQUIRE(gridDimX > 0 && blockDimX == KERNEL_THREADS && f->argument_bytes <= KERNEL_ARGUMENT_BYTES);
    REQUIRE(gridDimY * gridDimZ * blockDimY * blockDimZ == 1 && !sharedMemBytes && !extra);
    if (fake_failed_launch > 0 && --fake_failed_launch == 0)
        return CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES;
    launches++;
    return queue_work(stream_of(hStream), (work){.kind = KERNEL_LAUNCH,
                                                 .kernel = f,
                                                 .host = kernelParams[0],
                                                 .owned = f->argument_bytes,
                                                 .count = gridDimX});
}
