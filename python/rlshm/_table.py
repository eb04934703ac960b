"""Replay tables."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from . import _core
from ._common import Framework, Openable, encode, encode_as_text, encode_optional, to_tensordict, whole_number
from ._devices import HOST, device_code, empty_batch, on_host
from ._errors import SchemaError
from ._options import (
    DEFAULT_BETA,
    NOT_GIVEN,
    FieldName,
    SampleOptions,
    Weighting,
    end_rule,
    field_paths,
    flag_path,
    frame_stacks,
    number,
    option_bits,
    rate_limits,
    sample_options,
)
from ._prefetch import Batches
from ._results import as_batch, labels_of, map_tree, with_labels

_ALL_ENVS = -1
_PLAIN_ROWS = 0


def _batch_as_tensordict(batch: Any) -> Any:
    return with_labels(to_tensordict(batch, batch.ids.shape), labels_of(batch))


def _first_rows(batch: Any, count: int) -> Any:
    labels = {name: array[:count] for name, array in labels_of(batch).items()}
    return with_labels(as_batch(map_tree(lambda leaf: leaf[:count], batch)), labels)


def _as_ids(ids: Any) -> Any:
    wanted = on_host(ids)
    if wanted.ndim > 2 or (wanted.size > 0 and wanted.dtype.kind not in "iu"):
        raise SchemaError(f"ids are integers with at most two axes, not {wanted.dtype}{list(wanted.shape)}")
    return wanted.astype(np.int64)


class Table(Openable):
    """A replay table: a ring of rows that many processes write and sample at once.

    `Job.table` returns one. Each Table object is one writer: the rows that go through it are one stream of
    episodes. Threads that take turns within an episode need `writer()`.
    """

    _KIND = "table"

    def __init__(self, capsule: Any, framework: Framework, read_only: bool) -> None:
        name, handle, _, alpha = _core.table_describe(capsule)
        super().__init__(capsule, name, handle, framework, read_only)
        self._is_tensordict = framework == "tensordict"
        self._default_beta = DEFAULT_BETA if alpha >= 0 else None

    @property
    def capacity(self) -> int:
        """The most rows that the table holds."""
        return _core.table_describe(self._capsule)[2]

    @property
    def alpha(self) -> float | None:
        """The exponent of the table's priorities, or None if the table is not prioritized."""
        alpha = _core.table_describe(self._capsule)[3]
        return alpha if alpha >= 0 else None

    @property
    def rows_written(self) -> int:
        """The number of rows that all writers have written, including those since overwritten.

        This is the next row's id, so it counts interrupted writes too.
        """
        return _core.table_written(self._capsule, None)

    def __len__(self) -> int:
        """Returns the number of rows that the table holds now."""
        return _core.table_size(self._capsule, None)

    def __bool__(self) -> bool:
        return True  # Otherwise __len__ would make an empty table false.

    def _state(self) -> str:
        priorities = "" if self.alpha is None else f", alpha={self.alpha:g}"
        return f"{_core.table_size(self._capsule, 0):,} of {self.capacity:,} rows{priorities}"

    def append(self, row: Any, *, priority: Any = None, timeout: float | None = None) -> int:
        """Stores one row, a tree of arrays and numbers, and returns its id.

        In a prioritized table, `priority` is by default the largest that any of its rows was given.
        """
        return _core.table_append(self._capsule, None, row, priority, timeout)

    def extend(self, rows: Any, *, priority: Any = None, timeout: float | None = None) -> Any:
        """Stores consecutive rows, whose leading axis is time, and returns their ids.

        If the write fails part of the way, the exception has the ids in `.ids`, with -1 for each row that was
        not stored.
        """
        return _core.table_extend(self._capsule, None, rows, priority, self._is_torch, timeout)

    def end_episode(self, *, timeout: float | None = None) -> None:
        """Starts a new episode with the next row, for a reset that no field shows."""
        _core.end_episode(self._capsule, None, 0, timeout)

    def writer(self, envs: int | None = None) -> "Writer":
        """Returns a writer with one stream of episodes for each of `envs` environments.

        The streams are the same whichever thread calls the writer. Without `envs`, the writer has one stream,
        and takes rows as the table does.
        """
        return Writer(self, envs)

    def sample(
        self,
        batch_size: int,
        *,
        beta: float | None = None,
        n_step: int | None = None,
        gamma: float | None = None,
        reward: FieldName | None = None,
        out: Any = None,
        device: Any = None,
        timeout: float | None = None,
    ) -> Any:
        """Draws a batch of rows with replacement, uniformly or by priority. Waits for the first row.

        The batch has the rows' ids in `.ids` and, from a prioritized table, `.weights` for `beta` (by default
        0.4). `n_step` sums the reward with `gamma` (by default 0.99), takes the next fields from the last row
        used, and adds `.discounts`. `out`, an earlier result, is filled instead of a new batch. With
        `device`, the copy to that GPU is queued on the current stream; the ids stay on the host.
        """
        options = None
        beta = self._default_beta if beta is None else beta
        if n_step is not None or gamma is not None or reward is not None:
            options = sample_options(beta, n_step, gamma, reward)
        elif beta is not None:  # The usual prioritized sample skips the cost of sample_options().
            if type(beta) is not float:
                beta = number(beta, "beta=")
            options = (beta, 0, 0.0, None, False, False, None)
        if device is not None or self._is_tensordict:
            return self._draw(batch_size, None, options, out, device, timeout)
        return _core.table_sample(self._capsule, batch_size, None, out, options, self._is_torch, timeout)

    def sample_slices(
        self,
        num_slices: int,
        slice_len: int,
        *,
        weighting: Weighting = "slice",
        pad: bool = False,
        beta: float | None = None,
        n_step: int | None = None,
        gamma: float | None = None,
        reward: FieldName | None = None,
        out: Any = None,
        device: Any = None,
        timeout: float | None = None,
    ) -> Any:
        """Draws slices, each a run of consecutive rows of one episode. Waits until there is one to draw.

        Every valid slice is equally likely. Leaves and `.ids` are [num_slices, slice_len, ...].
        `weighting="episode"` picks the episode first. `pad` includes shorter episodes, and adds `.mask`. A
        slice has the priority of its first row. The other options are as for `sample`.
        """
        if slice_len is None:
            raise SchemaError("slice_len= must be a number of rows")
        options = None
        beta = self._default_beta if beta is None else beta
        if pad or weighting != "slice" or (beta, n_step, gamma, reward) != (None, None, None, None):
            options = sample_options(beta, n_step, gamma, reward, pad, weighting)
        return self._draw(num_slices, slice_len, options, out, device, timeout)

    def _draw(
        self,
        count: int,
        slice_len: int | None,
        options: SampleOptions | None,
        out: Any,
        device: Any,
        timeout: float | None,
    ) -> Any:
        into = out
        if device is not None and out is None:
            into = self._batch_on(
                device, (count,) if slice_len is None else (count, slice_len), options, timeout
            )
        batch = _core.table_sample(self._capsule, count, slice_len, into, options, self._is_torch, timeout)
        return _batch_as_tensordict(batch) if self._is_tensordict and out is None else batch

    def _batch_on(
        self, device: Any, lead: tuple[int, ...], options: SampleOptions | None, timeout: float | None
    ) -> Any:
        """Allocates a batch to fill on `device`, or returns None if that is the host."""
        code = HOST if device is None else device_code(device)
        if code == HOST:
            return None
        if not self._is_torch:
            raise SchemaError(
                'device= makes tensors: attach with framework="torch", or pass arrays on the GPU as out='
            )
        shape = tuple(whole_number(extent, "the size of a sample", 0) for extent in lead)
        return empty_batch(_core.table_empty_batch(self._capsule, timeout), shape, code, options)

    def batches(
        self,
        batch_size: int,
        *,
        slice_len: int | None = None,
        device: Any = None,
        prefetch: int = 2,
        timeout: float | None = None,
        **options: Any,
    ) -> Batches:
        """Returns an endless iterator of samples, which a thread draws `prefetch` batches ahead.

        With `device`, they are copied to that GPU on a stream of their own. With `slice_len`, each batch is
        `batch_size` slices. `options` are those of `sample` or `sample_slices`. `timeout` limits the wait for
        each batch, and the iterator goes on after a Timeout.
        """

        def draw(timeout: float) -> Any:
            if slice_len is None:
                return self.sample(batch_size, out=None, device=where, timeout=timeout, **options)
            return self.sample_slices(
                batch_size, slice_len, out=None, device=where, timeout=timeout, **options
            )

        code = HOST if device is None else device_code(device)
        where = None if code == HOST else code - 1  # "cuda" must mean the calling thread's device.
        limit = None if timeout is None or timeout == math.inf else number(timeout, "timeout=")
        return Batches(draw, code if self._is_torch else HOST, whole_number(prefetch, "prefetch=", 1), limit)

    def epoch(
        self,
        batch_size: int,
        *,
        n_step: int | None = None,
        gamma: float | None = None,
        reward: FieldName | None = None,
        device: Any = None,
        timeout: float | None = None,
    ) -> Iterator[Any]:
        """Returns an iterator of batches that has each stored row once, in random order.

        The rows are those stored at the time of the call. One that is overwritten first is left out. The last
        batch may be smaller. Priorities play no part. The options are as for `sample`.
        """
        count = whole_number(batch_size, "batch_size=", 1)
        options = sample_options(None, n_step, gamma, reward)
        epoch = Epoch(self, timeout)

        def each_batch() -> Iterator[Any]:
            while (batch := epoch.draw(count, options, device, timeout)) is not None:
                yield batch

        return each_batch()

    def update_priorities(self, ids: Any, priorities: Any, *, timeout: float | None = None) -> None:
        """Sets the priorities of the rows with these ids, and skips rows that were overwritten.

        `priorities` is one number for all, one for each id, or one for each slice. A negative or non-finite
        priority is a SchemaError, and nothing is changed.
        """
        _core.table_update_priorities(self._capsule, ids, priorities, timeout)

    def priorities(self, ids: Any, *, timeout: float | None = None) -> Any:
        """Returns the priority of each id's row, to about seven digits, or NaN for a row that is gone."""
        return _core.table_priorities(self._capsule, _as_ids(ids), self._is_torch, timeout)

    def limits(self, *, timeout: float | None = None) -> dict[str, Any]:
        """Returns the table's rate limits, as a dict of the arguments of `set_limits`."""
        values = _core.table_limits(self._capsule, timeout)
        names = ("min_size", "samples_per_insert", "tolerance")
        return {name: value or None for name, value in zip(names, values, strict=True)}

    def set_limits(
        self,
        *,
        min_size: int | None = NOT_GIVEN,
        samples_per_insert: float | None = NOT_GIVEN,
        tolerance: float | None = NOT_GIVEN,
        timeout: float | None = None,
    ) -> None:
        """Changes the given rate limits of the table, for all clients. None lifts a limit.

        Samples wait for `min_size` rows. Beyond those, writers and samplers wait for each other so that
        `samples_per_insert` rows are sampled for each one written, give or take `tolerance` sampled rows.
        """
        limits = {"min_size": min_size, "samples_per_insert": samples_per_insert, "tolerance": tolerance}
        given = option_bits(name for name, value in limits.items() if value is not NOT_GIVEN)
        _core.table_change_limits(self._capsule, rate_limits(**limits), given, timeout)

    def ids(self, *, timeout: float | None = None) -> Any:
        """Returns the ids of the stored rows, oldest first."""
        return _core.table_ids(self._capsule, self._is_torch, timeout)

    def read(self, ids: Any, *, timeout: float | None = None) -> Any:
        """Returns the rows with these ids, in the shape of `ids`.

        Raises NotFound if one is no longer stored.
        """
        batch = _core.table_read(self._capsule, _as_ids(ids), self._is_torch, timeout)
        return _batch_as_tensordict(batch) if self._is_tensordict else batch

    def clear(self, *, timeout: float | None = None) -> None:
        """Drops all the table's rows, for all clients. The options stay, and ids start from 0 again."""
        _core.table_clear(self._capsule, timeout)

    def seed(self, seed: int) -> None:
        """Seeds the samples of this Table object, so that they are repeatable. A forked child is unseeded."""
        _core.table_seed(self._capsule, operator.index(seed))


