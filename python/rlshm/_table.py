"""Replay tables."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from . import _core
from ._common import Framework, Shared, encode, encode_optional, spell, to_tensordict, whole_number
from ._devices import HOST, device_code, empty_batch, on_host
from ._errors import SchemaError
from ._options import (
    NOT_GIVEN,
    USUAL_BETA,
    FieldName,
    How,
    Weighting,
    end_rule,
    field_paths,
    flag_path,
    frame_stacks,
    how_to_sample,
    number,
    option_bits,
    rate_limits,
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


class Table(Shared):
    """A ring of rows that many processes write and sample at once. See `Job.table`.

    Each Table object is one writer: the rows that go through it are one stream of episodes. Threads
    that take turns within an episode need `writer()`.
    """

    def __init__(self, capsule: Any, framework: Framework, read_only: bool) -> None:
        name, handle, _, alpha = _core.table_describe(capsule)
        super().__init__(capsule, name, handle, framework, read_only)
        self._is_tensordict = framework == "tensordict"
        self._usual_beta = USUAL_BETA if alpha >= 0 else None

    @property
    def capacity(self) -> int:
        """The most rows that it holds."""
        return _core.table_describe(self._capsule)[2]

    @property
    def alpha(self) -> float | None:
        """None unless it is prioritized."""
        alpha = _core.table_describe(self._capsule)[3]
        return alpha if alpha >= 0 else None

    @property
    def rows_written(self) -> int:
        """By all writers, ever. It is the next id, so it counts interrupted writes too."""
        return _core.table_written(self._capsule, None)

    def __len__(self) -> int:
        return _core.table_size(self._capsule, None)

    def __bool__(self) -> bool:
        return True  # also when empty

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

        If it gives up on the way, the exception has those ids in `.ids`, with -1 for each row not stored.
        """
        return _core.table_extend(self._capsule, None, rows, priority, self._is_torch, timeout)

    def end_episode(self, *, timeout: float | None = None) -> None:
        """Starts a new episode with the next row, for a reset that no field shows."""
        _core.end_episode(self._capsule, None, 0, timeout)

    def writer(self, envs: int | None = None) -> "Writer":
        """A writer with one stream for each of `envs` environments, whichever thread calls it.

        Without `envs` it is one stream, and takes rows as the table does.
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
        """Draws rows with replacement, uniformly or by priority. Waits for the first row.

        The result has their ids in `.ids` and, from a prioritized table, `.weights` for `beta` (0.4).
        `n_step` sums the reward with `gamma` (0.99), takes the next fields from the last row used, and adds
        `.discounts`. `out`, an earlier result, is filled instead of a new one. With `device`, the copy to
        that GPU is queued on the current stream; the ids stay on the host.
        """
        how = None
        beta = self._usual_beta if beta is None else beta
        if n_step is not None or gamma is not None or reward is not None:
            how = how_to_sample(beta, n_step, gamma, reward)
        elif beta is not None:
            how = (beta if type(beta) is float else number(beta, "beta="), 0, 0.0, None, False, False, None)
        if device is not None or self._is_tensordict:
            return self._draw(batch_size, None, how, out, device, timeout)
        return _core.table_sample(self._capsule, batch_size, None, out, how, self._is_torch, timeout)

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
        """Draws runs of consecutive rows of one episode, each valid one equally likely. Waits for one.

        Leaves and `.ids` are [num_slices, slice_len, ...]. `weighting="episode"` picks the episode first.
        `pad` includes shorter episodes, and adds `.mask`. A slice has the priority of its first row. The rest
        is as for `sample`.
        """
        if slice_len is None:
            raise SchemaError("slice_len= must be a number of rows")
        how = None
        beta = self._usual_beta if beta is None else beta
        if pad or weighting != "slice" or (beta, n_step, gamma, reward) != (None, None, None, None):
            how = how_to_sample(beta, n_step, gamma, reward, pad, weighting)
        return self._draw(num_slices, slice_len, how, out, device, timeout)

    def _draw(
        self, count: int, slice_len: int | None, how: How | None, out: Any, device: Any, timeout: float | None
    ) -> Any:
        into = out
        if device is not None and out is None:
            into = self._batch_on(device, (count,) if slice_len is None else (count, slice_len), how, timeout)
        batch = _core.table_sample(self._capsule, count, slice_len, into, how, self._is_torch, timeout)
        return _batch_as_tensordict(batch) if self._is_tensordict and out is None else batch

    def _batch_on(self, device: Any, lead: tuple[int, ...], how: How | None, timeout: float | None) -> Any:
        code = HOST if device is None else device_code(device)
        if code == HOST:
            return None
        if not self._is_torch:
            raise SchemaError(
                'device= makes tensors: attach with framework="torch", or pass arrays on the GPU as out='
            )
        shape = tuple(whole_number(extent, "the size of a sample", 0) for extent in lead)
        return empty_batch(_core.table_blank(self._capsule, timeout), shape, code, how)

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
        """Samples without end, drawn `prefetch` ahead on a thread, and sent to a GPU on their own stream.

        With `slice_len`, each is `batch_size` slices. `options` are those of `sample` or `sample_slices`.
        `timeout` limits the wait for each batch, and the iterator goes on after a Timeout.
        """

        def draw(timeout: float) -> Any:
            if slice_len is None:
                return self.sample(batch_size, out=None, device=where, timeout=timeout, **options)
            return self.sample_slices(
                batch_size, slice_len, out=None, device=where, timeout=timeout, **options
            )

        code = HOST if device is None else device_code(device)
        where = None if code == HOST else code - 1  # "cuda" is this thread's device, not the other's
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
        """Yields each row that is stored now once, in random order, unless it is overwritten first.

        The last batch may be smaller. Priorities play no part. The options are as for `sample`.
        """
        count = whole_number(batch_size, "batch_size=", 1)
        how = how_to_sample(None, n_step, gamma, reward)
        epoch = Epoch(self, timeout)

        def each_batch() -> Iterator[Any]:
            while (batch := epoch.draw(count, how, device, timeout)) is not None:
                yield batch

        return each_batch()

    def update_priorities(self, ids: Any, priorities: Any, *, timeout: float | None = None) -> None:
        """Sets one priority for all, one for each id, or one for each slice. Skips overwritten rows.

        A negative or non-finite one is a SchemaError, and nothing is changed.
        """
        _core.table_update_priorities(self._capsule, ids, priorities, timeout)

    def priorities(self, ids: Any, *, timeout: float | None = None) -> Any:
        """To about seven digits; NaN for a row that is gone."""
        return _core.table_priorities(self._capsule, _as_ids(ids), self._is_torch, timeout)

    def limits(self, *, timeout: float | None = None) -> dict[str, Any]:
        """The arguments of `set_limits` that are in force."""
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
        """Changes the limits that are given, for all clients. None lifts one.

        Samples wait for `min_size` rows. Beyond those, writers and samplers wait for each other so that
        `samples_per_insert` rows are sampled for each one written, give or take `tolerance` sampled rows.
        """
        limits = {"min_size": min_size, "samples_per_insert": samples_per_insert, "tolerance": tolerance}
        given = option_bits(name for name, value in limits.items() if value is not NOT_GIVEN)
        _core.table_change_limits(self._capsule, rate_limits(**limits), given, timeout)

    def ids(self, *, timeout: float | None = None) -> Any:
        """The ids of the stored rows, oldest first."""
        return _core.table_ids(self._capsule, self._is_torch, timeout)

    def read(self, ids: Any, *, timeout: float | None = None) -> Any:
        """The rows with these ids, in their shape. NotFound if one is no longer stored."""
        batch = _core.table_read(self._capsule, _as_ids(ids), self._is_torch, timeout)
        return _batch_as_tensordict(batch) if self._is_tensordict else batch

    def clear(self, *, timeout: float | None = None) -> None:
        """Drops all rows, for all clients. The options stay, and ids start from 0 again."""
        _core.table_clear(self._capsule, timeout)

    def seed(self, seed: int) -> None:
        """Makes this object's samples repeatable. A forked child is unseeded."""
        _core.table_seed(self._capsule, operator.index(seed))


