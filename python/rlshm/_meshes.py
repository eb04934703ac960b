"""Rank groups for the device meshes of DTensors, joined on first use."""

import os
import sys
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from . import _core
from ._errors import PeerDied
from ._group import Group, join
from ._shards import mesh_ranks

# The groups by (pid, job handle, name). A process can hold its rank only once, so its objects share them.
_joined: weakref.WeakValueDictionary[tuple[int, str, str], Group] = weakref.WeakValueDictionary()


def is_one_of_several_ranks() -> bool:
    dist = sys.modules.get("torch.distributed")
    return bool(dist and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1)


class MeshGroups:
    """Caches one rank group for each DTensor mesh."""

    def __init__(self, job_handle: str, purpose: str) -> None:
        self._job_handle, self._purpose = job_handle, purpose
        self._kept: dict[str, Group] = {}  # These references keep the groups in `_joined` alive.

    @contextmanager
    def of(self, tree: Any, timeout: float | None) -> Iterator[Group | None]:
        """Yields the rank group of the tree's DTensors, or None unless they span several ranks.

        If the group breaks inside the `with` block, it is closed, and the next call joins it again.
        """
        ranks = sorted(mesh_ranks(tree))
        if len(ranks) < 2:
            yield None
            return
        name = f"ranks-{zlib.crc32(repr((self._purpose, ranks)).encode()):08x}"
        group = _joined.get(key := (os.getpid(), self._job_handle, name))
        if group is None or group._capsule is None:
            own_rank = ranks.index(sys.modules["torch.distributed"].get_rank())
            _, job_capsule = _core.open_handle(os.fsencode(self._job_handle), False, timeout)
            group = _joined[key] = join(job_capsule, name, own_rank, len(ranks), "numpy", timeout)
        self._kept[name] = group
        try:
            yield group
        except (PeerDied, TimeoutError):
            group.close()
            raise
