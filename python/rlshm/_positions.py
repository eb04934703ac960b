"""Reading a table's rows by their positions, as from a list that has the oldest row first."""

import operator
from typing import Any

import numpy as np

from . import _core
from ._batches import first_rows
from ._errors import SchemaError

_LARGEST = 2**62


def _ids_in(capsule: object, part: slice) -> Any:
    """Returns the ids at these positions. Only a slice that counts from both ends lists every row."""
    start, stop, step = part.start, part.stop, part.step or 1
    low, high = (start, stop) if step > 0 else (stop, start)
    is_newest, most = False, _LARGEST
    if low is not None and low < 0 and (high is None or high < 0):
        is_newest, most = True, -low
    elif high is not None and high >= 0 and (low is None or low >= 0):
        most = high + 1
    return np.ascontiguousarray(_core.table_end_ids(capsule, is_newest, min(most, _LARGEST), None)[part])


def read_stored(capsule: object, ids: Any, selection: object, is_torch: bool) -> Any:
    """Returns a batch of those of the ids that have a row."""
    batch, count = _core.table_read(capsule, ids, selection, True, is_torch, None)
    return batch if count == len(ids) else first_rows(batch, count)


def read_at(capsule: object, is_torch: bool, key: Any) -> Any:
    """Returns a batch for a slice of positions, or one row for a single position."""
    try:
        parts = (key.start, key.stop, key.step) if isinstance(key, slice) else (operator.index(key),)
        numbers: list[Any] = [None if each is None else operator.index(each) for each in parts]
    except TypeError:
        raise SchemaError(
            f"a table is indexed by a position or a slice, not {key!r}: read() takes ids and fields="
        ) from None
    if isinstance(key, slice):
        return read_stored(capsule, _ids_in(capsule, slice(*numbers)), None, is_torch)
    position = numbers[0]
    while len(ids := _ids_in(capsule, slice(position, position + 1 or None))):
        row, count = _core.table_read(capsule, ids.reshape(()), None, True, is_torch, None)
        if count:  # Otherwise a writer has just overwritten that row, and another has its position.
            return row
    raise IndexError(f"the table has no row at position {position}")
