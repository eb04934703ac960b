"""Arrays and streams on the driver of tests/doubles/, for a process that has it in its library path."""

import ctypes as c
from contextlib import contextmanager

import ml_dtypes  # noqa: F401
import numpy as np
from rows import tree_map

import rlshm._convert

cuda = c.CDLL("libcuda.so.1")
# DLPack's codes, by the name of a type or else by its kind.
CODES = {"i": 0, "u": 1, "f": 2, "b": 6, "bfloat16": 4, "float8_e4m3fn": 10, "float8_e5m2": 12}

ALLOCATED = []


class Tensor(c.Structure):
    _fields_ = [
        ("data", c.c_uint64),
        ("kind", c.c_int),
        ("ordinal", c.c_int),
        ("ndim", c.c_int),
        ("code", c.c_uint8),
        ("bits", c.c_uint8),
        ("lanes", c.c_uint16),
        ("shape", c.POINTER(c.c_int64)),
        ("strides", c.POINTER(c.c_int64)),
        ("rest", c.c_uint64 * 3),
    ]


new_capsule = c.PYFUNCTYPE(c.py_object, c.c_void_p, c.c_char_p, c.c_void_p)(("PyCapsule_New", c.pythonapi))
in_capsule = c.PYFUNCTYPE(c.POINTER(Tensor), c.py_object, c.c_char_p)(("PyCapsule_GetPointer", c.pythonapi))


@contextmanager
def on(ordinal):
    context = c.c_void_p()
    cuda.cuDevicePrimaryCtxRetain(c.byref(context), ordinal)
    cuda.cuCtxPushCurrent_v2(context)
    yield
    cuda.cuCtxPopCurrent_v2(c.byref(context))


def use_new_stream(ordinal):
    """As `torch.cuda.set_stream` would."""
    stream = c.c_void_p()
    with on(ordinal):
        cuda.cuStreamCreate(c.byref(stream), 1)
    rlshm._convert.current_stream = lambda asked: stream.value if asked == ordinal else 0
    return stream


def variable(name):
    """One of the double's fake_ variables."""
    return (c.c_long if name.endswith("bytes") else c.c_int).in_dll(cuda, f"fake_{name}")


def allocate_like_torch():
    """Makes the new batches of a job with framework="torch" out of OnGpu arrays, full of ones."""

    def allocator(ordinal, dtype):
        return lambda shape: OnGpu(np.ones(shape, dtype), ordinal)

    rlshm._convert.tensor_allocator = allocator


def synchronize(ordinal=0):
    with on(ordinal):
        assert cuda.cuCtxSynchronize() == 0


class Graph:
    """Captures the current stream's work within `with`, in the global mode, as `torch.cuda.graph` does."""

    def __init__(self, ordinal=0):
        self.ordinal, self.graph = ordinal, c.c_void_p()

    def __enter__(self):
        self.stream = stream_of(self.ordinal)
        assert cuda.cuStreamBeginCapture_v2(self.stream, 0) == 0
        return self

    def __exit__(self, *error):
        assert cuda.cuStreamEndCapture(self.stream, c.byref(self.graph)) == 0, "the capture was ruined"

    def replay(self):
        with on(self.ordinal):
            assert cuda.cuGraphLaunch(self.graph, stream_of(self.ordinal)) == 0


def stream_of(ordinal):
    return c.c_void_p(rlshm._convert.current_stream(ordinal))


class OnGpu:
    """With `transposed`, it is column-major there."""

    def __init__(self, values, ordinal=0, transposed=False):
        self.ordinal, self.order, pointer = ordinal, "F" if transposed else "C", c.c_uint64()
        values = np.asarray(values, order=self.order)
        with on(ordinal):
            assert cuda.cuMemAlloc_v2(c.byref(pointer), c.c_size_t(max(values.nbytes, 1))) == 0
        ALLOCATED.append((ordinal, pointer))
        axes = c.c_int64 * values.ndim
        self.tensor = Tensor(
            pointer.value,
            2,
            ordinal,
            values.ndim,
            CODES.get(values.dtype.name) or CODES[values.dtype.kind],
            8 * values.itemsize,
            1,
            axes(*values.shape),
            axes(*(stride // values.itemsize for stride in values.strides)),
        )
        self.write(values)

    def __getitem__(self, rows):
        """Its first rows."""
        self.tensor.shape[0] = rows.stop
        return self

    def write(self, values):
        """Only queues it."""
        if not (data := values.tobytes(self.order)):
            return
        with on(self.ordinal):
            cuda.cuMemcpyHtoDAsync_v2(
                c.c_uint64(self.tensor.data), data, c.c_size_t(len(data)), stream_of(self.ordinal)
            )

    def __dlpack_device__(self):
        return 2, self.ordinal

    def __dlpack__(self, **_):
        return new_capsule(c.addressof(self.tensor), b"dltensor", None)


def queue_read(array):
    """A NumPy array that has the values once the stream has got there."""
    capsule = array.__dlpack__()
    tensor = in_capsule(capsule, b"dltensor").contents
    dtype = "?" if tensor.code == 6 else f"{'iuf'[tensor.code] if tensor.code < 3 else 'u'}{tensor.bits // 8}"
    values = np.zeros(tensor.shape[: tensor.ndim], dtype, getattr(array, "order", "C"))
    if not values.size:
        return values
    with on(tensor.ordinal):
        cuda.cuMemcpyDtoHAsync_v2(
            c.c_void_p(values.ctypes.data),
            c.c_uint64(tensor.data),
            c.c_size_t(values.nbytes),
            stream_of(tensor.ordinal),
        )
    return values


def to_host(tree):
    if isinstance(tree, dict):
        return {key: to_host(value) for key, value in tree.items()}
    if isinstance(tree, np.ndarray):
        return tree.copy()
    values, ordinal = queue_read(tree), tree.__dlpack_device__()[1]
    with on(ordinal):
        cuda.cuStreamSynchronize(stream_of(ordinal))
    return values


def place(tree, ordinal, **options):
    """None is the host."""
    if isinstance(tree, dict):
        return {key: place(value, ordinal, **options) for key, value in tree.items()}
    return tree if ordinal is None else OnGpu(tree, ordinal, **options)


def batch_like(example, count, ordinal=0, **labels):
    """An `out=` for a mirror, whose rows are like `example`."""
    batch = rlshm.Batch(
        place(
            tree_map(lambda leaf: np.ones((count, *np.shape(leaf)), np.asarray(leaf).dtype), example), ordinal
        )
    )
    for name, dtype in {"ids": np.int64, **labels}.items():
        setattr(batch, name, OnGpu(np.ones(count, dtype), ordinal))
    return batch


def free_arrays():
    """Frees every OnGpu, since each makes the double's kernels slower."""
    while ALLOCATED:
        ordinal, pointer = ALLOCATED.pop()
        with on(ordinal):
            cuda.cuMemFree_v2(pointer)
