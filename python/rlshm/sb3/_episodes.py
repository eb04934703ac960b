"""An index of a table's finished episodes, from which hindsight draws rows and their goals."""

from typing import Any

import numpy as np

from .._following import RowIndex
from ._rows import ends_episode


class Episodes(RowIndex):
    """The rows of the episodes that have ended and are still whole, one episode after another.

    A position is an index into `ids`. The episode at a position takes the positions from `starts` there to
    before `ends` there.
    """

    ids: Any
    starts: Any
    ends: Any

    def _start(self) -> None:
        super()._start()
        self.ids, self.starts, self.ends = np.zeros((3, 0), np.int64)
        self._first = self._end = 0  # The positions in use.
        self._open: dict[int, list[int]] = {}
        self._oldest = 0

    def _note(self, batch: Any) -> None:
        capacity = self._table.capacity
        columns = batch.ids, batch["stream"], batch["step"], ends_episode(batch)
        for row, stream, step, is_last in zip(*(column.tolist() for column in columns), strict=True):
            if step == 0:
                self.finish(stream)  # Its writer has cut the previous episode short.
                self._open[stream] = []
            rows = self._open.get(stream)
            if rows is None or len(rows) != step or step >= capacity:
                self._open.pop(stream, None)  # Some of the episode's rows are gone.
                continue
            rows.append(row)
            if is_last:
                self.finish(stream)

    def finish(self, stream: int) -> None:
        """Counts a stream's open episode as ended."""
        if not (rows := self._open.pop(stream, None)):
            return
        if self._end + len(rows) > len(self.ids):
            self._make_room(len(rows))
        start, self._end = self._end, self._end + len(rows)
        self.ids[start : self._end] = rows
        self.starts[start : self._end], self.ends[start : self._end] = start, self._end

    def _make_room(self, rows: int) -> None:
        self._drop_before(self._table.rows_written - self._table.capacity)
        used, count = slice(self._first, self._end), self._end - self._first
        moved = np.zeros((3, 2 * (count + rows)), np.int64)
        moved[:, :count] = self.ids[used], self.starts[used] - self._first, self.ends[used] - self._first
        self.ids, self.starts, self.ends = moved
        self._first, self._end = 0, count

    def _drop_before(self, oldest: int) -> None:
        self._oldest = max(self._oldest, oldest)
        while self._first < self._end and self.ids[self._first] < self._oldest:
            self._first = int(self.ends[self._first])

    def update(self, oldest: int) -> bool:
        """Takes in new rows, drops episodes that start before `oldest`, and returns whether any is left."""
        self.refresh()
        self._drop_before(oldest)
        return self._first < self._end

    def _is_whole(self, positions: Any) -> Any:
        return self.ids.take(self.starts.take(positions)) >= self._oldest

    def draw(self, count: int) -> Any:
        """Returns the positions of rows that are drawn uniformly."""

        def uniform(size: int) -> Any:
            return (np.random.random(size) * (self._end - self._first)).astype(np.int64) + self._first

        positions = uniform(count)
        # Episodes are listed as they end, so one that has lost its start may lie behind a whole one.
        while self._oldest and len(lost := (~self._is_whole(positions)).nonzero()[0]):
            positions[lost] = uniform(len(lost))
        return positions

    def lengths(self, ids: Any) -> Any:
        """Returns the length of each row's episode, or 0 if that is not finished and whole."""
        positions = np.arange(self._first, self._end)
        positions = positions[self._is_whole(positions)]
        if not len(positions):
            return np.zeros(len(ids), np.int64)
        positions = positions[self.ids[positions].argsort()]
        found = positions.take(self.ids[positions].searchsorted(ids), mode="clip")
        return np.where(self.ids[found] == ids, self.ends[found] - self.starts[found], 0)
