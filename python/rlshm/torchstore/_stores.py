"""This process's attachments to stores, and the values under their keys."""

import contextlib
import hashlib
import os
from typing import Any

import torch

from .. import _job
from .._errors import NotFound, SchemaError, SupervisorGone
from .._group import Group
from .._meshes import MeshGroups
from .._supervisor import Supervisor, serve

DEFAULT_TORCHSTORE_NAME = "TorchStore"
"""The name of the job that is used when a call has no `store_name`."""
# A value with DTensors is published as weights. Its key in the store holds a dict with only this key.
_IN_WEIGHTS = "rlshm.torchstore.weights"


def _weights_name(key: str) -> str:
    return f"torchstore-{hashlib.sha256(os.fsencode(key)).hexdigest()[:32]}"


def _is_in_weights(value: Any) -> bool:
    return isinstance(value, dict) and _IN_WEIGHTS in value


class Store:
    """A job's stored values, some of which are weights."""

    def __init__(self, name: str, socket: str | None = None) -> None:
        self.job = _job.attach(name, socket=socket, framework="torch")
        self.ranks: Group | None = None  # the ranks that initialized the store together
        self._meshes = MeshGroups(self.job.handle, "rlshm.torchstore")

    def _drop_weights(self, key: str) -> None:
        with contextlib.suppress(NotFound):
            self.job.remove(_weights_name(key), force=True)

    def put_whole(self, key: str, value: Any) -> None:
        self.job.put(key, value)
        self._drop_weights(key)

    def put_sharded(self, key: str, value: Any) -> None:
        with self._meshes.of(value, None) as ranks:
            if ranks is not None:
                ranks.barrier()  # Every rank's earlier delete is over after this.
            self.job.weights(_weights_name(key)).publish([value], group=ranks)
            if ranks is None or ranks.rank == 0:
                self.job.put(key, {_IN_WEIGHTS: None})
            if ranks is not None:
                ranks.barrier()

    def view(self, key: str) -> Any:
        for _ in range(2):
            if not _is_in_weights(value := self.job.view(key)):
                return value
            with contextlib.suppress(NotFound):  # The value has just been replaced.
                weights: Any = _job.open(f"{self.job.handle}/{_weights_name(key)}", framework="torch")
                return weights.view()[0]
        raise NotFound(f'key "{key}" was deleted while it was put')

    def copy_directly(self, key: str, target: torch.Tensor | None) -> tuple[bool, Any]:
        """Returns whether the job's own `get` could give the value, and then the value."""
        with contextlib.suppress(SchemaError, NotFound):
            if not _is_in_weights(value := self.job.get(key, into=target)):
                return True, value
        return False, None

    def delete(self, key: str) -> None:
        self.job.delete(key)
        self._drop_weights(key)


attached: dict[str, Store] = {}
started: list[Supervisor] = []


def store_named(name: str) -> Store:
    if name not in attached:
        attached[name] = Store(name)
    return attached[name]


def attach_or_serve(name: str) -> Store:
    """Attaches to a store, at a new private supervisor if none runs and $RLSHM_SOCKET is unset."""
    try:
        return store_named(name)
    except SupervisorGone:
        if "RLSHM_SOCKET" in os.environ:
            raise
    started.append(serve())
    return store_named(name)
