"""Arrays and streams on the driver of tests/doubles/, for a process that has it in its library path."""

import ctypes as c
from contextlib import contextmanager

import numpy as np

import rlshm._convert

cuda = c.CDLL("libcuda.so.1")
CODES = {"i": 0, "u": 1, "f": 2, "b": 6}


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


def stream_of(ordinal):
    return c.c_void_p(rlshm._convert.current_stream(ordinal))


class OnGpu:
    """With `transposed`, it is column-major there."""

    def __init__(self, values, ordinal=0, transposed=False):
        self.ordinal, self.order, pointer = ordinal, "F" if transposed else "C", c.c_uint64()
        values = np.asarray(values, order=self.order)
        with on(ordinal):
            assert cuda.cuMemAlloc_v2(c.byref(pointer), c.c_size_t(max(values.nbytes, 1))) == 0
        axes = c.c_int64 * values.ndim
        self.tensor = Tensor(
            pointer.value,
            2,
            ordinal,
            values.ndim,
            CODES[values.dtype.kind],
            8 * values.itemsize,
            1,
            axes(*values.shape),
            axes(*(stride // values.itemsize for stride in values.strides)),
        )
        self.write(values)

    def write(self, values):
        """Only queues it."""
        data = values.tobytes(self.order)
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
