"""Filling a caller's tensors from a stored value, after checking that all of it fits."""

from collections.abc import Mapping
from typing import Any

import torch

from .._errors import SchemaError
from .._named import sequence_like
from .._shards import shard_of


def check_fit(target: Any, stored: Any, path: str) -> None:
    if target.shape != stored.shape:
        raise SchemaError(f"{path} has the shape {list(stored.shape)}, not {list(target.shape)}")
    if target.dtype != stored.dtype and not (target.is_floating_point() and stored.is_floating_point()):
        raise SchemaError(f"{path} is {stored.dtype}, not {target.dtype}")


def part_of(stored: Any, offsets: Any, shape: Any, path: str) -> Any:
    box = tuple(slice(at, at + size) for at, size in zip(offsets, shape, strict=False))
    fits = isinstance(stored, torch.Tensor) and len(offsets) == len(shape) == stored.ndim
    if not fits or min(offsets, default=0) < 0 or stored[box].shape != tuple(shape):
        raise SchemaError(f"{path} has no part of the shape {list(shape)} at {list(offsets)}")
    return stored[box]


def _structure(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"a list of {len(value)}"
    kinds = {torch.Tensor: "a tensor", Mapping: "a dict", torch.nn.Module: "a module"}
    return next((words for kind, words in kinds.items() if isinstance(value, kind)), "a plain value")


def _merged(target: Any, stored: Any, strict: bool, path: str, copies: list[tuple[Any, Any]]) -> Any:
    """Returns the stored tree, with the target's tensors in place of its own where the target has them.

    Those tensors are not filled yet: each (target, source) is added to `copies`.
    """
    wanted = _structure(target)
    if wanted not in (_structure(stored), "a plain value") and (strict or wanted == "a module"):
        raise SchemaError(f"{path} is {_structure(stored)}, and cannot fill {wanted}")
    if isinstance(stored, torch.Tensor):
        if not isinstance(target, torch.Tensor):
            return stored.clone()
        check_fit(target, stored, path)
        if shard := shard_of(target):
            stored = part_of(stored, shard.offset, shard.local.shape, path)
        copies.append((shard.local if shard else target.detach(), stored))
        return target
    if isinstance(stored, dict):
        given = target if isinstance(target, Mapping) else {}
        if strict and given and (differing := given.keys() ^ stored.keys()):
            raise SchemaError(
                f"{path} and the state dict to fill differ in the keys {sorted(map(str, differing))}"
            )
        return {
            key: _merged(given.get(key), each, strict, f"{path}.{key}", copies)
            for key, each in stored.items()
        }
    if isinstance(stored, list | tuple):
        listed = (
            target
            if isinstance(target, list | tuple) and len(target) == len(stored)
            else [None] * len(stored)
        )
        return sequence_like(
            stored, (_merged(*pair, strict, path, copies) for pair in zip(listed, stored, strict=True))
        )
    return stored


def filled(target: Any, stored: Any, strict: bool, path: str) -> Any:
    """Returns a private copy of a stored tree, in the target's tensors where the target has them."""
    copies: list[tuple[Any, Any]] = []
    value = _merged(target, stored, strict, path, copies)
    for into, source in copies:
        into.copy_(source)
    return value