def open_table(
    job: Openable,
    name: str,
    capacity: int | None,
    *,
    like: Any,
    episode_end: Any,
    terminated: Any,
    truncated: Any,
    next_fields: Any,
    alpha: Any,
    frame_stack: Any,
    next_of: Any,
    frame_axis: int,
    min_size: Any,
    samples_per_insert: Any,
    tolerance: Any,
    memory: Any,
    backing: Any,
    numa: Any,
    timeout: float | None,
) -> Table:
    """Converts the options of `Job.table`, and opens the table."""
    limits = {"min_size": min_size, "samples_per_insert": samples_per_insert, "tolerance": tolerance}
    absent = option_bits(name for name, value in (limits | {"alpha": alpha}).items() if value is None)
    capsule = _core.table_open(
        job._capsule,
        encode(name, "a table's name"),
        0 if capacity is None else min(whole_number(capacity, "capacity=", 1), 2**63 - 1),
        like,
        encode_optional(backing, "backing="),
        encode_as_text(numa, "numa="),
        (
            field_paths(episode_end, "episode_end="),
            end_rule(episode_end),
            flag_path(terminated, "terminated="),
            flag_path(truncated, "truncated="),
            field_paths(next_fields, "next_fields="),
        ),
        encode_as_text(memory, "memory="),
        (
            None if alpha is None or alpha is NOT_GIVEN else number(alpha, "alpha="),
            frame_stacks(frame_stack, next_of),
            min(whole_number(frame_axis, "frame_axis=", -100), 100),
            rate_limits(**limits),
            absent,
        ),
        timeout,
    )
    return Table(capsule, job.framework, job.read_only)


