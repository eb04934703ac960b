"""Shared-memory replay tables, weights and rollouts for reinforcement learning on one machine."""

# Only the binding uses `_variable`. Were it imported on first use, a fork meanwhile would hang the child.
from . import _core, _variable  # noqa: F401
from ._convert import DeviceArray
from ._cursor import Cursor
from ._description import Field
from ._devices import gpu_count, release_gpu_memory
from ._draft import Draft
from ._errors import (
    Corrupt,
    Denied,
    Error,
    NoSpace,
    NotFound,
    PeerDied,
    SchemaError,
    StageError,
    SupervisorGone,
    Timeout,
)
from ._group import Group
from ._job import Job, PendingCheckpoint, attach, open
from ._lease import Lease, Rollouts
from ._mirror import Mirror
from ._mix import Mix, mix
from ._queue import Queue
from ._results import Batch, View
from ._shards import Shard
from ._shared import SharedTree
from ._supervisor import Supervisor, jobs, serve, status
from ._table import Table
from ._types import register
from ._weights import Weights
from ._writer import Writer

__version__ = _core.VERSION

__all__ = [
    "Batch",
    "Corrupt",
    "Cursor",
    "Denied",
    "DeviceArray",
    "Draft",
    "Error",
    "Field",
    "Group",
    "Job",
    "Lease",
    "Mirror",
    "Mix",
    "NoSpace",
    "NotFound",
    "PeerDied",
    "PendingCheckpoint",
    "Queue",
    "Rollouts",
    "SchemaError",
    "Shard",
    "SharedTree",
    "StageError",
    "Supervisor",
    "SupervisorGone",
    "Table",
    "Timeout",
    "View",
    "Weights",
    "Writer",
    "attach",
    "gpu_count",
    "jobs",
    "mix",
    "open",
    "register",
    "release_gpu_memory",
    "serve",
    "status",
]

# Tracebacks and reprs show the public names.
for _name in __all__:
    globals()[_name].__module__ = __name__
