"""As much of CUDA's driver API as the checks of its behaviour need, on the first GPU."""

import ctypes as c

cuda = c.CDLL("libcuda.so.1")
u64, SIZE, MARK = c.c_uint64, 64 << 20, b"rlshm"
BY_FD, READ, READ_WRITE = 1, 1, 3
# A CUmemAllocationProp: pinned, shareable by descriptor, on device 0.
PROPERTIES = (c.c_int * 8)(1, BY_FD, 1, 0)


class LegacyHandle(c.Structure):
    _fields_ = [("bytes", c.c_ubyte * 64)]


def call(name, *arguments):
    if code := getattr(cuda, name)(*arguments):
        raise OSError(f"{name} gave {code}")


def outcome(function, *arguments):
    try:
        function(*arguments)
    except OSError as error:
        return str(error)
    return "works"


def make_context():
    context = c.c_void_p()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", c.byref(context), 0)
    call("cuCtxPushCurrent_v2", context)


def granularity():
    unit = u64()
    call("cuMemGetAllocationGranularity", c.byref(unit), PROPERTIES, 1)
    return unit.value


def export():
    memory, fd = u64(), c.c_int()
    call("cuMemCreate", c.byref(memory), u64(SIZE), PROPERTIES, u64(0))
    call("cuMemExportToShareableHandle", c.byref(fd), memory, BY_FD, u64(0))
    call("cuMemRelease", memory)
    return fd.value


def map_fd(fd, access):
    memory, pointer = u64(), u64()
    call("cuMemImportFromShareableHandle", c.byref(memory), u64(fd), BY_FD)
    call("cuMemAddressReserve", c.byref(pointer), u64(SIZE), u64(0), u64(0), u64(0))
    call("cuMemMap", pointer, u64(SIZE), u64(0), memory, u64(0))
    call("cuMemRelease", memory)
    call("cuMemSetAccess", pointer, u64(SIZE), (c.c_int * 3)(1, 0, access), u64(1))
    return pointer.value


def allocate():
    pointer = u64()
    call("cuMemAlloc_v2", c.byref(pointer), u64(SIZE))
    return pointer.value


def export_legacy(pointer):
    handle = LegacyHandle()
    call("cuIpcGetMemHandle", c.byref(handle), u64(pointer))
    return bytes(handle)


def open_legacy(handle):
    pointer = u64()
    call("cuIpcOpenMemHandle_v2", c.byref(pointer), LegacyHandle.from_buffer_copy(handle), 1)
    return pointer.value


def upload(pointer, source=MARK, size=None):
    call("cuMemcpyHtoDAsync_v2", u64(pointer), source, u64(size or len(source)), None)
    call("cuStreamSynchronize", None)
    return pointer


def check_mark(pointer):
    copy = c.create_string_buffer(len(MARK))
    call("cuMemcpyDtoHAsync_v2", copy, u64(pointer), u64(len(MARK)), None)
    call("cuStreamSynchronize", None)
    if copy.raw != MARK:
        raise OSError("other bytes")


def register(address, size, read_only=False):
    call("cuMemHostRegister_v2", c.c_void_p(address), u64(size), 8 if read_only else 0)
