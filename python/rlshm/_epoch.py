"""Epochs, and the forms in which a table or a mirror returns a batch."""

from collections.abc import Callable, Iterator
from typing import Any

from . import _core
from ._common import Openable, to_tensordict
from ._results import Texts, as_batch, labels_of, map_tree, with_labels
from ._selection import DrawOptions

# Takes a number of rows and the options, and gives (batch, rows drawn, most rows left).
Draw = Callable[[int, DrawOptions], tuple[Any, int, int]]


def _as_entry(leaf: Any, shape: Any) -> Any:
    from tensordict import NonTensorData, NonTensorStack

    if not isinstance(leaf, Texts):
        return leaf
    return NonTensorStack.from_list(list(leaf)) if all(shape) else NonTensorData(None, batch_size=shape)


def batch_as_tensordict(batch: Any, has_only_ids: bool = False) -> Any:
    """Returns a batch as a TensorDict with the same labels. `has_only_ids` saves looking for the others."""
    ids = batch.ids
    shape = ids.shape
    if (made := _core.tensordict_wrap(batch, shape, None)) is not None:
        made.ids = ids
        return made if has_only_ids and not hasattr(batch, "lengths") else with_labels(made, labels_of(batch))
    entries = map_tree(lambda leaf: _as_entry(leaf, shape), batch) if hasattr(batch, "lengths") else batch
    return with_labels(to_tensordict(entries, shape), labels_of(batch))


def first_rows(batch: Any, count: int) -> Any:
    def cut(leaf: Any) -> Any:
        return Texts(leaf[:count]) if isinstance(leaf, Texts) else leaf[:count]

    return with_labels(as_batch(map_tree(cut, batch)), map_tree(cut, labels_of(batch)))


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
