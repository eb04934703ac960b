/* The fake CUDA driver's memory. A device address is in an inaccessible reservation, and the bytes behind it
 * are in a memfd that is mapped elsewhere. */
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "tests/doubles/double.h"

typedef struct region {
    CUdeviceptr pointer;
    size_t bytes;
    char *real; /* NULL while only reserved */
    int fd, gpu;
    CUmemAccess_flags access;
    bool pinned;
    struct region *next;
} region;

typedef struct {
    pid_t pid;
    int fd;
} legacy_handle;

static region *regions;

int fake_regions(void) {
    LOCKED;
    int count = 0;
    for (const region *each = regions; each; each = each->next)
        count++;
    return count;
}

static region *region_at(CUdeviceptr pointer) {
    region *each = regions;
    while (each && pointer - each->pointer >= each->bytes)
        each = each->next;
    return each;
}

char *resolve(CUdeviceptr pointer, size_t bytes, int gpu, bool to_write) {
    const region *found = region_at(pointer);
    REQUIRE(found && found->real && !found->pinned && bytes <= found->bytes - (pointer - found->pointer));
    REQUIRE(gpu < 0 || gpu == found->gpu);
    REQUIRE(found->access == CU_MEM_ACCESS_FLAGS_PROT_READWRITE || (found->access && !to_write));
    return found->real + (pointer - found->pointer);
}

bool is_pinned(const void *address) {
    const region *found = region_at((CUdeviceptr)address);
    return found && found->pinned;
}

