"""Containers that carry a label beside their entries."""

from typing import Any


class Batch(dict[Any, Any]):
    """Rows of a table, as a nested dict of arrays. `ids` has the id of each row."""

    __slots__ = ("ids",)
    ids: Any


class View(dict[Any, Any]):
    """One version of some weights, as a nested dict of read-only arrays. `version` says which."""

    __slots__ = ("version",)
    version: int


class LabelledList(list[Any]):
    """A batch or a view whose top level is a list."""


class LabelledTuple(tuple[Any, ...]):
    """A batch or a view whose top level is a tuple."""
