"""Reading the arrays of an .npz as streams. `numpy.load` would read each array whole."""

import contextlib
import json
import math
import shutil
import struct
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from .._convert import numpy_dtype
from .._errors import Corrupt, SchemaError
from ._outline import COMMENT_PREFIX, ENDS, PRIORITIES, SAVED_OPTIONS, tree_of
from ._source import Column, naming_damage, nested
from ._steps import Steps

MAGIC = b"PK\x03\x04"
# What precedes each member of a zip file: magic, flags, compressed bytes, bytes of the name and of extras.
_MEMBER_HEAD = struct.Struct("<4s2xH10xI4xHH")
_SIZE_FOLLOWS_DATA, _NAME_IS_UTF8 = 1 << 3, 1 << 11
_SIZE_IS_IN_EXTRAS = 0xFFFFFFFF


class _Member:
    """One .npy file in the archive, which can be sliced along its first axis."""

    def __init__(self, archive: zipfile.ZipFile, name: str, closing: contextlib.ExitStack) -> None:
        self._archive, self._file_name, self._closing = archive, f"{name}.npy", closing
        # Each stream stands where its last slice ended, since a compressed one can seek only by decoding.
        self._streams: dict[int, IO[bytes]] = {}
        self._unpacked: Any = None
        with naming_damage(f"array {name}"), archive.open(self._file_name) as stream:
            is_first_format = npy.read_magic(stream) == (1, 0)
            read_header = npy.read_array_header_1_0 if is_first_format else npy.read_array_header_2_0
            self.shape, self._is_fortran, self.dtype = read_header(stream)
            self._header_bytes = stream.tell()
        found = archive.getinfo(self._file_name).file_size - self._header_bytes
        needed = math.prod(self.shape) * self.dtype.itemsize
        if not self.dtype.hasobject and (found != needed or min(self.shape, default=0) < 0):
            raise Corrupt(f"array {name} is damaged or cut short: it has {found} bytes of {needed}")

    def __getitem__(self, rows: slice) -> Any:
        if self._is_fortran:
            return self._mapped()[rows]
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        if (stream := self._streams.pop(rows.start, None)) is None:
            stream = self._opened()
            stream.seek(rows.start * row_bytes, 1)
        self._streams[rows.stop] = stream
        data = stream.read((rows.stop - rows.start) * row_bytes)
        return np.frombuffer(data, self.dtype).reshape(rows.stop - rows.start, *self.shape[1:])

    def _opened(self) -> IO[bytes]:
        stream = self._closing.enter_context(self._archive.open(self._file_name))
        stream.read(self._header_bytes)
        return stream

    def _mapped(self) -> Any:
        """Unpacks the array into a temporary file. In Fortran order, each row is spread over all of it."""
        if self._unpacked is None:
            with tempfile.TemporaryFile() as file:
                shutil.copyfileobj(self._opened(), file)
                file.flush()
                self._unpacked = np.memmap(file, self.dtype, "r", shape=self.shape, order="F")
        return self._unpacked


def _members_in_order(path: Path) -> Iterator[tuple[str, bool | None]]:
    """Follows the members without the archive's index, which comes last and has no checksum.

    Each is a name, and whether the file has all of the member. That is None if its head does not say.
    """
    size = path.stat().st_size
    with path.open("rb") as file:
        while len(head := file.read(_MEMBER_HEAD.size)) == _MEMBER_HEAD.size and head.startswith(MAGIC):
            _, flags, data_bytes, name_bytes, extra_bytes = _MEMBER_HEAD.unpack(head)
            encoded, extras = file.read(name_bytes), file.read(extra_bytes)
            if len(encoded) < name_bytes:
                return
            if data_bytes == _SIZE_IS_IN_EXTRAS:
                data_bytes = int.from_bytes(extras[12:20], "little")
            is_whole = len(extras) == extra_bytes and file.tell() + data_bytes <= size
            name = encoded.decode("utf-8" if flags & _NAME_IS_UTF8 else "cp437", errors="replace")
            yield name, None if flags & _SIZE_FOLLOWS_DATA else is_whole
            if flags & _SIZE_FOLLOWS_DATA or not is_whole:
                return
            file.seek(data_bytes, 1)


def _open_archive(path: Path, closing: contextlib.ExitStack) -> zipfile.ZipFile:
    found = list(_members_in_order(path))
    try:
        archive = closing.enter_context(zipfile.ZipFile(path))
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        place = "before its first array"
        for name, is_whole in found[-1:]:
            relation = {True: "after", False: "in", None: "in or after"}[is_whole]
            place = f"{relation} array {name.removesuffix('.npy')}"
        raise Corrupt(f"the file is cut short or damaged {place}") from None
    if unlisted := {name for name, _ in found} - set(archive.namelist()):
        raise Corrupt(f"the archive's index is damaged: it lacks array {min(unlisted).removesuffix('.npy')}")
    return archive


def _as_saved(comment: bytes, columns: dict[str, Column], members: dict[str, _Member]) -> Steps:
    def column(name: str, dtype: str) -> Column:
        if name not in members:
            raise Corrupt(f"array {name} is missing")
        if members[name].dtype.kind == "V":  # The format has no names for the types of ml_dtypes.
            members[name].dtype = numpy_dtype(dtype)
        return Column(name, members[name])

    with naming_damage("the archive's comment"):
        saved = json.loads(comment.removeprefix(COMMENT_PREFIX))
        options = {name: value for name, value in saved["options"].items() if name in SAVED_OPTIONS}
        return Steps(tree_of(saved["row"], column), columns.get(ENDS), columns.get(PRIORITIES), options)


@contextlib.contextmanager
def open_npz(path: Path) -> Iterator[Steps]:
    with contextlib.ExitStack() as closing:
        archive = _open_archive(path, closing)
        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        members = {name: _Member(archive, name, closing) for name in names}
        if not members:
            raise SchemaError("the file is a zip archive with no NumPy arrays")
        # A single number or text describes the data set. A single object is a pickled dict of its arrays.
        columns = {
            name: Column(name, member)
            for name, member in members.items()
            if member.shape or member.dtype.hasobject
        }
        if archive.comment.startswith(COMMENT_PREFIX):
            yield _as_saved(archive.comment, columns, members)
        else:
            ends, priorities = columns.pop(ENDS, None), columns.pop(PRIORITIES, None)
            yield Steps(nested(columns), ends, priorities)
