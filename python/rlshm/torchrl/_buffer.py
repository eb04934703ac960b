"""TorchRL's replay buffer, over a table."""

import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import TensorDictReplayBuffer

from .. import _job
from .._errors import Error, SchemaError
from .._options import FieldName
from .._supervisor import EXECUTABLE
from .._table import Table
from ._nesting import markers
from ._sampler import TableSampler
from ._storage import TableStorage, TableWriter

_POLL_S = 0.005
_TRANSFORM_FILE = "transform.t"
_REDUCTIONS = {"max": torch.amax, "min": torch.amin, "mean": torch.mean, "sum": torch.sum}
# The entries that sampling adds, which are not stored when a sample is written back.
_LABELS = ("index", "priority_weight")


def _command(*arguments: Any) -> None:
    ended = subprocess.run([EXECUTABLE, *arguments], capture_output=True, text=True, errors="replace")
    if ended.returncode:
        raise Error(ended.stderr.strip().removeprefix("rlshm: "))


def _rebuild(table: Table, sampler: TableSampler, options: dict[str, Any]) -> "ReplayBuffer":
    return ReplayBuffer(table, sampler=sampler, **options)


class ReplayBuffer(TensorDictReplayBuffer):  # type: ignore[misc]
    """A TorchRL `TensorDictReplayBuffer` that keeps its rows in a table, so any process can use it.

    `sampler` is a TorchRL sampler, whose settings are followed. `n_step`, `gamma` and `reward` are as for
    `Table.sample`, and put the discounts under "gamma". Samples go to `device`, and have their row ids under
    "index".
    """

    table: Table
    """The table that holds the buffer's rows."""
    device: Any
    """The device that samples are copied to, or None for the host."""

    def __init__(
        self,
        table: Table,
        *,
        sampler: Any = None,
        batch_size: int | None = None,
        priority_key: Any = "td_error",
        transform: Any = None,
        prefetch: int | None = None,
        generator: Any = None,
        device: Any = None,
        n_step: int | None = None,
        gamma: float | None = None,
        reward: FieldName | None = None,
    ) -> None:
        if not isinstance(table, Table):
            raise SchemaError(
                f"the first argument is a table, from job.table(), not a {type(table).__name__}"
            )
        self.table = _job.open(table.handle, framework="torch", read_only=table.read_only)
        self.device = device
        if not isinstance(sampler, TableSampler):
            sampler = TableSampler(sampler, self.table, {"n_step": n_step, "gamma": gamma, "reward": reward})
        sampler.table = self.table
        self._made_in, self._seeded_in = os.getpid(), 0
        self._timeout = threading.local()
        self._fields: set[Any] = set()
        super().__init__(
            storage=TableStorage(self.table),
            sampler=sampler,
            writer=TableWriter(self.table, sampler),
            collate_fn=lambda data: data,
            batch_size=batch_size,
            priority_key=priority_key,
            transform=transform,
            prefetch=None if sampler.is_epoch else prefetch,  # Prefetching would run past an epoch's end.
            generator=generator,
        )

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        options = {"batch_size": self._batch_size, "priority_key": self.priority_key, "device": self.device}
        options |= {
            "transform": self._transform if len(self._transform) else None,
            "prefetch": self._prefetch_cap,
        }
        return _rebuild, (self.table, self._sampler, options)

    def share(self, shared: bool = True) -> Self:
        """Marks the buffer as shared between processes, as its rows always are, and returns it.

        TorchRL's own locks stay private to each process, so that no process can die holding a shared one.
        """
        super().share(False)
        self.shared = shared
        if shared and self.initialized:
            self._share_replay_buffer_transform()
        return self

    def _priorities_of(self, data: Any) -> Any:
        values = None if self.table.alpha is None else data.get(self.priority_key, None)
        if values is None or values.ndim == data.ndim:
            return values
        return _REDUCTIONS[self._sampler.reduction](values.detach().flatten(data.ndim), -1)

    def _as_stored(self, rows: Any) -> Any:
        """Adapts rows to the table's fields.

        A table that was imported from TorchRL's dump may have a field for priorities, and has none for nested
        batch sizes.
        """
        if not self._fields and self.table.rows_written:
            self._fields = set(TensorDict(dict(self.table.read([]))).keys(True, True))
        stored = rows.exclude(*_LABELS)
        if self.table.alpha is not None and self.priority_key not in self._fields:
            stored = stored.exclude(self.priority_key)
        elif self.priority_key in self._fields and self.priority_key not in stored.keys(True):
            like = TensorDict(dict(self.table.read([]))).get(self.priority_key)
            stored.set(self.priority_key, like.new_zeros(*rows.shape, *like.shape[1:]))
        sizes = {
            key: value for key, value in markers(rows).items() if not self._fields or key in self._fields
        }
        return stored.clone(False).update(sizes) if sizes else stored

    def _write(self, data: Any, is_step: bool, update_priority: bool = True) -> Any:
        if not isinstance(data, TensorDictBase) or (data.ndim == 0 and not is_step):
            raise SchemaError(
                "add() takes a TensorDict of one step, and extend() one whose last batch axis is time"
            )
        rows = data.unsqueeze(-1) if is_step else data
        if len(self._transform) and (rows := self._transform.inv(rows)) is None:
            return torch.zeros(0, dtype=torch.int64)
        priorities = self._priorities_of(rows) if update_priority else None
        ids = self._writer.write(self._as_stored(rows), priorities)
        ids = ids.squeeze(-1) if is_step and rows.shape[-1] == 1 else ids
        if ids.shape == data.shape and not data.is_locked:
            data.set("index", ids)
        return ids

    def add(self, data: Any) -> Any:
        """Stores one step, of one environment or with the batch size [envs], and returns the id or ids."""
        ids = self._write(data, True)
        return ids if ids.ndim else int(ids)

    def extend(self, tensordicts: Any, *, update_priority: bool | None = None) -> Any:
        """Stores steps with the batch size [time] or [envs, time], each as a row, and returns their ids."""
        return self._write(tensordicts, False, update_priority is not False)

    def sample(
        self,
        batch_size: int | None = None,
        return_info: bool = False,
        *,
        timeout: float | None = None,
        **options: Any,
    ) -> Any:
        """Draws a batch as the buffer's sampler would. Waits until the table has rows to draw."""
        self._timeout.seconds = timeout
        return super().sample(batch_size, return_info, timeout=timeout, **options)

    def _sample(self, batch_size: int) -> tuple[Any, dict[Any, Any]]:
        # The table is seeded from torch, so that torch.manual_seed() holds. A forked child gets another seed.
        if self._seeded_in != os.getpid():
            seed = int(
                torch.randint(2**62, (), generator=self._rng, device=getattr(self._rng, "device", "cpu"))
            )
            self.table.seed(seed if self._made_in == os.getpid() else seed ^ os.getpid())
            self._seeded_in = os.getpid()
        data, info = self._sampler.draw(batch_size, self.device, getattr(self._timeout, "seconds", None))
        return self._transform(data) if len(self._transform) else data, info

    def can_sample(self, batch_size: int | None = None) -> bool:
        """Returns whether the table has any rows, and at least its `min_size`."""
        return len(self) > 0 and len(self) >= (self.table.limits()["min_size"] or 0)

    def wait_until_sampleable(
        self, min_items: int | None = None, timeout: float | None = None, cancel_event: Any = None
    ) -> bool:
        """Waits until `can_sample` is true. Returns False after `timeout`, or once `cancel_event` is set.

        The wait polls, since writers in other processes do not notify this object.
        """
        began = time.monotonic()
        while not self.can_sample():
            if (cancel_event is not None and cancel_event.is_set()) or (
                timeout is not None and time.monotonic() - began >= timeout
            ):
                return False
            time.sleep(_POLL_S)
        return True

    def update_priority(self, index: Any, priority: Any) -> None:
        """Sets the priorities of the rows whose ids are `index`. Does nothing unless the table is
        prioritized.
        """
        if self.table.alpha is not None:
            self.table.update_priorities(index, priority)

    def update_tensordict_priority(self, data: Any) -> None:
        """Sets the priorities of a sampled batch's rows from its `priority_key` entry, if it has one."""
        if (priorities := self._priorities_of(data)) is not None:
            self.table.update_priorities(data.get("index"), priorities)

    def dumps(self, path: str | os.PathLike[str]) -> None:
        """Saves the rows to a directory, in the format that TorchRL's own buffers load.

        An earlier dump there is replaced only once the new one is complete.
        """
        target = Path(path).absolute()
        if target.exists() and any(target.iterdir()) and not (target / "buffer_metadata.json").exists():
            raise SchemaError(f"{target} has other files than a buffer's dump")
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=f"{target.name}.partial-") as scratch:
            _command("export", "--format", "torchrl", self.table.handle, f"{scratch}/new")
            if state := self._transform.state_dict():
                torch.save(state, f"{scratch}/new/{_TRANSFORM_FILE}")
            target.mkdir(exist_ok=True)
            for entry in Path(scratch, "new").iterdir():
                if (target / entry.name).exists():
                    (target / entry.name).rename(Path(scratch, entry.name))
                entry.rename(target / entry.name)

    def loads(self, path: str | os.PathLike[str], *, time_axis: int | None = None) -> None:
        """Fills the table, which must be empty, from a dump.

        `time_axis` is 0 for the dump of a storage with `ndim=2`.
        """
        if len(self):
            raise SchemaError(
                f'table "{self.table.name}" has rows, which others may need: call empty() first'
            )
        if (saved := Path(path, _TRANSFORM_FILE)).exists():
            self._transform.load_state_dict(torch.load(saved, weights_only=True))
        axis = () if time_axis is None else (f"--time-axis={time_axis}",)
        _command("import", self.table.handle, Path(path).absolute(), *axis)
