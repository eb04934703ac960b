"""Text, bytes and ragged fields in an .npz: all rows' values end to end, and the length of each."""

import itertools
import math
from typing import Any

import numpy as np

from .._errors import Corrupt
from ._source import Column, naming_damage

# About what Python needs for each value, beside its contents.
_OBJECT_BYTES = 128


def joined(values: Any, lengths: Any) -> tuple[Any, Any]:
    """Returns the two arrays for a batch's field. `lengths` is None for text and bytes."""
    if lengths is not None:
        return values[np.arange(values.shape[1]) < lengths[:, None]], lengths.astype(np.int64)
    encoded = [each.encode(errors="surrogatepass") if isinstance(each, str) else each for each in values]
    return np.frombuffer(b"".join(encoded), np.uint8), np.array([len(each) for each in encoded], np.int64)


class VariableColumn(Column):
    """A column that gives an array of objects. `kind` is "str", "bytes" or "ragged"."""

    def __init__(self, kind: str, path: str, values: Column, lengths: Column) -> None:
        self.name, self.dtype, self.chunk_rows = values.name.rpartition("/")[0], values.dtype, 1
        self.ragged_path = path if kind == "ragged" else None
        self._kind, self._values = kind, values
        is_of_bytes = values.dtype == np.uint8 and len(values.shape) == 1
        if len(lengths.shape) != 1 or lengths.dtype != np.int64 or not (is_of_bytes or kind == "ragged"):
            raise Corrupt(f"array {values.name} or {lengths.name} has the wrong type or shape")
        self.shape = lengths.shape
        counts = lengths.read(0, lengths.rows)
        self._starts = np.concatenate([[0], np.cumsum(counts)])
        if ((counts < 0) | (counts > values.rows)).any() or self._starts[-1] != values.rows:
            raise Corrupt(f"array {lengths.name} does not add up to the {values.rows} of {values.name}")

    @property
    def row_bytes(self) -> int:
        return _OBJECT_BYTES

    def example(self) -> Any:
        if self._kind == "ragged":
            return np.zeros((0, *self._values.shape[1:]), self.dtype)
        return "" if self._kind == "str" else b""

    def stop_within(self, first: int, most_bytes: int) -> int:
        most = self._starts[first] + math.ceil(most_bytes / max(self._values.row_bytes, 1))
        return max(int(np.searchsorted(self._starts, most, "right")) - 1, first + 1)

    def read(self, first: int, stop: int) -> Any:
        starts = self._starts[first : stop + 1]
        values, rows = self._values.read(int(starts[0]), int(starts[-1])), np.empty(stop - first, object)
        with naming_damage(f"array {self._values.name}"):
            for row, (begin, end) in enumerate(itertools.pairwise(starts - starts[0])):
                value = values[begin:end] if self._kind == "ragged" else values[begin:end].tobytes()
                rows[row] = value.decode(errors="surrogatepass") if self._kind == "str" else value
        return rows
