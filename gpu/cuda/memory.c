/* Allocating GPU memory, sharing it between processes, and pinning host memory. */
#include "gpu/cuda/driver.h"

static_assert(sizeof(CUipcMemHandle) == sizeof((gpu_handle){0}.legacy), "it is also a cudaIpcMemHandle_t");

/* A smaller allocation shares its block with others, and a legacy handle would expose them all. */
#define LEGACY_UNIT (2 * MIB)
/* How much freed scratch memory each GPU keeps for later calls. */
#define KEPT_SCRATCH_BYTES (128 * MIB)

static rlshm_result share_legacy(int device, gpu_handle *handle) {
    ON_DEVICE(device);
    CUdeviceptr pointer;
    CUipcMemHandle exported;
    handle->bytes = round_up(handle->bytes, LEGACY_UNIT);
    CHECK(cuMemAlloc(&pointer, handle->bytes));
    CUresult result = cuIpcGetMemHandle(&exported, pointer);
    if (result != CUDA_SUCCESS) {
        CHECK(cuMemFree(pointer));
        return plugin_fail_cuda(result, "cuIpcGetMemHandle");
    }
    memcpy(handle->legacy, &exported, sizeof exported);
    handle->exported_at = pointer;
    return RLSHM_OK;
}

/* Describes memory on a device, and rounds `*bytes` up to its unit. */
static rlshm_result describe(int device, uint64_t *bytes, CUmemAllocationProp *wanted) {
    size_t unit;
    wanted->type = CU_MEM_ALLOCATION_TYPE_PINNED;
    wanted->location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    TRY(device_of(device, &wanted->location.id));
    CHECK(cuMemGetAllocationGranularity(&unit, wanted, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED));
    *bytes = round_up(*bytes, unit);
    return RLSHM_OK;
}

