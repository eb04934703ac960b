"""What the extension calls for objects that it does not know itself.

A SchemaError from here is the end of a sentence: the extension puts the field's path in front.
"""

import functools
import logging
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from ._errors import SchemaError
from ._results import LabelledList, LabelledTuple
from ._shards import as_shard as as_shard
from ._shards import is_dtensor

_DL_CUDA = 2


class DeviceArray:
    """A read-only array on a GPU, for any library's `from_dlpack`. Its data is complete."""

    def __init__(self, memory: object, ordinal: int) -> None:
        self._memory, self._ordinal = memory, ordinal

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DL_CUDA, self._ordinal

    def __dlpack__(self, **_: object) -> object:
        from . import _core

        return _core.export_array(self._memory)


def current_stream(ordinal: int) -> int:
    torch = sys.modules.get("torch")
    return int(torch.cuda.current_stream(ordinal).cuda_stream) if torch and torch.cuda.is_initialized() else 0


def log(message: bytes) -> None:
    logging.getLogger("rlshm").warning("%s", message.decode(errors="backslashreplace"))


def error_text(error: object) -> bytes:
    """For other ranks."""
    text = f"{type(error).__name__}: {error}" if isinstance(error, BaseException) else str(error)
    return text.replace("\0", r"\x00").encode(errors="backslashreplace")


def labelled(sequence: list[Any] | tuple[Any, ...]) -> Any:
    return LabelledList(sequence) if isinstance(sequence, list) else LabelledTuple(sequence)


@functools.cache
def torch_exchanges() -> bool:
    """Imports torch, and tells whether the extension can reach its tensors without Python."""
    import torch

    from . import _core

    exchange = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    return exchange is not None and _core.use_torch(torch.Tensor, torch.nn.Parameter, exchange)


def torch_from_capsule(capsule: Any) -> Any:
    from torch.utils.dlpack import from_dlpack

    return from_dlpack(capsule)


def tensors_changed(tensors: list[Any]) -> None:
    sys.modules["torch"].autograd.graph.increment_version(tensors)


def stored_dtype(dtype: Any) -> int:
    """The code of a NumPy or torch type, or of its name."""
    from . import _core

    name = dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    if name not in _core.DTYPES:
        raise SchemaError(f"has the type {name}, which rlshm does not store")
    return _core.DTYPES[name]


@functools.cache
def numpy_dtype(name: str) -> Any:
    try:
        import ml_dtypes
    except ImportError:
        raise SchemaError(f'NumPy has no {name}: install ml_dtypes, or use framework="torch"') from None
    return np.dtype(getattr(ml_dtypes, name))


def as_dict(value: Any, in_place: bool) -> dict[Any, Any] | None:
    """The entries of a TensorDict or another mapping; None for anything else."""
    if not isinstance(value, Mapping):
        return None
    tensordict = sys.modules.get("tensordict")
    if tensordict is None or not isinstance(value, tensordict.TensorDictBase):
        return dict(value)
    if in_place and isinstance(value, tensordict.LazyStackedTensorDict):
        raise SchemaError("is a lazy stack, whose entries are copies: call contiguous() on it")
    return {k: v.tolist() if tensordict.utils.is_non_tensor(v) else v for k, v in value.items()}


def as_array(value: Any, in_place: bool) -> Any:
    """A plain NumPy array, a plain tensor or a DLPack capsule. With `in_place`, of the same memory."""
    torch = sys.modules.get("torch")
    if is_dtensor(value):
        raise SchemaError(
            "is a DTensor, which only publish() and pull() take: pass its to_local() or full_tensor()"
        )
    if torch is not None and isinstance(value, torch.Tensor):
        return _plain_tensor(torch, value, in_place)
    if isinstance(value, np.ndarray):
        if not value.dtype.isnative and in_place:
            raise SchemaError("has another byte order than this machine")
        return np.asarray(value, dtype=value.dtype.newbyteorder("="))
    if hasattr(value, "__dlpack__"):
        return _capsule(value)
    if not in_place and isinstance(value, np.generic | float | list | tuple):
        try:
            return np.asarray(value)
        except (ValueError, TypeError, RuntimeError) as error:
            raise SchemaError(f"is not a regular array: {error}") from None
    if torch is not None and isinstance(value, torch.nn.Module):
        raise SchemaError("is a module inside a tree: pass its state_dict(), or put it in a ModuleDict")
    wanted = "arrays that can be written in place" if in_place else "arrays and plain values"
    raise SchemaError(f"is of type {type(value).__name__}, and a tree is dicts, lists and tuples of {wanted}")


def _capsule(value: Any) -> Any:
    kind, ordinal = value.__dlpack_device__() if hasattr(value, "__dlpack_device__") else (None, 0)
    # The producer makes that stream wait for the array. 1 is DLPack's name for the default stream.
    stream = {"stream": current_stream(ordinal) or 1} if kind == _DL_CUDA else {}
    try:
        try:
            return value.__dlpack__(max_version=(1, 0), **stream)
        except TypeError:  # how a producer from before DLPack 1 answers
            return value.__dlpack__(**stream)
    except (BufferError, RuntimeError) as error:
        raise SchemaError(f"cannot be exported through DLPack: {error}") from None


def _plain_tensor(torch: Any, tensor: Any, in_place: bool) -> Any:
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise SchemaError(f"is a {type(tensor).__name__}, which has no plain memory of its own")
    if torch.nn.parameter.is_lazy(tensor):
        raise SchemaError("is not initialised: run the lazy module once first")
    if tensor.device.type not in ("cpu", "cuda"):
        raise SchemaError(f"is on {tensor.device}: move it to the CPU or a CUDA device first")
    if tensor.layout != torch.strided or tensor.is_nested or (in_place and tensor.is_neg()):
        raise SchemaError("is not a dense tensor")
    stored_dtype(tensor.dtype)
    plain = tensor.detach().as_subclass(torch.Tensor).resolve_neg()
    return plain if torch_exchanges() else _capsule(plain)
