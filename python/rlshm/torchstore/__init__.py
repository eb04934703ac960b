"""torchstore's API over a job's store: `import rlshm.torchstore as ts`.

A `store_name` is a job, at $RLSHM_SOCKET or at this user's supervisor. Where there is no supervisor,
`initialize()` starts a private one. Values with sharded DTensors are stored as weights, so every rank of
their mesh puts them, and they can be read in any layout.
"""

from . import spmd as spmd
from ._api import (
    client,
    delete,
    delete_batch,
    exists,
    get,
    get_batch,
    get_state_dict,
    init_logging,
    initialize,
    keys,
    put,
    put_batch,
    put_state_dict,
    reset_client,
    shutdown,
)
from ._stores import DEFAULT_TORCHSTORE_NAME as DEFAULT_TORCHSTORE_NAME
from ._strategies import ControllerStorageVolumes, HostStrategy, LocalRankStrategy, TorchStoreStrategy
from .spmd import initialize as initialize_spmd

__all__ = [
    "ControllerStorageVolumes",
    "HostStrategy",
    "LocalRankStrategy",
    "TorchStoreStrategy",
    "client",
    "delete",
    "delete_batch",
    "exists",
    "get",
    "get_batch",
    "get_state_dict",
    "init_logging",
    "initialize",
    "initialize_spmd",
    "keys",
    "put",
    "put_batch",
    "put_state_dict",
    "reset_client",
    "shutdown",
]
