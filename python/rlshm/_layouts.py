"""Turning the `like=` of a stream into a tree of arrays that have only shapes, types and ties."""

import numbers
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from ._convert import dtype_name, numpy_dtype
from ._errors import SchemaError
from ._models import State, as_module, state_to_publish
from ._shards import Shard, is_dtensor
from ._types import is_packed, unpack


def _placeholder(shape: Any, dtype: Any) -> Any:
    """Makes an array with one element of memory, at an address of its own."""
    name, torch = dtype_name(dtype), sys.modules.get("torch")
    if torch is not None and isinstance(getattr(torch, name, None), torch.dtype):
        return torch.empty((), dtype=getattr(torch, name), device="cpu").expand(tuple(shape))
    return np.broadcast_to(np.empty((), name if name in np.sctypeDict else numpy_dtype(name)), tuple(shape))


def _is_shape(value: Any) -> bool:
    return isinstance(value, tuple | list) and all(isinstance(each, numbers.Integral) for each in value)


class Layout:
    """The keys, shapes, types and ties of a version, read from a module, a mapping or pairs."""

    state: State
    original: Any
    """The tree as it was given, with its DTensors."""
    untyped: set[Any]
    """The keys that came with a shape alone, and so count as float32."""

    def __init__(self, like: Any, dtype: Any) -> None:
        self.untyped = set()
        self._by_identity: dict[Any, Any] = {}
        # Even with no casts, the state is to mark a module's buffers, on whose values ranks need not agree.
        casts = {} if dtype is None else dtype
        given = state_to_publish(like, casts) if as_module(like) is not None else State(self._as_dict(like))
        self.original, shown = given.tree, len(given.tree) - given.hidden
        tree = {}
        for position, (key, value) in enumerate(given.tree.items()):
            try:
                tree[key] = self._entry(key, value) if position < shown else value
            except (TypeError, ValueError, AttributeError, RuntimeError) as error:
                raise SchemaError(f"like= has no valid shape and type for {key!r}: {error}") from None
        self.state = given._replace(tree=tree)

    @staticmethod
    def _as_dict(like: Any) -> dict[Any, Any]:
        if isinstance(like, Mapping):
            return dict(like)
        try:
            return dict((each.name, each) if hasattr(each, "name") else each for each in like)
        except (TypeError, ValueError):
            raise SchemaError(
                f"like= is a module, a dict or pairs of names and shapes, not a {type(like).__name__}"
            ) from None

    def _entry(self, key: Any, value: Any) -> Any:
        if _is_shape(value):
            self.untyped.add(key)
            return _placeholder(value, "float32")
        if isinstance(value, tuple | list) and len(value) == 2 and _is_shape(value[0]):
            return _placeholder(*value)
        return self._node(value)

    def _node(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: self._node(child) for key, child in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self._node, value))
        if is_packed(value):
            packed = unpack(value)
            return packed._replace(tree=self._node(packed.tree))
        if isinstance(value, Shard):
            return self._tied_by(id(value), value.shape, value.local.dtype)
        if is_dtensor(value):
            return self._tied_by(id(value), value.shape, value.dtype)
        if getattr(value, "is_meta", False):  # A state dict has a detached tensor for each name.
            identity = value.untyped_storage()._cdata, value.storage_offset(), value.shape, value.stride()
            return self._tied_by(identity, value.shape, value.dtype)
        if hasattr(value, "shape") and hasattr(value, "dtype") and not hasattr(value, "__array__"):
            return _placeholder(value.shape, value.dtype)
        return value

    def _tied_by(self, identity: Any, shape: Any, dtype: Any) -> Any:
        if identity not in self._by_identity:
            self._by_identity[identity] = _placeholder(shape, dtype)
        return self._by_identity[identity]
