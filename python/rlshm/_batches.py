"""The forms in which a table or a mirror returns a batch."""

from typing import Any

from . import _core
from ._common import to_tensordict
from ._results import Texts, as_batch, labels_of, map_tree, with_labels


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
