"""A replay buffer and a weight sync scheme that TorchRL's collectors and losses accept."""

from ._buffer import ReplayBuffer
from ._weight_sync import WeightSyncScheme

__all__ = ["ReplayBuffer", "WeightSyncScheme"]
