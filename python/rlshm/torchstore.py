"""torchstore's API over a job's store: `import rlshm.torchstore as ts`.

A `store_name` is a job, at $RLSHM_SOCKET or at this user's supervisor. Where there is no supervisor,
`initialize()` starts a private one. Values with DTensors are stored as weights, so every rank of their mesh
puts them, and they can be read in any layout.
"""

import asyncio
import contextlib
import hashlib
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from . import _job
from ._errors import Denied, Error, NotFound, SchemaError, SupervisorGone
from ._meshes import MeshGroups
from ._named import sequence_like
from ._shards import mesh_ranks, shard_of
from ._supervisor import Supervisor, serve

__all__ = [
    "delete",
    "exists",
    "get",
    "get_batch",
    "get_state_dict",
    "initialize",
    "keys",
    "put",
    "put_batch",
    "put_state_dict",
    "shutdown",
]

DEFAULT_TORCHSTORE_NAME = "TorchStore"
"""The name of the job that is used when a call has no `store_name`."""
# A value with DTensors is published as weights. Its key in the store holds a dict with only this key.
_IN_WEIGHTS = "rlshm.torchstore.weights"

_jobs: dict[str, _job.Job] = {}
_meshes: dict[str, MeshGroups] = {}
# One thread, so that all ranks put their DTensors in the order of their calls.
_in_order = ThreadPoolExecutor(1, "rlshm.torchstore")
_started: list[Supervisor] = []


class _NoStateDict(Error, RuntimeError):
    pass


def _store(name: str) -> _job.Job:
    if name not in _jobs:
        _jobs[name] = _job.attach(name, framework="torch")
        _meshes[name] = MeshGroups(_jobs[name].handle, "rlshm.torchstore")
    return _jobs[name]


def _weights_name(key: str) -> str:
    return f"torchstore-{hashlib.sha256(os.fsencode(key)).hexdigest()[:32]}"


def _drop_weights(key: str, store_name: str) -> None:
    with contextlib.suppress(NotFound):
        _store(store_name).remove(_weights_name(key), force=True)


def _put_whole(key: str, value: Any, store_name: str) -> None:
    _store(store_name).put(key, value)
    _drop_weights(key, store_name)


def _put_sharded(key: str, value: Any, store_name: str) -> None:
    job = _store(store_name)
    with _meshes[store_name].of(value, None) as ranks:
        if ranks is not None:
            ranks.barrier()  # Every rank's earlier delete is over after this.
        job.weights(_weights_name(key)).publish([value], group=ranks)
        if ranks is None or ranks.rank == 0:
            job.put(key, {_IN_WEIGHTS: None})
        if ranks is not None:
            ranks.barrier()


def _view(key: str, store_name: str) -> Any:
    job = _store(store_name)
    for _ in range(2):
        value = job.view(key)
        if not (isinstance(value, dict) and _IN_WEIGHTS in value):
            return value
        with contextlib.suppress(NotFound):  # The value has just been replaced.
            weights: Any = _job.open(f"{job.handle}/{_weights_name(key)}", framework="torch")
            return weights.view()[0]
    raise NotFound(f'key "{key}" was deleted while it was put')


def _check_fit(target: Any, stored: Any, path: str) -> None:
    if target.shape != stored.shape:
        raise SchemaError(f"{path} has the shape {list(stored.shape)}, not {list(target.shape)}")
    if target.dtype != stored.dtype and not (target.is_floating_point() and stored.is_floating_point()):
        raise SchemaError(f"{path} is {stored.dtype}, not {target.dtype}")


