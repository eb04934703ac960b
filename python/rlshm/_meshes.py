"""The rank groups that stand for DTensors' meshes."""

import os
import sys
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ._errors import PeerDied
from ._group import Group, join
from ._shards import mesh_ranks

# A process has one seat in each, however many objects want it.
_joined: weakref.WeakValueDictionary[tuple[int, str, str], Group] = weakref.WeakValueDictionary()


def is_one_of_several_ranks() -> bool:
    dist = sys.modules.get("torch.distributed")
    return bool(dist and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1)


class MeshGroups:
    """Caches one rank group for each DTensor mesh."""

    def __init__(self, job_handle: str, purpose: str) -> None:
        self._job_handle, self._purpose = job_handle, purpose
        self._kept: dict[str, Group] = {}

    @contextmanager
    def of(self, tree: Any, timeout: float | None) -> Iterator[Group | None]:
        """None unless several ranks have the tree. One that breaks in the block is joined anew next time."""
        from ._job import open

        ranks = sorted(mesh_ranks(tree))
        if len(ranks) < 2:
            yield None
            return
        name = f"ranks-{zlib.crc32(repr((self._purpose, ranks)).encode()):08x}"
        group = _joined.get(key := (os.getpid(), self._job_handle, name))
        if group is None or group._capsule is None:
            own = ranks.index(sys.modules["torch.distributed"].get_rank())
            group = _joined[key] = join(
                open(self._job_handle, timeout=timeout), name, own, len(ranks), timeout
            )
        self._kept[name] = group
        try:
            yield group
        except (PeerDied, TimeoutError):
            group.close()
            raise
