"""Mooncake Store's API over a job's store: `from rlshm.mooncake import MooncakeDistributedStore`."""

from ._bytes import BufferHandle
from ._client import ReplicateConfig
from ._store import MooncakeDistributedStore

__all__ = ["BufferHandle", "MooncakeDistributedStore", "ReplicateConfig"]
