"""`rlshm.torchrl.ReplayBuffer`, beside the `TensorDictReplayBuffer` that it stands in for."""

import logging
from typing import Any

import torch
from torchrl.data import LazyTensorStorage, PrioritizedSampler, SliceSampler, TensorDictReplayBuffer

import rlshm.torchrl

from ..data import EPISODE, as_tensordict, pixel_rows, small_rows
from ..measure import Action, Side, with_best_threads
from ..workload import Workload, once

logging.getLogger("torchrl").setLevel(logging.WARNING)

# How to make rows, how many to make, and the capacity.
INPUTS = {"small": (small_rows, 1_000_000, 1_000_000), "pixel": (pixel_rows, 1000, 10_000)}


def tuned(whose: str, action: Action) -> Side:
    return action if whose == "rlshm" else with_best_threads(action)


class TorchRL(Workload):
    """Each side's first argument is "rlshm" or "original"."""

    @once
    def _buffer(self, whose: str, rows: str, draws: str) -> Any:
        make_rows, count, capacity = INPUTS[rows]
        sampler = None
        if draws == "prioritized":
            sampler = PrioritizedSampler(capacity, 0.6, 0.4)
        elif draws == "slices":
            sampler = SliceSampler(num_slices=4, end_key=("next", "done"))
        if whose == "rlshm":
            table = self.job.table(f"{rows}-{draws}", capacity, alpha=getattr(sampler, "alpha", None))
            buffer = rlshm.torchrl.ReplayBuffer(table, sampler=sampler)
        else:
            buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(capacity), sampler=sampler)
        batch = as_tensordict(make_rows(count))
        for _ in range(capacity // count):
            buffer.extend(batch.copy())
        return buffer

    def sample(self, whose: str, rows: str) -> Side:
        buffer = self._buffer(whose, rows, "uniform")
        return tuned(whose, lambda: buffer.sample(256))

    def extend(self, whose: str, rows: str) -> Side:
        buffer, episode = self._buffer(whose, rows, "uniform"), as_tensordict(INPUTS[rows][0](EPISODE))
        return tuned(whose, lambda: buffer.extend(episode))

    def last(self, whose: str, rows: str) -> Side:
        buffer = self._buffer(whose, rows, "uniform")
        return lambda: buffer[-1]

    def prioritized(self, whose: str, rows: str) -> Side:
        buffer, errors = self._buffer(whose, rows, "prioritized"), torch.rand(256)
        return tuned(
            whose, lambda: buffer.update_tensordict_priority(buffer.sample(256).set("td_error", errors))
        )

    def slices(self, whose: str, rows: str) -> Side:
        buffer, episode = self._buffer(whose, rows, "slices"), as_tensordict(INPUTS[rows][0](EPISODE))
        return tuned(whose, lambda: (buffer.extend(episode), buffer.sample(32)))
