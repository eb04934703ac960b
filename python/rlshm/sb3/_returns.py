"""N-step returns that the table cannot give: from chosen rows, with scaled rewards, or cut short.

A chain is the ids of a row and of the rows that follow it in its stream, padded with -1.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._following import RowIndex
from .._results import Batch, map_tree
from ._rows import ends_episode


class Successors(RowIndex):
    """The id of the next row in each row's stream."""

    def _start(self) -> None:
        super()._start()
        self._next = np.zeros(self._table.capacity, np.int64)
        self._newest: dict[int, int] = {}

    def _note(self, batch: Any) -> None:
        capacity = len(self._next)
        self._next[batch.ids % capacity] = -1
        newest_id = int(batch.ids[-1])
        for row, stream in zip(batch.ids.tolist(), batch["stream"].tolist(), strict=True):
            before = self._newest.get(stream, -1)
            if before >= 0 and before > newest_id - capacity:
                self._next[before % capacity] = row
            self._newest[stream] = row

    def chains(self, ids: Any, length: int) -> Any:
        """Returns the chain of each id, as [ids, length]."""
        self.refresh()
        chains = np.full((len(ids), length), -1)
        chains[:, 0] = ids
        for step in range(1, length):
            before = chains[:, step - 1]
            after = self._next[before % len(self._next)]
            chains[:, step] = np.where((before >= 0) & (after > before), after, -1)
        return chains


def sum_returns(read: Callable[[Any], Any], chains: Any, gamma: float, scale: Callable[[Any], Any]) -> Batch:
    """Returns what an n-step sample would for each chain, with `scale` applied to each step's reward."""
    counts = chains >= 0
    rows = read(np.where(counts, chains, chains[:, :1]))
    counts[:, 1:] &= ~np.logical_or.accumulate(ends_episode(rows), 1)[:, :-1]
    steps = counts.sum(1)
    powers = gamma ** np.arange(chains.shape[1], dtype=np.float32)
    rewards = (scale(rows["next"]["reward"][..., 0]) * powers * counts).sum(1, keepdims=True)
    last = np.arange(len(chains)), steps - 1
    batch = Batch(map_tree(lambda leaf: leaf[:, 0].copy(), {k: v for k, v in rows.items() if k != "next"}))
    batch["next"] = map_tree(lambda leaf: leaf[last], rows["next"]) | {"reward": rewards}
    batch.ids, batch.discounts = chains[:, 0], gamma ** steps.astype(np.float32)
    return batch


def replace_rows(batch: Any, places: Any, rows: Any) -> None:
    """Copies a tree of rows into a batch of the same fields."""
    for key, value in rows.items():
        if isinstance(value, dict):
            replace_rows(batch[key], places, value)
        else:
            batch[key][places] = value
