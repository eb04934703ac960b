"""The replay buffers that rlshm is compared with, each filled to its capacity."""

import logging
from typing import Any

import numpy as np

from .data import Rows, as_tensordict, flattened


class NumpyBuffer:
    """A private dict of arrays: no sharing and no safety."""

    def __init__(self, rows: Rows, capacity: int) -> None:
        repeats = capacity // len(rows["action"])
        self.columns = {key: np.concatenate([value] * repeats) for key, value in flattened(rows).items()}
        self.capacity = capacity
        self.cursor = 0
        self.random = np.random.default_rng(0)

    def append(self, row: Rows) -> None:
        at = self.cursor
        for key, column in self.columns.items():
            column[at] = row[key]
        self.cursor = (at + 1) % self.capacity

    def extend(self, rows: Rows, count: int) -> None:
        at = self.cursor if self.cursor + count <= self.capacity else 0
        span = slice(at, at + count)
        for key, column in self.columns.items():
            column[span] = rows[key]
        self.cursor = (at + count) % self.capacity

    def sample(self, count: int) -> Rows:
        picks = self.random.integers(self.capacity, size=count)
        return {key: column.take(picks, axis=0) for key, column in self.columns.items()}


def cpprb_buffer(rows: Rows, capacity: int, prioritized: bool = False) -> Any:
    import cpprb

    flat = flattened(rows)
    buffer = (cpprb.PrioritizedReplayBuffer if prioritized else cpprb.ReplayBuffer)(
        capacity, {k: {"shape": v.shape[1:] or 1, "dtype": v.dtype} for k, v in flat.items()}
    )
    for _ in range(capacity // len(rows["action"])):
        buffer.add(**flat)
    return buffer


def torchrl_buffer(rows: Rows, capacity: int, slices: int | None = None, prioritized: bool = False) -> Any:
    """The plain ReplayBuffer, which is faster than TensorDictReplayBuffer."""
    from torchrl.data import LazyTensorStorage, PrioritizedSampler, ReplayBuffer, SliceSampler

    logging.getLogger("torchrl").setLevel(logging.WARNING)
    sampler = SliceSampler(num_slices=slices, end_key=("next", "done")) if slices else None
    sampler = PrioritizedSampler(capacity, alpha=0.6, beta=0.4) if prioritized else sampler
    buffer = ReplayBuffer(storage=LazyTensorStorage(capacity), sampler=sampler)
    batch = as_tensordict(rows)
    for _ in range(capacity // len(batch)):
        buffer.extend(batch)
    return buffer
