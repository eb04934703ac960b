"""Replay tables."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from . import _core
from ._common import Framework, Shared, to_tensordict, whole_number
from ._devices import HOST, device_code, empty_batch, prefetched
from ._errors import SchemaError

_ALL_ENVS = -1


def _batch_as_tensordict(batch: Any) -> Any:
    result = to_tensordict(batch, batch.ids.shape)
    result.ids = batch.ids
    return result


class Table(Shared):
    """A ring of rows that many processes write and sample at once. See `Job.table`.

    Each Table object is one writer: the rows that go through it are one stream of episodes.
    """

    def __init__(self, capsule: Any, framework: Framework, read_only: bool) -> None:
        name, handle, _ = _core.table_describe(capsule)
        super().__init__(capsule, name, handle, framework, read_only)
        self._is_tensordict = framework == "tensordict"

    @property
    def capacity(self) -> int:
        return _core.table_describe(self._capsule)[2]

    def __len__(self) -> int:
        return _core.table_size(self._capsule, None)

    def __bool__(self) -> bool:
        return True  # also when empty

    def append(self, row: Any, *, timeout: float | None = None) -> int:
        """Stores one row, a tree of arrays and numbers, and returns its id."""
        return _core.table_append(self._capsule, row, timeout)

    def extend(self, rows: Any, *, timeout: float | None = None) -> Any:
        """Stores consecutive rows, whose leading axis is time, and returns their ids."""
        return _core.table_extend(self._capsule, rows, self._is_torch, timeout)

    def end_episode(self, *, timeout: float | None = None) -> None:
        """Starts a new episode with the next row, for a reset that no field shows."""
        _core.end_episode(self._capsule, None, 0, timeout)

    def writer(self, envs: int) -> "Writer":
        """A writer for a vector environment, with one stream for each environment."""
        return Writer(self, envs)

    def sample(
        self, batch_size: int, *, out: Any = None, device: Any = None, timeout: float | None = None
    ) -> Any:
        """Draws rows uniformly, with replacement. Waits for the first row.

        The result has their ids in `.ids`. `out`, an earlier result, is filled instead of a new one.
        With `device`, the copy to that GPU is queued on the current stream; the ids stay on the host.
        """
        if device is not None and out is None:
            out = self._batch_on(device, (batch_size,), timeout)
        batch = _core.table_sample(self._capsule, batch_size, None, out, self._is_torch, timeout)
        return _batch_as_tensordict(batch) if self._is_tensordict and out is None else batch

    def sample_slices(
        self,
        num_slices: int,
        slice_len: int,
        *,
        out: Any = None,
        device: Any = None,
        timeout: float | None = None,
    ) -> Any:
        """Draws runs of consecutive rows of one episode, each valid one equally likely. Waits for one.

        Leaves and `.ids` are [num_slices, slice_len, ...].
        """
        if slice_len is None:
            raise SchemaError("slice_len= must be a number of rows")
        if device is not None and out is None:
            out = self._batch_on(device, (num_slices, slice_len), timeout)
        batch = _core.table_sample(self._capsule, num_slices, slice_len, out, self._is_torch, timeout)
        return _batch_as_tensordict(batch) if self._is_tensordict and out is None else batch

    def _batch_on(self, device: Any, lead: tuple[int, ...], timeout: float | None) -> Any:
        code = device_code(device)
        if code == HOST:
            return None
        if not self._is_torch:
            raise SchemaError(
                'device= makes tensors: attach with framework="torch", or pass arrays on the GPU as out='
            )
        shape = tuple(whole_number(extent, "the size of a sample", 0) for extent in lead)
        batch = empty_batch(_core.table_blank(self._capsule, timeout), shape, code)
        return _batch_as_tensordict(batch) if self._is_tensordict else batch

    def batches(
        self, batch_size: int, *, slice_len: int | None = None, device: Any = None, prefetch: int = 2
    ) -> Iterator[Any]:
        """Samples without end, drawn `prefetch` ahead on a thread, and sent to a GPU on their own stream.

        With `slice_len`, each is `batch_size` slices.
        """

        def draw(timeout: float) -> Any:
            if slice_len is None:
                return self.sample(batch_size, device=where, timeout=timeout)
            return self.sample_slices(batch_size, slice_len, device=where, timeout=timeout)

        code = HOST if device is None else device_code(device)
        where = None if code == HOST else code - 1  # "cuda" is this thread's device, not the other's
        return prefetched(draw, code if self._is_torch else HOST, whole_number(prefetch, "prefetch=", 1))

    def ids(self, *, timeout: float | None = None) -> Any:
        """The ids of the stored rows, oldest first."""
        return _core.table_ids(self._capsule, self._is_torch, timeout)

    def read(self, ids: Any, *, timeout: float | None = None) -> Any:
        """The rows with these ids, in their shape. NotFound if one is no longer stored."""
        wanted = np.asarray(ids)
        if wanted.ndim > 2 or (wanted.size > 0 and wanted.dtype.kind not in "iu"):
            raise SchemaError(
                f"ids are integers with at most two axes, not {wanted.dtype}{list(wanted.shape)}"
            )
        batch = _core.table_read(self._capsule, wanted.astype(np.int64, order="C"), self._is_torch, timeout)
        return _batch_as_tensordict(batch) if self._is_tensordict else batch

    def seed(self, seed: int) -> None:
        """Makes this object's samples repeatable. A forked child is unseeded."""
        _core.table_seed(self._capsule, operator.index(seed))


class Writer:
    """Writes the steps of a vector environment. See `Table.writer`."""

    def __init__(self, table: Table, envs: int) -> None:
        self.table = table
        self.envs = whole_number(envs, "envs=", 1)
        self._capsule = _core.writer_open(table._capsule, self.envs)

    def append(self, rows: Any, mask: Any = None, *, timeout: float | None = None) -> Any:
        """Stores one step, [envs, ...], leaving out the environments where `mask` is false.

        Returns the ids, with -1 for those left out.
        """
        return self._write(False, rows, mask, timeout)

    def extend(self, rows: Any, mask: Any = None, *, timeout: float | None = None) -> Any:
        """Stores several steps, [envs, steps, ...]. `mask` and the result are [envs, steps]."""
        return self._write(True, rows, mask, timeout)

    def end_episode(self, env: int | None = None, *, timeout: float | None = None) -> None:
        """Starts a new episode with the next row of one environment or, by default, of all."""
        index = _ALL_ENVS if env is None else whole_number(env, "env=", 0)
        _core.end_episode(self.table._capsule, self._capsule, index, timeout)

    def _write(self, has_time: bool, rows: Any, mask: Any, timeout: float | None) -> Any:
        if mask is not None:
            mask = np.asarray(mask, order="C")
            if mask.dtype != np.bool_:
                raise SchemaError(f"mask= must be of type bool, not {mask.dtype}")
        table = self.table
        return _core.writer_write(
            table._capsule, self._capsule, self.envs, has_time, rows, mask, table._is_torch, timeout
        )

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return Writer, (self.table, self.envs)

    def __repr__(self) -> str:
        return f"<rlshm.Writer of {self.envs} environments to {self.table.handle!r}>"
