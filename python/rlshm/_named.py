"""The namedtuple classes of results. A program's own class is not stored, only the names of its fields."""

import functools
import logging
from collections import namedtuple
from collections.abc import Iterable
from typing import Any

# The attributes that rlshm sets on a batch or a view.
_LABELS = ("discounts", "ids", "mask", "weights", "version")


def is_named_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


@functools.cache
def _warn_of_label(name: str, index: int) -> None:
    logging.getLogger("rlshm").warning(
        "this result's .%s is rlshm's own: the namedtuple's field of that name is at [%d]", name, index
    )


def _field_or_label(name: str, index: int) -> property:
    """Makes a property that returns the field, unless the tuple was given a label of the same name."""

    def set_label(self: Any, label: Any) -> None:
        _warn_of_label(name, index)
        vars(self)[name] = label

    return property(lambda self: vars(self).get(name, self[index]), set_label)


@functools.lru_cache(1024)
def _class_with(names: tuple[str, ...]) -> Any:
    """Makes a namedtuple class that has a __dict__ for labels, and pickles without being importable."""

    def reduce(self: Any) -> tuple[Any, ...]:
        return named_tuple, (names, tuple(self)), vars(self) or None

    base = namedtuple("NamedTuple", names, rename=True)  # type: ignore[misc]
    shadowed = {name: _field_or_label(name, index) for index, name in enumerate(names) if name in _LABELS}
    return type("NamedTuple", (base,), {"__reduce__": reduce, **shadowed})


def named_tuple(names: tuple[str, ...], values: Iterable[Any]) -> Any:
    return tuple.__new__(_class_with(names), values)


def sequence_like(original: Any, values: Iterable[Any]) -> Any:
    """Returns `values` as a list, a tuple, or a namedtuple with the same fields, whichever `original` is."""
    if is_named_tuple(original):
        return named_tuple(original._fields, values)
    return list(values) if isinstance(original, list) else tuple(values)
