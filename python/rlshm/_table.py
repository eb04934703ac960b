"""Replay tables."""

import contextlib
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from . import _core
from ._batches import batch_as_tensordict
from ._common import Framework, Openable, encode, encode_as_text, encode_optional, whole_number
from ._cursor import Cursor
from ._description import Field, table_fields, table_options
from ._devices import HOST, device_code, on_host
from ._epoch import Draw, Epoch
from ._errors import Error, SchemaError
from ._mirror import Mirror
from ._options import (
    DEFAULT_BETA,
    NOT_GIVEN,
    FieldName,
    Weighting,
    end_rule,
    field_paths,
    flag_path,
    frame_stacks,
    listed_paths,
    number,
    option_bits,
    rate_limits,
    row_options,
    sample_options,
    slice_options,
)
from ._positions import read_at, read_stored
from ._prefetch import Batches, prefetched
from ._selection import DrawOptions, Fields, Future, Selections, extended
from ._writer import Writer

_INT64 = np.dtype(np.int64)


def as_ids(ids: Any) -> Any:
    if type(ids) is np.ndarray and ids.dtype is _INT64 and ids.ndim <= 2:
        return ids.copy()
    wanted = on_host(ids)
    if wanted.ndim > 2 or (wanted.size > 0 and wanted.dtype.kind not in "iu"):
        raise SchemaError(f"ids are integers with at most two axes, not {wanted.dtype}{list(wanted.shape)}")
    return wanted.astype(np.int64, order="C")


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
        # Whether `_converted` can fail. It is then tried on no slices first, so that a cursor loses none.
        self._may_refuse_batches = framework in ("tensordict", "jax")
        self._default_beta = DEFAULT_BETA if alpha >= 0 else None
        self._selections = Selections()

    @property
    def capacity(self) -> int:
        """The most rows that the table holds."""
        with contextlib.suppress(Error):  # This finds out about a resize, if the supervisor can tell at once.
            _core.table_defined(self._capsule, 0)
        return _core.table_describe(self._capsule)[2]

    @property
    def alpha(self) -> float | None:
        """The exponent of the table's priorities, or None if the table is not prioritized."""
        alpha = _core.table_describe(self._capsule)[3]
        return alpha if alpha >= 0 else None

    @property
    def fields(self) -> dict[str, Field]:
        """The type and shape of each field, by its path. It is empty until the fields are fixed."""
        return table_fields(self._capsule)

    @property
    def options(self) -> dict[str, Any]:
        """The options that the table has now, as arguments of `Job.table`. Those never given are left out."""
        return table_options(self._capsule)

    @property
    def rows_written(self) -> int:
        """The number of rows that all writers have written, including those since overwritten.

        This is the next row's id, so it counts interrupted writes too.
        """
        return _core.table_written(self._capsule, None)

    def __len__(self) -> int:
        """Returns the number of rows that the table holds now."""
        return _core.table_size(self._capsule, None)

    def __getitem__(self, position: int | slice) -> Any:
        """Returns rows by their positions, as a list with the oldest first would: `table[-5:]`, `table[0]`.

        Positions are not ids. A slice leaves out any row that is overwritten during the call.
        """
        batch = read_at(self._capsule, self._is_torch, position)
        return batch_as_tensordict(batch) if self._is_tensordict else batch

    __iter__ = None  # Positions shift as rows are written, so a loop over them would skip rows.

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

    def writer(self, envs: int | None = None) -> Writer:
        """Returns a writer with one stream of episodes for each of `envs` environments.

        The streams are the same whichever thread calls the writer. Without `envs`, the writer has one stream,
        and takes rows as the table does.
        """
        return Writer(self, envs)

    def sample(
        self,
        batch_size: int,
        *,
        fields: Fields | None = None,
        future: Future | None = None,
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

        `fields` lists the only fields or branches to copy. `future`, such as `{"goal": "achieved_goal"}`,
        adds keys with fields from a later step, which is chosen uniformly from the row itself to the last
        stored row of its episode.
        """
        options: DrawOptions | None = None
        beta = self._default_beta if beta is None else beta
        if beta is not None or n_step is not None or gamma is not None or reward is not None:
            options = row_options(beta, n_step, gamma, reward)
        if fields is not None or future is not None:
            options = extended(options, self._select(fields, future, timeout))
        if device is not None:
            return self._draw(batch_size, None, options, out, device, timeout)
        batch = _core.table_sample(
            self._capsule, batch_size, None, out, options, self._is_torch, HOST, timeout
        )
        return batch_as_tensordict(batch, options is None) if self._is_tensordict and out is None else batch

    def sample_slices(
        self,
        num_slices: int,
        slice_len: int,
        *,
        fields: Fields | None = None,
        future: Future | None = None,
        cross_episodes: bool = False,
        fresh: Cursor | None = None,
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
        slice has the priority of its first row. With `cross_episodes`, a slice follows its stream over
        resets. With `fresh`, the slices that are ready at that cursor come first, and all cross episodes. The
        other options are as for `sample`.
        """
        beta = self._default_beta if beta is None else beta
        options: DrawOptions | None = slice_options(slice_len, beta, n_step, gamma, reward, pad, weighting)
        if fields is not None or future is not None or cross_episodes:
            options = extended(options, self._select(fields, future, timeout), cross_episodes)
        if fresh is not None:
            if not isinstance(fresh, Cursor) or fresh.table.handle != self.handle:
                raise SchemaError(f"fresh= is a cursor of this table, not {fresh!r} or one of another table")
            options = (*extended(options and options[:7], self._select(fields, future, timeout)), fresh._name)
            if self._may_refuse_batches and out is None:
                empty = _core.table_sample(
                    self._capsule, 0, slice_len, None, options, self._is_torch, HOST, timeout
                )
                self._converted(empty, None)
        if device is not None:
            return self._draw(num_slices, slice_len, options, out, device, timeout)
        batch = _core.table_sample(
            self._capsule, num_slices, slice_len, out, options, self._is_torch, HOST, timeout
        )
        return batch_as_tensordict(batch) if self._is_tensordict and out is None else batch

    def _converted(self, batch: Any, device: Any) -> Any:
        """Returns a batch from the extension as this table's framework has it."""
        return batch_as_tensordict(batch) if self._is_tensordict else batch

    def _select(self, fields: Fields | None, future: Future | None, timeout: float | None) -> object:
        if fields is None and future is None:
            return None
        return self._selections.find(_core.select_fields, self._capsule, fields, future, timeout)

    def _draw(
        self,
        count: int,
        slice_len: int | None,
        options: DrawOptions | None,
        out: Any,
        device: Any,
        timeout: float | None,
    ) -> Any:
        code = HOST if device is None or out is not None else device_code(device)
        batch = _core.table_sample(
            self._capsule, count, slice_len, out, options, self._is_torch, code, timeout
        )
        return batch_as_tensordict(batch) if self._is_tensordict and out is None else batch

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
        return prefetched(self, batch_size, slice_len, device, prefetch, timeout, options)

    def epoch(
        self,
        batch_size: int,
        *,
        fields: Fields | None = None,
        future: Future | None = None,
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
        selection = self._select(fields, future, timeout) if epoch.left else None
        return epoch.batches(self._epoch_draw(device, timeout), count, extended(options, selection))

    def _epoch_draw(self, device: Any, timeout: float | None) -> Draw:
        code = HOST if device is None else device_code(device)

        def draw(count: int, options: DrawOptions) -> Any:
            return _core.table_sample(
                self._capsule, count, None, None, options, self._is_torch, code, timeout
            )

        return draw

    def mirror(
        self, device: Any = "cuda", *, fields: Iterable[FieldName] | None = None, timeout: float | None = None
    ) -> Mirror:
        """Returns a copy of the table in the memory of a GPU, which gives batches at that memory's speed.

        The mirror has room for the table's capacity, and NoSpace is raised at once if that does not fit.
        `fields` lists the fields or branches to mirror, which are then all that a batch has. By default
        those are all but text, bytes and ragged fields. Waits for the table's fields.
        """
        return Mirror(self, self._default_beta, device, fields, timeout)

    def cursor(self, name: str, *, slice_len: int | None = None, timeout: float | None = None) -> Cursor:
        """Returns the table's cursor of this name, which gives each new slice of `slice_len` rows once.

        A new cursor starts at the oldest row. Without `slice_len`, the cursor must exist.
        """
        return Cursor(self, name, slice_len, timeout)

    def update(self, ids: Any, values: Any, *, timeout: float | None = None) -> int:
        """Changes fields that are in `mutable=`, and returns how many of the ids still had a row.

        `values` is a tree of some of those fields, each with the axes of `ids` in front. A reader sees all of
        a row's change or none of it. If an id comes twice, its last value stays.
        """
        return _core.table_update(self._capsule, ids, values, timeout)

    def resize(self, capacity: int, *, timeout: float | None = None) -> None:
        """Changes the table's capacity, for all clients. The newest rows stay, with their ids.

        Writers wait while the rows are copied, and the old and the new memory must fit together.
        """
        _core.table_resize(self._capsule, min(whole_number(capacity, "capacity=", 1), 2**63 - 1), timeout)

    def update_priorities(self, ids: Any, priorities: Any, *, timeout: float | None = None) -> None:
        """Sets the priorities of the rows with these ids, and skips rows that were overwritten.

        `priorities` is one number for all, one for each id, or one for each slice. A negative or non-finite
        priority is a SchemaError, and nothing is changed.
        """
        _core.table_update_priorities(self._capsule, ids, priorities, timeout)

    def priorities(self, ids: Any, *, timeout: float | None = None) -> Any:
        """Returns the priority of each id's row, to about seven digits, or NaN for a row that is gone."""
        return _core.table_priorities(self._capsule, as_ids(ids), self._is_torch, timeout)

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

    def read(self, ids: Any, *, fields: Fields | None = None, timeout: float | None = None) -> Any:
        """Returns the rows with these ids, in the shape of `ids`.

        `fields` lists the only fields or branches to copy. Raises NotFound if a row is no longer stored.
        """
        # A table with no fields has no rows either, which the read reports without waiting.
        is_selected = fields is not None and _core.table_defined(self._capsule, timeout)
        selection = self._select(fields, None, timeout) if is_selected else None
        batch = _core.table_read(self._capsule, as_ids(ids), selection, False, self._is_torch, timeout)
        return batch_as_tensordict(batch) if self._is_tensordict else batch

    def _read_stored(self, ids: Any, fields: Fields | None = None) -> Any:
        """As `read` for ids with one axis, but leaves out the rows that are not stored."""
        selection = self._select(fields, None, None)
        return self._converted(read_stored(self._capsule, as_ids(ids), selection, self._is_torch), None)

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
    mutable: Any,
    compress: Any,
    ragged: Any,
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
            listed_paths(episode_end, "episode_end="),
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
        (
            field_paths(mutable, "mutable="),
            field_paths(compress, "compress="),
            field_paths(ragged, "ragged="),
        ),
        timeout,
    )
    return Table(capsule, job.framework, job.read_only)
