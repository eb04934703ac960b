"""The helpers that the extension calls, by name, for objects that it does not convert itself.

The extension imports this module, so this module must not import the extension. The text of a SchemaError
raised here is the end of a sentence: the extension puts the field's path in front.
"""

import functools
import logging
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ._errors import Error, SchemaError
from ._jax import jax_array as jax_array
from ._named import named_tuple as named_tuple
from ._pytrees import is_jax_array as is_jax_array
from ._pytrees import node_entries, readable
from ._results import BatchedDict
from ._results import labelled as labelled
from ._shards import as_shard as as_shard
from ._shards import is_dtensor
from ._types import Stored as Stored
from ._types import as_typed as as_typed
from ._types import from_stored as from_stored
from ._types import is_pending

DL_CUDA = 2
# These libraries hand out writable DLPack capsules of arrays that must never change.
_IMMUTABLE_ARRAYS = ("jax", "jaxlib", "tensorflow")
_NUL_IN_KEY = b"\xc0\x80"
_MASKED = "is a masked array, and rlshm stores no mask: pass its filled() and its mask as two arrays"


class DeviceArray:
    """A read-only array on a GPU, to pass to any library's `from_dlpack`.

    Its data is complete, so no stream needs to wait for it.
    """

    def __init__(self, export: Callable[[], object], ordinal: int) -> None:
        self._export, self._ordinal = export, ordinal  # `export` makes a new DLPack capsule on each call.

    def __dlpack_device__(self) -> tuple[int, int]:
        return DL_CUDA, self._ordinal

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy:
            raise BufferError("a DeviceArray makes no copy: import it without copy=True, and copy the result")
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError(
                f"this DeviceArray is on cuda:{self._ordinal}: import it there, and move the result"
            )
        return self._export()


def current_stream(ordinal: int) -> int:
    """Returns torch's current CUDA stream on a GPU, or 0, the default stream, if torch does not use CUDA."""
    torch = sys.modules.get("torch")
    if not torch or not torch.cuda.is_initialized() or ordinal >= torch.cuda.device_count():
        return 0
    return int(torch.cuda.current_stream(ordinal).cuda_stream)


def tensor_allocator(ordinal: int, dtype: str) -> Callable[[tuple[int, ...]], Any]:
    """Returns a function that makes an empty tensor of a given shape on a GPU."""
    import torch

    if not torch.cuda.is_available():
        raise Error("this PyTorch cannot use CUDA")
    allocator: Callable[..., Any] = torch.empty(
        0, dtype=getattr(torch, dtype), device=f"cuda:{ordinal}"
    ).new_empty
    return allocator


def log(message: bytes) -> None:
    logging.getLogger("rlshm").warning("%s", message.decode(errors="backslashreplace"))


def error_text(error: object) -> bytes:
    """Returns an error or a message as text that C can pass to other processes."""
    text = f"{type(error).__name__}: {error}" if isinstance(error, BaseException) else str(error)
    return text.replace("\0", r"\x00").encode(errors="backslashreplace")


