"""Epochs: each row of a table once, in random order."""

from collections.abc import Callable, Iterator
from typing import Any

from . import _core
from ._batches import batch_as_tensordict, first_rows
from ._common import Openable
from ._selection import DrawOptions

# Takes a number of rows and the options, and gives (batch, rows drawn, most rows left).
Draw = Callable[[int, DrawOptions], tuple[Any, int, int]]


class Epoch:
    """One pass, in random order, over the rows that a table has now."""

    def __init__(self, table: Openable, timeout: float | None) -> None:
        self._is_tensordict = table.framework == "tensordict"
        self._capsule = _core.table_epoch(table._capsule, timeout)
        self._capacity = _core.table_describe(table._capsule)[2]
        self.left = 0 if self._capsule is None else self._capacity  # an upper bound

    def next_batch(self, draw: Draw, count: int, options: DrawOptions) -> Any:
        """Returns a batch of the epoch's next rows, or None at its end."""
        if not self.left:
            return None
        count = min(count, self._capacity)
        batch, drawn, left = draw(count, (*options[:6], self._capsule, *options[7:]))
        self.left = left if drawn == count else 0
        if not drawn:
            return None
        batch = batch if drawn == count else first_rows(batch, drawn)
        return batch_as_tensordict(batch) if self._is_tensordict else batch

    def batches(self, draw: Draw, count: int, options: DrawOptions) -> Iterator[Any]:
        while (batch := self.next_batch(draw, count, options)) is not None:
            yield batch
