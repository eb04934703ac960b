"""TorchRL's multi-process collector fills a shared buffer with pixel rows, and the main process samples it.

The peer is TorchRL's own buffer with `shared=True`. Each of two workers steps 16 environments, which cost
little, as vectorised emulators do. Each frame is sampled eight times, as in DQN.
"""

import logging
import time
from typing import Any

import torch
from torchrl.collectors import MultiSyncCollector
from torchrl.data import Categorical, Composite, LazyTensorStorage, ReplayBuffer, Unbounded
from torchrl.envs import EnvBase

import rlshm.torchrl

from .compare import at_best_threads, compare

WORKERS, ENVS, STEPS = 2, 16, 32
FRAMES_PER_BATCH = WORKERS * ENVS * STEPS
CAPACITY, BATCH, REPLAY_RATIO = 10 * FRAMES_PER_BATCH, 256, 8


class Screens(EnvBase):  # type: ignore[misc]
    """A batch of environments that show stacks of four Atari-sized frames, and never end."""

    def __init__(self) -> None:
        super().__init__(batch_size=[ENVS])
        self.observation_spec = Composite(
            pixels=Unbounded((ENVS, 4, 84, 84), dtype=torch.uint8), shape=[ENVS]
        )
        self.action_spec = Categorical(6, (ENVS,))
        self.reward_spec = Unbounded((ENVS, 1))
        self.screens = torch.randint(256, (ENVS, 4, 84, 84), dtype=torch.uint8)

    def _reset(self, tensordict: Any = None, **_: Any) -> Any:
        return self.full_done_spec.zero().set("pixels", self.screens.clone())

    def _step(self, tensordict: Any) -> Any:
        return self._reset().set("reward", torch.ones(ENVS, 1))

    def _set_seed(self, seed: int | None) -> None:
        pass


def frames_a_second(buffer: Any, seconds: float) -> float:
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    collector = MultiSyncCollector(
        [Screens] * WORKERS, frames_per_batch=FRAMES_PER_BATCH, replay_buffer=buffer
    )
    try:
        batches = iter(collector)
        while len(buffer) < CAPACITY:  # Both sides are timed with a full buffer.
            next(batches)

        def rate_in(seconds: float) -> float:
            frames, began = 0, time.monotonic()
            while time.monotonic() - began < seconds:
                next(batches)
                frames += FRAMES_PER_BATCH
                for _ in range(FRAMES_PER_BATCH * REPLAY_RATIO // BATCH):
                    batch = buffer.sample(BATCH)
            assert batch["next", "pixels"].shape == (BATCH, 4, 84, 84)
            return frames / (time.monotonic() - began)

        return at_best_threads(rate_in, seconds)
    finally:
        collector.shutdown()


def with_rlshm(seconds: float) -> float:
    with rlshm.serve():
        table = rlshm.attach("collector").table("replay", CAPACITY)
        return frames_a_second(rlshm.torchrl.ReplayBuffer(table, ndim=2), seconds)


def with_shared(seconds: float) -> float:
    """The plain ReplayBuffer, which is faster than TensorDictReplayBuffer."""
    return frames_a_second(ReplayBuffer(storage=LazyTensorStorage(CAPACITY, ndim=2), shared=True), seconds)


if __name__ == "__main__":
    sides = {"rlshm": with_rlshm, "shared": with_shared}
    compare("bench.programs.torchrl_collector", __doc__, sides, "frames a second")