static region *reserve(size_t bytes, int protection) {
    region *made = malloc(sizeof *made);
    void *addresses = mmap(NULL, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(made && addresses != MAP_FAILED);
    *made = (region){.pointer = (CUdeviceptr)addresses, .bytes = bytes, .fd = -1, .next = regions};
    regions = made;
    return made;
}

static CUresult free_region(CUdeviceptr pointer) {
    region **link = &regions, *gone = region_at(pointer);
    REQUIRE(gone && gone->pointer == pointer);
    while (*link != gone)
        link = &(*link)->next;
    *link = gone->next;
    if (gone->real)
        munmap(gone->real, gone->bytes);
    munmap((void *)pointer, gone->bytes); // NOLINT(performance-no-int-to-ptr)
    close_at(&gone->fd);
    free(gone);
    return CUDA_SUCCESS;
}

/* Returns a memfd of `bytes` and one more byte, which holds the number of its GPU. */
static int new_memory(int gpu, size_t bytes) {
    int fd = memfd_create("fake-gpu", MFD_CLOEXEC);
    REQUIRE(gpu >= 0 && pwrite(fd, &(char){(char)gpu}, 1, (off_t)bytes) == 1);
    return fd;
}

static size_t memory_size_and_gpu(int fd, int *gpu) {
    struct stat status;
    char number;
    REQUIRE(fstat(fd, &status) == 0 && pread(fd, &number, 1, status.st_size - 1) == 1);
    *gpu = (uint8_t)number;
    return (size_t)status.st_size - 1;
}

static void attach_memory(region *region, int fd) {
    REQUIRE(memory_size_and_gpu(fd, &region->gpu) == region->bytes);
    region->real = mmap(NULL, region->bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
}

/* Takes over `fd`. */
static CUresult map_whole(int fd, CUdeviceptr *pointer) {
    int gpu;
    region *made = reserve(memory_size_and_gpu(fd, &gpu), PROT_NONE);
    made->fd = fd;
    attach_memory(made, fd);
    made->access = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    *pointer = made->pointer;
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *dptr, size_t bytesize) {
    LOCKED;
    REQUIRE(bytesize > 0);
    return switched_on("full") ? CUDA_ERROR_OUT_OF_MEMORY
                               : map_whole(new_memory(current_gpu(), bytesize), dptr);
}

CUresult cuMemFree(CUdeviceptr dptr) {
    LOCKED;
    return free_region(dptr);
}

CUresult cuMemHostAlloc(void **pp, size_t bytesize, unsigned Flags) {
    LOCKED;
    REQUIRE(current_gpu() >= 0 && Flags == CU_MEMHOSTALLOC_PORTABLE);
    region *made = reserve(bytesize, PROT_READ | PROT_WRITE);
    made->pinned = true;
    *pp = (void *)made->pointer; // NOLINT(performance-no-int-to-ptr)
    return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *p) {
    return cuMemFree((CUdeviceptr)p);
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *pHandle, CUdeviceptr dptr) {
    LOCKED;
    const region *found = region_at(dptr);
    REQUIRE(found && found->pointer == dptr && found->fd >= 0 && found->bytes % GRANULE == 0);
    memcpy(pHandle, &(legacy_handle){getpid(), found->fd}, sizeof(legacy_handle));
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *pdptr, CUipcMemHandle handle, unsigned Flags) {
    LOCKED;
    legacy_handle exported;
    char path[64];
    REQUIRE(current_gpu() >= 0 && Flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    memcpy(&exported, &handle, sizeof exported);
    if (exported.pid == getpid())
        return CUDA_ERROR_INVALID_CONTEXT;
    snprintf(path, sizeof path, "/proc/%d/fd/%d", exported.pid, exported.fd);
    int fd = open(path, O_RDWR | O_CLOEXEC);
    return fd < 0 ? CUDA_ERROR_INVALID_VALUE : map_whole(fd, pdptr);
}

CUresult cuIpcCloseMemHandle(CUdeviceptr dptr) {
    return cuMemFree(dptr);
}

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *prop,
                                       CUmemAllocationGranularity_flags option) {
    (void)prop, (void)option;
    *granularity = GRANULE;
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *prop,
                     unsigned long long flags) {
    if (size % GRANULE || flags || prop->requestedHandleTypes != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR ||
        switched_on("no-fd"))
        return CUDA_ERROR_INVALID_VALUE;
    if (switched_on("full"))
        return CUDA_ERROR_OUT_OF_MEMORY;
    *handle = (unsigned)new_memory(gpu_at(prop->location.id), size);
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    REQUIRE(close((int)handle) == 0);
    return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void *shareableHandle, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType handleType, unsigned long long flags) {
    REQUIRE(handleType == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && flags == 0);
    *(int *)shareableHandle = dup((int)handle);
    return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *osHandle,
                                        CUmemAllocationHandleType shHandleType) {
    int fd = dup((int)(intptr_t)osHandle);
    *handle = (unsigned)fd;
    return fd >= 0 && shHandleType == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR ? CUDA_SUCCESS
                                                                               : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemAddressReserve(CUdeviceptr *ptr, size_t size, size_t alignment, CUdeviceptr addr,
                             unsigned long long flags) {
    LOCKED;
    if (size % GRANULE || alignment || addr || flags)
        return CUDA_ERROR_INVALID_VALUE;
    *ptr = reserve(size, PROT_NONE)->pointer;
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr ptr, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
    LOCKED;
    region *found = region_at(ptr);
    if (!found || found->real || size != found->bytes || offset || flags)
        return CUDA_ERROR_INVALID_VALUE;
    attach_memory(found, (int)handle);
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr ptr, size_t size, const CUmemAccessDesc *desc, size_t count) {
    LOCKED;
    region *found = region_at(ptr);
    if (!found || size != found->bytes || count != 1 || gpu_at(desc->location.id) != found->gpu)
        return CUDA_ERROR_INVALID_VALUE; /* these GPUs have no peer access */
    found->access = desc->flags;
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr ptr, size_t size) {
    LOCKED;
    region *found = region_at(ptr);
    REQUIRE(found && found->real && size == found->bytes);
    munmap(TAKE(found->real), size);
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr ptr, size_t size) {
    LOCKED;
    REQUIRE(region_at(ptr) && !region_at(ptr)->real && region_at(ptr)->bytes == size);
    return free_region(ptr);
}
