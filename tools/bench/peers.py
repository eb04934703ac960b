"""The replay buffers that rlshm is compared with, each filled to its capacity."""

import logging
import multiprocessing
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cpprb
import numpy as np
from torch.distributed import rpc
from torchrl.data import LazyTensorStorage, PrioritizedSampler, ReplayBuffer, SliceSampler

from .rows import Rows, as_tensordict, flattened, small_rows

logging.getLogger("torchrl").setLevel(logging.WARNING)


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
    flat = flattened(rows)
    buffer = (cpprb.PrioritizedReplayBuffer if prioritized else cpprb.ReplayBuffer)(
        capacity, {k: {"shape": v.shape[1:] or 1, "dtype": v.dtype} for k, v in flat.items()}
    )
    for _ in range(capacity // len(rows["action"])):
        buffer.add(**flat)
    return buffer


def torchrl_buffer(rows: Rows, capacity: int, slices: int | None = None, prioritized: bool = False) -> Any:
    """The plain ReplayBuffer, which is faster than TensorDictReplayBuffer."""
    sampler = SliceSampler(num_slices=slices, end_key=("next", "done")) if slices else None
    sampler = PrioritizedSampler(capacity, alpha=0.6, beta=0.4) if prioritized else sampler
    buffer = ReplayBuffer(storage=LazyTensorStorage(capacity), sampler=sampler)
    batch = as_tensordict(rows)
    for _ in range(capacity // len(batch)):
        buffer.extend(batch)
    return buffer


_served: dict[str, Any] = {}


def _extend(name: str, batch: Any) -> None:
    _served[name].extend(batch)


def _sample(name: str, count: int) -> Any:
    return _served[name].sample(count)


def join_rpc(name: str, rank: int, directory: str) -> None:
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{directory}/store", num_worker_threads=2)
    rpc.init_rpc(name, rank=rank, world_size=2, rpc_backend_options=options)


def _serve(directory: str, capacity: int) -> None:
    rows = small_rows(capacity)
    _served.update(rows=torchrl_buffer(rows, capacity), slices=torchrl_buffer(rows, capacity, slices=4))
    join_rpc("buffer", 1, directory)
    rpc.shutdown()


class RemoteBuffer:
    """A TorchRL buffer of small rows in another process, reached over torch RPC."""

    def __init__(self, name: str) -> None:
        self.name = name

    def extend(self, batch: Any) -> None:
        rpc.rpc_sync("buffer", _extend, (self.name, batch))

    def sample(self, count: int) -> Any:
        return rpc.rpc_sync("buffer", _sample, (self.name, count))


@contextmanager
def remote_buffers(capacity: int) -> Iterator[tuple[RemoteBuffer, RemoteBuffer]]:
    """Yields two remote buffers: one that samples rows, and one that samples four slices."""
    with tempfile.TemporaryDirectory() as directory:
        server = multiprocessing.get_context("spawn").Process(
            target=_serve, args=(directory, capacity), daemon=True
        )
        server.start()
        join_rpc("trainer", 0, directory)
        try:
            yield RemoteBuffer("rows"), RemoteBuffer("slices")
        finally:
            rpc.shutdown()
            server.join()
