"""Types beyond trees: registered ones and packed tensors. Each is stored as a name and a tree.

The text of a SchemaError from `as_typed` is the end of a sentence: the extension puts the field's path in
front.
"""

import dataclasses
import re
import sys
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from ._errors import SchemaError
from ._shards import is_dtensor

Class = TypeVar("Class", bound=type)
_MAX_NAME_BYTES = 200


class Stored(NamedTuple):
    """A value as it is stored, for code that passes it on with no need of its type."""

    name: str
    tree: Any
    is_packed: bool


@dataclasses.dataclass(frozen=True)
class Registration:
    cls: type
    name: str
    to_tree: Callable[[Any], Any]
    from_tree: Callable[[Any], Any]
    by_fields: bool
    """The tree is a dict of the value's own fields, so its arrays can be filled in place."""


_by_class: dict[type, Registration] = {}
_by_name: dict[str, Registration] = {}


def _field_converters(cls: Any) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    """Returns `to_tree` and `from_tree` for a dataclass or a namedtuple."""
    is_dataclass = dataclasses.is_dataclass(cls)
    names = [field.name for field in dataclasses.fields(cls)] if is_dataclass else list(cls._fields)

    def default(name: str) -> Any:
        field = cls.__dataclass_fields__[name] if is_dataclass else None
        if field and field.default_factory is not dataclasses.MISSING:
            return field.default_factory()
        value = field.default if field else cls._field_defaults.get(name, dataclasses.MISSING)
        if value is dataclasses.MISSING:
            raise SchemaError(f"the stored {cls.__name__} has no field {name!r}, and the class no default")
        return value

    def from_tree(tree: Any) -> Any:
        if not isinstance(tree, dict):
            raise SchemaError(f"the stored {cls.__name__} has no fields: register it as its writer did")
        if extra := [key for key in tree if key not in names]:
            raise SchemaError(f"the stored {cls.__name__} has a field {extra[0]!r} that the class lacks")
        values = [tree[name] if name in tree else default(name) for name in names]
        if not is_dataclass:
            return tuple.__new__(cls, values)
        made = object.__new__(cls)  # The values have been through __post_init__ once already.
        for name, value in zip(names, values, strict=True):
            object.__setattr__(made, name, value)
        return made

    return lambda value: {name: getattr(value, name) for name in names}, from_tree


def register(
    cls: Class,
    *,
    name: str | None = None,
    to_tree: Callable[[Any], Any] | None = None,
    from_tree: Callable[[Any], Any] | None = None,
) -> Class:
    """Lets values of a class be stored in queues, the keyed store and weights, and returns the class.

    A dataclass or a namedtuple needs no more, so this works as a decorator. Any other class needs `to_tree`
    and `from_tree`, which then serve its subclasses too. Only `name`, by default the class's, is stored with
    a value's tree. A reader gets the class that it has registered under that name, or else the plain tree.
    """
    if (
        not isinstance(cls, type)
        or cls in (dict, list, tuple, object)
        or issubclass(cls, int | float | str | bytes)
    ):
        raise SchemaError(f"register() takes a class that is not a container or a plain value, not {cls!r}")
    name = cls.__name__ if name is None else name
    if not isinstance(name, str) or not name.isprintable() or not 0 < len(name.encode()) <= _MAX_NAME_BYTES:
        raise SchemaError(f"name= is printable text of 1 to {_MAX_NAME_BYTES} bytes, not {name!r}")
    by_fields = to_tree is None and from_tree is None
    if by_fields and (dataclasses.is_dataclass(cls) or (issubclass(cls, tuple) and hasattr(cls, "_fields"))):
        to_tree, from_tree = _field_converters(cls)
    if not callable(to_tree) or not callable(from_tree):
        raise SchemaError(
            f"{cls.__name__} needs both to_tree= and from_tree=: only dataclasses and namedtuples go without"
        )
    # A class that is defined again, as in a notebook, takes the place of its earlier self.
    other = _by_name[name].cls if name in _by_name else cls
    if (other.__module__, other.__qualname__) != (cls.__module__, cls.__qualname__):
        raise SchemaError(f"{name!r} is the name of {other.__module__}.{other.__qualname__}: give a name=")
    _by_class[cls] = _by_name[name] = Registration(cls, name, to_tree, from_tree, by_fields)
    return cls


def registration_of(value: Any) -> Registration | None:
    if found := _by_class.get(type(value)):
        return found
    # A subclass may have more fields than a registered dataclass, so only converters are inherited.
    inherited = (_by_class[base] for base in type(value).__mro__ if base in _by_class) if _by_class else ()
    return next((each for each in inherited if not each.by_fields), None)


def is_packed(value: Any) -> bool:
    """Returns whether a value is a tensor subclass that consists of other tensors, as torchao's do."""
    return (
        hasattr(type(value), "__tensor_flatten__")
        and isinstance(value, sys.modules["torch"].Tensor)
        and not (is_dtensor(value) or value.is_nested or is_pending(value))
    )


def is_pending(tensor: Any) -> bool:
    """Returns whether a tensor stands for the result of a collective call that may still be running."""
    return type(tensor).__name__ == "AsyncCollectiveTensor"


def unpack(tensor: Any) -> Stored:
    """Names a packed tensor by its class and its settings, so that it loads only into the same format."""
    names, context = tensor.__tensor_flatten__()
    settings = re.sub(r" at 0x[0-9a-f]+|device\([^)]*\)", "", repr((tuple(tensor.shape), context)))
    name = f"{type(tensor).__name__}<{zlib.crc32(settings.encode()):08x}>"
    return Stored(name, {inner: getattr(tensor, inner) for inner in names}, True)


def as_typed(value: Any, in_place: bool) -> tuple[dict[str, Any], bool] | None:
    """Returns ({the type's name: the value's tree}, whether it is packed), or None for any other value."""
    if type(value) is Stored:
        return {value.name: value.tree}, value.is_packed
    if (found := registration_of(value)) is None:
        return as_typed(unpack(value), in_place) if is_packed(value) else None
    if in_place and not found.by_fields:
        raise SchemaError(f"is of the type {found.name!r}, which cannot be filled in place: get a new one")
    return {found.name: found.to_tree(value)}, False


def from_stored(name: str, tree: Any, is_packed: bool) -> Any:
    found = None if is_packed else _by_name.get(name)
    return found.from_tree(tree) if found else tree
