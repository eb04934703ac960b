"""Opening HDF5 files, finding where one was cut short, and D4RL's layout."""

import io
import posixpath
from pathlib import Path
from typing import Any

import numpy as np

from .._errors import Corrupt, Error
from ._source import Column, naming_damage, nested
from ._steps import Steps

MAGIC = b"\x89HDF\r\n\x1a\n"
# D4RL keeps the policy that made the data under the first, and views of the same rows under the second.
_NOT_STEPS = ("metadata", "virtual")
_ONE_NUMBER = ("rewards", "terminals", "timeouts", "terminations", "truncations")


class _SeemingWhole(io.FileIO):
    """A file that claims to be longer than any. HDF5 refuses to look into one that is shorter than it was."""

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        return super().seek(offset, whence) if whence != io.SEEK_END else super().seek(1 << 43)

    def readinto(self, buffer: Any, /) -> int:
        if (count := super().readinto(buffer)) != len(buffer):
            raise EOFError("the file ends too soon")
        return count


def open_hdf5(path: Path) -> Any:
    try:
        import h5py
    except ImportError:
        raise Error('reading HDF5 needs h5py: pip install "rlshm[hdf5]"') from None
    try:
        return h5py.File(path, "r")
    except OSError as error:
        if error.errno:  # The system's error, such as a writer's lock, says nothing about the contents.
            raise
        reason = str(error)
    with naming_damage("the list of arrays"), _SeemingWhole(path) as file, h5py.File(file, "r") as opened:
        for column in columns_below(opened).values():
            column.read(max(column.rows - 1, 0), column.rows)
    raise Corrupt(f"the file is damaged or cut short: {reason}")


def _own_child(group: Any, key: str) -> Any:
    """Opens a group's member. A link, which may lead to another file or in a circle, gives None."""
    import h5py

    with naming_damage(f"group or array {posixpath.join(group.name, key)[1:]}"):
        return group[key] if isinstance(group.get(key, getlink=True), h5py.HardLink) else None


def columns_below(group: Any, left_out: tuple[str, ...] = ()) -> dict[str, Column]:
    """Returns each array that has axes, by its path from the group."""
    columns: dict[str, Column] = {}
    with naming_damage(f"the list of arrays in {group.name}"):
        for key in group:
            child: Any = None if key in left_out else _own_child(group, key)
            if hasattr(child, "keys"):
                columns |= {f"{key}/{name}": column for name, column in columns_below(child).items()}
            elif getattr(child, "shape", None):
                columns[key] = Column(child.name[1:], child)
    return columns


def tidy_outcomes(columns: dict[str, Column]) -> None:
    """Gives rewards and flags the form that their own libraries read, and that n-step returns take."""
    for name in _ONE_NUMBER:
        if name in columns and columns[name].shape[1:] == (1,):
            columns[name].shape = columns[name].shape[:1]
    if "rewards" in columns and columns["rewards"].dtype.kind in "biu":
        columns["rewards"].dtype = np.dtype(np.float64)


def d4rl_steps(file: Any) -> Steps:
    columns = columns_below(file, _NOT_STEPS)
    tidy_outcomes(columns)
    return Steps(nested(columns))
