"""A TorchRL storage and a TorchRL writer over a table."""

import contextlib
import itertools
import os
import threading
from typing import Any

import numpy as np
import torch
from torchrl.data.replay_buffers import storages, writers

from .._devices import on_host
from .._errors import SchemaError
from .._table import Table
from .._writer import Writer
from ._nesting import as_tensordict
from ._sampler import TableSampler


class TableStorage(storages.Storage):  # type: ignore[misc]
    """A TorchRL storage whose rows are a table's.

    A row's index is its id modulo the capacity, as in TorchRL's own ring, so an id serves as an index too.
    """

    # Otherwise a collector would write a row of its own, and then empty the buffer.
    initialized = True

    def __init__(self, table: Table) -> None:
        super().__init__(table.capacity, compilable=True)  # TorchRL then makes no lock between processes.
        self.table = table

    def __len__(self) -> int:
        return len(self.table)

    def get(self, index: Any) -> Any:
        """Returns the rows at the given indexes or ids, as a TensorDict."""
        capacity, written = self.table.capacity, self.table.rows_written
        index = index[0] if isinstance(index, tuple) and len(index) == 1 else index
        index = torch.as_tensor(index) if isinstance(index, np.ndarray | list) else index
        if torch.is_tensor(index) and index.dtype != torch.bool and not (index < 0).any():
            ids = index.cpu().long()
            ids = torch.where(ids < capacity, ids + (written - 1 - ids).clamp(0) // capacity * capacity, ids)
        else:
            ids = self.table.ids()
            ids = ids.roll(int((ids >= written - written % capacity).sum()))[index]
        batch = self.table.read(ids)
        return as_tensordict({**batch, "index": batch.ids}, batch.ids.shape)

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        """Raises SchemaError, since a stored row never changes."""
        raise SchemaError("the rows of a table never change: extend it with new ones")

    def contains(self, item: Any) -> Any:
        """Returns whether an index is below the number of stored rows."""
        return (item >= 0) & (item < len(self))

    def _empty(self) -> None:
        self.table.clear()

    def state_dict(self) -> dict[str, Any]:
        """Raises SchemaError, since a table is saved by a checkpoint or a dump."""
        raise SchemaError("a table has no state dict: use job.checkpoint(), or the buffer's dumps()")

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Raises SchemaError, as `state_dict` does."""
        self.state_dict()


def _end_episodes(writer: Writer, where: Any) -> None:
    for env in np.flatnonzero(where).tolist():
        # A table with no episodes refuses this. It reports that again when slices are asked for.
        with contextlib.suppress(SchemaError):
            writer.end_episode(env)


class TableWriter(writers.Writer):  # type: ignore[misc]
    """A TorchRL writer that stores steps in a table, and starts an episode wherever the sampler sees one.

    As in TorchRL's buffers, the order of the calls is the order of the rows, whichever threads make them.
    """

    def __init__(self, table: Table, sampler: TableSampler) -> None:
        super().__init__()
        self.table, self._sampler = table, sampler
        self._writer: Writer | None = None
        self._last_trajectories: Any = None
        self._locks: dict[int, threading.Lock] = {}  # by process, since a fork may copy one that is held

    def __getstate__(self) -> dict[str, Any]:
        return dict(super().__getstate__()) | {"_locks": {}}

    @property
    def _write_count(self) -> int:
        return self.table.rows_written

    def _starts(self, data: Any, shape: tuple[int, int]) -> Any:
        """Returns where an episode starts that the table's own fields do not show, as [envs, time + 1]."""

        def column(key: Any) -> Any:
            values = data.get(key, None)
            return None if values is None else on_host(values).reshape(*shape, -1)

        starts = np.zeros((shape[0], shape[1] + 1), bool)
        trajectories = next((ids for ids in map(column, self._sampler.traj_keys) if ids is not None), None)
        if trajectories is not None:
            last = trajectories[:, :1] if self._last_trajectories is None else self._last_trajectories
            starts[:, :-1] = (np.diff(trajectories, axis=1, prepend=last) != 0).any(-1)
            self._last_trajectories = trajectories[:, -1:].copy()
        for key in self._sampler.end_keys:
            if key != ("next", "done") and (ends := column(key)) is not None:
                starts[:, 1:] |= ends.any(-1)
        if starts.any() and (done := column(("next", "done"))) is not None:
            starts[:, 1:] &= ~done.any(-1)
        return starts

    def write(self, data: Any, priority: Any) -> Any:
        """Stores steps with the batch size [time] or [..., time], and returns their ids in that shape."""
        if 0 in data.shape:
            return torch.zeros(data.shape, dtype=torch.int64)
        shape = data.shape
        ids: list[Any] = []
        if data.ndim > 2:
            data, priority = data.flatten(0, -2), None if priority is None else priority.flatten(0, -2)
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            try:
                self._write_episodes(data, priority, ids)
            except BaseException as error:
                if getattr(error, "ids", None) is not None:  # the ids of the piece that failed
                    ids.append(error.ids)  # type: ignore[attr-defined]
                if ids:
                    tried = torch.cat(ids, -1)
                    whole = torch.nn.functional.pad(tried, (0, shape[-1] - tried.shape[-1]), value=-1)
                    error.ids = whole.reshape(shape)  # type: ignore[attr-defined]
                raise
        written = torch.cat(ids, -1) if len(ids) > 1 else ids[0]
        return written.reshape(shape) if len(shape) > 2 else written

    def _write_episodes(self, data: Any, priority: Any, ids: list[Any]) -> None:
        """Writes in pieces, cut wherever an episode starts, and appends each piece's ids to `ids`."""
        envs, steps = data.shape[0] if data.ndim == 2 else None, data.shape[-1]
        if self._writer is None or self._writer.envs != envs:
            self._writer, self._last_trajectories = self.table.writer(envs), None
        writer, starts = self._writer, self._starts(data, (envs or 1, steps))
        if not starts.any():
            ids.append(writer.extend(data, priority=priority))
            return
        cuts = [0, *(np.flatnonzero(starts[:, 1:-1].any(0)) + 1).tolist(), steps]
        for first, end in itertools.pairwise(cuts):
            _end_episodes(writer, starts[:, first])
            part = data if len(cuts) == 2 else data[..., first:end]
            ids.append(writer.extend(part, priority=None if priority is None else priority[..., first:end]))
        _end_episodes(writer, starts[:, steps])

    def add(self, data: Any) -> Any:
        """Stores one step of each environment, and returns the ids."""
        return self.write(data.unsqueeze(-1), None).squeeze(-1)

    def extend(self, data: Any) -> Any:
        """Stores steps whose last batch axis is time, and returns their ids."""
        return self.write(data, None)

    def _empty(self, empty_write_count: bool = True) -> None:
        self._last_trajectories = None

    def state_dict(self) -> dict[str, Any]:
        """Returns an empty dict, since the writer's state is the table's."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores nothing, since the writer's state is the table's."""

    def dumps(self, path: Any) -> None:
        """Saves nothing, since the writer's state is the table's."""

    def loads(self, path: Any) -> None:
        """Loads nothing, since the writer's state is the table's."""
