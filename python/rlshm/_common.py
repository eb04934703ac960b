"""What jobs and their resources have in common: checks of arguments, handles, pickling and closing."""

import operator
import os
from collections.abc import Callable, Iterable
from types import TracebackType
from typing import Any, ClassVar, Literal, Self, get_args

import numpy as np

from . import _core
from ._errors import Error, SchemaError
from ._jax import import_jax

Framework = Literal["numpy", "torch", "tensordict", "jax"]
# The extension's number for each framework.
FRAMEWORK_CODES: dict[Framework, int] = {"numpy": 0, "torch": 1, "tensordict": 2, "jax": 3}
TORCH_FRAMEWORKS = ("torch", "tensordict")


def check_framework(framework: Framework) -> None:
    """Checks a framework's name, and imports the library that it needs."""
    if framework not in get_args(Framework):
        raise SchemaError(f'framework={framework!r} is not "numpy", "torch", "tensordict" or "jax"')
    if framework in TORCH_FRAMEWORKS:
        _core.import_torch()
    elif framework == "jax":
        import_jax()


def encode(text: str | os.PathLike[str], what: str) -> bytes:
    """Encodes a name or a path for C. `what` names the argument in an error."""
    if type(text) is str and text.isascii() and "\0" not in text:
        return text.encode()  # This takes a third of the time of os.fsencode().
    try:
        encoded = os.fsencode(text)
    except (TypeError, UnicodeError):
        raise SchemaError(f"{what} must be text, not {text!r}") from None
    if b"\0" in encoded:
        raise SchemaError(f"{what} has a NUL character")
    return encoded


def encode_optional(text: str | os.PathLike[str] | None, what: str) -> bytes | None:
    return None if text is None else encode(text, what)


def encode_as_text(value: object, what: str) -> bytes | None:
    """Encodes a number or a text, such as a size, for C to parse. None stays None."""
    return None if value is None else encode(str(value), what)


def whole_number(value: Any, what: str, least: int) -> int:
    """Checks that a value is an integer of at least `least`. It accepts 1e6 as well as 1_000_000."""
    try:
        number = int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)
    except TypeError:
        number = least - 1
    if number < least:
        raise SchemaError(f"{what} must be a whole number of at least {least}, not {value!r}")
    return number


def to_tensordict(tree: Any, batch_size: Any) -> Any:
    from tensordict import TensorDict

    def check(node: Any) -> None:
        if not isinstance(node, dict) or not all(isinstance(key, str) for key in node):
            raise SchemaError('a TensorDict holds only dicts with string keys: use framework="torch"')
        for child in node.values():
            if isinstance(child, dict | list | tuple):
                check(child)

    check(tree)
    return TensorDict(dict(tree), batch_size=batch_size)


def only_tensors(node: Any) -> bool:
    if isinstance(node, dict):
        return all(isinstance(key, str) and only_tensors(child) for key, child in node.items())
    return not isinstance(node, tuple | np.generic) and hasattr(node, "shape")


def as_result(tree: Any, framework: Framework) -> Any:
    """Returns a tree as a TensorDict if that is the framework and the tree is only dicts of tensors."""
    fits = framework == "tensordict" and isinstance(tree, dict) and only_tensors(tree)
    return to_tensordict(tree, ()) if fits else tree


class Closing:
    """An object that is closed at the end of its `with` block."""

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()


class Openable(Closing):
    """The base of a job and its resources, which any process can open by handle. It pickles as its handle."""

    _KIND: ClassVar[str]  # as _core.open_handle() names it

    name: str
    """The name under which this object was created."""
    handle: str
    """The text by which `rlshm.open` opens this object in any process: `rlshm:<socket>#<job>/<name>`.

    A handle stays valid when the supervisor restarts.
    """
    framework: Framework
    """The library whose arrays this object returns: "numpy", "torch", "tensordict" or "jax"."""
    read_only: bool
    """Whether this object was opened read-only, so that its writes are Denied."""

    def __init__(self, capsule: Any, name: str, handle: bytes, framework: Framework, read_only: bool) -> None:
        self._capsule = capsule
        self._is_torch = framework in TORCH_FRAMEWORKS
        self._framework_code = FRAMEWORK_CODES[framework]
        self.name = name
        self.handle = os.fsdecode(handle)
        self.framework = framework
        self.read_only = read_only

    @classmethod
    def _from_open_handle(cls, capsule: Any, framework: Framework, read_only: bool) -> Self:
        """Wraps a capsule from _core.open_handle(). Every subclass's constructor takes these arguments."""
        make: Callable[..., Self] = cls
        return make(capsule, framework, read_only)

    def close(self) -> None:
        """Closes this object in this process, as dropping the last reference does. The stored data stays."""
        self._capsule = None

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return _unpickle, (type(self), self.handle, self.framework, self.read_only)

    def __repr__(self) -> str:
        try:
            state = "closed" if self._capsule is None else self._state()
        except Error as error:
            state = type(error).__name__
        words = ", ".join(filter(None, [state, "read-only" * self.read_only]))
        return f"<rlshm.{type(self).__name__} {self.handle!r}{': ' * bool(words)}{words}>"

    def _state(self) -> str:
        """Describes the object's contents for `repr`. It must not wait."""
        return ""


def open_as(
    classes: Iterable[type[Openable]],
    handle: str,
    framework: Framework,
    read_only: bool,
    timeout: float | None,
) -> Any:
    """Opens a handle as whichever of `classes` is of its kind."""
    check_framework(framework)
    kind, capsule = _core.open_handle(encode(handle, "a handle"), read_only, timeout)
    for cls in classes:
        if kind == cls._KIND:
            return cls._from_open_handle(capsule, framework, read_only)
    raise SchemaError(f"{handle} now names a resource of another kind ({kind}): use rlshm.open()")


def _unpickle(cls: type[Openable], handle: str, framework: Framework, read_only: bool) -> Any:
    return open_as([cls], handle, framework, read_only, None)