static rlshm_result share(int device, gpu_handle *handle, int *fd) {
    *fd = -1;
    if (handle->is_legacy)
        return share_legacy(device, handle);
    CUmemAllocationProp wanted = {.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR};
    CUmemGenericAllocationHandle memory;
    TRY(describe(device, &handle->bytes, &wanted));
    CHECK(cuMemCreate(&memory, handle->bytes, &wanted, 0));
    CUresult result = cuMemExportToShareableHandle(fd, memory, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    CHECK(cuMemRelease(memory));
    return result == CUDA_SUCCESS ? RLSHM_OK : plugin_fail_cuda(result, "cuMemExportToShareableHandle");
}

static rlshm_result reserve(int device, uint64_t *bytes, void **address) {
    ON_DEVICE(device);
    CUdeviceptr pointer;
    TRY(describe(device, bytes, &(CUmemAllocationProp){0}));
    CHECK(cuMemAddressReserve(&pointer, *bytes, 0, 0, 0));
    *address = address_of(pointer);
    return RLSHM_OK;
}

static rlshm_result unreserve(int device, void *address, uint64_t bytes) {
    ON_DEVICE(device);
    CHECK(cuMemAddressFree(pointer_of(address), bytes));
    return RLSHM_OK;
}

static rlshm_result open_memory(int device, int fd, uint64_t *memory) {
    ON_DEVICE(device);
    CUmemGenericAllocationHandle handle;
    CHECK(cuMemImportFromShareableHandle(&handle, address_of((CUdeviceptr)fd),
                                         CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
    *memory = handle;
    return RLSHM_OK;
}

static rlshm_result create_memory(int device, uint64_t *bytes, uint64_t *memory) {
    ON_DEVICE(device);
    CUmemAllocationProp wanted = {0};
    CUmemGenericAllocationHandle handle;
    TRY(describe(device, bytes, &wanted));
    CHECK(cuMemCreate(&handle, *bytes, &wanted, 0));
    *memory = handle;
    return RLSHM_OK;
}

static rlshm_result close_memory(int device, uint64_t memory) {
    ON_DEVICE(device);
    CHECK(cuMemRelease(memory));
    return RLSHM_OK;
}

static rlshm_result allow_access(int device, void *address, uint64_t bytes, bool writable) {
    ON_DEVICE(device);
    CUmemAccessDesc access = {.location.type = CU_MEM_LOCATION_TYPE_DEVICE,
                              .flags = writable ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE
                                                : CU_MEM_ACCESS_FLAGS_PROT_READ};
    TRY(device_of(device, &access.location.id));
    CHECK(cuMemSetAccess(pointer_of(address), bytes, &access, 1));
    return RLSHM_OK;
}

static rlshm_result map_at(int device, void *address, uint64_t bytes, uint64_t memory, bool writable) {
    ON_DEVICE(device);
    CHECK(cuMemMap(pointer_of(address), bytes, 0, memory, 0));
    rlshm_result result = allow_access(device, address, bytes, writable);
    if (result != RLSHM_OK)
        CHECK(cuMemUnmap(pointer_of(address), bytes));
    return result;
}

static rlshm_result unmap_at(int device, void *address, uint64_t bytes) {
    ON_DEVICE(device);
    CHECK(cuMemUnmap(pointer_of(address), bytes));
    return RLSHM_OK;
}

static rlshm_result map_descriptor(int device, void *address, uint64_t bytes, int fd, bool writable) {
    uint64_t memory = 0;
    TRY(open_memory(device, fd, &memory));
    rlshm_result result = map_at(device, address, bytes, memory, writable);
    TRY(close_memory(device, memory)); /* the mapping keeps the memory alive */
    return result;
}

static rlshm_result map(int device, const gpu_handle *handle, int fd, bool writable, void **address) {
    ON_DEVICE(device);
    CUdeviceptr pointer;
    if (handle->is_legacy) {
        CUipcMemHandle exported;
        memcpy(&exported, handle->legacy, sizeof exported);
        CHECK(cuIpcOpenMemHandle(&pointer, exported, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
        *address = address_of(pointer);
        return RLSHM_OK;
    }
    CHECK(cuMemAddressReserve(&pointer, handle->bytes, 0, 0, 0));
    *address = address_of(pointer);
    rlshm_result result = map_descriptor(device, *address, handle->bytes, fd, writable);
    if (result != RLSHM_OK)
        TRY(unreserve(device, *address, handle->bytes));
    return result;
}

static rlshm_result unmap(int device, const gpu_handle *handle, void *address) {
    ON_DEVICE(device);
    if (handle->is_legacy) {
        CHECK(cuIpcCloseMemHandle(pointer_of(address)));
        return RLSHM_OK;
    }
    TRY(unmap_at(device, address, handle->bytes));
    return unreserve(device, address, handle->bytes);
}

static rlshm_result allocate(int device, uint64_t bytes, void **address) {
    ON_DEVICE(device);
    CUdeviceptr pointer;
    CHECK(cuMemAlloc(&pointer, MAX(bytes, 1)));
    *address = address_of(pointer);
    return RLSHM_OK;
}

static rlshm_result release(int device, void *address) {
    ON_DEVICE(device);
    CHECK(cuMemFree(pointer_of(address)));
    return RLSHM_OK;
}

/* The pool is rlshm's own, since the settings of the default pool belong to the program. */
static rlshm_result scratch_pool(int device, CUmemoryPool *out) {
    static CUmemoryPool _Atomic pools[RLSHM_MAX_GPUS + 1];
    *out = pools[device];
    if (*out)
        return RLSHM_OK;
    CUmemoryPool made;
    CUmemPoolProps wanted = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                             .location.type = CU_MEM_LOCATION_TYPE_DEVICE};
    TRY(device_of(device, &wanted.location.id));
    CHECK(cuMemPoolCreate(&made, &wanted));
    CHECK(cuMemPoolSetAttribute(made, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &(cuuint64_t){KEPT_SCRATCH_BYTES}));
    if (!atomic_compare_exchange_strong(&pools[device], out, made))
        CHECK(cuMemPoolDestroy(made));
    *out = pools[device];
    return RLSHM_OK;
}

static rlshm_result allocate_scratch(int device, uint64_t bytes, void *stream, void **address) {
    ON_DEVICE(device);
    CUmemoryPool pool;
    CUdeviceptr pointer;
    TRY(scratch_pool(device, &pool));
    CHECK(cuMemAllocFromPoolAsync(&pointer, MAX(bytes, 1), pool, stream));
    *address = address_of(pointer);
    return RLSHM_OK;
}

static rlshm_result release_scratch(int device, void *address, void *stream) {
    ON_DEVICE(device);
    CHECK(cuMemFreeAsync(pointer_of(address), stream));
    return RLSHM_OK;
}

static rlshm_result allocate_pinned(int device, uint64_t bytes, void **address) {
    ON_DEVICE(device);
    CUresult result = cuMemHostAlloc(address, bytes, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
    if (result == CUDA_ERROR_OUT_OF_MEMORY)
        return plugin_fail(RLSHM_E_NO_SPACE, "cannot pin %" PRIu64 " bytes of host memory", bytes);
    return result == CUDA_SUCCESS ? RLSHM_OK : plugin_fail_cuda(result, "cuMemHostAlloc");
}

static rlshm_result release_pinned(int device, void *address) {
    ON_DEVICE(device);
    CHECK(cuMemFreeHost(address));
    return RLSHM_OK;
}

static rlshm_result register_host(int device, void *address, uint64_t bytes, bool writable,
                                  bool *is_addressable) {
    ON_DEVICE(device);
    CUdeviceptr pointer;
    unsigned flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
    CHECK(cuMemHostRegister(address, bytes, writable ? flags : flags | CU_MEMHOSTREGISTER_READ_ONLY));
    *is_addressable =
        cuMemHostGetDevicePointer(&pointer, address, 0) == CUDA_SUCCESS && pointer == pointer_of(address);
    return RLSHM_OK;
}

static rlshm_result unregister_host(int device, void *address) {
    ON_DEVICE(device);
    CHECK(cuMemHostUnregister(address));
    return RLSHM_OK;
}

void memory_functions(gpu_plugin *table) {
    table->share = share;
    table->map = map;
    table->unmap = unmap;
    table->allow_access = allow_access;
    table->reserve = reserve;
    table->unreserve = unreserve;
    table->open = open_memory;
    table->create = create_memory;
    table->close = close_memory;
    table->map_at = map_at;
    table->unmap_at = unmap_at;
    table->allocate = allocate;
    table->release = release;
    table->allocate_scratch = allocate_scratch;
    table->release_scratch = release_scratch;
    table->allocate_pinned = allocate_pinned;
    table->release_pinned = release_pinned;
    table->register_host = register_host;
    table->unregister_host = unregister_host;
}