def _part_of(stored: Any, offsets: Any, shape: Any, path: str) -> Any:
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
        _check_fit(target, stored, path)
        if shard := shard_of(target):
            stored = _part_of(stored, shard.offset, shard.local.shape, path)
        copies.append((shard.local if shard else target.detach(), stored))
        return target
    if isinstance(stored, dict):
        given = target if isinstance(target, Mapping) else {}
        if strict and given and (differing := given.keys() ^ stored.keys()):
            raise SchemaError(
                f"{path} and the state dict to fill differ in the keys {sorted(map(str, differing))}"
            )
        return dict(given) | {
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


def _get(key: str, target: Any, strict: bool, store_name: str) -> Any:
    if target is None or (isinstance(target, torch.Tensor) and not shard_of(target)):
        with contextlib.suppress(SchemaError):  # The value may be in weights, which _view() reads.
            value = _store(store_name).get(key, into=target)
            if not (isinstance(value, dict) and _IN_WEIGHTS in value):
                return value
    copies: list[tuple[Any, Any]] = []
    value = _merged(target, _view(key, store_name), strict, key, copies)
    for into, stored in copies:
        into.copy_(stored)
    return value


def _is_small_tensor(value: Any) -> bool:
    """Whether a value is put sooner than a thread could take it over."""
    return type(value) is torch.Tensor and value.nbytes <= 1 << 20 and value.is_cpu


async def initialize(
    num_storage_volumes: int = 1,
    strategy: Any = None,
    store_name: str = DEFAULT_TORCHSTORE_NAME,
    mesh: Any = None,
) -> None:
    """Attaches to a store, and first starts a private supervisor if none runs and $RLSHM_SOCKET is unset.

    One machine has one volume, so only `store_name` is used.
    """
    try:
        _store(store_name)
    except SupervisorGone:
        if "RLSHM_SOCKET" in os.environ:
            raise
        _started.append(serve())
        _store(store_name)


async def shutdown(store_name: str = DEFAULT_TORCHSTORE_NAME) -> None:
    """Frees everything in a store, as torchstore does, unless another process still uses the store."""
    with contextlib.suppress(Denied):
        _store(store_name).destroy()
    del _jobs[store_name], _meshes[store_name]
    if _started and not _jobs:
        _started.pop().close()


async def put(key: str, value: Any, store_name: str = DEFAULT_TORCHSTORE_NAME) -> None:
    """Stores a tensor, a DTensor or any tree under a key, in place of any value that the key has."""
    if _is_small_tensor(value):
        _put_whole(key, value, store_name)
    elif mesh_ranks(value):
        await asyncio.wrap_future(_in_order.submit(_put_sharded, key, value, store_name))
    else:
        await asyncio.to_thread(_put_whole, key, value, store_name)


async def get(
    key: str,
    inplace_tensor: Any = None,
    tensor_slice_spec: Any = None,
    store_name: str = DEFAULT_TORCHSTORE_NAME,
) -> Any:
    """Returns a key's value, or copies it into `inplace_tensor`. Raises KeyError if the key is missing.

    `tensor_slice_spec` selects a part of a tensor by its `offsets` and `local_shape`.
    """
    if tensor_slice_spec is None:
        return _get(key, inplace_tensor, True, store_name)
    part = _part_of(_view(key, store_name), tensor_slice_spec.offsets, tensor_slice_spec.local_shape, key)
    if inplace_tensor is None:
        return part.clone()
    _check_fit(inplace_tensor, part, f"that part of {key}")
    return inplace_tensor.copy_(part)


async def put_batch(entries: Mapping[str, Any], store_name: str = DEFAULT_TORCHSTORE_NAME) -> None:
    """Calls `put` for each key and value of `entries`."""
    for key, value in dict(entries).items():
        await put(key, value, store_name)


async def get_batch(
    keys: list[str] | Mapping[str, Any], store_name: str = DEFAULT_TORCHSTORE_NAME
) -> dict[str, Any]:
    """Returns a dict of several keys' values. `keys` is a list, or a dict of the tensors to fill."""
    targets = keys if isinstance(keys, Mapping) else dict.fromkeys(keys)
    return {key: await get(key, target, store_name=store_name) for key, target in targets.items()}


async def delete(key: str, store_name: str = DEFAULT_TORCHSTORE_NAME) -> None:
    """Deletes a key and frees its value. Raises KeyError if the key is missing."""
    _store(store_name).delete(key)
    _drop_weights(key, store_name)


async def exists(key: str, store_name: str = DEFAULT_TORCHSTORE_NAME) -> bool:
    """Returns whether a key has a value."""
    return key in _store(store_name)


async def keys(prefix: str | None = None, store_name: str = DEFAULT_TORCHSTORE_NAME) -> list[str]:
    """Returns the stored keys that start with `prefix`, sorted."""
    return _store(store_name).keys(prefix or "")


async def put_state_dict(state_dict: Any, key: str, store_name: str = DEFAULT_TORCHSTORE_NAME) -> None:
    """Stores a state dict under a key, atomically, so that no reader gets a mix of two."""
    await put(key, state_dict, store_name)


async def get_state_dict(
    key: str, user_state_dict: Any = None, strict: bool = True, store_name: str = DEFAULT_TORCHSTORE_NAME
) -> Any:
    """Returns the state dict under a key, and fills the tensors of `user_state_dict` in place.

    With `strict`, the two must have the same keys. Raises RuntimeError if the key is missing.
    """
    try:
        return await asyncio.to_thread(_get, key, user_state_dict, strict, store_name)
    except NotFound as error:
        raise _NoStateDict(str(error)) from None
