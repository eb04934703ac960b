"""Replay buffers for Stable-Baselines3: `SAC(..., replay_buffer_class=rlshm.sb3.ReplayBuffer)`."""

from ._buffer import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from ._hindsight import HerReplayBuffer

__all__ = ["DictReplayBuffer", "HerReplayBuffer", "NStepReplayBuffer", "ReplayBuffer"]
