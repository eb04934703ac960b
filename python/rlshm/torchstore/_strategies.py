"""torchstore's ways to choose a storage volume. One machine has one volume, so they all choose that."""

from dataclasses import dataclass
from typing import Any


@dataclass
class TorchStoreStrategy:
    """The base class of the strategies that `initialize` takes."""

    default_transport_type: Any = None
    """How torchstore would move the bytes. Here they are always in shared memory."""


class ControllerStorageVolumes(TorchStoreStrategy):
    """One volume for all processes."""


class HostStrategy(TorchStoreStrategy):
    """One volume for each machine."""


class LocalRankStrategy(TorchStoreStrategy):
    """One volume for each rank. Every rank reads every volume, so a single one gives the same results."""
