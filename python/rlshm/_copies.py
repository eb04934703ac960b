"""Making a new tree that is like another, for `Weights.get`.

The new tree starts as plain dicts, lists and tuples of blank arrays, which a pull fills. Then it is built
again from the other tree's own classes.
"""

import copy
import functools
import math
import operator
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from . import _core
from ._convert import as_dict, batch_size_of, tensordict_of_entries
from ._errors import SchemaError
from ._jax import jax_arrays, narrowing
from ._named import is_named_tuple, sequence_like
from ._pytrees import is_random_key, node_entries, node_like
from ._types import Stored, registration_of

_ALIGNMENT = 64  # JAX's CPU backend adopts only memory that is aligned so.
_PLAIN_VALUES = (type(None), int, float, str, bytes, np.generic)


class _Leaf:
    """An array of the tree that is imitated, and the new array in its place."""

    __slots__ = ("is_jax", "like", "new")

    def __init__(self, like: Any, is_jax: bool) -> None:
        self.like, self.is_jax = like, is_jax
        self.new: Any = None


class _Branch:
    """A container of the tree that is imitated, with a plan for each of its children."""

    __slots__ = ("children", "is_pytree", "like")

    def __init__(self, like: Any, children: dict[Any, Any], is_pytree: bool = False) -> None:
        self.like, self.children, self.is_pytree = like, children, is_pytree


class NewTree:
    """A tree with the classes, shapes, types and devices of `like`, and memory of its own."""

    def __init__(self, like: Any, stored: Any) -> None:
        """Where `like` has a number and `stored` an array with no axes, or the reverse, `stored` decides.

        `stored` is None or a view in NumPy arrays. Such an array then becomes a JAX array.
        """
        self._stored = stored
        jax, torch = sys.modules.get("jax"), sys.modules.get("torch")
        self._jax_types = (jax.Array, jax.ShapeDtypeStruct) if jax else ()
        self._other_types = (np.ndarray, torch.Tensor) if torch else (np.ndarray,)
        self._leaves: list[_Leaf] = []
        self._plan = self._plan_of(like, ())
        self._allocate()

    def _plan_of(self, like: Any, path: tuple[Any, ...]) -> Any:
        """Returns a _Leaf, a _Branch or a plain value."""
        entries: Any
        is_pytree = False
        if self._stored is not None and _is_one_number(like):
            like = self._number_as_stored(like, path)
        if type(like) is dict:
            entries = like
        elif (is_jax := isinstance(like, self._jax_types)) or isinstance(like, self._other_types):
            if is_jax and (problem := narrowing(like.dtype)) and not is_random_key(like):
                raise SchemaError(f"{_name(path)} {problem}")
            self._leaves.append(_Leaf(like, is_jax))
            return self._leaves[-1]
        elif isinstance(like, _PLAIN_VALUES):
            return like
        elif found := registration_of(like):
            entries = {found.name: found.to_tree(like)}
        elif isinstance(like, list | tuple):
            entries = dict(enumerate(like))
        elif not isinstance(like, dict) and (entries := node_entries(like)) is not None:
            is_pytree = True
        elif isinstance(like, Mapping):
            entries = as_dict(like, False)
        else:
            raise SchemaError(
                f"{_name(path)} is of type {type(like).__name__}, and get() makes only trees of arrays and "
                "plain values: pull() fills a module"
            )
        children = {key: self._plan_of(child, (*path, key)) for key, child in entries.items()}
        return _Branch(like, children, is_pytree)

    def _number_as_stored(self, like: Any, path: tuple[Any, ...]) -> Any:
        try:
            found = functools.reduce(operator.getitem, path, self._stored)
        except (LookupError, TypeError):
            return like  # The pull names what is missing.
        if not _is_one_number(found) or isinstance(found, int | float) == isinstance(like, int | float):
            return like
        if isinstance(found, np.ndarray):
            return sys.modules["jax"].ShapeDtypeStruct((), found.dtype)
        return found

    def _allocate(self) -> None:
        """Puts the host arrays into one block, which is recycled whole. Many would each be new pages."""
        places, end = [], 0
        for leaf in self._leaves:
            like = leaf.like
            if not leaf.is_jax and not isinstance(like, np.ndarray):
                leaf.new = sys.modules["torch"].empty_like(like)
                continue
            if leaf.is_jax and is_random_key(like):
                like = sys.modules["jax"].eval_shape(sys.modules["jax"].random.key_data, like)
            shape, dtype = like.shape, like.dtype
            places.append((leaf, shape, dtype, end))
            end += -(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        block = _core.recycled_bytes(end)
        for leaf, shape, dtype, offset in places:
            leaf.new = np.ndarray(shape, dtype, block, offset)

    def blank(self) -> Any:
        """Returns the tree to pull into."""
        return _blank(self._plan)

    def finish(self, values: Any) -> Any:
        """Returns the new tree. `values` has the plain values that the pull gave, or is None."""
        own = [leaf for leaf in self._leaves if leaf.is_jax]
        placed = [leaf for leaf in own if _is_placed(leaf.like)]
        free = [leaf for leaf in own if not _is_placed(leaf.like)] if placed else own
        if free:
            _replace(free, jax_arrays([leaf.new for leaf in free], has_steady_shapes=True))
        if placed:
            shardings = [leaf.like.sharding for leaf in placed]
            _replace(placed, sys.modules["jax"].device_put([leaf.new for leaf in placed], shardings))
        return _finished(self._plan, values)


def _name(path: tuple[Any, ...]) -> str:
    return f"field {'.'.join(map(str, path))} of like=" if path else "like="


def _is_one_number(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "shape", None) == ()


def _is_placed(like: Any) -> bool:
    """An array that JAX was free to place stays so, or `jit` would compile its callers again."""
    return bool(getattr(like, "committed", True)) and like.sharding is not None


def _replace(leaves: list[_Leaf], arrays: list[Any]) -> None:
    for leaf, array in zip(leaves, arrays, strict=True):
        is_key = is_random_key(leaf.like)
        leaf.new = sys.modules["jax"].random.wrap_key_data(array, dtype=leaf.like.dtype) if is_key else array


def _blank(plan: Any) -> Any:
    if type(plan) is not _Branch:
        return plan.new if type(plan) is _Leaf else plan
    entries = {key: _blank(child) for key, child in plan.children.items()}
    if type(plan.like) is dict:
        return entries
    if found := registration_of(plan.like):
        return Stored(found.name, entries[found.name], False)
    return sequence_like(plan.like, entries.values()) if isinstance(plan.like, list | tuple) else entries


def _finished(plan: Any, values: Any) -> Any:
    if type(plan) is not _Branch:
        return plan.new if type(plan) is _Leaf else values
    like = plan.like
    if type(like) is not dict and (found := registration_of(like)):
        return found.from_tree(_finished(plan.children[found.name], values))
    entries = {
        key: _finished(child, None if values is None else values[key]) for key, child in plan.children.items()
    }
    if plan.is_pytree:
        return node_like(like, entries.values())
    if isinstance(like, list | tuple):
        return like._make(entries.values()) if is_named_tuple(like) else sequence_like(like, entries.values())  # type: ignore[union-attr]
    if type(like) is not dict and (batch_size := batch_size_of(like)) is not None:
        return like.empty().update(tensordict_of_entries(entries, batch_size.tobytes()))
    if type(like) is dict or not isinstance(like, dict):
        return entries
    made = copy.copy(like)
    made.update(entries)
    return made
