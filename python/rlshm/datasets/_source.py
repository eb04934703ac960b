"""What the readers of all formats give: trees of columns, which are read a piece at a time."""

import contextlib
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from .. import _core
from .._common import encode
from .._errors import Corrupt, Error, SchemaError
from .._options import FieldName, field_paths
from .._results import map_tree

PIECE_BYTES = 16 << 20
# A piece grows up to this size to cover a file's compressed chunks, which are decoded whole for any row.
_LARGEST_PIECE_BYTES = 256 << 20


class Column:
    """An array whose first axis is the rows. `array` is anything that can be sliced, such as h5py's."""

    ragged_path: str | None = None
    """The field's path, if it is ragged."""

    def __init__(self, name: str, array: Any) -> None:
        self.name = name
        self.shape: tuple[int, ...] = array.shape
        self.dtype = array.dtype.newbyteorder("=")
        self.chunk_rows: int = (getattr(array, "chunks", None) or [1])[0]
        self._array = array

    @property
    def rows(self) -> int:
        return self.shape[0]

    @property
    def row_bytes(self) -> int:
        return int(math.prod(self.shape[1:]) * self.dtype.itemsize)

    def example(self) -> Any:
        """Returns a value for the `like=` of a table."""
        return np.zeros(self.shape[1:], self.dtype)

    def stop_within(self, first: int, most_bytes: int) -> int:
        """Returns where a piece must end, if its rows take more than `row_bytes` says."""
        return self.rows

    def read(self, first: int, stop: int) -> Any:
        """Returns those rows, in the column's present type and shape."""
        with naming_damage(f"array {self.name}"):
            rows = self._array[first:stop]
        return np.asarray(rows, self.dtype).reshape(stop - first, *self.shape[1:])


@dataclass
class Run:
    """Rows that follow one another in a file. An episode ends with the last."""

    columns: Any
    rows: int
    ends: Column | None = None
    """True where an episode ends, whether or not a field shows that."""
    priorities: Column | None = None
    kept: Column | None = None
    """False for the rows to leave out."""


@dataclass
class Source:
    """An open file whose arrays have been checked against each other."""

    rows: int
    columns: Any
    """A tree with a column of the right type and row shape for each field."""
    runs: Iterable[Run]
    options: dict[str, Any] = field(default_factory=dict)
    """The options of `Job.table` that the file records."""


@contextlib.contextmanager
def naming_damage(what: str) -> Iterator[None]:
    """Turns the many exceptions with which zipfile, zlib, NumPy, h5py and Pillow report damage into one."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        raise Corrupt(f"{what} is damaged or cut short: {error}") from error


def as_path(path: str | os.PathLike[str]) -> Path:
    return Path(os.fsdecode(encode(path, "a path")))


def as_fields(fields: Iterable[FieldName] | None) -> list[str] | None:
    """Returns the dotted path of each field in a `fields=` argument."""
    paths = field_paths(fields, "fields=")
    return None if paths is None else [os.fsdecode(path) for path in paths]


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_tree(found.append, tree)
    return found


def nested(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Makes a tree from names such as "infos/qpos"."""
    tree: dict[str, Any] = {}
    for name, column in columns.items():
        *branches, key = name.split("/")
        level = tree
        for branch in branches:
            level = level.setdefault(branch, {}) if isinstance(level, dict) else level
        if not isinstance(level, dict) or key in level:
            raise SchemaError(f"array {name} and another have names of which one is a branch of the other")
        level[key] = column
    return tree


def selected(tree: Any, fields: list[str] | None) -> Any:
    """Returns the fields and branches with these dotted paths, or all for None."""
    if fields is None:
        return tree
    missing = set(fields)

    def below(level: Any, prefix: str) -> dict[Any, Any]:
        chosen = {}
        for key, child in level.items() if isinstance(level, dict) else ():
            path = f"{prefix}{key}"
            missing.discard(path)
            inner = below(child, f"{path}.")
            if path in fields or inner:
                chosen[key] = child if path in fields else inner
        return chosen

    chosen = below(tree, "")
    if missing:
        present = ", ".join(map(str, tree)) if isinstance(tree, dict) else "no named fields"
        raise SchemaError(f"fields= names {min(missing)}, which the file does not have: it has {present}")
    return chosen


def common_rows(columns: list[Column]) -> int:
    """Checks that a table can store the columns, and returns the number of rows that they all have."""
    if not columns:
        raise SchemaError("there is no array with rows to load")
    for column in columns:
        if column.dtype.name not in _core.DTYPES:
            holds = "text or Python objects" if column.dtype.kind in "OSUT" else str(column.dtype)
            raise SchemaError(
                f"array {column.name} holds {holds}, and only numbers are loaded: list the others in fields="
            )
        if not column.shape:
            raise SchemaError(f"array {column.name} is one number, and has no rows")
    lengths = [column.rows for column in columns]
    usual = max(lengths, key=lambda rows: (lengths.count(rows), rows))
    for column in columns:
        if column.rows != usual:
            other = columns[lengths.index(usual)]
            raise SchemaError(f"array {column.name} has {column.rows} rows, and {other.name} has {usual}")
    return usual


def pieces(run: Run) -> Iterator[tuple[int, int]]:
    """Divides a run into ranges of rows that are small enough to hold in memory."""
    columns = leaves(run.columns)
    row_bytes = sum(column.row_bytes for column in columns) + 8  # A write also returns an id for each row.
    chunk_rows = min(max(column.chunk_rows for column in columns), _LARGEST_PIECE_BYTES // row_bytes) or 1
    step = max(PIECE_BYTES // row_bytes // chunk_rows, 1) * chunk_rows
    first = 0
    while first < run.rows:
        stop = min(first + step, run.rows, *(column.stop_within(first, PIECE_BYTES) for column in columns))
        yield first, stop
        first = stop


def progress_bar(label: str, total: int, progress: bool | None, unit: str = "rows") -> Any:
    """Returns a bar on standard error. With None, it shows only on a terminal."""
    hidden = None if progress is None else not progress
    return tqdm(desc=label, total=total, unit=f" {unit}", unit_scale=total >= 1000, disable=hidden)
