"""Reading a table's rows in order while others write, as the adapters do."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ._results import map_tree
from ._table import Table

_PIECE_ROWS = 1024


def read_stored(table: Table, ids: Any) -> Iterator[Any]:
    """Yields the rows with these ids in batches, and leaves out those that are not stored."""
    for first in range(0, len(ids), _PIECE_ROWS):
        if len((batch := table._read_stored(ids[first : first + _PIECE_ROWS])).ids):
            yield batch


class RowIndex:
    """The base of a private index that sees each row of a table once, in the order of the row's stream."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._start()

    def _start(self) -> None:
        """Forgets every row."""
        self._written = 0
        self._unfinished = np.zeros(0, np.int64)  # Writers had claimed these ids, and not yet stored them.
        self._witness: tuple[Any, str] | None = None

    def _note(self, batch: Any) -> None:
        """Adds new rows to the index."""
        raise NotImplementedError

    @staticmethod
    def _fingerprint(batch: Any) -> str:
        """Describes the first elements of each field of a batch's last row."""
        parts: list[Any] = []
        map_tree(lambda leaf: parts.append(leaf[-1:].ravel()[:16].tolist()), batch)
        return repr(parts)

    def _was_cleared(self, written: int) -> bool:
        """Whether the ids have started again. A row that was seen before then has other contents."""
        if written < self._written or self._witness is None:
            return written < self._written
        ids, fingerprint = self._witness
        return any(self._fingerprint(batch) != fingerprint for batch in read_stored(self._table, ids))

    def refresh(self) -> None:
        """Reads the rows that were written since the last call."""
        written = self._table.rows_written
        if written == self._written and not len(self._unfinished):
            return
        if self._was_cleared(written):
            self._start()
        oldest = written - self._table.capacity
        wanted = np.arange(max(self._written, oldest), written)
        if len(wanted) > _PIECE_ROWS and len(stored := self._table.ids()):
            oldest = int(stored[0])
            wanted = wanted[wanted >= oldest]
        if len(self._unfinished):
            wanted = np.concatenate([self._unfinished[self._unfinished >= oldest], wanted])
        found = [wanted[:0]]
        for batch in read_stored(self._table, wanted):
            self._witness = batch.ids[-1:], self._fingerprint(batch)
            self._note(batch)
            found.append(np.asarray(batch.ids))
        is_whole = sum(map(len, found)) == len(wanted)
        self._unfinished = wanted[:0] if is_whole else np.setdiff1d(wanted, np.concatenate(found))
        self._written = written
