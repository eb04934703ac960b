"""Saving a table as an .npz."""

import contextlib
import json
import logging
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from .. import _core
from .._errors import NotFound, SchemaError
from .._job import reopen
from .._options import FieldName
from .._results import map_tree
from .._table import Table
from ._outline import COMMENT_PREFIX, ENDS, PRIORITIES, SAVED_OPTIONS, Variable, outline_of, without_names
from ._source import PIECE_BYTES, as_fields, as_path, leaves, progress_bar
from ._variable import joined

_COPY_BYTES = 1 << 20
_MAX_COMMENT_BYTES = 65535
# How often the rows are listed, if writers overwrite them all before one is read.
_ATTEMPTS = 3
# The sizes of variable values show only once they are read, so few are read at a time.
_MOST_VARIABLE_ROWS = 256


class _Spool:
    """One array's rows so far, in a file with no name.

    An archive takes its arrays one after another, but all of a row must be read before writers overwrite it.
    """

    def __init__(self, file: IO[bytes], like: Any) -> None:
        self.rows = 0
        self._file, self._like = file, like

    def add(self, rows: Any) -> None:
        self._file.write(np.ascontiguousarray(rows).reshape(-1).view(np.uint8).data)
        self.rows += len(rows)

    def move_into(self, archive: zipfile.ZipFile, name: str) -> None:
        dtype = self._like.dtype
        is_numpys_own = dtype.isbuiltin == 1
        header = {
            "descr": dtype.str if is_numpys_own else f"|V{dtype.itemsize}",
            "fortran_order": False,
            "shape": (self.rows, *self._like.shape[1:]),
        }
        with self._file, archive.open(f"{name}.npy", "w", force_zip64=True) as member:
            npy.write_array_header_1_0(member, header)
            self._file.seek(0)
            shutil.copyfileobj(self._file, member, _COPY_BYTES)


def save(
    table: Table,
    path: str | os.PathLike[str],
    *,
    fields: Iterable[FieldName] | None = None,
    compress: bool = False,
    progress: bool | None = None,
) -> int:
    """Writes a table's rows to an .npz, one episode after another, and returns how many it wrote.

    The file appears, or replaces an older one, only once it is whole. Writers may go on meanwhile, and rows
    that they overwrite first are left out, with a warning in the log. If that leaves none, it raises
    NotFound. `compress` is as for `numpy.savez_compressed`. `fields` and `progress` are as for `load`.
    """
    target, chosen = as_path(path), as_fields(fields)
    with contextlib.ExitStack() as closing:
        table = closing.enter_context(reopen(table))
        if not table.rows_written:
            raise SchemaError(f'table "{table.name}" has no rows yet')
        like, names = table.read([], fields=chosen), list[str]()
        row = _with_variables(table, chosen, like)
        options = {name: value for name, value in table.options.items() if name in SAVED_OPTIONS}
        options = options if chosen is None else without_names(options)
        comment = {"row": outline_of(row, names), "options": options}
        arrays = [*_arrays(row, like), np.empty(0, bool), *([] if table.alpha is None else [np.empty(0)])]
        names += [ENDS, PRIORITIES][: len(arrays) - len(names)]
        encoded = COMMENT_PREFIX + json.dumps(comment, separators=(",", ":")).encode()
        if repeated := [name for name in names if names.count(name) > 1]:
            raise SchemaError(f"two arrays would have the name {repeated[0]}: leave one out with fields=")
        if len(encoded) > _MAX_COMMENT_BYTES:
            raise SchemaError("the names of the fields are too long for one file: choose some with fields=")
        spools = {
            name: _Spool(closing.enter_context(tempfile.TemporaryFile(dir=target.parent)), array)
            for name, array in zip(names, arrays, strict=True)
        }
        _read_some_rows(table, chosen, row, spools, progress)
        with _replacing(target) as file:
            method = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
            with zipfile.ZipFile(file, "w", method) as archive:
                archive.comment = encoded
                with progress_bar(f"write {target.name}", len(spools), progress, "arrays") as bar:
                    for name, spool in spools.items():
                        spool.move_into(archive, name)
                        bar.update()
        return spools[ENDS].rows


