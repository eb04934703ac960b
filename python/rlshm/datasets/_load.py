"""Loading a file into a table."""

import contextlib
import functools
import operator
import os
from collections.abc import Callable, Iterable
from typing import Any, Literal

import numpy as np

from .. import _core
from .._common import encode, whole_number
from .._errors import NoSpace, SchemaError
from .._job import Job
from .._options import FieldName
from .._results import map_tree
from .._table import Table
from ._formats import open_source
from ._source import Column, Run, Source, as_fields, as_path, leaves, pieces, progress_bar
from ._staging import sole_loader, staged

_Opener = Callable[[], contextlib.AbstractContextManager[Source]]


def load(
    job: Job,
    name: str,
    path: str | os.PathLike[str],
    capacity: int | None = None,
    *,
    fields: Iterable[FieldName] | None = None,
    exists: Literal["raise", "keep", "append"] = "raise",
    max_episode_steps: int | None = None,
    add_next: bool = False,
    progress: bool | None = None,
    timeout: float | None = None,
    **options: Any,
) -> Table:
    """Loads an .npz, an HDF5 file of D4RL or Minari, or a Minari folder into a table, and returns the table.

    A new table has room for `capacity` rows, by default the file's, and the `options` of `Job.table`. It
    gives no samples until it is whole, and a failed load removes it. `exists` says what to do if the table
    has rows already. `fields` lists the fields or branches to load.

    For files with D4RL's names, `max_episode_steps` works out `timeouts`, and `add_next` works out
    `next_observations`. `progress` shows a bar, by default on a terminal. `timeout` limits the wait for
    another loader of the same table.
    """
    if exists not in ("raise", "keep", "append"):
        raise SchemaError(f'exists={exists!r} is not "raise", "keep" or "append"')
    if max_episode_steps is not None:
        max_episode_steps = whole_number(max_episode_steps, "max_episode_steps=", 1)
    if capacity is not None:
        capacity = whole_number(capacity, "capacity=", 1)
    opener = functools.partial(open_source, as_path(path), as_fields(fields), max_episode_steps, add_next)
    return load_from(opener, job, name, capacity, options, exists, progress, timeout)[0]


def load_from(
    opener: _Opener,
    job: Job,
    name: str,
    capacity: int | None,
    options: dict[str, Any],
    exists: str,
    progress: bool | None = None,
    timeout: float | None = None,
) -> tuple[Table, int]:
    """Returns the table, and how many rows this call wrote."""
    with sole_loader(job, name, timeout) as table:
        if table is None:
            return _create(job, name, opener, capacity, options, progress)
        table = job.table(name, capacity, **options)
        if not len(table) or exists == "append":
            return table, _append(job, table, opener, progress)
        if exists == "raise":
            raise SchemaError(
                f'table "{name}" has rows already: pass exists="keep" or "append", or remove it'
            )
        return table, 0


def _require_room(source: Source, capacity: int) -> None:
    if source.rows > capacity:
        raise SchemaError(f"the file has {source.rows} rows, and the table would hold only {capacity}")


def _create(
    job: Job,
    name: str,
    opener: _Opener,
    capacity: int | None,
    options: dict[str, Any],
    progress: bool | None,
) -> tuple[Table, int]:
    with opener() as source:
        if not source.rows and capacity is None:
            raise SchemaError("the file has no rows: give capacity= for an empty table with its fields")
        _require_room(source, capacity or source.rows)
        like = map_tree(lambda column: column.example(), source.columns)
        options = {"capacity": capacity or source.rows, "like": like, **source.options, **options}
        if ragged := [column.ragged_path for column in leaves(source.columns) if column.ragged_path]:
            options.setdefault("ragged", ragged)
        has_end_field = _core.row_has_end_field(like)
        if not has_end_field and not (options.get("terminated") or options.get("truncated")):
            options.setdefault("episode_end", ())  # The loader then ends the episodes itself.
        with staged(job, name, source.rows, None, options) as table:
            _write(job, name, source, progress)
            if len(table) < source.rows:
                raise NoSpace(
                    f'table "{name}" has room for the frames of only {len(table)} of {source.rows} rows: '
                    "give it a larger capacity="
                )
    return table, source.rows


def _append(job: Job, table: Table, opener: _Opener, progress: bool | None) -> int:
    """Reads the file twice, since rows cannot be taken out again if its end turns out to be damaged."""
    with opener() as source:
        _require_room(source, table.capacity)
        with progress_bar(f"check {table.name}", source.rows, progress) as bar:
            for run in source.runs:
                for piece in pieces(run):
                    bar.update(len(_read(run, *piece)[1]))
    staging = contextlib.nullcontext() if len(table) else staged(job, table.name, source.rows, table, {})
    with opener() as source, staging:
        _write(job, table.name, source, progress)
    return source.rows


def _read(run: Run, first: int, stop: int) -> tuple[Any, Any, Any]:
    """Returns a piece's rows, whether each ends an episode, and their priorities or None."""
    kept = run.kept.read(first, stop) if run.kept else slice(None)

    def read(column: Column) -> Any:
        return column.read(first, stop)[kept]

    rows = map_tree(read, run.columns)
    ends = read(run.ends) != 0 if run.ends else np.zeros(stop - first, bool)[kept]
    return rows, ends, read(run.priorities) if run.priorities else None


def _write(job: Job, name: str, source: Source, progress: bool | None) -> None:
    capsule = _core.table_open_preloading(job._capsule, encode(name, "a name"), None)
    with Table(capsule, "numpy", False) as table, progress_bar(f"load {name}", source.rows, progress) as bar:
        for run in source.runs:
            for piece in pieces(run):
                rows, ends, priorities = _read(run, *piece)
                _write_piece(table, rows, ends, None if table.alpha is None else priorities)
                bar.update(len(ends))
            _end_episode(table)


def _write_piece(table: Table, rows: Any, ends: Any, priorities: Any) -> None:
    first = 0
    for stop in [*np.flatnonzero(ends[:-1]) + 1, len(ends)] if len(ends) else []:
        part = slice(first, stop)
        table.extend(
            map_tree(operator.itemgetter(part), rows),
            priority=None if priorities is None else priorities[part],
        )
        if ends[stop - 1]:
            _end_episode(table)
        first = stop


def _end_episode(table: Table) -> None:
    with contextlib.suppress(SchemaError):  # Only a table that has no episodes refuses this.
        table.end_episode()
