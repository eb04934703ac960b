"""Containers that carry a label beside their entries."""

from collections import OrderedDict
from typing import Any


class _Labelled(dict[Any, Any]):
    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        # An OrderedDict keeps the label too, and torch.load accepts it by default.
        labels: tuple[str, ...] = type(self).__slots__
        return OrderedDict, (), {name: getattr(self, name) for name in labels}, None, iter(self.items())


class Batch(_Labelled):
    """Rows of a table, as a nested dict of arrays. `ids` has the id of each row."""

    __slots__ = ("ids",)
    ids: Any


class View(_Labelled):
    """One version of some weights, as a nested dict of read-only arrays. `version` says which."""

    __slots__ = ("version",)
    version: int


class LabelledList(list[Any]):
    """A batch or a view whose top level is a list."""


class LabelledTuple(tuple[Any, ...]):
    """A batch or a view whose top level is a tuple."""
