"""Minari's HDF5 layout: a group for each episode, with one more observation than it has steps."""

import functools
import io
import re
from pathlib import Path
from typing import Any

import numpy as np

from .._errors import Error, SchemaError
from .._results import map_tree
from ._hdf5 import columns_below, tidy_outcomes
from ._source import Column, Run, Source, common_rows, leaves, naming_damage, nested, selected

_MAIN_FILE = "main_data.hdf5"
_EPISODE = re.compile(r"episode_(\d+)")
_REQUIRED = ("observations", "actions", "rewards", "terminations", "truncations")
_JPEG_MAGIC = b"\xff\xd8\xff\xe0\x00\x10JFIF\x00"


class _Pictures:
    """A column whose rows are JPEG files, decoded as they are sliced."""

    dtype = np.dtype(np.uint8)

    def __init__(self, files: Column) -> None:
        self._files = files
        with naming_damage(f"array {files.name}"):
            self.shape = (files.rows, *self[0:1].shape[1:])

    def __getitem__(self, rows: slice) -> Any:
        try:
            from PIL import Image
        except ImportError:
            raise Error(
                f'array {self._files.name} is JPEG, and needs Pillow: pip install "rlshm[hdf5]"'
            ) from None
        files = self._files.read(rows.start, rows.stop)
        return np.stack([Image.open(io.BytesIO(file), formats=["JPEG"]) for file in files])


class _AllButOne:
    """A column without its last row or, if `skipped` is 1, without its first."""

    def __init__(self, column: Column, skipped: int) -> None:
        self.shape, self.dtype = (column.rows - 1, *column.shape[1:]), column.dtype
        self._column, self._skipped = column, skipped

    def __getitem__(self, rows: slice) -> Any:
        return self._column.read(rows.start + self._skipped, rows.stop + self._skipped)


def main_file(folder: Path) -> Path:
    """Returns the HDF5 file in a data set's folder, or in its `data` folder."""
    for candidate in (folder / "data" / _MAIN_FILE, folder / _MAIN_FILE):
        if candidate.exists():
            return candidate
    raise SchemaError(f"the folder has no data/{_MAIN_FILE}: of Minari's formats, only hdf5 is read")


def episode_names(file: Any) -> list[str]:
    """Returns the names of the episodes' groups in the order of their numbers. D4RL's files have none."""
    with naming_damage("the list of arrays"):
        found = [match for name in file if (match := _EPISODE.fullmatch(name))]
    return [match[0] for match in sorted(found, key=lambda match: int(match[1]))]


def _decoded(column: Column) -> Column:
    """Minari writes pictures as rows of bytes, which are of one length only by chance."""
    could_be_files = len(column.shape) == (1 if column.dtype.hasobject else 2) and column.rows > 0
    if could_be_files and (column.dtype.hasobject or column.dtype == np.uint8):
        first = column.read(0, 1)[0]
        if isinstance(first, np.ndarray) and first.tobytes().startswith(_JPEG_MAGIC):
            return Column(column.name, _Pictures(column))
    return column


def _with_tuples(tree: Any) -> Any:
    """Minari writes a tuple as a group with the keys _index_0, _index_1 and so on."""
    if not isinstance(tree, dict):
        return tree
    keys = [f"_index_{index}" for index in range(len(tree))]
    if set(keys) == set(tree):
        return tuple(_with_tuples(tree[key]) for key in keys)
    return {key: _with_tuples(child) for key, child in tree.items()}


def _episode(file: Any, name: str, fields: list[str] | None) -> Run:
    """Returns an episode as transitions."""
    has_infos = any(path.split(".")[0] in ("infos", "next_infos") for path in fields or ())
    with naming_damage(f"group {name}"):
        group = file[name]
    found = columns_below(group, () if has_infos else ("infos",))
    tidy_outcomes(found)
    tree = _with_tuples(nested({path: _decoded(column) for path, column in sorted(found.items())}))
    for key in _REQUIRED:
        if key not in tree:
            raise SchemaError(f"array {name}/{key} is missing")
    steps = common_rows(leaves([tree[key] for key in _REQUIRED[2:]]))
    for column in leaves(tree["observations"]):
        if column.rows != steps + 1:
            raise SchemaError(
                f"array {column.name} has {column.rows} rows, "
                f"and an episode of {steps} steps needs {steps + 1}"
            )

    def without_one(skipped: int, column: Column) -> Column:
        # An episode that has no info for its reset has one for each step already.
        return Column(column.name, _AllButOne(column, skipped)) if column.rows == steps + 1 else column

    for key in ("observations", "infos"):
        if key in tree:
            tree[f"next_{key}"] = map_tree(functools.partial(without_one, 1), tree[key])
            tree[key] = map_tree(functools.partial(without_one, 0), tree[key])
    columns = selected(tree, fields)
    return Run(columns, common_rows([*leaves(tree["rewards"]), *leaves(columns)]))


def minari_source(file: Any, names: list[str], fields: list[str] | None) -> Source:
    """Checks every episode. Each is opened again for its turn, since all at once would take much memory."""
    first = _episode(file, names[0], fields)
    model, rows = leaves(first.columns), first.rows
    for name in names[1:]:
        run = _episode(file, name, fields)
        own, expected = (
            {column.name.partition("/")[2] for column in leaves(each.columns)} for each in (run, first)
        )
        if own != expected:
            raise SchemaError(f"array {min(own ^ expected)} is in only one of {names[0]} and {name}")
        for column, usual in zip(leaves(run.columns), model, strict=True):
            if column.shape[1:] != usual.shape[1:]:
                raise SchemaError(
                    f"array {column.name} has rows of shape {column.shape[1:]}, "
                    f"and {usual.name} of {usual.shape[1:]}"
                )
            # Minari takes the types from each episode's values, so they may be integers in only some.
            usual.dtype = np.result_type(usual.dtype, column.dtype)
        rows += run.rows
    return Source(rows, first.columns, (_episode(file, name, fields) for name in names))
