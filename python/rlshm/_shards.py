"""Shards: the parts of an array that is divided among several ranks."""

import math
import numbers
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ._errors import SchemaError


@dataclass(frozen=True, eq=False)
class Shard:
    """One rank's part of a larger array, for `Weights.publish` and `Weights.pull`. A DTensor needs none."""

    local: Any
    """This rank's part of the array."""
    shape: Sequence[int]
    """The shape of the whole array."""
    offset: Sequence[int] | int
    """The index in the whole array at which `local` starts, on each axis.

    One number is an index into the flattened array, as for a ZeRO partition. `local` is then flat too, and
    the padding that makes equal partitions is left out. `pull` and streams take such shards.
    """


def is_dtensor(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def _chunk(indexes: range, count: int, which: int) -> range:
    size = -(-len(indexes) // count)  # as torch.chunk, so the last may be short or empty
    return indexes[which * size : (which + 1) * size]


def _runs_of(runs: list[range], wanted: range) -> list[range]:
    """Lays the runs end to end, and returns the parts of them at the positions `wanted`."""
    found, passed = [], 0
    for run in runs:
        if part := run[max(wanted.start - passed, 0) : max(wanted.stop - passed, 0)]:
            found.append(part)
        passed += len(run)
    return found


def _dtensor_shard(tensor: Any) -> Shard:
    """Finds the block of the whole tensor that this rank's part of a DTensor is."""
    mesh, local = tensor.device_mesh, tensor.detach().to_local()
    if (coordinate := mesh.get_coordinate()) is None:
        raise SchemaError("is a DTensor of a mesh that this rank is not in")
    axes = [[range(extent)] for extent in tensor.shape]
    for count, which, placement in zip(mesh.shape, coordinate, tensor.placements, strict=True):
        if placement.is_replicate():
            continue
        if not hasattr(placement, "dim"):
            raise SchemaError(f"is a DTensor that is {placement!r}: redistribute it first")
        runs, pieces = axes[placement.dim], int(getattr(placement, "split_factor", 1))
        own = (
            _chunk(_chunk(range(sum(map(len, runs))), pieces, piece), count, which) for piece in range(pieces)
        )
        axes[placement.dim] = [run for wanted in own for run in _runs_of(runs, wanted)]
    spans = [runs[-1].stop - runs[0].start if runs else 0 for runs in axes]
    if spans != [sum(map(len, runs)) for runs in axes] or spans != list(local.shape):
        raise SchemaError(
            f"is a DTensor whose shard by {tensor.placements} is not one block: redistribute it first"
        )
    return Shard(local, tensor.shape, [runs[0].start if runs else 0 for runs in axes])


def shard_of(value: Any) -> Shard | None:
    if is_dtensor(value):
        return _dtensor_shard(value)
    return value if isinstance(value, Shard) else None


def _flat_range(shard: Shard, start: int) -> Shard:
    elements = math.prod(shard.shape)
    if getattr(shard.local, "ndim", None) != 1:
        raise SchemaError("is a shard with one number as its offset=, so its array must have one axis")
    size = len(shard.local)
    # Partitions of `size` elements come from at most this many ranks, whose last ends the padding.
    if size > 1 and start + size > max(elements, (elements - 1) // (size - 1) * size):
        raise SchemaError(
            f"is a shard of {size} elements from {start} on, which is more than an array of {elements} "
            "and the padding of equal partitions"
        )
    return Shard(shard.local[: max(elements - start, 0)], [elements], [min(start, elements)])


def as_shard(value: Any, takes_ranges: bool) -> tuple[Any, Any] | None:
    """Returns (the local array, the whole shape and the offset as one int64 array), or None for no shard."""
    if (shard := shard_of(value)) is None:
        return None
    if isinstance(shard.offset, numbers.Integral):
        if not takes_ranges:
            raise SchemaError("is a range of a flattened array, which only a stream takes: pass like= too")
        shard = _flat_range(shard, int(shard.offset))
    offset: Any = shard.offset
    try:
        box = np.array([*shard.shape, *offset] or np.zeros(0, np.int64))
        return shard.local, box.astype(np.int64, casting="safe")
    except (TypeError, ValueError):
        raise SchemaError("is a shard whose shape= or offset= is not whole numbers") from None


def mesh_ranks(tree: Any) -> set[int]:
    """Returns the ranks in the meshes of all the DTensors in a tree."""
    if "torch.distributed.tensor" not in sys.modules:
        return set()
    meshes, waiting, seen = {}, [tree], set()
    while waiting:
        node = waiting.pop()
        if isinstance(node, Mapping | list | tuple) and id(node) not in seen:
            seen.add(id(node))
            waiting.extend(node.values() if isinstance(node, Mapping) else node)
        elif is_dtensor(node):
            meshes[id(node.device_mesh)] = node.device_mesh
    return {rank for mesh in meshes.values() for rank in mesh.mesh.flatten().tolist()}
