"""torchstore's calls."""

import asyncio
import contextlib
import functools
import logging
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import torch

from .._errors import Denied, Error, NotFound, PeerDied, SchemaError
from .._named import sequence_like
from .._shards import is_dtensor, mesh_ranks, shard_of
from . import _entries, _stores
from ._filling import check_fit, filled, part_of
from ._stores import DEFAULT_TORCHSTORE_NAME, Store, store_named

# One thread, so that all ranks put their DTensors in the order of their calls.
_in_order = ThreadPoolExecutor(1, "rlshm.torchstore")


class _NoStateDict(Error, RuntimeError):
    pass


def _map_tensors(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, Mapping):
        return {key: _map_tensors(function, value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return sequence_like(tree, (_map_tensors(function, value) for value in tree))
    return function(tree) if isinstance(tree, torch.Tensor) else tree


def _local_if_whole(tensor: Any) -> Any:
    """Returns a DTensor's local tensor if that is all of it, so that this rank can put it alone."""
    if is_dtensor(tensor) and (
        tensor.device_mesh.size() == 1 or all(placement.is_replicate() for placement in tensor.placements)
    ):
        return tensor.detach().to_local()
    return tensor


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

    One machine has one volume, so the other arguments change no result.
    """
    _stores.attach_or_serve(store_name)


def _leave_together(store: Store) -> None:
    """Waits for all ranks to be done with the store. Rank 0 frees it once the others have left."""
    assert store.ranks is not None
    with contextlib.suppress(PeerDied):
        store.ranks.barrier()
        if store.ranks.rank == 0:
            store.ranks.barrier()
    store.ranks.close()
    if store.ranks.rank == 0:
        store.job.destroy(force=True)


async def shutdown(store_name: str = DEFAULT_TORCHSTORE_NAME) -> None:
    """Frees everything in a store, as torchstore does, unless another process still uses the store.

    After `initialize_spmd`, this waits for all ranks, and then frees the store in any case.
    """
    store = store_named(store_name)
    if store.ranks is not None:
        await asyncio.to_thread(_leave_together, store)
    else:
        with contextlib.suppress(Denied):
            store.job.destroy()
    del _stores.attached[store_name]
    if _stores.started and not _stores.attached:
        _stores.started.pop().close()


async def client(store_name: str = DEFAULT_TORCHSTORE_NAME) -> Any:
    """Returns an object whose methods are this module's calls on keys, for one store."""
    store_named(store_name)
    calls = put, put_batch, get, get_batch, delete, delete_batch, exists, keys
    return SimpleNamespace(
        **{call.__name__: functools.partial(call, store_name=store_name) for call in calls}
    )


def reset_client(store_name: str = DEFAULT_TORCHSTORE_NAME) -> None:
    """Makes the next call attach to the store anew. A store of `initialize_spmd` stays attached."""
    if store_name in _stores.attached and _stores.attached[store_name].ranks is None:
        del _stores.attached[store_name]


def init_logging() -> None:
    """Sends log records to the terminal, from the level in $TORCHSTORE_LOG_LEVEL on, by default INFO."""
    logging.basicConfig(level=os.environ.get("TORCHSTORE_LOG_LEVEL", "INFO").upper())


async def _put(store: Store, key: str, value: Any) -> None:
    # An entry is put and released with no await between, or the release could undo another task's put.
    owners = _entries.owners_of(store, [key]) if isinstance(key, str) and "/" in key else None
    if _is_small_tensor(value):
        store.put_whole(key, value)
    elif mesh_ranks(value) and mesh_ranks(value := _map_tensors(_local_if_whole, value)):
        putting = _in_order.submit(store.put_sharded, key, value)
        if owners:
            putting.result()
        else:
            await asyncio.wrap_future(putting)
    elif owners:
        store.put_whole(key, value)
    else:
        await asyncio.to_thread(store.put_whole, key, value)
    if owners:
        _entries.release(store, [key], owners)


async def put(key: str, value: Any, store_name: str = DEFAULT_TORCHSTORE_NAME) -> None:
    """Stores a tensor, a DTensor or any tree under a key, in place of any value that the key has."""
    await _put(store := store_named(store_name), key, value)
    _entries.unmark(store, key)


async def get(
    key: str,
    inplace_tensor: Any = None,
    tensor_slice_spec: Any = None,
    store_name: str = DEFAULT_TORCHSTORE_NAME,
) -> Any:
    """Returns a key's value, or copies it into `inplace_tensor`. Raises KeyError if the key is missing.

    `tensor_slice_spec` selects a part of a tensor by its `offsets` and `local_shape`.
    """
    store, target = store_named(store_name), inplace_tensor
    if tensor_slice_spec is not None:
        part = part_of(
            _entries.view(store, key), tensor_slice_spec.offsets, tensor_slice_spec.local_shape, key
        )
        if target is None:
            return part.clone()
        check_fit(target, part, f"that part of {key}")
        return target.copy_(part)
    if target is None or (isinstance(target, torch.Tensor) and not shard_of(target)):
        is_copied, value = store.copy_directly(key, target)
        if is_copied and not _entries.is_mark(value):
            return value
    return filled(target, _entries.view(store, key), True, key)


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


def _delete(store: Store, key: str) -> None:
    store.delete(key)
    _entries.unmark(store, key)


async def delete(key: str, store_name: str = DEFAULT_TORCHSTORE_NAME) -> None:
    """Deletes a key, or a whole state dict by its name. Raises KeyError if the key is missing."""
    if not _entries.release(store := store_named(store_name), [key]):
        _delete(store, key)


async def delete_batch(keys: list[str], *, store_name: str = DEFAULT_TORCHSTORE_NAME) -> None:
    """Deletes those of the keys that have a value."""
    if isinstance(keys, str):
        raise TypeError("delete_batch() takes a list of keys, not one key")
    store = store_named(store_name)
    for key in set(keys) - _entries.release(store, keys):
        with contextlib.suppress(NotFound):
            _delete(store, key)


async def exists(key: str, store_name: str = DEFAULT_TORCHSTORE_NAME) -> bool:
    """Returns whether a key has a value, or is the name of a state dict."""
    store = store_named(store_name)
    if "/" not in key:
        return key in store.job
    try:
        _entries.view(store, key)
    except NotFound:
        return False
    return True


async def keys(prefix: str | None = None, store_name: str = DEFAULT_TORCHSTORE_NAME) -> list[str]:
    """Returns the keys, sorted. `prefix` is whole parts between dots, so "v1" gives "v1.w", not "v10.w"."""
    found = _entries.all_keys(store_named(store_name))
    return sorted(key for key in found if prefix is None or f"{key}.".startswith(f"{prefix}."))


def _refuse_rdma(direct_rdma: bool) -> None:
    if direct_rdma:
        raise SchemaError(
            "direct_rdma=True is refused: weights.publish() and bind() share weights with no copy"
        )


async def put_state_dict(
    state_dict: Any,
    key: str,
    store_name: str = DEFAULT_TORCHSTORE_NAME,
    direct_rdma: bool = False,
    transfer_dtype: Any = None,
) -> None:
    """Stores a state dict under a key, atomically, so that no reader gets a mix of two.

    Each entry can also be read as "key/entry". `transfer_dtype` is the type in which floats are stored.
    """
    _refuse_rdma(direct_rdma)
    if transfer_dtype is not None:
        state_dict = _map_tensors(
            lambda each: each.to(transfer_dtype) if each.is_floating_point() else each, state_dict
        )
    await _put(store := store_named(store_name), key, state_dict)
    _entries.mark_state_dict(store, key)


async def get_state_dict(
    key: str,
    user_state_dict: Any = None,
    strict: bool = True,
    store_name: str = DEFAULT_TORCHSTORE_NAME,
    direct_rdma: bool = False,
) -> Any:
    """Returns the state dict under a key, and fills the tensors of `user_state_dict` in place.

    With `strict`, the two must have the same keys. Raises RuntimeError if the key is missing.
    """
    _refuse_rdma(direct_rdma)
    store = store_named(store_name)

    def read() -> Any:
        if user_state_dict is None and (found := store.copy_directly(key, None))[0]:
            return found[1]
        return filled(user_state_dict, _entries.view_state_dict(store, key), strict, key)

    try:
        return await asyncio.to_thread(read)
    except NotFound as error:
        raise _NoStateDict(str(error)) from None
