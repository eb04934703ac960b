/* Allocating GPU memory, and sharing it between processes by descriptor or by legacy IPC handle. */
#include "gpu/cuda/driver.h"

static_assert(sizeof(CUipcMemHandle) == sizeof((gpu_handle){0}.legacy), "it is also a cudaIpcMemHandle_t");

/* A smaller allocation shares its block with others, and a legacy handle would expose them all. */
#define LEGACY_UNIT (2 * MIB)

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

rlshm_result memory_share(int device, gpu_handle *handle, int *fd) {
    *fd = -1;
    if (handle->is_legacy)
        return share_legacy(device, handle);
    CUmemAllocationProp wanted = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                  .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                  .location.type = CU_MEM_LOCATION_TYPE_DEVICE};
    CUmemGenericAllocationHandle memory;
    size_t unit;
    TRY(device_of(device, &wanted.location.id));
    CHECK(cuMemGetAllocationGranularity(&unit, &wanted, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED));
    handle->bytes = round_up(handle->bytes, unit);
    CHECK(cuMemCreate(&memory, handle->bytes, &wanted, 0));
    CUresult result = cuMemExportToShareableHandle(fd, memory, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    CHECK(cuMemRelease(memory));
    return result == CUDA_SUCCESS ? RLSHM_OK : plugin_fail_cuda(result, "cuMemExportToShareableHandle");
}

static rlshm_result map_at(CUdeviceptr pointer, uint64_t bytes, int fd, const CUmemAccessDesc *access) {
    CUmemGenericAllocationHandle memory;
    CHECK(cuMemImportFromShareableHandle(&memory, address_of((CUdeviceptr)fd),
                                         CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
    CUresult result = cuMemMap(pointer, bytes, 0, memory, 0);
    CHECK(cuMemRelease(memory)); /* the mapping keeps the memory alive */
    if (result != CUDA_SUCCESS)
        return plugin_fail_cuda(result, "cuMemMap");
    result = cuMemSetAccess(pointer, bytes, access, 1);
    if (result == CUDA_SUCCESS)
        return RLSHM_OK;
    CHECK(cuMemUnmap(pointer, bytes));
    return plugin_fail_cuda(result, "cuMemSetAccess");
}

rlshm_result memory_map(int device, const gpu_handle *handle, int fd, bool writable, void **address) {
    ON_DEVICE(device);
    CUdeviceptr pointer;
    if (handle->is_legacy) {
        CUipcMemHandle exported;
        memcpy(&exported, handle->legacy, sizeof exported);
        CHECK(cuIpcOpenMemHandle(&pointer, exported, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
        *address = address_of(pointer);
        return RLSHM_OK;
    }
    CUmemAccessDesc access = {.location.type = CU_MEM_LOCATION_TYPE_DEVICE,
                              .flags = writable ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE
                                                : CU_MEM_ACCESS_FLAGS_PROT_READ};
    TRY(device_of(device, &access.location.id));
    CHECK(cuMemAddressReserve(&pointer, handle->bytes, 0, 0, 0));
    rlshm_result result = map_at(pointer, handle->bytes, fd, &access);
    if (result != RLSHM_OK)
        CHECK(cuMemAddressFree(pointer, handle->bytes));
    *address = address_of(pointer);
    return result;
}

rlshm_result memory_unmap(int device, const gpu_handle *handle, void *address) {
    ON_DEVICE(device);
    if (handle->is_legacy) {
        CHECK(cuIpcCloseMemHandle(pointer_of(address)));
        return RLSHM_OK;
    }
    CHECK(cuMemUnmap(pointer_of(address), handle->bytes));
    CHECK(cuMemAddressFree(pointer_of(address), handle->bytes));
    return RLSHM_OK;
}

rlshm_result memory_allocate(int device, uint64_t bytes, void **address) {
    ON_DEVICE(device);
    CUdeviceptr pointer;
    CHECK(cuMemAlloc(&pointer, MAX(bytes, 1)));
    *address = address_of(pointer);
    return RLSHM_OK;
}

rlshm_result memory_release(int device, void *address) {
    ON_DEVICE(device);
    CHECK(cuMemFree(pointer_of(address)));
    return RLSHM_OK;
}

rlshm_result memory_allocate_pinned(int device, uint64_t bytes, void **address) {
    ON_DEVICE(device);
    CUresult result = cuMemHostAlloc(address, bytes, CU_MEMHOSTALLOC_PORTABLE);
    if (result == CUDA_ERROR_OUT_OF_MEMORY)
        return plugin_fail(RLSHM_E_NO_SPACE, "cannot pin %" PRIu64 " bytes of host memory", bytes);
    return result == CUDA_SUCCESS ? RLSHM_OK : plugin_fail_cuda(result, "cuMemHostAlloc");
}

rlshm_result memory_release_pinned(int device, void *address) {
    ON_DEVICE(device);
    CHECK(cuMemFreeHost(address));
    return RLSHM_OK;
}
