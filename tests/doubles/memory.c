/* The fake CUDA driver's memory. A device address is in a mapping of a memfd that is inaccessible unless a
 * kernel is running. Copies use a second mapping. */
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "tests/doubles/double.h"

typedef struct region {
    CUdeviceptr pointer;
    size_t bytes;
    char *real; /* NULL while only reserved */
    int fd, gpu;
    size_t mapped; /* the size of `real`, which may be less than the reservation */
    CUmemAccess_flags access[DEVICES];
    bool pinned;
    struct region *next;
} region;

typedef struct {
    pid_t pid;
    int fd;
} legacy_handle;

static region *regions;

/* Host memory that is registered. */
typedef struct registered {
    char *base;
    size_t bytes;
    struct registered *next;
} registered;

static registered *registrations;

int fake_registrations(void) {
    LOCKED;
    int count = 0;
    for (const registered *each = registrations; each; each = each->next)
        count++;
    return count;
}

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

static void *address_of(const region *region) {
    return (void *)region->pointer; // NOLINT(performance-no-int-to-ptr)
}

char *resolve(CUdeviceptr pointer, size_t bytes, int gpu, bool to_write) {
    const region *found = region_at(pointer);
    REQUIRE(found && found->real && !found->pinned && pointer - found->pointer + bytes <= found->mapped);
    unsigned access = 0;
    for (int each = 0; each < DEVICES; each++)
        access |= gpu < 0 || gpu == each ? found->access[each] : 0;
    REQUIRE(access == CU_MEM_ACCESS_FLAGS_PROT_READWRITE || (access && !to_write));
    return found->real + (pointer - found->pointer);
}

bool is_pinned(const void *address, size_t bytes) {
    const region *found = region_at((CUdeviceptr)address);
    for (const registered *each = registrations; each; each = each->next)
        if ((uintptr_t)address - (uintptr_t)each->base < each->bytes) {
            REQUIRE((const char *)address + bytes <= each->base + each->bytes);
            return true;
        }
    return found && found->pinned;
}

void expose_memory(int gpu) {
    for (const region *each = regions; each; each = each->next) {
        CUmemAccess_flags access = gpu < 0 ? CU_MEM_ACCESS_FLAGS_PROT_NONE : each->access[gpu];
        int protection = access == CU_MEM_ACCESS_FLAGS_PROT_READWRITE ? PROT_READ | PROT_WRITE : PROT_READ;
        if (each->real)
            REQUIRE(mprotect(address_of(each), each->mapped, access ? protection : PROT_NONE) == 0);
    }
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
        munmap(gone->real, gone->mapped);
    munmap(address_of(gone), gone->bytes);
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
    region->mapped = memory_size_and_gpu(fd, &region->gpu);
    region->real = mmap(NULL, region->mapped, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    REQUIRE(region->mapped <= region->bytes && region->real != MAP_FAILED &&
            mmap(address_of(region), region->mapped, PROT_NONE, MAP_FIXED | MAP_SHARED, fd, 0) != MAP_FAILED);
}

/* Takes over `fd`. */
static CUresult map_whole(int fd, CUdeviceptr *pointer) {
    int gpu;
    region *made = reserve(memory_size_and_gpu(fd, &gpu), PROT_NONE);
    made->fd = fd;
    attach_memory(made, fd);
    made->access[gpu] = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    if (made->bytes % GRANULE) /* it cannot be exported */
        close_at(&made->fd);
    *pointer = made->pointer;
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *dptr, size_t bytesize) {
    LOCKED;
    REQUIRE(bytesize > 0);
    PASS(check_unsafe_call());
    return switched_on("full") ? CUDA_ERROR_OUT_OF_MEMORY
                               : map_whole(new_memory(current_gpu(), bytesize), dptr);
}

/* Freeing waits for the whole GPU. */
CUresult cuMemFree(CUdeviceptr dptr) {
    LOCKED;
    PASS(cuCtxSynchronize());
    return free_region(dptr);
}

CUresult cuMemGetInfo(size_t *free, size_t *total) {
    UNLESS_LOST;
    *total = GIB;
    *free = switched_on("full") ? MIB : GIB;
    return CUDA_SUCCESS;
}

CUresult cuMemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *poolProps) {
    REQUIRE(gpu_at(poolProps->location.id) == current_gpu());
    *pool = (CUmemoryPool)stream_of(NULL);
    return CUDA_SUCCESS;
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attr, void *value) {
    REQUIRE(pool && attr == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD && value);
    return CUDA_SUCCESS;
}