def _with_variables(table: Table, fields: list[str] | None, like: Any) -> Any:
    """Returns the tree of an empty batch, with a Variable for each field that has no fixed size."""
    found: list[Variable | None] = []
    for path, field in table.fields.items():
        if fields is not None and not any(f"{path}.".startswith((f"{each}.", f"{each}[")) for each in fields):
            continue
        if field.dtype not in _core.DTYPES:
            found.append(Variable(field.dtype, path, "uint8"))
        else:
            found.append(Variable("ragged", path, field.dtype) if None in field.shape else None)
    if any(found) and len(found) != len(leaves(like)):
        raise SchemaError("two fields have the same path: leave them out with fields=")
    in_order = iter(found)
    return map_tree(lambda leaf: next(in_order, None) or leaf, like)


def _arrays(row: Any, batch: Any) -> list[Any]:
    """Returns a batch's part of each of the file's arrays."""
    arrays: list[Any] = []
    for field, rows in zip(leaves(row), leaves(batch), strict=True):
        arrays += joined(rows, batch.lengths.get(field.path)) if isinstance(field, Variable) else [rows]
    return arrays


def _stored_batches(
    table: Table, fields: list[str] | None, ids: Any, first: int, stop: int
) -> Iterator[tuple[slice, Any]]:
    """Reads the rows of ids[first:stop]. A range with a lost row is halved until that row is skipped."""
    try:
        batch = table.read(ids[first:stop], fields=fields)
    except NotFound:
        if stop - first > 1:
            yield from _stored_batches(table, fields, ids, first, (first + stop) // 2)
            yield from _stored_batches(table, fields, ids, (first + stop) // 2, stop)
    else:
        yield slice(first, stop), batch


def _read_some_rows(
    table: Table, fields: list[str] | None, row: Any, spools: dict[str, _Spool], progress: bool | None
) -> None:
    for _ in range(_ATTEMPTS):
        listed = _read_rows(table, fields, row, spools, progress)
        if saved := spools[ENDS].rows:
            break
    else:
        raise NotFound(
            f'table "{table.name}" has no row to save: writers overwrote them all before one was read, or '
            "they are lost. Pause the writers, and try again"
        )
    if saved < listed:
        logging.getLogger("rlshm").warning(
            'table "%s": %d of %d rows were overwritten before they were saved',
            table.name,
            listed - saved,
            listed,
        )


def _read_rows(
    table: Table, fields: list[str] | None, row: Any, spools: dict[str, _Spool], progress: bool | None
) -> int:
    """Returns how many rows the table had."""
    ids, episodes = _core.table_episodes(table._capsule, None)
    order = np.argsort(episodes, kind="stable")
    ids, episodes = ids[order], episodes[order]
    fixed = [array for array in leaves(row) if not isinstance(array, Variable)]
    row_bytes = sum(array.itemsize * np.prod(array.shape[1:], dtype=int) for array in fixed)
    is_variable = len(fixed) < len(leaves(row))
    stop, step = 0, 1 if is_variable else int(PIECE_BYTES // (row_bytes + ids.itemsize)) + 1
    is_saved = np.zeros(len(ids), bool)
    with progress_bar(f"read {table.name}", len(ids), progress) as bar:
        while stop < len(ids):
            first, stop, read_bytes = stop, min(stop + step, len(ids)), 1
            for place, batch in _stored_batches(table, fields, ids, first, stop):
                for spool, rows in zip(spools.values(), _arrays(row, batch), strict=False):
                    spool.add(rows)
                    read_bytes += rows.nbytes
                if PRIORITIES in spools:  # A row that was overwritten just now gets the usual first priority.
                    spools[PRIORITIES].add(np.nan_to_num(table.priorities(ids[place]), nan=1))
                is_saved[place] = True
            bar.update(stop - first)
            if is_variable:
                step = min(step * PIECE_BYTES // read_bytes + 1, 2 * step, _MOST_VARIABLE_ROWS)
    goes_on = np.append((episodes[1:] == episodes[:-1]) & is_saved[1:], False)
    spools[ENDS].add(~goes_on[: len(ids)][is_saved])
    return len(ids)


@contextlib.contextmanager
def _replacing(target: Path) -> Iterator[IO[bytes]]:
    """Gives a file that takes the target's place at the end of the block, unless the block fails."""
    with tempfile.TemporaryDirectory(prefix=f"{target.name}.partial-", dir=target.parent) as folder:
        with Path(folder, "output").open("wb") as file:
            yield file
            file.flush()
            os.fsync(file)
        os.replace(file.name, target)
