"""Telling a file's format, and opening it with that format's reader."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from .._errors import Corrupt, SchemaError
from . import _hdf5, _minari, _npz
from ._source import Source
from ._steps import source_of


@contextlib.contextmanager
def open_source(
    path: Path, fields: list[str] | None, max_episode_steps: int | None = None, add_next: bool = False
) -> Iterator[Source]:
    """Tells the format by the file's first bytes. Errors about the contents get the path in front."""
    try:
        path = _minari.main_file(path) if path.is_dir() else path
        with path.open("rb") as file:
            start = file.read(len(_hdf5.MAGIC))
        if start.startswith(_npz.MAGIC):
            with _npz.open_npz(path) as steps:
                yield source_of(steps, fields, max_episode_steps, add_next)
        elif start == _hdf5.MAGIC:
            with _hdf5.open_hdf5(path) as file:
                if not (episodes := _minari.episode_names(file)):
                    yield source_of(_hdf5.d4rl_steps(file), fields, max_episode_steps, add_next)
                elif max_episode_steps is None:
                    yield _minari.minari_source(file, episodes, fields)
                else:
                    raise SchemaError("max_episode_steps= is not for Minari's files, which have truncations")
        else:
            raise SchemaError("the file is neither an .npz nor HDF5")
    except (Corrupt, SchemaError) as error:
        error.args = (f"{path}: {error}",)
        raise