def open_table(
    job: Shared,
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
    """See `Job.table`."""
    limits = {"min_size": min_size, "samples_per_insert": samples_per_insert, "tolerance": tolerance}
    absent = option_bits(name for name, value in (limits | {"alpha": alpha}).items() if value is None)
    capsule = _core.table_open(
        job._capsule,
        encode(name, "a table's name"),
        0 if capacity is None else min(whole_number(capacity, "capacity=", 1), 2**63 - 1),
        like,
        encode_optional(backing, "backing="),
        spell(numa, "numa="),
        (
            field_paths(episode_end, "episode_end="),
            end_rule(episode_end),
            flag_path(terminated, "terminated="),
            flag_path(truncated, "truncated="),
            field_paths(next_fields, "next_fields="),
        ),
        spell(memory, "memory="),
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
    """The rows that a table has now, in random order."""

    def __init__(self, table: Table, timeout: float | None) -> None:
        self._table = table
        self._capsule = _core.table_epoch(table._capsule, timeout)
        self.left = 0 if self._capsule is None else table.capacity  # at most

    def draw(self, count: int, how: How, device: Any, timeout: float | None) -> Any:
        """Its next rows, or None."""
        if not self.left:
            return None
        table, count, how = self._table, min(count, self._table.capacity), (*how[:6], self._capsule)
        out = table._batch_on(device, (count,), how, timeout)
        batch, drawn, left = _core.table_sample(
            table._capsule, count, None, out, how, table._is_torch, timeout
        )
        self.left = left if drawn == count else 0
        if not drawn:
            return None
        batch = batch if drawn == count else _first_rows(batch, drawn)
        return _batch_as_tensordict(batch) if table._is_tensordict else batch


class Writer:
    """Writes one stream, or the steps of a vector environment. See `Table.writer`."""

    def __init__(self, table: Table, envs: int | None) -> None:
        self.table = table
        self.envs = None if envs is None else whole_number(envs, "envs=", 1)
        self._capsule = _core.writer_open(table._capsule, self.envs or _PLAIN_ROWS)

    def append(
        self, rows: Any, mask: Any = None, *, priority: Any = None, timeout: float | None = None
    ) -> Any:
        """Stores one step, [envs, ...], leaving out the environments where `mask` is false.

        Returns the ids, with -1 for those left out. Without `envs`, it is as `Table.append`.
        """
        if self.envs is None and mask is None:
            return _core.table_append(self.table._capsule, self._capsule, rows, priority, timeout)
        return self._write(False, rows, mask, priority, timeout)

    def extend(
        self, rows: Any, mask: Any = None, *, priority: Any = None, timeout: float | None = None
    ) -> Any:
        """Stores several steps, [envs, steps, ...]. `mask` and the result are [envs, steps].

        Without `envs`, it is as `Table.extend`.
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
