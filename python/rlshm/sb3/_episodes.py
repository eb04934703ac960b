"""An index of a table's finished episodes, from which hindsight draws rows and their goals."""

from typing import Any

import numpy as np

from .._following import RowIndex
from ._rows import ends_episode


class Episodes(RowIndex):
    """The rows of the episodes that have ended, one episode after another.

    A position is an index into `ids`. The episode at a position takes the positions from `starts` there to
    before `ends` there.
    """

    ids: Any
    starts: Any
    ends: Any

    def _start(self) -> None:
        super()._start()
        self.ids, self.starts, self.ends = np.zeros((3, 0), np.int64)
        self._end = 0  # The next free position.
        # The ids of the whole episodes' rows in ascending order, above their positions. The columns from
        # `_first` to `_sorted_end` are in use, and `_sort` adds those up to `_end`.
        self._by_id = np.zeros((2, 0), np.int64)
        self._first = self._sorted_end = 0
        self._open: dict[int, list[int]] = {}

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
        kept = np.sort(self._by_id[1, self._first : self._end])
        starts, ends = kept.searchsorted(self.starts[kept]), kept.searchsorted(self.ends[kept])
        moved = np.zeros((5, 2 * (len(kept) + rows)), np.int64)
        moved[:3, : len(kept)] = self.ids[kept], starts, ends
        self.ids, self.starts, self.ends, self._by_id = *moved[:3], moved[3:]
        self._first, self._sorted_end, self._end = 0, 0, len(kept)

    def _sort(self) -> None:
        """Merges the rows of newly finished episodes into `_by_id`. Only its newest entries move."""
        new = slice(self._sorted_end, self._end)
        if new.start == new.stop:
            return
        first = self._first + self._by_id[0, self._first : new.start].searchsorted(self.ids[new].min())
        self._by_id[:, new] = self.ids[new], np.arange(new.start, new.stop)
        tail = self._by_id[:, first : self._end]
        tail[:] = tail[:, tail[0].argsort(kind="stable")]
        self._sorted_end = self._end

    def _drop_before(self, oldest: int) -> None:
        """Drops from `_by_id` every episode that starts before an id. Only its oldest entries move."""
        self._sort()
        if self._first == self._end or self._by_id[0, self._first] >= oldest:
            return
        ids, positions = self._by_id[:, self._first : self._end]
        last_dropped = self.ids[self.ends[positions[: ids.searchsorted(oldest)]] - 1].max()
        end = self._first + int(ids.searchsorted(last_dropped, "right"))
        head = self._by_id[:, self._first : end]
        kept = head[:, self.ids[self.starts[head[1]]] >= oldest]
        self._first = end - kept.shape[1]
        self._by_id[:, self._first : end] = kept

    def update(self, oldest: int) -> bool:
        """Takes in new rows, drops episodes that start before `oldest`, and returns whether any is left."""
        self.refresh()
        self._drop_before(oldest)
        return self._first < self._end

    def draw(self, count: int, first_place: int, places: int) -> Any:
        """Returns the positions of rows that are drawn uniformly.

        The rows are numbered in the order of a ring that has id 0 at `first_place`. Stable-Baselines3 does
        the same, so NumPy's seed gives the same rows.
        """
        ids, positions = self._by_id[:, self._first : self._end]
        lap_start = ids.searchsorted(ids[-1] - (ids[-1] + first_place) % places)
        return positions.take(np.random.randint(0, len(ids), count) + lap_start, mode="wrap")

    def lengths(self, ids: Any) -> Any:
        """Returns the length of each row's episode, or 0 if that is not finished and whole."""
        whole, positions = self._by_id[:, self._first : self._end]
        if not len(whole):
            return np.zeros(len(ids), np.int64)
        found = positions.take(whole.searchsorted(ids), mode="clip")
        return np.where(self.ids[found] == ids, self.ends[found] - self.starts[found], 0)