CUresult cuMemPoolDestroy(CUmemoryPool pool) {
    REQUIRE(pool);
    return CUDA_SUCCESS;
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *dptr, size_t bytesize, CUmemoryPool pool, CUstream hStream) {
    REQUIRE((CUstream)pool == stream_of(NULL) && !stream_of(hStream)->capture);
    return cuMemAlloc(dptr, bytesize);
}

CUresult cuMemFreeAsync(CUdeviceptr dptr, CUstream hStream) {
    return queue_work(stream_of(hStream), (work){.kind = FREE, .to = dptr});
}

void free_now(CUdeviceptr pointer) {
    free_region(pointer);
}

CUresult cuMemHostRegister(void *p, size_t bytesize, unsigned Flags) {
    LOCKED;
    REQUIRE(current_gpu() >= 0 && Flags & CU_MEMHOSTREGISTER_PORTABLE);
    PASS(check_unsafe_call());
    if (switched_on("no-registering"))
        return CUDA_ERROR_INVALID_VALUE;
    REQUIRE(!is_pinned(p, bytesize));
    registered *made = malloc(sizeof *made);
    REQUIRE(made);
    *made = (registered){.base = p, .bytes = bytesize, .next = registrations};
    registrations = made;
    return CUDA_SUCCESS;
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr *pdptr, void *p, unsigned Flags) {
    LOCKED;
    REQUIRE(is_pinned(p, 1) && Flags == 0);
    *pdptr = (CUdeviceptr)p;
    return CUDA_SUCCESS;
}

/* It does not wait, so a copy that is still queued finds its memory gone. */
CUresult cuMemHostUnregister(void *p) {
    LOCKED;
    registered **link = &registrations;
    PASS(check_none_capturing(current_gpu()));
    while (*link && (*link)->base != p)
        link = &(*link)->next;
    REQUIRE(*link);
    AUTO_FREE registered *gone = *link;
    *link = gone->next;
    return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **pp, size_t bytesize, unsigned Flags) {
    LOCKED;
    REQUIRE(current_gpu() >= 0 && Flags & CU_MEMHOSTALLOC_PORTABLE);
    PASS(check_unsafe_call());
    region *made = reserve(bytesize, PROT_READ | PROT_WRITE);
    made->pinned = true;
    *pp = address_of(made);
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
    if (size % GRANULE || flags || (prop->requestedHandleTypes && switched_on("no-fd")))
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
    if (!found || found->real || ptr != found->pointer || size > found->bytes || offset || flags)
        return CUDA_ERROR_INVALID_VALUE;
    attach_memory(found, (int)handle);
    REQUIRE(size == found->mapped);
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr ptr, size_t size, const CUmemAccessDesc *desc, size_t count) {
    LOCKED;
    region *found = region_at(ptr);
    int gpu = gpu_at(desc->location.id);
    if (!found || size != found->mapped || count != 1 || gpu < 0)
        return CUDA_ERROR_INVALID_VALUE;
    if (gpu != found->gpu && switched_on("no-peers"))
        return CUDA_ERROR_INVALID_DEVICE;
    found->access[gpu] = desc->flags;
    return CUDA_SUCCESS;
}

/* It does not wait for queued work. */
CUresult cuMemUnmap(CUdeviceptr ptr, size_t size) {
    LOCKED;
    region *found = region_at(ptr);
    REQUIRE(found && found->real && size == found->mapped);
    munmap(TAKE(found->real), size);
    memset(found->access, 0, sizeof found->access);
    REQUIRE(mmap(address_of(found), size, PROT_NONE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) !=
            MAP_FAILED);
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr ptr, size_t size) {
    LOCKED;
    REQUIRE(region_at(ptr) && !region_at(ptr)->real && region_at(ptr)->bytes == size);
    return free_region(ptr);
}