class Epoch:
    """One pass, in random order, over the rows that a table has now."""

    def __init__(self, table: Table, timeout: float | None) -> None:
        self._table = table
        self._capsule = _core.table_epoch(table._capsule, timeout)
        self.left = 0 if self._capsule is None else table.capacity  # an upper bound

    def draw(self, count: int, options: SampleOptions, device: Any, timeout: float | None) -> Any:
        """Returns a batch of the epoch's next rows, or None at its end."""
        if not self.left:
            return None
        table, count, options = self._table, min(count, self._table.capacity), (*options[:6], self._capsule)
        out = table._batch_on(device, (count,), options, timeout)
        batch, drawn, left = _core.table_sample(
            table._capsule, count, None, out, options, table._is_torch, timeout
        )
        self.left = left if drawn == count else 0
        if not drawn:
            return None
        batch = batch if drawn == count else _first_rows(batch, drawn)
        return _batch_as_tensordict(batch) if table._is_tensordict else batch


class Writer:
    """A writer of rows to a table, with one stream of episodes or one for each of several environments.

    `Table.writer` returns one.
    """

    table: Table
    """The table that this writer writes to."""
    envs: int | None
    """The number of environments, or None if the writer has one stream of plain rows."""

    def __init__(self, table: Table, envs: int | None) -> None:
        self.table = table
        self.envs = None if envs is None else whole_number(envs, "envs=", 1)
        self._capsule = _core.writer_open(table._capsule, self.envs or _PLAIN_ROWS)

    def append(
        self, rows: Any, mask: Any = None, *, priority: Any = None, timeout: float | None = None
    ) -> Any:
        """Stores one step of every environment, as arrays of [envs, ...], and returns the rows' ids.

        Environments where `mask` is false are left out, and get the id -1. A writer without `envs` takes one
        row, as `Table.append` does.
        """
        if self.envs is None and mask is None:
            return _core.table_append(self.table._capsule, self._capsule, rows, priority, timeout)
        return self._write(False, rows, mask, priority, timeout)

    def extend(
        self, rows: Any, mask: Any = None, *, priority: Any = None, timeout: float | None = None
    ) -> Any:
        """Stores several steps of every environment, as arrays of [envs, steps, ...], and returns the ids.

        `mask` and the result are [envs, steps]. A writer without `envs` takes rows as `Table.extend` does.
        """
        if self.envs is None and mask is None:
            table = self.table
            return _core.table_extend(table._capsule, self._capsule, rows, priority, table._is_torch, timeout)
        return self._write(True, rows, mask, priority, timeout)

    def end_episode(self, env: int | None = None, *, timeout: float | None = None) -> None:
        """Starts a new episode with the next row of one environment or, by default, of all."""
        index = _ALL_ENVS if env is None else whole_number(env, "env=", 0)
        _core.end_episode(self.table._capsule, self._capsule, index, timeout)

    def _write(self, has_time: bool, rows: Any, mask: Any, priority: Any, timeout: float | None) -> Any:
        if self.envs is None:
            raise SchemaError("mask= leaves out environments, so it needs a writer with envs=")
        if mask is not None:
            mask = on_host(mask)
            if mask.dtype != np.bool_:
                raise SchemaError(f"mask= must be of type bool, not {mask.dtype}")
        table = self.table
        return _core.writer_write(
            table._capsule, self._capsule, self.envs, has_time, rows, mask, priority, table._is_torch, timeout
        )

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return Writer, (self.table, self.envs)

    def __repr__(self) -> str:
        streams = "one stream" if self.envs is None else f"{self.envs} environments"
        return f"<rlshm.Writer of {streams} to {self.table.handle!r}>"
