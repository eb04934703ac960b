"""The containers of results. They carry labels: attributes such as `.ids`, beside their entries."""

from collections import OrderedDict, UserDict
from collections.abc import Callable
from typing import Any

from ._named import is_named_tuple, sequence_like

# The labels that stay NumPy arrays or tensors on the host, wherever the rest of a batch goes.
HOST_LABELS = ("ids", "sources")


class _Labelled(dict[Any, Any]):
    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        # An OrderedDict keeps the labels too, and torch.load accepts it by default.
        labels: tuple[str, ...] = type(self).__slots__
        return (
            OrderedDict,
            (),
            {name: getattr(self, name) for name in labels if hasattr(self, name)},
            None,
            iter(self.items()),
        )


class Batch(_Labelled):
    """Rows of a table, as a nested dict of arrays, with attributes that describe the rows."""

    __slots__ = ("discounts", "ids", "lengths", "mask", "sources", "weights")
    ids: Any
    """The id of each row."""
    weights: Any
    """The importance weight of each row or slice. Only a sample of a prioritized table has these."""
    discounts: Any
    """The factor for the value of each row's next observation. Only a sample with `n_step` has these."""
    lengths: dict[str, Any]
    """Each row's own length, by the path of an array that is padded to the longest."""
    mask: Any
    """A flag for each row, which is false where a slice is padding. Only a sample with `pad` has it."""
    sources: Any
    """For each row or slice, the index of its table in `Mix.tables`. Only a sample of a mix has these."""


class View(_Labelled):
    """One version of a model's weights, as a nested dict of read-only arrays. `Weights.view` returns one."""

    __slots__ = ("version",)
    version: int
    """The number of the version that this view shows."""


class LabelledList(list[Any]):
    """A batch or a view whose top level is a list."""


class LabelledTuple(tuple[Any, ...]):
    """A batch or a view whose top level is a tuple."""


class Texts(list[Any]):
    """A batch's field of text or bytes: a list, or a list for each slice, that is one leaf of the tree."""


class BatchedDict(UserDict[Any, Any]):
    """A TensorDict's entries and batch size, so that `relay` can carry one without importing tensordict."""

    def __init__(self, entries: dict[Any, Any], batch_size: list[int]) -> None:
        super().__init__(entries)
        self.batch_size = batch_size


def labelled(sequence: list[Any] | tuple[Any, ...]) -> Any:
    """Returns the same entries in a sequence that can be given labels."""
    if is_named_tuple(sequence):
        return sequence_like(sequence, sequence)
    return LabelledList(sequence) if isinstance(sequence, list) else LabelledTuple(sequence)


def as_batch(tree: Any) -> Any:
    return Batch(tree) if isinstance(tree, dict) else labelled(tree)


def labels_of(batch: Any) -> dict[str, Any]:
    if isinstance(batch, tuple):  # A namedtuple's fields are attributes too.
        return {name: label for name, label in vars(batch).items() if name in Batch.__slots__}
    return {name: getattr(batch, name) for name in Batch.__slots__ if hasattr(batch, name)}


def with_labels(batch: Any, labels: dict[str, Any]) -> Any:
    for name, array in labels.items():
        setattr(batch, name, array)
    return batch


def map_tree(function: Callable[[Any], Any], tree: Any) -> Any:
    if hasattr(tree, "items"):
        return {key: map_tree(function, value) for key, value in tree.items()}
    if isinstance(tree, list | tuple) and not isinstance(tree, Texts):
        return sequence_like(tree, (map_tree(function, value) for value in tree))
    return function(tree)