def encode_text(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def encode_key(key: str) -> bytes:
    return encode_text(key).replace(b"\0", _NUL_IN_KEY)


def decode_key(key: bytes) -> str:
    return key.replace(_NUL_IN_KEY, b"\0").decode(errors="surrogatepass")


def encode_integer(number: int) -> bytes:
    return hex(number).encode()  # Python limits the length of decimal text.


def decode_integer(text: bytes) -> int:
    return int(text, 16)


def torch_exchange_api() -> tuple[type, type, object, object] | None:
    """Imports torch, and returns what the extension needs of it. None if it lacks DLPack's C exchange API."""
    import torch

    exchange = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    if exchange is None:
        return None
    return torch.Tensor, torch.nn.Parameter, exchange, torch.autograd.graph.increment_version


def tensordict_types(entries: str, *others: str) -> tuple[type, type] | None:
    """Returns (TensorDict, Tensor) if a new TensorDict has just these attributes, the first being a dict."""
    import torch
    from tensordict import TensorDict

    state = vars(TensorDict({}, [1]))
    own = {name for name, value in state.items() if getattr(TensorDict, name, ...) is not value}
    is_known = {entries} <= own <= {entries, *others} <= state.keys() | vars(TensorDict).keys()
    return (TensorDict, torch.Tensor) if is_known and type(state[entries]) is dict else None


def torch_to_capsule(tensor: Any, in_place: bool) -> Any:
    """Exports a tensor if torch has no exchange API.

    8-bit floats, which its DLPack may lack, go as bytes.
    """
    torch = sys.modules["torch"]
    if in_place:  # The extension cannot see the tensor behind a capsule, so autograd is told here.
        torch.autograd.graph.increment_version([tensor])
    if tensor.is_floating_point() and tensor.element_size() == 1:
        tensor = tensor.view(torch.uint8)
    # Unlike __dlpack__(), to_dlpack() takes a tensor on a GPU that is not the current one.
    return torch.utils.dlpack.to_dlpack(tensor)


def torch_from_capsule(capsule: Any, dtype: str | None) -> Any:
    """Makes a tensor from a DLPack capsule. With `dtype`, the capsule's bytes are viewed as that type."""
    import torch

    tensor = torch.utils.dlpack.from_dlpack(capsule)
    return tensor if dtype is None else tensor.view(getattr(torch, dtype))


def point_at(parameter: Any, data: Any) -> None:
    """Makes a parameter use the memory of `data`.

    A tensor made under inference mode has no version counter, so a parameter's data must have been made in
    the same mode as the parameter. If it was not, an alias is made in that mode.
    """
    torch = sys.modules["torch"]
    if parameter.is_inference() == data.is_inference():
        parameter.data = data
        return
    with torch.inference_mode(parameter.is_inference()):
        alias = torch.empty(0, dtype=data.dtype, device=data.device)
        parameter.data = alias.set_(data.untyped_storage(), data.storage_offset(), data.shape, data.stride())


def dtype_name(dtype: Any) -> str:
    """Returns the name of a NumPy or torch type, such as "float32". A name is returned as it is."""
    return dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")


@functools.cache
def numpy_dtype(name: str) -> Any:
    """Returns the dtype for a type that NumPy has only through ml_dtypes, such as bfloat16."""
    try:
        import ml_dtypes
    except ImportError:
        raise SchemaError(f'NumPy has no {name}: install ml_dtypes, or use framework="torch"') from None
    return np.dtype(getattr(ml_dtypes, name))


def as_dict(value: Any, in_place: bool) -> dict[Any, Any] | None:
    """Returns the entries of a TensorDict, another mapping or a pytree node as a dict, or else None."""
    if not isinstance(value, Mapping):
        return None if in_place else node_entries(value)
    tensordict = sys.modules.get("tensordict")
    if tensordict is None or not isinstance(value, tensordict.TensorDictBase):
        return dict(value)
    if in_place and isinstance(value, tensordict.LazyStackedTensorDict):
        raise SchemaError("is a lazy stack, whose entries are copies: call contiguous() on it")

    def plain(entry: Any) -> Any:
        is_one_text = isinstance(entry, tensordict.NonTensorData) and isinstance(entry.data, str)
        return entry.data if is_one_text else entry.tolist()

    return {k: plain(v) if tensordict.utils.is_non_tensor(v) else v for k, v in value.items()}


def batch_size_of(mapping: Any) -> Any:
    """Returns a TensorDict's batch size as an int64 array, and None for another mapping."""
    tensordict = sys.modules.get("tensordict")
    if isinstance(mapping, BatchedDict) or (tensordict and isinstance(mapping, tensordict.TensorDictBase)):
        return np.array(mapping.batch_size, np.int64)
    return None


def batch_as_dict(entries: dict[Any, Any], batch_size: bytes) -> BatchedDict:
    return BatchedDict(entries, np.frombuffer(batch_size, np.int64).tolist())


def tensordict_of_entries(entries: dict[str, Any], batch_size: bytes) -> Any:
    """Makes a TensorDict from its entries and its int64 batch size: the reverse of `as_dict`."""
    import torch
    from tensordict import NonTensorData, NonTensorStack, TensorDict

    def non_tensor(value: Any, axes: list[int]) -> Any:
        if not axes or not axes[0] or not isinstance(value, list) or len(value) != axes[0]:
            return NonTensorData(value, batch_size=axes)
        return NonTensorStack(*(non_tensor(each, axes[1:]) for each in value))

    axes = np.frombuffer(batch_size, np.int64).tolist()
    return TensorDict(
        {
            key: value if isinstance(value, torch.Tensor | TensorDict) else non_tensor(value, axes)
            for key, value in entries.items()
        },
        batch_size=axes,
    )


def refuse_masked(value: Any) -> None:
    """Raises for a masked array, also inside a list, since NumPy would silently drop its mask."""
    if (ma := sys.modules.get("numpy.ma")) is None:
        return
    if isinstance(value, ma.MaskedArray):
        raise SchemaError(_MASKED)
    if isinstance(value, list | tuple) and not set(map(type, value)) <= {bool, int, float, np.ndarray}:
        for each in value:
            refuse_masked(each)


def as_array(value: Any, in_place: bool) -> Any:
    """Converts a value to a plain NumPy array, a DLPack capsule, or (a plain tensor, its dtype).

    With `in_place`, the result has the value's own memory.
    """
    if not in_place and is_jax_array(value):
        value = readable(value)
        return value if isinstance(value, np.ndarray) else _capsule(value)
    torch = sys.modules.get("torch")
    if is_dtensor(value):
        raise SchemaError(
            "is a DTensor, which only publish() and pull() take: pass its to_local() or full_tensor()"
        )
    if torch is not None and isinstance(value, torch.Tensor):
        return _plain_tensor(torch, value, in_place), value.dtype
    if isinstance(value, np.ndarray):
        refuse_masked(value)
        if not value.dtype.isnative and in_place:
            raise SchemaError("has another byte order than this machine")
        return np.asarray(value, dtype=value.dtype.newbyteorder("="))
    if hasattr(value, "__dlpack__"):
        if in_place:
            _refuse_immutable(value)
        return _capsule(value)
    if not in_place and isinstance(value, np.generic | float | list | tuple):
        try:
            array = np.asarray(value)
        except (ValueError, TypeError, RuntimeError) as error:
            raise SchemaError(f"is not a regular array: {error}") from None
        refuse_masked(value)
        return array
    if torch is not None and isinstance(value, torch.nn.Module):
        raise SchemaError("is a module inside a tree: pass its state_dict(), or put it in a ModuleDict")
    wanted = "arrays that can be written in place" if in_place else "arrays and plain values"
    raise SchemaError(
        f"is of type {type(value).__name__}, and a tree is dicts, lists and tuples of {wanted}; "
        "outside tables, rlshm.register() adds other types"
    )


def _refuse_immutable(value: Any) -> None:
    array = getattr(value.__dlpack__, "__self__", value)  # A wrapper may forward the method.
    for kind in type(array).__mro__:
        if (library := kind.__module__.partition(".")[0]) in _IMMUTABLE_ARRAYS:
            raise SchemaError(
                f"is an immutable {library.removesuffix('lib')} array, which other arrays may share: "
                "read into NumPy arrays and convert those, or get a new tree with weights.get(like=)"
            )


def _capsule(value: Any) -> Any:
    kind, ordinal = value.__dlpack_device__() if hasattr(value, "__dlpack_device__") else (None, 0)
    # The producer makes the given stream wait for the array. 1 is DLPack's name for the default stream.
    stream = {"stream": current_stream(ordinal) or 1} if kind == DL_CUDA else {}
    try:
        try:
            return value.__dlpack__(max_version=(1, 0), **stream)
        except TypeError:  # A producer from before DLPack 1 has no max_version.
            return value.__dlpack__(**stream)
    except (BufferError, RuntimeError) as error:
        raise SchemaError(f"cannot be exported through DLPack: {error}") from None


def _plain_tensor(torch: Any, tensor: Any, in_place: bool) -> Any:
    if is_pending(tensor):
        tensor = tensor.wait()
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise SchemaError(f"is a {type(tensor).__name__}, which has no plain memory of its own")
    if torch.nn.parameter.is_lazy(tensor):
        raise SchemaError("is not initialised: run the lazy module once first")
    if tensor.device.type not in ("cpu", "cuda"):
        raise SchemaError(f"is on {tensor.device}: move it to the CPU or a CUDA device first")
    if tensor.layout != torch.strided or tensor.is_nested or (in_place and tensor.is_neg()):
        raise SchemaError("is not a dense tensor")
    return tensor.detach().as_subclass(torch.Tensor).resolve_neg()
